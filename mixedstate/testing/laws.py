"""Running laws on generated examples, and reporting the smallest that breaks one."""

import random
from collections.abc import Callable, Collection, Mapping
from typing import Generic, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Data, Host, first_index
from mixedstate.errors import DataError
from mixedstate.table import Table

try:
    import hypothesis
    from hypothesis.errors import NoSuchExample
    from hypothesis.strategies import SearchStrategy
except ImportError as error:
    raise ImportError(
        "mixedstate.testing needs Hypothesis: pip install '.[testing]'"
    ) from error

Example = TypeVar("Example")

Z_LIMIT = 5.5
"""The standard errors allowed. A correct estimate exceeds them once in 25 million."""
_ROUNDING = 1e-5
"""The relative error allowed besides, since an estimate may be made in float32."""
_SHRINKS = 40
"""Statistical laws are costly, so shrinking may try only this many examples."""
_DOES_NOT_APPLY = "does not apply"


class LawViolation(AssertionError):
    """A law does not hold.

    Attributes:
        law: The law, in words.
        counterexample: The smallest example found.
    """

    def __init__(self, law: str, detail: str, counterexample: object) -> None:
        self.law = law
        self.counterexample = counterexample
        with np.printoptions(precision=4, suppress=True, threshold=60):
            shown = repr(counterexample)
        super().__init__(
            f"This law is broken: {law}.\n{detail}\nCounterexample:\n{shown}"
        )


class Broken(Exception):
    """Raised within a law, with the evidence against it."""


class NotApplicable(Exception):
    """Raised within a law that has nothing to say about an example."""


def verify(
    laws: Mapping[str, Callable[[Example], None]],
    strategy: SearchStrategy[Example] | Mapping[str, SearchStrategy[Example]],
    title: str,
    examples: int,
    seed: int,
    only: Collection[str] | None = None,
) -> Table:
    """Check each law in turn, in float64, on one strategy or each on its own.

    Returns:
        A table of the laws, and of how many examples each held on.

    Raises:
        LawViolation: For the first law that breaks, or if none applies.
    """
    names = list(laws)
    if only is not None:
        names = [name for name in names if _mentions(name, only)]
    if not names or examples < 1:
        raise DataError(
            "nothing to check: examples must be at least 1, "
            f"and the laws are {list(laws)}"
        )
    results = []
    with jax.enable_x64(True), np.errstate(all="ignore"):
        for name in names:
            own = strategy[name] if isinstance(strategy, Mapping) else strategy
            n_held = _search(name, laws[name], own, examples, seed)
            if n_held:
                results.append(f"held on {n_held} examples")
            else:
                results.append(_DOES_NOT_APPLY)
    if set(results) == {_DOES_NOT_APPLY}:
        detail = f"Nothing was checked, because none of these applies: {names}."
        raise LawViolation("a check tests at least one law", detail, None)
    return Table({"law": names, "result": results}, title)


def _mentions(name: str, words: Collection[str]) -> bool:
    return any(word in name for word in words)


class _Trials(Generic[Example]):
    """What a law has said about each example so far.

    Attributes:
        n_held: The number of distinct examples on which it held.
        evidence: For each example that broke it, by fingerprint, what was wrong.
        error: An ordinary exception from within the law, which ends the trials.
    """

    def __init__(self, law: Callable[[Example], None]) -> None:
        self.n_held = 0
        self.evidence: dict[str, str] = {}
        self.error: Exception | None = None
        self._law = law
        self._seen: set[str] = set()
        self._shrinks_left = _SHRINKS

    def breaks(self, example: Example) -> bool:
        """Whether the example breaks the law. Each is tried at most once."""
        fingerprint = _fingerprint(example)
        if fingerprint in self._seen:
            return fingerprint in self.evidence
        self._seen.add(fingerprint)
        if self.evidence:
            self._shrinks_left -= 1
        if self._shrinks_left <= 0 or self.error is not None:
            return False
        try:
            self._law(example)
        except NotApplicable:
            return False
        except Broken as broken:
            self.evidence[fingerprint] = str(broken)
            return True
        except Exception as error:
            # Hypothesis would run the example again, find it remembered, and call it
            # flaky.
            self.error = error
            return False
        self.n_held += 1
        return False


def _search(
    name: str,
    law: Callable[[Example], None],
    strategy: SearchStrategy[Example],
    examples: int,
    seed: int,
) -> int:
    """Look for a counterexample, and return how many examples the law held on."""
    trials = _Trials(law)
    settings = hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    try:
        smallest = hypothesis.find(
            strategy, trials.breaks, settings=settings, random=random.Random(seed)
        )
    except NoSuchExample:
        pass
    else:
        raise LawViolation(name, trials.evidence[_fingerprint(smallest)], smallest)
    if trials.error is not None:
        raise trials.error
    return trials.n_held


def _fingerprint(example: object) -> str:
    """A string that is equal for equal examples, which need not be hashable."""
    leaves, structure = jax.tree.flatten(example)
    contents = [np.asarray(leaf).tobytes().hex() for leaf in leaves]
    return str(structure) + "".join(contents)


def require(condition: Data, evidence: str) -> None:
    """Break the current law unless the condition holds everywhere."""
    if not np.all(condition):
        raise Broken(evidence)


def require_close(
    what: str, found: Data, expected: Data, tolerance: float = 1e-7
) -> None:
    """Break the current law unless values agree to a tolerance, relative above 1."""
    values, truth = _broadcast_floats(found, expected)
    allowed = tolerance * np.maximum(1, np.abs(truth))
    # The test of equality serves infinities, whose difference is NaN.
    agrees = (values == truth) | (np.abs(values - truth) <= allowed)
    if not agrees.all():
        at = first_index(~agrees)
        raise Broken(
            f"{_located(what, at)} is {values[at]:.8g}, but should be {truth[at]:.8g}."
        )


def require_within(what: str, found: Data, expected: Data, stderr: Data) -> None:
    """Break the current law if an estimate is too many standard errors from truth."""
    estimates, truth, errors = _broadcast_floats(found, expected, stderr)
    allowed = Z_LIMIT * errors + _ROUNDING * (1 + np.abs(truth))
    agrees = np.abs(estimates - truth) <= allowed
    if not agrees.all():
        at = first_index(~agrees)
        raise Broken(
            f"{_located(what, at)} is {estimates[at]:.6g} ± {errors[at]:.2g}, "
            f"but should be {truth[at]:.6g}."
        )


def require_mean(
    what: str, draws: Float[Host, "draws ..."], expected: Data, size: Data = 1.0
) -> None:
    """Break the current law if the mean of independent draws is too far from truth.

    `size` is how large a value may be that is too rare to have been drawn.
    """
    n_draws = len(draws)
    # By the rule of three, an event that was never seen may have probability 3/n.
    largest = np.abs(draws - np.asarray(expected)).max(0)
    unseen = 3 * np.maximum(largest, np.asarray(size)) / n_draws
    stderr = draws.std(0) / np.sqrt(n_draws) + unseen
    require_within(what, draws.mean(0), expected, stderr)


def _broadcast_floats(*arrays: Data) -> tuple[Host, ...]:
    return np.broadcast_arrays(*(np.asarray(array, float) for array in arrays))


def _located(what: str, at: tuple[int, ...]) -> str:
    if at:
        return f"{what} at {at}"
    return what
