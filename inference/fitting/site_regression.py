"""The map between a model's natural parameters and the regression that they define.

With the density exp(−b·y² + θ·y), the value y has variance 1/2b and mean θ/2b. So a
regression coefficient is its term's value times the variance.
"""

from typing import Any, NamedTuple

import jax
from jaxtyping import Float

from mixedstate.arrays import AnyArray, Numeric, is_traced, namespace
from mixedstate.errors import ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.families.mixed_gaussian import MixedGaussianLaw
from mixedstate.inference.fitting.regressors import (
    cached_by_structure,
    layout_of,
    statistics_in,
)
from mixedstate.model import AutoModel
from mixedstate.terms import SiteTerm, Term


class Role(NamedTuple):
    """A free term whose value, times `factor`, is one natural parameter."""

    name: str
    position: int
    factor: float = 1.0


class Roles(NamedTuple):
    """The part that each term of a model plays in its regression.

    Attributes:
        square: The term on the square, which sets the variance.
        mean: The term of each of (1, regressors), or None where there is no free one.
        atom: The term on `s`, or None if the family has no atom.
        fixed: The positions of the fixed terms, whose values must be zero.
    """

    square: Role
    mean: tuple[Role | None, ...]
    atom: Role | None
    fixed: tuple[int, ...]


def roles_of(model: AutoModel) -> Roles:
    """The roles of a model's terms, or a `ModelError` that names one with no role."""
    roles = _roles_by_structure(model)
    for position in roles.fixed:
        term = model.terms[position]
        if not is_traced(term.value) and namespace(term.value).any(term.value != 0):
            raise _refusal(f"term {term.name!r} is fixed at a value other than 0")
    return roles


@cached_by_structure
def _roles_by_structure(model: AutoModel) -> Roles:
    layout = layout_of(model)
    has_atom = isinstance(model.family, MixedState)
    if isinstance(model.family, MixedState) and len(model.family.atoms) > 1:
        raise _refusal(f"its family has several atoms, {model.family.atoms}")

    slopes: dict[int, Role | None] = dict.fromkeys(layout.slopes)
    constants: dict[str, Role] = {}
    fixed = []
    for position, term in enumerate(model.terms):
        if term.fixed:
            fixed.append(position)
        elif position in slopes and statistics_in(term) == {layout.value}:
            slopes[position] = Role(term.name, position)
        elif _is_constant(term) and term.statistics[0][0] not in constants:
            ((statistic, factor),) = term.statistics
            constants[str(statistic)] = Role(term.name, position, factor)
        else:
            raise _refusal(
                f"term {term.name!r} is not a coefficient of the regression of "
                f"{layout.value!r}, nor its one variance or the one share of its atom"
            )
    if layout.square not in constants:
        raise _refusal(f"it has no free site term on {layout.square!r}")
    if has_atom and "s" not in constants:
        raise _refusal("it has no free site term on 's'")
    mean = (constants.get(layout.value), *slopes.values())
    return Roles(constants[layout.square], mean, constants.get("s"), tuple(fixed))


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

    @classmethod
    def of(cls, model: AutoModel) -> "Regression":
        """The regression that a fitted model defines. Batch axes are kept."""
        roles = roles_of(model)
        terms = model.terms

        def natural(role: Role) -> Any:
            return terms[role.position].value * role.factor

        half_precision = natural(roles.square)
        xp = namespace(half_precision)
        variance = xp.asarray(0.5 / half_precision)
        zero = xp.zeros_like(variance)
        linear = [zero if role is None else natural(role) for role in roles.mean]
        coefficients = xp.stack(linear, axis=-1) * variance[..., None]
        if roles.atom is None:
            return cls(coefficients, variance, zero)
        theta = (natural(roles.atom), half_precision, linear[0])
        return cls(coefficients, variance, MixedGaussianLaw.from_natural(theta).rho)

    def values(self, roles: Roles) -> dict[str, Any]:
        """The value of each free term, by name."""
        values = {roles.square.name: 0.5 / (self.variance * roles.square.factor)}
        for k, role in enumerate(roles.mean):
            if role is not None:
                natural = self.coefficients[..., k] / self.variance
                values[role.name] = natural / role.factor
        if roles.atom is not None:
            intercept = self.coefficients[..., 0]
            law = MixedGaussianLaw(self.atom_share, intercept, self.variance**0.5)
            values[roles.atom.name] = law.natural()[0] / roles.atom.factor
        return values


def residual_vector(
    coefficients: Float[AnyArray, "*batch regressors"],
) -> Float[AnyArray, "*batch z"]:
    """The vector r for which r · z is the value minus its conditional mean."""
    xp = namespace(coefficients)
    one = xp.ones_like(coefficients[..., :1])
    vector: AnyArray = xp.concatenate([one, -coefficients], axis=-1)
    return vector


def with_values(model: AutoModel, values: dict[str, Any]) -> AutoModel:
    """`model.with_unchecked(values)`, at a tenth of its cost after the first call."""
    structure, slots = _slots(model)
    leaves = jax.tree.leaves(model, is_leaf=lambda leaf: leaf is None)
    for name, value in values.items():
        leaves[slots[name]] = value
    copy: AutoModel = jax.tree.unflatten(structure, leaves)
    return copy


@cached_by_structure
def _slots(model: AutoModel) -> tuple[Any, dict[str, int]]:
    """A model's structure with None as a leaf, and the leaf that holds each value."""
    markers = {term.name: float(-1 - k) for k, term in enumerate(model.terms)}
    marked = model.with_unchecked(markers)
    leaves, structure = jax.tree.flatten(marked, is_leaf=lambda leaf: leaf is None)
    return structure, {name: leaves.index(marker) for name, marker in markers.items()}
