"""Rain as a mixed-state field: exactly zero, or a positive amount."""

import mixedstate as ms


def Rainfall(graph: ms.Lattice | ms.Graph | None = None) -> ms.AutoModel:
    """Dry, or a positive Gaussian on the square root of the amount.

    Neighbours interact through being wet (`d`), through their amounts (`h`, of either
    sign), and through one's wetness and the other's amount (`e`). Fit radar with
    `BlockLikelihood`, and draw from the fit with its `simulate`.

    Args:
        graph: By default a lattice with 24 neighbours, on which each offset has its
            own couplings. On a `Graph` of gauges, each station and each edge has its
            own values.
    """
    if graph is None:
        graph = ms.Lattice.within(2.9)
    amount = ms.Transformed(ms.PositiveGaussian(), ms.Sqrt())
    family = ms.MixedState(amount, atoms=(0.0,))

    shared = isinstance(graph, ms.Lattice)
    terms: list[ms.SiteTerm | ms.EdgeTerm] = [
        ms.SiteTerm("a", "s", shared=shared),
        ms.SiteTerm("b", "-x^2", shared=shared),
        ms.SiteTerm("c", "x", shared=shared),
    ]
    couplings = {
        "d": {("s", "s"): 1},
        "h": {("x", "x"): 1},
        "e": {("s", "x"): 1, ("x", "s"): 1},
    }
    if isinstance(graph, ms.Lattice):
        for label, offset in zip(graph.classes, graph.offsets):
            for name, products in couplings.items():
                terms.append(ms.EdgeTerm(name + label, products, offsets=[offset]))
    else:
        for name, products in couplings.items():
            terms.append(ms.EdgeTerm(name, products, shared=False))
    return ms.AutoModel(family, graph, terms, name="Rainfall")
