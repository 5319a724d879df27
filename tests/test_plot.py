import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from reference import PHI_A, texture
from scipy import stats

import mixedstate as ms
from mixedstate import plot
from mixedstate.models import motion_texture as mt
from mixedstate.plot.fields import ATOM_COLOURS


@pytest.fixture
def ax():
    return Figure().subplots()


def test_the_atom_has_its_own_colour(ax):
    plot.field(np.array([[0, 1e-9], [np.nan, -2]]), ax)
    atom_layer = ax.images[-1]
    rgba = atom_layer.to_rgba(atom_layer.get_array())
    assert rgba[0, 0, :3] == pytest.approx(to_rgb(ATOM_COLOURS[0]))
    assert rgba[..., 3].tolist() == [[1, 0], [0, 0]]


def test_the_histogram_draws_the_fitted_law(ax):
    law = ms.MixedGaussianLaw(0.3, 1.0, 2.0)
    no_couplings = [0] * 8
    model = texture((*law.natural(), *no_couplings))
    field = np.random.default_rng(0).normal(size=(20, 20)).round()
    plot.histogram(field, model, ax)

    edges = ax.patches[0].get_data().edges
    expected = 0.7 * np.diff(stats.norm(1, 2).cdf(edges)) / np.diff(edges)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), expected, rtol=3e-3)
    atom_ax = ax.figure.axes[1]
    assert atom_ax.lines[0].get_ydata() == pytest.approx([0.3])


def test_couplings_lie_in_their_directions(ax):
    stencil = plot.couplings(texture(PHI_A), ax=ax).images[0].get_array()
    assert stencil.tolist() == [[0.15, 0.3, 0.05], [0.5, None, 0.5], [0.05, 0.3, 0.15]]


def test_names_are_drawn_as_text(ax):
    names = [r"$\frac{a$", "é [b]"]
    clips = [mt.render(kind, 2, (48, 48)) for kind in ("waves", "leaves")]
    mt.Recognizer().fit(clips, names).plot_confusion(clips, names, ax)
    assert ax.images[0].get_array().tolist() == [[1, 0], [0, 1]]
    plot.traces({names[0]: np.ones((2, 5))}, ax=ax)
    ax.figure.draw_without_rendering()  # a broken formula would raise here
