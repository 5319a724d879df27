"""The verbs that act on any auto-model, and the engines behind them."""

from typing import TYPE_CHECKING

from mixedstate import _lazy

if TYPE_CHECKING:
    from mixedstate.inference.assessment import Bootstrap, bootstrap, log_score, simulation_check
    from mixedstate.inference.diagnostics import PhaseTest, diagnose, phase_test
    from mixedstate.inference.divergences import Simulation, divergence, divergence_matrix, site_divergence
    from mixedstate.inference.exact.engine import Exact
    from mixedstate.inference.fitting.fit import Stream, fit
    from mixedstate.inference.fitting.monte_carlo import BlockLikelihood, MaximumLikelihood
    from mixedstate.inference.fitting.optimise import newton
    from mixedstate.inference.fitting.pseudo import PseudoLikelihood
    from mixedstate.inference.fitting.result import Fit
    from mixedstate.inference.fitting.selection import EdgePath, select_edges
    from mixedstate.inference.guarantee import Guarantee
    from mixedstate.inference.labels.graph_cut import GraphCut
    from mixedstate.inference.labels.local import ICM, Annealing, MeanField
    from mixedstate.inference.labels.propagation import BeliefPropagation
    from mixedstate.inference.labels.verbs import marginals, mode
    from mixedstate.inference.partition import ClampedSite, ThermodynamicIntegration, log_partition
    from mixedstate.inference.results import Estimate, Marginals, Mode, Status
    from mixedstate.inference.sampling.gibbs import Gibbs
    from mixedstate.inference.sampling.impute import impute
    from mixedstate.inference.sampling.run import Trace
    from mixedstate.inference.sampling.sample import sample, trace
    from mixedstate.inference.sampling.sharded import Sharded
    from mixedstate.inference.sampling.tempering import ParallelTempering

__all__ = [
    "ICM",
    "Annealing",
    "BeliefPropagation",
    "BlockLikelihood",
    "Bootstrap",
    "ClampedSite",
    "EdgePath",
    "Estimate",
    "Exact",
    "Fit",
    "Gibbs",
    "GraphCut",
    "Guarantee",
    "Marginals",
    "MaximumLikelihood",
    "MeanField",
    "Mode",
    "ParallelTempering",
    "PhaseTest",
    "PseudoLikelihood",
    "Sharded",
    "Simulation",
    "Status",
    "Stream",
    "ThermodynamicIntegration",
    "Trace",
    "bootstrap",
    "diagnose",
    "divergence",
    "divergence_matrix",
    "fit",
    "impute",
    "log_partition",
    "log_score",
    "marginals",
    "mode",
    "newton",
    "phase_test",
    "sample",
    "select_edges",
    "simulation_check",
    "site_divergence",
    "trace",
]

__getattr__, __dir__ = _lazy.attach(__name__)
