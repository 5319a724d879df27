"""Mixed-state Markov random fields: spatial values that are either exactly an atom or continuous."""

from typing import TYPE_CHECKING

from mixedstate import _lazy

if TYPE_CHECKING:
    from mixedstate import inference, io, models, plot, testing
    from mixedstate.declare import default_terms
    from mixedstate.errors import (
        ConvergenceError,
        DataError,
        LimitError,
        MixedStateError,
        ModelError,
        NotIntegrableError,
    )
    from mixedstate.families.base import AbstractContinuous, AbstractFamily
    from mixedstate.families.categorical import Bernoulli, Categorical
    from mixedstate.families.gaussian import Gaussian
    from mixedstate.families.mixed import MixedState
    from mixedstate.graphs.graph import Graph
    from mixedstate.graphs.lattice import Lattice
    from mixedstate.model import AutoModel
    from mixedstate.noise import Noise
    from mixedstate.table import Table
    from mixedstate.terms import EdgeTerm, SiteTerm

__all__ = [
    "AbstractContinuous",
    "AbstractFamily",
    "AutoModel",
    "Bernoulli",
    "Categorical",
    "ConvergenceError",
    "DataError",
    "EdgeTerm",
    "Gaussian",
    "Graph",
    "Lattice",
    "LimitError",
    "MixedState",
    "MixedStateError",
    "ModelError",
    "Noise",
    "NotIntegrableError",
    "SiteTerm",
    "Table",
    "default_terms",
    "inference",
    "io",
    "models",
    "plot",
    "testing",
]

__getattr__, __dir__ = _lazy.attach(__name__)
