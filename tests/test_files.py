import json
from pathlib import Path

import equinox as eqx
import numpy as np
import pytest
import xarray
from reference import PHI_A, published, vector

import mixedstate as ms
from mixedstate import io, models
from mixedstate.io.files import atomic
from mixedstate.models import motion_texture

DATA = Path(__file__).parent / "data"
FIELD = np.array([[0, 1.5, np.nan], [2.25, 0, 10]])
MASKED_LATTICE = ms.Lattice([(0, 1)], mask=[[True, False]])
TRANSFORMED = ms.Transformed(ms.TruncatedExponential(2), ms.Power(3))


@pytest.mark.parametrize(
    "text",
    [
        "0,1.5,\n2.25,0,10\n",
        "\ufeff0,1.5,NA\r\n2.25,0,10\r\n\r\n",
        "0.0e+00 1.5e+00 nan\n2.25 0 10\n",
        "0;1,5;\n2,25;0;10\n",
        "sep=;\n0;1.5;#N/A\n2.25;0;1e1",
        "0\t1.5\tnan\n2.25\t0\t10\n",
        '"0","1,5",""\n"2,25","0","10"\n',
        "Rain, mm\n\nday,A,B,C\nMon,0, 1.5,\nTue,2.25,0,10\n",
        ",0,1,2\n0,0,1.5,\n1,2.25,0,10\n",
        "A,B,C,,\n0,1.5,,,\n2.25,0,10,,\n",
        "date,A,B,C\n43831,0,1.5,\n43832,2.25,0,10\n,,,\n,,,\n",
    ],
)
def test_csv_as_spreadsheets_save_it(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(io.read_field(tmp_path / "a.csv"), FIELD)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1,2,5\n3,oops,4\n", "row 2, column 2: 'oops'"),
        (b"1,oops,5\n3,2,4\n", "row 1, column 2: 'oops'"),
        (b"1,2\n3\n", "row 2 has 1 cells"),
        (b"0,1,2\n5,0,7\n", "--header"),
        (b",10.5,11\n50,0,1\n", "--header"),
        (b"T,T,1.5\n0,1,0\n", "row 1, column 1: 'T'"),
        (b"1.234;5\n0;7\n", "decimal or a thousand"),
        ("1,2".encode("utf-16"), "UTF-8"),
        (b"a,b\n", "no numbers"),
        (b"day,A,B\nMon,1,2\nTue,0,3\nTotal,1,5\n", "last row, .Total."),
        (b"A,B,Sum\n1,2,3\n0,3,3\n", "last column, .Sum."),
    ],
)
def test_doubtful_csv_is_refused(content, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ms.DataError, match=f"a.csv: .*{message}"):
        io.read_field(tmp_path / "a.csv")


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".csv", ".tsv", ".nc", ".h5"])
def test_fields_round_trip(suffix, tmp_path):
    path = tmp_path / f"a{suffix}"
    io.write_field(path, FIELD)
    np.testing.assert_array_equal(io.read_field(path), FIELD)


def test_csv_labels_are_kept_and_stay_text(tmp_path):
    source = tmp_path / "in.csv"
    source.write_text("day;=A;é\nMon;1,5;\n", encoding="utf-8")
    output = tmp_path / "out.csv"
    io.write_field(output, [[1.5, 2.0]], like=source)
    assert output.read_text(encoding="utf-8") == "day;'=A;é\nMon;1,5;2,0\n"


def test_numeric_labels_are_kept_as_numbers(tmp_path):
    source = tmp_path / "in.csv"
    source.write_text(",-10.5,-10\n-33,1,\n")
    np.testing.assert_array_equal(io.read_field(source, header=True), [[1, np.nan]])
    output = tmp_path / "out.tsv"
    io.write_field(output, [[1.0, 2.0]], like=source, header=True)
    assert output.read_text() == "\t-10.5\t-10\n-33\t1.0\t2.0\n"


def test_netcdf_fill_values_are_missing(tmp_path):
    variable = (("y", "x"), FIELD)
    data = xarray.Dataset({"rain": variable, "snow": variable}, {"x": [3, 4, 5]})
    packing = {"dtype": "int16", "scale_factor": 0.25, "_FillValue": -999}
    path = tmp_path / "a.nc"
    data.to_netcdf(path, encoding={"rain": packing})
    xarray.testing.assert_equal(io.read_field(path, "rain"), data.rain)
    with pytest.raises(ms.DataError, match="name one with --variable"):
        io.read_field(path)


def test_pickled_arrays_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(ms.DataError, match=r"a\.npy"):
        io.read_field(tmp_path / "a.npy")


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
