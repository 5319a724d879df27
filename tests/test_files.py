import json
from pathlib import Path

import equinox as eqx
import numpy as np
import pytest
from reference import PHI_A, published, vector

import mixedstate as ms
from mixedstate import io, models
from mixedstate.io.files import atomic
from mixedstate.models import motion_texture

DATA = Path(__file__).parent / "data"
MASKED_LATTICE = ms.Lattice([(0, 1)], mask=[[True, False]])
TRANSFORMED = ms.Transformed(ms.TruncatedExponential(2), ms.Power(3))


@pytest.mark.parametrize(
    "model",
    [
        published(PHI_A),
        models.Rainfall(ms.Graph.complete(3)),
        models.Potts([[[0, -np.inf], [1, 2]]], graph=MASKED_LATTICE),
        ms.AutoModel(ms.MixedState(TRANSFORMED, (0, "dry")), ms.Lattice([1])),
    ],
    ids=lambda model: model.name,
)
def test_models_round_trip_as_strict_json(model, tmp_path):
    path = tmp_path / "m.json"
    io.save(path, model, measurement={"window": 3})
    json.loads(path.read_text(), parse_constant=pytest.fail)
    assert eqx.tree_equal(io.load(path), model)
    assert io.load_measurement(path) == {"window": 3}


def test_a_reflecting_lattice_is_saved_as_one(tmp_path):
    model = ms.AutoModel(ms.Gaussian(), ms.Lattice([(0, 1)], reflect=True))
    path = tmp_path / "m.json"
    io.save(path, model)
    assert json.loads(path.read_text())["graph"]["reflect"] is True
    assert io.load(path).graph.reflect


def test_a_version_1_model_is_saved_again_byte_for_byte(tmp_path):
    original = DATA / "model-v1.json"
    model = io.load(original)
    assert not model.graph.reflect
    copy = tmp_path / "m.json"
    io.save(copy, model, measurement=io.load_measurement(original))
    assert copy.read_bytes() == original.read_bytes()


@pytest.mark.parametrize(
    "name",
    ["AutoModel", "Lattice", "DataError", "default_terms", "io", "Module", "__class__"],
)
def test_only_families_are_built_from_a_file(name, tmp_path):
    text = (DATA / "model-v1.json").read_text()
    path = tmp_path / "m.json"
    path.write_text(text.replace('"Gaussian"', f'"{name}"'))
    with pytest.raises(ms.DataError, match=f"unknown family '{name}'"):
        io.load(path)


def test_a_users_family_needs_like(tmp_path):
    class Mine(ms.Gaussian):
        pass

    model = ms.AutoModel(ms.MixedState(Mine()), ms.Lattice([1]))
    path = tmp_path / "m.json"
    io.save(path, model.with_params(dict.fromkeys(model.params, 0.5)))
    assert set(io.load(path, like=model).params.values()) == {0.5}
    with pytest.raises(ms.DataError, match="like=model"):
        io.load(path)
    with pytest.raises(ms.DataError, match="its family is"):
        io.load(path, like=published(PHI_A))


def test_a_version_1_model_opens():
    model = io.load(DATA / "model-v1.json")
    assert tuple(vector(model.params)) == PHI_A
    expected = published(PHI_A, periodic=False).energy(np.eye(3))
    assert model.energy(np.eye(3)) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["recognizer-v1.json", "recognizer-published-v1.json"])
def test_a_version_1_recognizer_opens(name):
    recognizer = motion_texture.Recognizer.load(DATA / name)
    kinds = ["steam", "leaves"]
    clips = [motion_texture.render(kind, 3, seed=5) for kind in kinds]
    assert recognizer.predict(clips).tolist() == kinds
    assert not recognizer.stabilise


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "cannot be read"),
        (lambda text: "[]", "not a mixedstate model"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "version is 99"),
        (lambda text: text.replace('"terms"', '"turns"'), "lacks 'terms'"),
        (lambda text: text.replace('"Gaussian"', '"Table"'), "unknown family"),
        (lambda text: text.replace("-0.8", "NaN"), "must be finite"),
    ],
)
def test_damaged_models_are_named(damage, message, tmp_path):
    (tmp_path / "m.json").write_text(damage((DATA / "model-v1.json").read_text()))
    with pytest.raises(ms.MixedStateError, match=f"m.json: .*{message}"):
        io.load(tmp_path / "m.json")


def test_writes_are_atomic_and_replace_only_on_request(tmp_path):
    path = tmp_path / "m.json"
    path.write_text("kept")
    with pytest.raises(ms.DataError, match="already exists"):
        io.save(path, published(PHI_A))

    def interrupted():
        with atomic(path, overwrite=True) as temporary:
            temporary.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]


def test_names_stay_text_in_tables():
    table = ms.Table({"class": ["=1+1", "<b>é</b>", "a\nb"], "value": [-1.0, 2.0, 3.0]})
    assert table.to_csv().splitlines()[1] == "'=1+1,-1.0"
    assert "&lt;b&gt;é" in table._repr_html_()
    assert len(repr(table).splitlines()) == 4
