"""Any field reads back exactly, and any bytes give a result or an error of ours."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import mixedstate as ms
from mixedstate import io
from mixedstate.models.motion_texture import Recognizer

DATA = Path(__file__).parent / "data"
DEPTH = 30 if os.environ.get("MIXEDSTATE_VERIFY") == "deep" else 1
# A table's numbers may look like labels, totals or codes. These say that they are not.
ALL_IS_DATA = {"header": False, "label_columns": 0, "totals": False, "missing": ()}


def fields(dtype=np.float64, most_axes=2):
    """Arrays of atoms, gaps and any finite numbers, of which one at least is known."""
    width = 8 * np.dtype(dtype).itemsize
    numbers = st.floats(allow_nan=False, allow_infinity=False, width=width)
    values = st.one_of(st.just(0.0), st.just(np.nan), numbers)
    shapes = array_shapes(min_dims=2, max_dims=most_axes, max_side=6)
    return arrays(dtype, shapes, elements=values, fill=st.nothing()).filter(
        lambda field: np.isfinite(field).any()
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generated")


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".nc", ".h5", ".tif", ".asc"])
@settings(max_examples=15 * DEPTH)
@given(data=st.data())
def test_any_field_reads_back_exactly(suffix, folder, data):
    dtype = data.draw(st.sampled_from([np.float32, np.float64]))
    field = data.draw(fields(dtype, most_axes=2 if suffix == ".asc" else 3))
    path = folder / f"a{suffix}"
    io.write_field(path, field, overwrite=True)
    read = np.asarray(io.read_field(path, missing=()))
    if suffix == ".tif":
        # A raster with one band has no axis for its bands.
        read = read.reshape(field.shape)
    np.testing.assert_array_equal(read, field)


@settings(max_examples=60 * DEPTH)
@given(fields(), st.sampled_from([".csv", ".tsv", ".txt"]))
def test_a_bare_table_reads_back_exactly_or_is_refused(folder, field, suffix):
    path = folder / f"a{suffix}"
    io.write_field(path, field, overwrite=True)
    np.testing.assert_array_equal(io.read_field(path, **ALL_IS_DATA), field)
    with contextlib.suppress(ms.DataError):
        np.testing.assert_array_equal(io.read_field(path), field)


@settings(max_examples=60 * DEPTH)
@given(
    field=fields(),
    punctuation=st.sampled_from([",.", ";,", "\t.", "\t,"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    gap=st.sampled_from(["", "NA", "NaN", "#N/A"]),
    name=st.sampled_from(["Säntis ", "gauge, no. ", "a;b", "-5 m ", '"x"']),
)
def test_a_labelled_table_reads_back_exactly(
    folder, field, punctuation, encoding, newline, gap, name
):
    rows, cols = field.shape
    days = pd.date_range("2001-01-01", periods=rows, name="day")
    table = pd.DataFrame(field, days, [f"{name}{k}" for k in range(cols)])
    delimiter, decimal = punctuation
    path = folder / "a.csv"
    form = {"encoding": encoding, "lineterminator": newline, "na_rep": gap}
    table.to_csv(path, sep=delimiter, decimal=decimal, **form)
    try:
        read = io.read_field(path, label_columns=1, totals=False, missing=())
    except ms.DataError as error:
        if "a decimal or a thousand" not in str(error):
            raise
    else:
        np.testing.assert_array_equal(read, field)


CELLS = st.one_of(
    st.sampled_from(["", "0", "1", "2", "1.5", "2,5", "NA", "a", "inf", "1e999", '"']),
    st.integers(-3, 2050).map(str),
    st.text(max_size=3),
)
TABLES = st.builds(
    lambda rows, mark: "\n".join(map(mark.join, rows)).encode(),
    st.integers(1, 4).flatmap(
        lambda n: st.lists(st.lists(CELLS, min_size=n, max_size=n + 1), max_size=10)
    ),
    st.sampled_from(",;\t |"),
)


@contextlib.contextmanager
def only_errors_of_ours(*causes):
    """Let our errors pass, unless one only wraps a slip such as an `IndexError`."""
    try:
        yield
    except ms.MixedStateError as error:
        if error.__cause__ is not None and not isinstance(error.__cause__, causes):
            raise


@settings(max_examples=300 * DEPTH)
@given(
    content=st.one_of(TABLES, st.binary(max_size=40)),
    header=st.sampled_from([None, True, False]),
    label_columns=st.sampled_from([None, 0, 1, 2]),
    totals=st.sampled_from([None, True, False]),
)
def test_any_table_gives_a_field_or_an_error_of_ours(folder, content, **options):
    path = folder / "fuzz.csv"
    path.write_bytes(content)
    with only_errors_of_ours():
        field = io.read_field(path, **options)
        assert field.dtype == float
        assert field.size > 0


JSON = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.sampled_from([-1, 0, 1, 2, 10**12, 10**30]),
        st.floats(),
        st.sampled_from(["", "-inf", "Gaussian", "Lattice", "Graph"]),
    ),
    lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries({"type": inner}),
    max_leaves=4,
)


def damage(data, document):
    """Replace or remove one part of a document, at any depth."""
    keys = list(document) if isinstance(document, dict) else range(len(document))
    key = data.draw(st.sampled_from(keys))
    part = document[key]
    action = data.draw(st.sampled_from(["descend"] * 3 + ["replace", "remove"]))
    if action == "descend" and isinstance(part, dict | list) and part:
        damage(data, part)
    elif action == "remove":
        del document[key]
    else:
        document[key] = data.draw(JSON)


@pytest.mark.parametrize(
    "name", ["model-v1", "model-v2", "latent-v2", "recognizer-published-v1"]
)
@settings(max_examples=80 * DEPTH)
@given(data=st.data())
def test_any_saved_file_loads_or_gives_an_error_of_ours(name, folder, data):
    document = json.loads((DATA / f"{name}.json").read_text())
    damage(data, document)
    path = folder / "fuzz.json"
    path.write_text(json.dumps(document))
    with only_errors_of_ours(Exception):
        if "recognizer" in name:
            assert len(Recognizer.load(path).classes_) > 0
            return
        io.load_measurement(path)
        io.load_target(path)
        # Whatever loads is whole enough to show, and to save again.
        model = io.load(path)
        assert repr(model)
        io.save(folder / "again.json", model, overwrite=True)
