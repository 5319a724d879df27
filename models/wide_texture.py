"""An auto-model of motion that reaches far enough to simulate real textures."""

import mixedstate as ms


def WideTexture() -> ms.AutoModel:
    """A two-sided Gaussian on the normal scores of motion, with 24 neighbours.

    With s = 1[x ≠ 0] and u the signed normal score of x, its log density is

        Σᵢ (a·s − b·u² + c·u + g·|u|)ᵢ
        + Σₖ Σᵢ (dₖ·s·s′ + hₖ·u·u′ + mₖ·|u|·|u′| + eₖ·(s·|u′| + |u|·s′)) − log Z,

    where a prime marks the neighbour at offset k. Every coupling may have either sign.
    To simulate it, fit it with `MaximumLikelihood`.
    """
    family = ms.MixedState(ms.Transformed(ms.TwoSidedGaussian(), ms.NormalScore()))
    lattice = ms.Lattice.within(2.9)
    terms: list[ms.SiteTerm | ms.EdgeTerm] = [
        ms.SiteTerm("a", "s"),
        ms.SiteTerm("b", "-x^2"),
        ms.SiteTerm("c", "x"),
        ms.SiteTerm("g", "|x|"),
    ]
    couplings = {
        "d": {("s", "s"): 1},
        "h": {("x", "x"): 1},
        "m": {("|x|", "|x|"): 1},
        "e": {("s", "|x|"): 1, ("|x|", "s"): 1},
    }
    for label, offset in zip(lattice.classes, lattice.offsets):
        for name, products in couplings.items():
            terms.append(ms.EdgeTerm(name + label, products, offsets=[offset]))
    return ms.AutoModel(family, lattice, terms, name="WideTexture")
