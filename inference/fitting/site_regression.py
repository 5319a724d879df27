"""The map between a model's natural parameters and the regression that they define.

With the density exp(−b·y² + θ·y), the value y has variance 1/2b and mean θ/2b. So a
regression coefficient is its term's value times the variance.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from mixedstate.arrays import AnyArray, Numeric, is_traced
from mixedstate.errors import ModelError
from mixedstate.families.mixed_gaussian import MixedGaussianLaw
from mixedstate.inference.fitting.regressors import (
    cached_by_model,
    layout_of,
    scaled,
    statistics_in,
)
from mixedstate.model import AutoModel
from mixedstate.terms import SiteTerm, Term


class Role(NamedTuple):
    """A free term whose value, times `factor`, is one natural parameter."""

    name: str
    factor: float = 1.0


class Roles(NamedTuple):
    """The part that each term of a model plays in its regression.

    Attributes:
        square: The term on the square, which sets the variance.
        mean: The term of each of (1, regressors), or None where there is no free one.
        atom: The term on `s`, or None if the family has no atom.
    """

    square: Role
    mean: tuple[Role | None, ...]
    atom: Role | None


@cached_by_model
def roles_of(model: AutoModel) -> Roles:
    """The roles of a model's terms, or a `ModelError` that names one with no role."""
    if model.centred or model.lags or model.replicates:
        raise _refusal("it is centred, or its covariates vary by replicate")
    layout = layout_of(model)
    if layout.mixed is not None and len(layout.mixed.atoms) > 1:
        raise _refusal(f"its family has several atoms, {layout.mixed.atoms}")

    slopes: dict[str, Role | None] = {r.name: None for r in layout.regressors}
    constants: dict[str, Role] = {}
    for term in model.terms:
        if term.fixed:
            if is_traced(term.value) or np.any(term.value != 0):
                raise _refusal(f"term {term.name!r} is fixed at a value other than 0")
        elif term.name in slopes and statistics_in(term) == {layout.value}:
            slopes[term.name] = Role(term.name)
        elif _is_constant(term) and term.statistics[0][0] not in constants:
            ((statistic, factor),) = term.statistics
            constants[str(statistic)] = Role(term.name, factor)
        else:
            raise _refusal(
                f"term {term.name!r} is not a coefficient of the regression of "
                f"{layout.value!r}, nor its one variance or the one share of its atom"
            )
    if layout.square not in constants:
        raise _refusal(f"it has no free site term on {layout.square!r}")
    if layout.mixed is not None and "s" not in constants:
        raise _refusal("it has no free site term on 's'")
    mean = (constants.get(layout.value), *slopes.values())
    return Roles(constants[layout.square], mean, constants.get("s"))


def _is_constant(term: Term) -> bool:
    """Whether a term adds the same number to one natural parameter at every site."""
    if not isinstance(term, SiteTerm):
        return False
    return term.shared and term.weight is None and len(term.statistics) == 1


def _refusal(reason: str) -> ModelError:
    return ModelError(
        f"LeastSquares cannot fit this model: {reason}; use PseudoLikelihood"
    )


class Regression(NamedTuple):
    """The conditional law of a site, in the terms of a linear regression.

    Attributes:
        coefficients: The mean of the value is coefficients · (1, regressors).
        variance: The variance of the value about that mean.
        atom_share: The probability of the atom where every regressor is zero.
    """

    coefficients: Float[AnyArray, "*batch regressors"]
    variance: Numeric
    atom_share: Numeric

    def values(self, roles: Roles) -> dict[str, Any]:
        """The value of each free term, by name."""
        variance: Any = self.variance
        values = {roles.square.name: (0.5 / roles.square.factor) / variance}
        natural = self.coefficients / variance[..., None]
        for k, role in enumerate(roles.mean):
            if role is not None:
                values[role.name] = scaled(natural[..., k], 1 / role.factor)
        if roles.atom is not None:
            intercept = self.coefficients[..., 0]
            law = MixedGaussianLaw(self.atom_share, intercept, variance**0.5)
            values[roles.atom.name] = scaled(law.natural()[0], 1 / roles.atom.factor)
        return values
