"""Fitting Gaussian-type models in closed form."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from mixedstate import inference
from mixedstate.arrays import Host, add_batch_axes, namespace
from mixedstate.errors import DataError, ModelError
from mixedstate.fields import Fields
from mixedstate.inference.fitting import regression_errors, robust
from mixedstate.inference.fitting.moments import Moments
from mixedstate.inference.fitting.regressors import layout_of, variables
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.site_regression import (
    Regression,
    Roles,
    roles_of,
)
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.status import Status
from mixedstate.model import AutoModel

if TYPE_CHECKING:
    from mixedstate.inference.fitting.settings import Settings
else:
    # The settings import optax, which the video tasks would wait for and never use.
    Settings = Any

# The share of an atom stays this far from 0 and 1, so that its log odds are finite.
_SMALLEST_SHARE = 1e-6
# Beyond this condition number, float64 leaves a regression fewer than six digits.
_WORST_CONDITION = 1e10


@dataclasses.dataclass(frozen=True)
class LeastSquares:
    """Fits a Gaussian-type lattice model in closed form, from its `Moments`.

    The law off the atom is estimated by regressing each value on its neighbours' sums
    and its covariates, and the atom by its share of the sites. For a family with no
    atom that is exactly the pseudo-likelihood estimate. With an atom it is consistent
    but less precise, since it ignores what the places of the atoms say about the rest.

    It serves `Gaussian`, `LogNormal` and `Transformed` Gaussians, alone or with one
    atom. The model needs one free site term on the square, and one on `s` if there is
    an atom. All its other terms must be shared and act on the value alone, so
    couplings between atoms, as in `MotionTexture`, need `PseudoLikelihood`.

    Args:
        shrinkage: A ridge penalty on the slopes, as a share of the value's sum of
            squares. It steadies the fits to small or nearly constant regions.
        variance_floor: Added to the residual variance, in the value's squared unit.

    Example:
        >>> import numpy as np
        >>> import mixedstate as ms
        >>> from mixedstate.inference import LeastSquares, Moments
        >>> model = ms.AutoModel(ms.Gaussian(), ms.Lattice.within(1))
        >>> x = np.random.default_rng(0).normal(size=(64, 64))
        >>> tiles = LeastSquares().solve(model, Moments.by_cell(model, x, 32))
        >>> tiles.params["alpha[-x^2]"].round(1).tolist()
        [0.5, 0.5, 0.5, 0.5]
    """

    shrinkage: float | int = 0.0
    variance_floor: float | int = 0.0
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def __post_init__(self) -> None:
        if not (0 <= self.shrinkage < math.inf and 0 <= self.variance_floor < math.inf):
            raise DataError(f"need shrinkage ≥ 0 and variance_floor ≥ 0: {self}")

    @staticmethod
    def serves(model: AutoModel) -> bool:
        """Whether this engine can fit the model."""
        try:
            roles_of(model)
        except ModelError:
            return False
        return True

    def solve(self, model: AutoModel, moments: Moments) -> AutoModel:
        """The model with values estimated from moments, which may have leading axes.

        Each value then has those axes, for use with `vmap`. Nothing is checked: the
        result describes conditionals, and may break a bound or not be integrable.

        Moments do not tell which sites were likely to be on the atom. Its share is
        therefore matched at a site whose regressors are all zero, which is exact for
        independent sites. `fit` matches it on average over the sites.
        """
        regression = self.regression(model, moments)
        return model.holding(regression.values(roles_of(model)))

    def regression(self, model: AutoModel, moments: Moments) -> Regression:
        """The same estimate as `solve`, as regression coefficients and a variance."""
        roles = roles_of(model)
        if moments.products.shape[-1] != 1 + len(roles.mean):
            raise DataError(
                f"these moments are of {moments.products.shape[-1]} variables, but "
                f"this model's are of {1 + len(roles.mean)}"
            )

        # The normal equations are solved in float64, unless the moments are JAX's.
        products = moments.products
        xp = namespace(products)
        if xp is np:
            products = products.astype(np.float64)
        gram = products[..., 1:, 1:]
        target = products[..., 1:, :1]
        if None in roles.mean:
            # A regressor that no free term multiplies is replaced by zeros.
            used = xp.asarray([role is not None for role in roles.mean], gram.dtype)
            gram = gram * add_batch_axes(xp.outer(used, used), gram)
            target = target * add_batch_axes(used[:, None], target)

        limits = np.finfo(gram.dtype)
        tiny = math.sqrt(limits.tiny)
        identity = add_batch_axes(xp.eye(len(roles.mean), dtype=gram.dtype), gram)
        # The intercept, which comes first, is not shrunk.
        on_slopes = identity - identity[..., :1] * identity
        ridge = self.shrinkage * (products[..., :1, :1] + self.variance_floor)
        # A ridge at the level of rounding keeps an empty region's system regular.
        rounding = 4 * float(limits.eps) * gram + tiny
        penalised = gram + ridge * on_slopes + rounding * identity
        slopes = xp.linalg.solve(penalised, target)
        coefficients = slopes[..., 0]

        # Σ (y − βᵀr)² = Σ y² − βᵀ(2·Σ r·y − Σ r rᵀ·β), for any β.
        fitted = (gram * slopes.swapaxes(-1, -2)).sum(-1, keepdims=True)
        explained = (slopes * (2 * target - fitted)).sum((-2, -1))
        squares = products[..., 0, 0] - explained
        count = xp.maximum(products[..., 1, 1], tiny)
        variance = xp.maximum(squares, 0) / count + max(self.variance_floor, tiny)
        if roles.atom is None:
            return Regression(coefficients, variance, 0.0)
        atom_share = 1 - count / xp.maximum(moments.sites, count)
        atom_share = atom_share.clip(_SMALLEST_SHARE, 1 - _SMALLEST_SHARE)
        return Regression(coefficients, variance, atom_share)

    def fit(
        self,
        model: AutoModel,
        fields: Fields,
        settings: Settings,
        key: PRNGKeyArray | None,
    ) -> Fit:
        """Fit checked data, leaving out missing sites and their neighbours.

        Standard errors are sandwich estimates that allow for the dependence between
        neighbours. If the regression is undetermined, breaks a bound or is not
        integrable, `PseudoLikelihood` fits the model, as the result's `method` says.
        """
        if settings.optimizer is not None or settings.ridge:
            raise ModelError(
                "LeastSquares takes no optimizer or ridge, since it has a closed form; "
                "for a penalty use LeastSquares(shrinkage=...)"
            )
        result = self._closed_form(model, fields, settings)
        if result is None:
            return inference.PseudoLikelihood().fit(model, fields, settings, key)
        return result

    def _closed_form(
        self, model: AutoModel, fields: Fields, settings: Settings
    ) -> Fit | None:
        """The fit by regression, or None if it is not a valid one."""
        roles = roles_of(model)
        layout = layout_of(model)
        lattice = layout.lattice
        values = np.asarray(fields.values, np.float64)
        observed = np.asarray(fields.observed)
        z = np.asarray(variables(layout, values, present=observed, on_atoms=True))
        weights = np.asarray(fields.conditional_weights(lattice), np.float64)
        flat = z.reshape(len(z), -1)
        off_atom_weights = (weights * z[1]).ravel()
        moments = Moments((flat * off_atom_weights) @ flat.T, weights.sum())
        if not _is_determined(roles, moments):
            return None

        regression = self.regression(model, moments)
        estimates = regression.values(roles)
        log_odds = None
        if roles.atom is not None:
            log_odds = _log_masses(regression, z)
            level = _matching_level(log_odds, weights, moments)
            estimates[roles.atom.name] = level / roles.atom.factor
            log_odds += level
        try:
            fitted = model.with_params(estimates)
            fitted.require_integrable(fields.shape)
        except ModelError:
            return None

        names = [term.name for term in model.terms if not term.fixed]
        sites = regression_errors.Sites(z, weights, log_odds)
        partitions = robust.partitions_of(model, fields)
        covariance = regression_errors.covariance(
            lattice, roles, regression, sites, names, partitions, settings.errors
        )
        if covariance is None:
            return None
        return Fit(
            model=fitted,
            stderr=dict(zip(names, np.sqrt(covariance.diagonal()).tolist())),
            status=Status.CONVERGED,
            steps=1,
            method="least squares",
            n_sites=round(float(moments.sites)),
            undetermined=(),
            constrained=(),
            log_likelihood=None,
            effective_parameters=float(len(names)),
            covariance=covariance,
        )


def _is_determined(roles: Roles, moments: Moments) -> bool:
    """Whether the data determines every coefficient, the variance and the share."""
    if roles.atom is not None and moments.off_atoms >= (1 - 1e-12) * moments.sites:
        return False
    # With the value among the columns, a perfect fit also makes the matrix singular.
    columns = [0, *(1 + k for k, role in enumerate(roles.mean) if role is not None)]
    products = moments.products[np.ix_(columns, columns)]
    sizes = np.sqrt(products.diagonal())
    if not sizes.all():
        return False
    eigenvalues = np.linalg.eigvalsh(products / np.outer(sizes, sizes))
    return bool(eigenvalues[0] * _WORST_CONDITION > eigenvalues[-1])


def _log_masses(regression: Regression, z: Float[Host, "z ..."]) -> Float[Host, "..."]:
    """log ∫ exp(−b·y² + θ·y) dy at each site: the Gaussian's part of its log odds."""
    slopes = np.tensordot(regression.coefficients[1:], z[2:], 1)
    mean = regression.coefficients[0] + slopes
    variance = regression.variance
    return np.asarray(mean**2 / (2 * variance) + np.log(2 * np.pi * variance) / 2)


def _matching_level(log_masses: Host, weights: Host, moments: Moments) -> float:
    """The a at which Σ w·sigmoid(a + log mass) equals the weight off the atom."""
    from scipy import optimize, special

    def excess(level: float) -> float:
        expected = np.vdot(weights, special.expit(level + log_masses))
        return float(expected - moments.off_atoms)

    overall = special.logit(moments.off_atoms / moments.sites)
    lowest = overall - log_masses.max() - 1
    highest = overall - log_masses.min() + 1
    return float(optimize.brentq(excess, lowest, highest))
