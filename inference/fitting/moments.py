"""The sums from which a Gaussian-type model follows in closed form."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Integer

from mixedstate.arrays import AnyArray, Data, Numeric, as_numbers, namespace
from mixedstate.errors import DataError
from mixedstate.inference.fitting.regressors import (
    Covariates,
    Layout,
    layout_of,
    variables,
)
from mixedstate.model import AutoModel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Moments:
    """Weighted sums of z zᵀ over sites, for a Gaussian-type model on a lattice.

    At each site z = (value, 1, regressors), and z = 0 on the atoms. The value is the
    statistic in which the family is Gaussian, such as x or log x. Each edge term or
    covariate that acts on its natural parameter gives one regressor, in the order of
    the terms. `LeastSquares.solve` turns moments into a fitted model.

    Moments add, so those of cells, regions or frames can be pooled and blended without
    another look at the data. They are a pytree. NumPy data gives NumPy moments and
    compiles nothing, except the JAX function of a `Transformed` family. JAX data gives
    JAX moments, also under `jit`, `vmap` and `grad`. The data is not checked: a NaN
    gives NaN.

    Attributes:
        products: Σ w·z zᵀ, with axes (..., z, z).
        sites: Σ w, which counts the atoms too, with the same leading axes.

    Example:
        >>> import numpy as np
        >>> import mixedstate as ms
        >>> from mixedstate.inference import Moments
        >>> model = ms.AutoModel(ms.MixedState(ms.Gaussian()), ms.Lattice([(0, 1)]))
        >>> moments = Moments.of(model, np.array([[1.0, 2.0, 0.0]]))
        >>> moments.products.tolist(), float(moments.sites)
        ([[5.0, 3.0, 4.0], [3.0, 2.0, 3.0], [4.0, 3.0, 5.0]], 3.0)
    """

    # JAX rebuilds pytrees with placeholders for leaves, so these take any type.
    products: Any
    sites: Any

    @classmethod
    def of(
        cls,
        model: AutoModel,
        x: Data,
        weights: Data | None = None,
        *,
        covariates: Covariates | None = None,
    ) -> "Moments":
        """The moments of each field. Leading axes are kept.

        Args:
            model: Its family, lattice and terms define z. It needs no values.
            x: Fields with axes (..., *sites).
            weights: The weight of each site, which broadcasts against `x`. A site of
                weight zero still serves as a neighbour.
            covariates: Arrays that replace the weights of the terms with these names,
                so that one model serves fields whose covariates differ.
        """
        layout = layout_of(model)
        x = _as_field(layout, x, weights, covariates)
        xp = namespace(x)
        z = variables(layout, x, covariates)
        site_weights = _existence(layout, x)
        if weights is not None:
            given = xp.asarray(weights, z.dtype)
            site_weights = xp.multiply(*xp.broadcast_arrays(site_weights, given))

        ndim = layout.ndim
        batch = site_weights.shape[:-ndim]
        flat_weights = site_weights.reshape(*batch, 1, -1)
        flat_z = xp.moveaxis(z.reshape(*z.shape[:-ndim], -1), 0, -2)
        flat_z = xp.broadcast_to(flat_z, (*batch, *flat_z.shape[-2:]))
        with _full_precision():
            products = (flat_z * flat_weights) @ flat_z.swapaxes(-1, -2)
        return cls(products, flat_weights.sum((-2, -1)))

    @classmethod
    def by_cell(
        cls,
        model: AutoModel,
        x: Data,
        side: int,
        *,
        covariates: Covariates | None = None,
    ) -> "Moments":
        """The moments of each whole square cell of one field, in row-major order."""
        layout = layout_of(model)
        x = _as_one_field(layout, x, covariates)
        if not 1 <= side <= min(x.shape):
            raise DataError(f"a field of shape {x.shape} has no cell of side {side}")
        xp = namespace(x)
        z = in_cells(variables(layout, x, covariates), side, x.ndim)
        with _full_precision():
            products = xp.einsum("asc,bsc->abc", z, z)
        if layout.mask is None:
            sites = xp.full(z.shape[-1], z.shape[-2], z.dtype)
        else:
            sites = in_cells(_existence(layout, x), side, x.ndim).sum(0)
        return cls(products.transpose(2, 0, 1), sites)

    @classmethod
    def by_region(
        cls,
        model: AutoModel,
        x: Data,
        regions: Sequence[Integer[AnyArray, " _"] | slice],
        *,
        covariates: Covariates | None = None,
    ) -> "Moments":
        """The moments of each region of one field.

        A region is an index into the flattened field, such as `np.flatnonzero` gives.
        For regions that do not overlap, this is faster than a weight for each.
        """
        layout = layout_of(model)
        x = _as_one_field(layout, x, covariates)
        xp = namespace(x)
        z = variables(layout, x, covariates).reshape(-1, x.size)
        products = []
        sites = []
        for region in regions:
            part = _columns(z, region)
            with _full_precision():
                products.append(part @ part.T)
            if layout.mask is None:
                sites.append(part.shape[1])
            else:
                sites.append(_existence(layout, x).ravel()[region].sum())
        return cls(xp.asarray(products), xp.asarray(sites, z.dtype))

    @property
    def off_atoms(self) -> Float[AnyArray, "..."]:
        """Σ w over the sites that are not on an atom."""
        total: AnyArray = self.products[..., 1, 1]
        return total

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.products + other.products, self.sites + other.sites)

    def __getitem__(self, index: int | slice | AnyArray) -> "Moments":
        """Part of the first leading axis."""
        return Moments(self.products[index], self.sites[index])

    def pooled(self, weights: Data | None = None) -> "Moments":
        """The sum over the first leading axis, with weights along their last axis.

        Weights with axes (class, cell), say, turn cells' moments into classes'.
        """
        if weights is None:
            return Moments(self.products.sum(0), self.sites.sum(0))
        xp = namespace(self.products, weights)
        shares = xp.asarray(weights, self.products.dtype)

        def weighted_sum(array: AnyArray) -> AnyArray:
            total: AnyArray = shares @ array.reshape(len(array), -1)
            return total.reshape(shares.shape[:-1] + array.shape[1:])

        with _full_precision():
            return Moments(weighted_sum(self.products), weighted_sum(self.sites))

    def blended(self, other: "Moments", share: Numeric) -> "Moments":
        """(1 − share)·self + share·other, where `share` may vary over leading axes."""
        xp = namespace(self.products, other.products, share)
        share = xp.asarray(share, self.products.dtype)
        share = share.reshape((1,) * (self.sites.ndim - share.ndim) + share.shape)
        products = other.products - self.products
        products *= share[..., None, None]
        products += self.products
        return Moments(products, self.sites + share * (other.sites - self.sites))


def in_cells(values: AnyArray, side: int, ndim: int) -> AnyArray:
    """The last `ndim` axes regrouped as (site within its cell, cell).

    Sites beyond the last whole cell are dropped. The cells come last so that sums over
    a cell run along long rows, which is several times faster in NumPy.
    """
    batch = values.shape[:-ndim]
    grid = [length // side for length in values.shape[-ndim:]]
    window: tuple[Any, ...] = (..., *(slice(count * side) for count in grid))
    whole = values[window]
    split_shape = [length for count in grid for length in (count, side)]
    split = whole.reshape(*batch, *split_shape)
    cell_axes = range(len(batch), split.ndim, 2)
    site_axes = range(len(batch) + 1, split.ndim, 2)
    ordered = split.transpose(*range(len(batch)), *site_axes, *cell_axes)
    return ordered.reshape(*batch, side**ndim, math.prod(grid))


def _columns(matrix: AnyArray, index: AnyArray | slice) -> AnyArray:
    """`matrix[:, index]`. For an array of indices, `take` is faster in NumPy."""
    if isinstance(index, slice):
        return matrix[:, index]
    return matrix.take(index, axis=1)


def _full_precision() -> Any:
    """A context in which a GPU does not round the factors of a matrix product."""
    return jax.default_matmul_precision("highest")


def _existence(layout: Layout, x: AnyArray) -> AnyArray:
    """1 at each site that exists, and 0 at the others, in the shape of `x`."""
    xp = namespace(x)
    exists = 1 if layout.mask is None else layout.mask
    ones: AnyArray = xp.broadcast_to(xp.asarray(exists, x.dtype), x.shape)
    return ones


def _as_field(layout: Layout, x: Data, *others: object) -> AnyArray:
    """The data as floats: a JAX array if anything is one, and otherwise NumPy's."""
    own_weights = [regressor.weight for regressor in layout.regressors]
    xp = namespace(x, others, own_weights, layout.mask)
    field: AnyArray = as_numbers(x) if xp is np else xp.asarray(x)
    if field.dtype.kind != "f":
        field = field.astype(np.float32)
    if field.ndim < layout.ndim:
        raise DataError(
            f"the data has shape {field.shape}, but the lattice has {layout.ndim} axes"
        )
    return field


def _as_one_field(layout: Layout, x: Data, *others: object) -> AnyArray:
    field = _as_field(layout, x, *others)
    if field.ndim != layout.ndim:
        raise DataError(
            f"cells and regions are those of one field, with {layout.ndim} axes, "
            f"but the data has shape {field.shape}"
        )
    return field
