"""Running laws over generated examples, and reporting the smallest one that breaks a law."""

import contextlib
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from mixedstate.arrays import Host, Numeric, first_index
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
"""Standard errors allowed to a statistical law: a correct one fails about once in 25 million comparisons."""
_SHRINKS = 40


class LawViolation(AssertionError):
    """A law does not hold.

    Attributes:
        law: The law, in words.
        counterexample: The smallest example found.
    """

    def __init__(self, law: str, detail: str, counterexample: object) -> None:
        self.law, self.counterexample = law, counterexample
        with np.printoptions(precision=4, suppress=True, threshold=60):
            super().__init__(
                f"This law is broken: {law}.\n{detail}\nCounterexample:\n{counterexample!r}"
            )


class Broken(Exception):
    """Raised within a law, with the evidence against it."""


class NotApplicable(Exception):
    """Raised within a law that has nothing to say about an example."""


def verify(
    laws: Mapping[str, Callable[[Example], None]],
    strategy: SearchStrategy[Example],
    title: str,
    examples: int,
    seed: int,
    only: Collection[str] | None = None,
) -> Table:
    """Check each law in turn, in float64, and raise `LawViolation` for the first that breaks."""
    chosen = {
        name: law
        for name, law in laws.items()
        if only is None or any(word in name for word in only)
    }
    if not chosen or examples < 1:
        raise DataError(
            f"nothing to check: examples must be at least 1, and the laws are {list(laws)}"
        )
    with jax.enable_x64(True), np.errstate(all="ignore"):
        counts = [
            _search(name, law, strategy, examples, seed) for name, law in chosen.items()
        ]
    results = [
        f"held on {count} examples" if count else "does not apply" for count in counts
    ]
    return Table({"law": list(chosen), "result": results}, title)


def _search(
    name: str,
    law: Callable[[Example], None],
    strategy: SearchStrategy[Example],
    examples: int,
    seed: int,
) -> int:
    evidence: dict[str, str | None] = {}
    applied, spare = 0, _SHRINKS

    def breaks(example: Example) -> bool:
        nonlocal applied, spare
        key = _fingerprint(example)
        if key not in evidence:
            # Statistical laws are costly, so shrinking gets a budget.
            spare -= any(evidence.values())
            evidence[key] = None
            try:
                if spare > 0:
                    with contextlib.suppress(NotApplicable):
                        law(example)
                        applied += 1
            except Broken as broken:
                evidence[key] = str(broken)
        return evidence[key] is not None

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
            strategy, breaks, settings=settings, random=random.Random(seed)
        )
    except NoSuchExample:
        return applied
    raise LawViolation(name, str(evidence[_fingerprint(smallest)]), smallest)


def _fingerprint(example: Any) -> str:
    leaves, structure = jax.tree.flatten(example)
    return str(structure) + "".join(np.asarray(leaf).tobytes().hex() for leaf in leaves)


def require(condition: Numeric, evidence: str) -> None:
    """Break the current law unless the condition holds everywhere."""
    if not np.all(condition):
        raise Broken(evidence)


def require_close(
    what: str, found: Numeric, expected: Numeric, tolerance: Numeric = 1e-7
) -> None:
    """Break the current law unless values agree to a tolerance, relative for those above 1."""
    found, expected = np.broadcast_arrays(
        np.asarray(found, float), np.asarray(expected, float)
    )
    if not (
        good := (found == expected)
        | (np.abs(found - expected) <= tolerance * np.maximum(1, np.abs(expected)))
    ).all():
        at = first_index(~good)
        raise Broken(
            f"{what}{f' at {at}' if at else ''} is {found[at]:.8g}, but should be {expected[at]:.8g}."
        )


def require_within(
    what: str, found: Numeric, expected: Numeric, stderr: Numeric
) -> None:
    """Break the current law if an estimate is too many standard errors from the truth."""
    found, expected, stderr = np.broadcast_arrays(
        *(np.asarray(a, float) for a in (found, expected, stderr))
    )
    if not (
        good := np.abs(found - expected)
        <= Z_LIMIT * stderr + 1e-5 * (1 + np.abs(expected))
    ).all():
        at = first_index(~good)
        estimate = f"{found[at]:.6g} ± {stderr[at]:.2g}"
        raise Broken(
            f"{what}{f' at {at}' if at else ''} is {estimate}, but should be {expected[at]:.6g}."
        )


def require_mean(what: str, draws: Host, expected: Numeric) -> None:
    """The same for the mean of independent draws. The error allows for events too rare to have been seen."""
    unseen = 3 * np.maximum(np.abs(draws - expected).max(0), 1) / len(draws)
    require_within(
        what, draws.mean(0), expected, draws.std(0) / np.sqrt(len(draws)) + unseen
    )
