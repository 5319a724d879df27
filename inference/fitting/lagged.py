"""The lags of a record with gaps, as covariates.

A site whose own past is missing is not scored. Its lag still shapes the values that are
drawn for it, and its neighbours' lags average over it. A mean in its place would
flatten both, so the gaps are first drawn under a rough fit.
"""

from jaxtyping import PRNGKeyArray

from mixedstate.arrays import default_key, is_traced
from mixedstate.control import is_being_staged
from mixedstate.fields import Fields, for_each_replicate
from mixedstate.inference.fitting.pseudo import PseudoLikelihood
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.sampling.records import filled_forward
from mixedstate.model import AutoModel
from mixedstate.noise import fold, key_words
from mixedstate.terms import EdgeTerm

_SWEEPS = 16
_STREAM = 0x7FFFFFFF


def as_regression(
    model: AutoModel, fields: Fields, key: PRNGKeyArray | None
) -> tuple[AutoModel, Fields]:
    """A model and its fields as the engines for fitting take them."""
    regression, scored = for_each_replicate(model, fields)
    is_coupled = any(isinstance(term, EdgeTerm) for term in model.terms)
    if not model.lags or fields.missing is None or not is_coupled:
        return regression, scored
    if is_traced((model, fields, key)) or is_being_staged():
        return regression, scored

    rough = PseudoLikelihood().fit(
        regression, scored._replace(groups=None), Settings(), key
    )
    values = {term.name: term.value for term in rough.model.terms}
    seed = fold(key_words(default_key(key)), _STREAM)
    (completed,) = filled_forward(seed, model.holding(values), fields, 1, _SWEEPS)
    return for_each_replicate(model, fields, completed)
