"""The names of sites and replicates, and matching labelled arrays by them.

pandas and xarray objects are known by their attributes, so neither is imported.
"""

import datetime
import functools
import itertools
import typing
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Integer

from mixedstate.arrays import Host
from mixedstate.errors import DataError

_LISTED = 5
"""A message lists this many names."""


class Names(tuple[Hashable, ...]):
    """The labels along one axis.

    They match by their text, since one file may hold 37009 where another has "37009".
    """

    @classmethod
    def of(cls, labels: Iterable[Any]) -> "Names":
        """From any sequence, with NumPy's scalars as Python's."""
        return cls(labels.tolist() if hasattr(labels, "tolist") else labels)

    @functools.cached_property
    def texts(self) -> tuple[str, ...]:
        """Each name as text."""
        return tuple(map(str, self))

    @functools.cached_property
    def is_numbering(self) -> bool:
        """Whether they only count from 0, as an index that was never set does."""
        return all(type(name) is int and name == i for i, name in enumerate(self))

    def require_distinct(self, what: str) -> None:
        """Raise if a name is repeated."""
        if len(set(self.texts)) < len(self):
            ((repeated, _),) = Counter(self.texts).most_common(1)
            raise DataError(f"{what} has the name {repeated!r} more than once")

    def has_members_of(self, other: "Names") -> bool:
        """Whether both hold the same names, in any order."""
        return len(self) == len(other) and set(self.texts) == set(other.texts)

    def positions_of(self, wanted: Iterable[Any]) -> Integer[Host, " wanted"]:
        """Where each of some names stands, or −1 if it is not here."""
        position = {text: i for i, text in enumerate(self.texts)}
        return np.array([position.get(str(name), -1) for name in wanted], int)


AxisNames: TypeAlias = tuple[Names | None, ...]
"""The names along each of an array's last axes, or () if it has none."""


Dimensions: TypeAlias = tuple[str | None, ...]
"""What xarray calls each of an array's last axes, or () if it is another's."""


def listed(names: Iterable[Any]) -> str:
    """The first few names, for a message."""
    texts = [repr(name) for name in names]
    if len(texts) > _LISTED:
        return f"{', '.join(texts[:_LISTED])} and {len(texts) - _LISTED:,} more"
    return ", ".join(texts)


def _is_pandas(x: object) -> bool:
    return hasattr(x, "iloc") and hasattr(x, "axes")


def is_data_array(x: object) -> bool:
    """Whether this is xarray's `DataArray`."""
    return hasattr(x, "dims") and hasattr(x, "indexes")


def axis_names(x: Any) -> AxisNames:
    """The labels of a `Series`, `DataFrame` or `DataArray`."""
    if _is_pandas(x):
        return tuple(Names.of(index) for index in x.axes)
    if is_data_array(x):
        indexes = [x.indexes.get(dim) for dim in x.dims]
        return tuple(None if index is None else Names.of(index) for index in indexes)
    return ()


def dimensions_of(x: Any) -> Dimensions:
    """Those of a `DataArray`."""
    return tuple(map(str, x.dims)) if is_data_array(x) else ()


def labelled_like(x: Any, values: Host) -> Any:
    """Values in the shape of `x`, with its labels if it has any."""
    if is_data_array(x):
        return type(x)(values, x.coords, x.dims)
    if not _is_pandas(x):
        return values
    import pandas

    if values.ndim == 1:
        return pandas.Series(values, x.index)
    return pandas.DataFrame(values, x.index, x.columns)


class Alignment(NamedTuple):
    """How a labelled array is rearranged so that its sites follow a graph's.

    Attributes:
        source: The axis that holds its sites, counted from the end.
        destination: The axis that should.
        order: Where each of the graph's sites stands on it, unless they are in order.
    """

    source: int = -1
    destination: int = -1
    order: Integer[Host, " sites"] | None = None

    @classmethod
    def of(
        cls, names: AxisNames, ids: Names | None, axis: int, what: str
    ) -> "Alignment":
        """The alignment of an array that has these names, and its sites on `axis`."""
        if len(names) < -axis:
            return cls()
        source = axis
        if ids is not None and not ids.is_numbering:
            holders = [
                position - len(names)
                for position, own in enumerate(names)
                if own is not None and own.has_members_of(ids)
            ]
            if holders and axis not in holders:
                source = holders[-1]
        return cls(source, axis, site_order(names[source], ids, what))

    def apply(self, array: Host) -> Host:
        """The array in the graph's order."""
        if self.order is not None:
            array = array.take(self.order, self.source)
        if self.source != self.destination:
            array = np.moveaxis(array, self.source, self.destination)
        return array

    def undo(self, array: Host) -> Host:
        """An array in the graph's order, put back in the user's."""
        order = None if self.order is None else np.argsort(self.order)
        return Alignment(self.destination, self.source, order).apply(array)

    def other_names(self, names: AxisNames) -> AxisNames:
        """The names of the aligned array, without those that the graph now gives."""
        others = list(names)
        if len(others) >= -self.source:
            del others[self.source]
            others.insert(len(names) + self.destination, None)
        return tuple(others)


def site_order(
    own: Names | None, ids: Names | None, what: str
) -> Integer[Host, " sites"] | None:
    """Where each of a graph's sites stands among an array's, unless it is in place."""
    if own is None:
        return None
    if ids is None:
        if not own.is_numbering and own.has_members_of(Names(range(len(own)))):
            raise DataError(
                f"{what} is labelled 0 to {len(own) - 1} in a shuffled order, and the "
                "graph has no names to match. Sort it by its labels, or take it by "
                "position with .to_numpy()"
            )
        return None
    if own.texts == ids.texts:
        return None
    if own.has_members_of(ids):
        return own.positions_of(ids)
    if own.is_numbering or ids.is_numbering:
        return None
    own.require_distinct(what)
    raise DataError(
        f"the names in {what} differ from the graph's: {_difference(own, ids)}. "
        "To take it by position, pass .to_numpy()"
    )


def _difference(own: Names, expected: Names) -> str:
    """How some names fall short of those that were expected, in words."""
    lacking = [n for n, i in zip(expected, own.positions_of(expected)) if i < 0]
    extra = [n for n, i in zip(own, expected.positions_of(own)) if i < 0]
    parts = []
    if lacking:
        parts.append(f"it lacks {listed(lacking)}")
    if extra:
        parts.append(f"it also has {listed(extra)}")
    return ", and ".join(parts) or "they are in another order"


def require_same_names(
    own: AxisNames, expected: AxisNames, what: str, advice: str
) -> None:
    """Raise if two arrays that broadcast together label an axis differently."""
    for first, second in zip(reversed(own), reversed(expected)):
        if first is None or second is None or len(first) != len(second):
            continue
        are_both_named = not first.is_numbering and not second.is_numbering
        may_differ = are_both_named or first.has_members_of(second)
        if may_differ and first.texts != second.texts:
            raise DataError(
                f"the labels differ between {what}: {_difference(first, second)}. "
                + advice
            )


def require_even_dates(times: Names | None) -> None:
    """Raise if the dates of a record go back, or leave some out."""
    if not times or not all(isinstance(time, datetime.date) for time in times):
        return
    dates = typing.cast(tuple[datetime.date, ...], times)
    steps = [later - earlier for earlier, later in itertools.pairwise(dates)]
    shortest = min(map(abs, steps), default=datetime.timedelta())
    for date, step in zip(dates, steps):
        # Months and years differ a little in length.
        if not datetime.timedelta() < step < 1.5 * shortest:
            raise DataError(
                f"a lagged model needs evenly spaced dates in order, but {date} is "
                f"followed by {date + step}. Sort and reindex the record, so that NaN "
                "marks the gaps, or take it by position with .to_numpy()"
            )
