"""Sites at their places on a map: as points, or as the areas that they stand for."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.collections import Collection, PathCollection
from matplotlib.colors import Colormap, Normalize
from matplotlib.path import Path

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.names import Names, axis_names, site_order

_OUTLINE = "#9a9a9a"

# The area of a point in square typographic points: they share the first, within limits.
_INK = 12_000
_POINT_SIZES = (2, 120)


class Places(NamedTuple):
    """Where the sites are.

    Attributes:
        centres: A point for each.
        areas: Their outlines, if they are polygons.
    """

    centres: Float[Host, "sites 2"]
    areas: list[Path] | None

    @classmethod
    def of(cls, where: Any, ids: Names | None, n_sites: int) -> "Places":
        """From coordinates or shapely geometries, matched to the sites by any names."""
        own, *_ = axis_names(where) or (None,)
        order = site_order(own, ids, "where")
        items = np.asarray(getattr(where, "geometry", where))
        if order is not None:
            items = items[order]
        are_geometries = items.ndim == 1 and all(hasattr(i, "geom_type") for i in items)
        if len(items) != n_sites or not (are_geometries or items.shape[1:] == (2,)):
            raise DataError(
                f"where needs a geometry, or a row (x, y), for each of the {n_sites:,} "
                f"sites, but it has shape {items.shape}"
            )
        if not are_geometries:
            return cls(items.astype(float), None)

        centres = np.array([item.centroid.coords[0] for item in items])
        if not all("Polygon" in item.geom_type for item in items):
            return cls(centres, None)
        return cls(centres, [_outline(item) for item in items])

    def draw(
        self, ax: Axes, values: Host, cmap: Colormap, norm: Normalize | None = None
    ) -> Collection:
        """One point or area for each site, coloured by its value."""
        collection: Collection
        if self.areas is None:
            size = np.clip(_INK / len(self.centres), *_POINT_SIZES)
            across, up = self.centres.T
            collection = ax.scatter(across, up, size, zorder=2)
        else:
            collection = PathCollection(self.areas)
            ax.add_collection(collection)
            ax.autoscale_view()
        collection.set(array=values, cmap=cmap, norm=norm)
        collection.set(edgecolor=_OUTLINE, linewidth=0.4)
        ax.set(xticks=[], yticks=[], aspect="equal")
        return collection


def _outline(geometry: Any) -> Path:
    """All the rings of a polygon, wound so that its holes stay empty."""
    from shapely.geometry.polygon import orient

    rings = []
    for polygon in map(orient, getattr(geometry, "geoms", [geometry])):
        for ring in (polygon.exterior, *polygon.interiors):
            rings.append(Path(np.asarray(ring.coords)[:, :2], closed=True))
    return Path.make_compound_path(*rings)
