"""The verbs that act on any auto-model, and the engines behind them."""

from typing import TYPE_CHECKING

from mixedstate import _lazy

if TYPE_CHECKING:
    from mixedstate.inference.fitting.fit import Stream, fit
    from mixedstate.inference.fitting.optimise import newton
    from mixedstate.inference.fitting.pseudo import PseudoLikelihood
    from mixedstate.inference.fitting.result import Fit, Status
    from mixedstate.inference.guarantee import Guarantee
    from mixedstate.inference.sampling.gibbs import Gibbs
    from mixedstate.inference.sampling.run import Trace
    from mixedstate.inference.sampling.sample import sample, trace

__all__ = [
    "Fit",
    "Gibbs",
    "Guarantee",
    "PseudoLikelihood",
    "Status",
    "Stream",
    "Trace",
    "fit",
    "newton",
    "sample",
    "trace",
]

__getattr__, __dir__ = _lazy.attach(__name__)
