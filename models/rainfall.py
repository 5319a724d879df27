"""Rain as a mixed-state field: exactly zero, or a positive amount."""

import mixedstate as ms


def Rainfall(graph: ms.Lattice | ms.Graph | None = None) -> ms.AutoModel:
    """Dry, or a positive Gaussian on the square root of the amount.

    Neighbours interact through being wet (`d`), through their amounts (`h`, of either sign), and
    through one's wetness and the other's amount (`e`). Fit radar with `BlockLikelihood`, and simulate
    it with `atom_share`.

    Args:
        graph: By default a lattice with 24 neighbours, on which each offset has its own couplings.
            On a `Graph` of gauges, each station and each edge has its own values.
    """
    graph = ms.Lattice.within(2.9) if graph is None else graph
    family = ms.MixedState(
        ms.Transformed(ms.PositiveGaussian(), ms.Sqrt()), atoms=(0.0,)
    )
    shared = isinstance(graph, ms.Lattice)
    terms: list[ms.SiteTerm | ms.EdgeTerm] = [
        ms.SiteTerm("a", "s", shared=shared),
        ms.SiteTerm("b", "-x^2", shared=shared),
        ms.SiteTerm("c", "x", shared=shared),
    ]
    classes = (
        [[offset] for offset in graph.offsets]
        if isinstance(graph, ms.Lattice)
        else [None]
    )
    for label, offsets in zip(graph.classes, classes):
        terms += [
            ms.EdgeTerm(f"d{label}", ("s", "s"), offsets=offsets, shared=shared),
            ms.EdgeTerm(f"h{label}", ("x", "x"), offsets=offsets, shared=shared),
            ms.EdgeTerm(
                f"e{label}",
                {("s", "x"): 1, ("x", "s"): 1},
                offsets=offsets,
                shared=shared,
            ),
        ]
    return ms.AutoModel(family, graph, terms, name="Rainfall")
