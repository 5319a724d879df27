"""Information criteria that know which sites they add up."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from mixedstate.errors import DataError
from mixedstate.fields import Fields
from mixedstate.graphs.base import AbstractGraph


class SiteSet(NamedTuple):
    """The number of sites, and a checksum of which they are."""

    size: int
    checksum: int


def checksum_of(graph: AbstractGraph, fields: Fields) -> int:
    """A number for the sites that a fit counts, which is 0 if all count once."""
    if fields.present is None and fields.missing is None and fields.weights is None:
        return 0
    weights = np.asarray(fields.conditional_weights(graph), np.float32)
    if (weights == 1).all():
        return 0
    return zlib.crc32(weights.tobytes()) >> 1


class Criterion(float):
    """A number that refuses to be compared with the criterion of other sites.

    A model that reaches further loses more sites around each gap, and fewer sites make
    a lower criterion, whichever model is better.
    """

    sites: SiteSet

    def __new__(cls, value: float, sites: SiteSet) -> "Criterion":
        criterion = super().__new__(cls, value)
        criterion.sites = sites
        return criterion

    def __getnewargs__(self) -> tuple[Any, ...]:
        return float(self), self.sites

    def _comparable(self, other: Any) -> Any:
        if isinstance(other, Criterion) and other.sites != self.sites:
            raise DataError(
                f"these fits add up different sites ({self.sites.size:,} and "
                f"{other.sites.size:,}), so their criteria cannot be compared. Fit "
                "both with weights= of 1 where both can use a site, and 0 elsewhere"
            )
        return other

    def __lt__(self, other: Any) -> Any:
        return super().__lt__(self._comparable(other))

    def __le__(self, other: Any) -> Any:
        return super().__le__(self._comparable(other))

    def __gt__(self, other: Any) -> Any:
        return super().__gt__(self._comparable(other))

    def __ge__(self, other: Any) -> Any:
        return super().__ge__(self._comparable(other))

    def __sub__(self, other: Any) -> Any:
        return super().__sub__(self._comparable(other))

    def __repr__(self) -> str:
        return f"{float(self):.2f} on {self.sites.size:,} sites"
