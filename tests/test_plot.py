import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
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


def test_a_map_colours_each_area_by_its_own_value(ax):
    boxes = [shapely.box(i, 0, i + 1, 1) for i in range(3)]
    areas = geopandas.GeoSeries(boxes, list("abc"))
    plot.field(pd.Series([5.0, 0.0, np.nan], list("cab")), ax, where=areas)
    values, atoms = ax.collections
    assert [path.vertices[:, 0].min() for path in values.get_paths()] == [2, 0, 1]
    assert values.get_array().tolist() == [5, 0, None]
    assert atoms.get_array().tolist() == [None, 0, None]
    with pytest.raises(ms.DataError, match="for each of the 2 sites"):
        plot.field([1.0, 2.0], ax, where=boxes)


def test_a_graphs_couplings_join_their_sites(ax):
    graph = ms.Graph.from_edges([("a", "$b"), ("$b", "c$")])
    term = ms.EdgeTerm("d", ("s", "s"), [0.5, -0.2], shared=False)
    model = ms.AutoModel(ms.MixedState(ms.Gaussian()), graph, [term])
    places = pd.DataFrame([[4, 4], [0, 0], [1, 3]], ["c$", "a", "$b"])
    lines = plot.couplings(model, ax=ax, where=places).collections[-1]
    drawn = dict(zip(lines.get_array(), [s.tolist() for s in lines.get_segments()]))
    assert drawn == {0.5: [[0, 0], [1, 3]], -0.2: [[1, 3], [4, 4]]}
    ax.figure.draw_without_rendering()


def test_residuals_are_drawn_as_normal_scores():
    scores = np.random.default_rng(0).normal(size=(4, 5, 6))
    left, right = plot.residuals(stats.norm.cdf(scores), Figure().subplots(1, 2))
    drawn = left.lines[0].get_ydata()
    assert [drawn[0], drawn[-1]] == pytest.approx([scores.min(), scores.max()])
    np.testing.assert_allclose(right.images[0].get_array(), scores.sum(0) / 2)
