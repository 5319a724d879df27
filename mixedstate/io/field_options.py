"""What a user says about a file of fields, where the file itself does not."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class FieldOptions:
    """The options of `read_field`, as one value."""

    variable: str | None = None
    header: bool | None = None
    label_columns: int | None = None
    totals: bool | None = None
    missing: Sequence[float] | None = None
