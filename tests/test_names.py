"""Sites keep their names, and labelled data is matched by them."""

import libpysal
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import small_binary
import xarray as xr
from scipy import sparse

import mixedstate as ms
from mixedstate import inference, io

IDS = ["Ala", "Bra", "Cles", "Denno"]
SHUFFLED = ["Cles", "Ala", "Denno", "Bra"]
GRAPH = small_binary.GRAPH.named(IDS)
HEIGHT = pd.Series([-1.0, 0.5, 0.0, 2.0], IDS)


def model_of(graph, height):
    terms = [
        ms.SiteTerm("a", "x"),
        ms.SiteTerm("height", "x", weight=height),
        ms.EdgeTerm("d", ("x", "x")),
    ]
    return ms.AutoModel(ms.Bernoulli(), graph, terms)


@pytest.fixture(scope="module")
def data():
    alpha = np.tile(HEIGHT.to_numpy() - 1, (300, 1))
    x = small_binary.draw(np.random.default_rng(0), alpha, 0.8)
    return pd.DataFrame(x, pd.date_range("2000", periods=300), IDS)


@pytest.fixture(scope="module")
def plain(data):
    return inference.fit(
        model_of(small_binary.GRAPH, HEIGHT.to_numpy()), data.to_numpy()
    )


NEIGHBOURS = {"b": ["a", "c"], "c": ["b"], "a": ["b"]}
SOURCES = {
    "W": lambda: ms.Graph(libpysal.weights.W(NEIGHBOURS, id_order=list("bca"))),
    "libpysal Graph": lambda: ms.Graph(libpysal.graph.Graph.from_dicts(NEIGHBOURS)),
    "networkx": lambda: ms.Graph(nx.Graph(NEIGHBOURS)),
    "matrix": lambda: ms.Graph(
        nx.to_pandas_adjacency(nx.Graph(NEIGHBOURS))[list("acb")]
    ),
    "edge table": lambda: ms.Graph.from_edges(
        pd.DataFrame({"i": list("cb"), "j": list("ba")})
    ),
    "ids": lambda: ms.Graph.from_edges([("a", "b"), ("c", "b")], ids=list("cab")),
    "places": lambda: ms.Graph.from_coordinates(
        pd.DataFrame({"x": [5, 0, 2]}, list("cab")), 1
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_graph_keeps_the_names_of_its_source(source):
    graph = SOURCES[source]()
    assert sorted(map(sorted, graph.named_pairs)) == [["a", "b"], ["b", "c"]]


def test_weights_are_matched_to_edges_by_name():
    weighted = nx.Graph()
    weighted.add_weighted_edges_from([("c", "b", 5.0), ("a", "b", 2.0)])
    graph = ms.Graph.from_edges([("a", "b"), ("b", "c")])
    assert graph.edge_values(weighted).tolist() == [2, 5]


FORMS = {
    "shuffled columns": lambda x: x[SHUFFLED],
    "sites in rows": lambda x: x[SHUFFLED].T,
    "xarray": lambda x: xr.DataArray(x[SHUFFLED], dims=("day", "site")).T,
    "nullable": lambda x: x[SHUFFLED].astype("Int64"),
    "unnamed": lambda x: pd.DataFrame(x.to_numpy()),
    "sparse": lambda x: sparse.csr_array(x.to_numpy()),
    "old sparse": lambda x: sparse.csc_matrix(x.to_numpy()),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_and_covariates_in_any_order_give_one_fit(form, data, plain):
    fitted = inference.fit(model_of(GRAPH, HEIGHT[::-1]), FORMS[form](data))
    assert fitted.params == pytest.approx(plain.params, rel=1e-5)


def test_a_graph_with_no_names_takes_those_of_a_covariate(data, plain):
    fitted = inference.fit(model_of(small_binary.GRAPH, HEIGHT), data[SHUFFLED])
    assert fitted.params == pytest.approx(plain.params, rel=1e-5)


def test_masks_values_and_ids_of_another_type_are_matched(data):
    codes = ms.AutoModel(ms.Bernoulli(), GRAPH.named(["7", "3", "5", "1"]))
    values = codes.replace(terms=[ms.SiteTerm("a", "x", shared=False)])
    values = values.with_params(a=pd.Series([1.0, 3.0, 5.0, 7.0], [1, 3, 5, 7]))
    assert values.params["a"].tolist() == [7, 3, 5, 1]

    model = ms.AutoModel(ms.Bernoulli(), GRAPH)
    by_name = inference.fit(
        model, data, mask=pd.Series([False, True, True, True], SHUFFLED)
    )
    by_position = inference.fit(model, data, mask=[True, True, False, True])
    assert by_name.params == by_position.params


def test_names_that_differ_are_refused(data):
    model = model_of(GRAPH, HEIGHT)
    with pytest.raises(ms.DataError, match="lacks 'Bra', and it also has 'Brez'"):
        inference.fit(model, data.rename(columns={"Bra": "Brez"}))
    with pytest.raises(ms.DataError, match="'Ala' more than once"):
        inference.fit(model, data.rename(columns={"Bra": "Ala"}))
    with pytest.raises(ms.DataError, match=r"weight of term 'height'.*lacks 'Ala'"):
        model_of(GRAPH, HEIGHT.rename({"Ala": "Arco"}))
    unnamed = ms.AutoModel(ms.Bernoulli(), small_binary.GRAPH)
    with pytest.raises(ms.DataError, match="in a shuffled order"):
        inference.fit(unnamed, pd.Series([0, 1, 1, 0], [2, 0, 3, 1]))
    with pytest.raises(ms.DataError, match=r"2\.0 at site 'Cles' of replicate 0"):
        inference.fit(model, data[SHUFFLED].assign(Cles=2.0))


def test_replicates_must_be_those_of_the_covariates_even_after_saving(data, tmp_path):
    table = pd.DataFrame({"t": np.arange(300.0)}, data.index)
    terms = ms.covariate_terms(table, "x", GRAPH, per="replicate")
    io.save(tmp_path / "m.json", ms.AutoModel(ms.Bernoulli(), GRAPH, terms))
    model = io.load(tmp_path / "m.json").with_params({"x:t": 0.0})
    assert model.graph.ids == tuple(IDS)
    assert inference.log_score(model, data[SHUFFLED]).value == pytest.approx(-np.log(2))
    with pytest.raises(ms.DataError, match="in another order"):
        inference.log_score(model, data[::-1])
    with pytest.raises(ms.DataError, match="with_covariates"):
        inference.log_score(model, data.shift(300, freq="D"))


def test_results_come_back_in_the_order_of_the_data(key, data, plain):
    model = model_of(GRAPH, HEIGHT).with_params(plain.params)
    x = data[:20].copy()
    in_order = inference.residuals(key, model, x)
    pd.testing.assert_frame_equal(
        inference.residuals(key, model, x[SHUFFLED].T), in_order[SHUFFLED].T
    )
    x.loc[x.index[0], "Ala"] = np.nan
    (filled,) = inference.impute(key, model, x[SHUFFLED], sweeps=2)
    assert np.argwhere(filled != x[SHUFFLED].to_numpy()).tolist() == [[0, 1]]


def test_a_gauge_that_never_rains_is_named_and_gets_no_edges():
    rng = np.random.default_rng(0)
    common = rng.normal(size=(400, 1))
    wet = (
        np.column_stack([common + rng.normal(size=(400, 2)), rng.normal(size=400)]) > 0
    )
    rain = pd.DataFrame(wet * rng.exponential(size=(400, 3)), columns=IDS[:3])
    rain["Denno"] = 0.0
    family = ms.MixedState(ms.Exponential())
    terms = [
        ms.SiteTerm("a", "s", shared=False),
        ms.SiteTerm("rate", "-x", shared=False),
        ms.EdgeTerm("d", ("s", "s"), shared=False),
    ]
    path = inference.select_edges(
        ms.AutoModel(family, ms.Graph.complete(SHUFFLED), terms), rain
    )
    assert path.named_edges == [("Ala", "Bra")]
    assert "undetermined sites: 'Denno'" in repr(path)
    assert path.fit.by_edge().columns["edge"] == [("Ala", "Bra")]
    rate = path.fit.by_site().to_dataframe().loc["Cles", "rate"]
    assert rate == pytest.approx(1 / rain.Cles[rain.Cles > 0].mean(), rel=1e-3)


def test_a_numbered_graph_takes_the_names_of_its_covariate(data, plain):
    numbered = small_binary.GRAPH.named(range(4))
    fitted = inference.fit(model_of(numbered, HEIGHT), data[SHUFFLED])
    assert fitted.params == pytest.approx(plain.params)


@pytest.mark.parametrize("option", ["mask", "weights"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_mask_must_have_the_labels_of_the_data(data, option, axis):
    model = model_of(small_binary.GRAPH, HEIGHT.to_numpy())
    backwards = (data >= 0).sort_index(axis=axis, ascending=False)
    with pytest.raises(ms.DataError, match="another order"):
        inference.fit(model, data, **{option: backwards})


def test_dimensions_on_a_lattice_must_agree_with_the_covariates(tmp_path):
    height = xr.DataArray(np.arange(16.0).reshape(4, 4), dims=("y", "x"))
    model = model_of(ms.Lattice([(0, 1)]), height).with_params(a=0, height=0, d=0)
    io.save(tmp_path / "model.json", model)
    for own in (model, io.load(tmp_path / "model.json")):
        assert own.energy(height > 5) == 0
        with pytest.raises(ms.DataError, match="Transpose"):
            own.energy((height > 5).T)


def test_a_table_of_predictions_has_the_labels_of_the_data(data, plain):
    table = inference.predict(plain.model.on(GRAPH), data[SHUFFLED]).to_table()
    assert list(table.rows())[1]["site"] == (data.index[0], SHUFFLED[1])
