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
    from mixedstate.families.beta import Beta
    from mixedstate.families.categorical import Bernoulli, Categorical
    from mixedstate.families.exponential import Exponential
    from mixedstate.families.gamma import Gamma
    from mixedstate.families.gaussian import Gaussian
    from mixedstate.families.log_normal import LogNormal
    from mixedstate.families.mixed import MixedState
    from mixedstate.families.mixed_gaussian import MixedGaussianLaw
    from mixedstate.families.positive_gaussian import PositiveGaussian
    from mixedstate.families.transformed import Asinh, Log, Power, Sqrt, Transform, Transformed
    from mixedstate.families.truncated_exponential import TruncatedExponential
    from mixedstate.families.vector_gaussian import VectorGaussian
    from mixedstate.graphs.graph import Graph
    from mixedstate.graphs.lattice import Lattice
    from mixedstate.model import AutoModel
    from mixedstate.noise import Noise
    from mixedstate.table import Table
    from mixedstate.terms import EdgeTerm, SiteTerm

__all__ = [
    "AbstractContinuous",
    "AbstractFamily",
    "Asinh",
    "AutoModel",
    "Bernoulli",
    "Beta",
    "Categorical",
    "ConvergenceError",
    "DataError",
    "EdgeTerm",
    "Exponential",
    "Gamma",
    "Gaussian",
    "Graph",
    "Lattice",
    "LimitError",
    "Log",
    "LogNormal",
    "MixedGaussianLaw",
    "MixedState",
    "MixedStateError",
    "ModelError",
    "Noise",
    "NotIntegrableError",
    "PositiveGaussian",
    "Power",
    "SiteTerm",
    "Sqrt",
    "Table",
    "Transform",
    "Transformed",
    "TruncatedExponential",
    "VectorGaussian",
    "default_terms",
    "inference",
    "io",
    "models",
    "plot",
    "testing",
]

__getattr__, __dir__ = _lazy.attach(__name__)
