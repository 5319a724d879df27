"""Fields in text tables, as people and their programs save them."""

import numpy as np
import pandas as pd
import pytest
from media import rain

import mixedstate as ms
from mixedstate import io

FIELD = np.array([[0, 1.5, np.nan], [2.25, 0, 10]])
RAIN = rain((24, 6), gaps=0)
DAYS = pd.date_range("2001-01-01", periods=24, name="Tag")
STATIONS = ["Zürich", "Genève", "Säntis", "Bern", "-5 m", "=A"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.csv"


@pytest.mark.parametrize(
    "text",
    [
        "0,1.5,\n2.25,0,10\n",
        "\ufeff0,1.5,NA\r\n2.25,0,10\r\n\r\n",
        "0,1.5,\r2.25,0,10\r",
        "0.0e+00 1.5e+00 nan\n2.25 0 10\n",
        "0;1,5;\n2,25;0;10\n",
        "sep=;\n0;1.5;#N/A\n2.25;0;1e1",
        "0\t1.5\tnan\n2.25\t0\t10\n",
        '"0","1,5",""\n"2,25","0","10"\n',
        "Rain, mm\n\nday,A,B,C\nMon,0, 1.5,\nTue,2.25,0,10\n",
        ",0,1,2\n0,0,1.5,\n1,2.25,0,10\n",
        "A,B,C,,\n0,1.5,,,\n2.25,0,10,,\n",
        "day,A,B,C\nMon,0,1.5,\nTue,2.25,0,10\n,,,\n,,,\n",
        "A,B,C,day,note\n0,1.5,,2020-01-01,checked\n2.25,0,10,2020-01-02,\n",
        # R gives its row names no heading.
        '"A"\t"B"\t"C"\n"1"\t0\t1.5\tNA\n"2"\t2.25\t0\t10\n',
    ],
)
def test_csv_as_spreadsheets_save_it(text, path):
    path.write_bytes(text.encode())
    np.testing.assert_array_equal(io.read_field(path), FIELD)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_labels_and_encoding_come_back_as_they_went_in(encoding, path):
    table = pd.DataFrame(RAIN, DAYS, STATIONS)
    table.to_csv(path, sep=";", decimal=",", encoding=encoding, lineterminator="\r\n")
    np.testing.assert_array_equal(io.read_field(path), RAIN)

    output = path.with_name("out.csv")
    io.write_field(output, RAIN + 1, like=path)
    expected = (table + 1).to_csv(sep=";", decimal=",", lineterminator="\r\n")
    assert output.read_bytes() == expected.encode(encoding)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"A,B,C\n0,1,12 mm\n1.5,0,3 mm\n", "'12 mm' is not a number"),
        (b"1,2,5\n3,oops,4\n", "row 2, column 2: 'oops'"),
        (b"1,oops,5\n3,2,4\n", "row 1, column 2: 'oops'"),
        (b"1,2\n3\n", "row 2 has 1 cells"),
        (b"0,1,2\n5,0,7\n", "--header"),
        (b",10.5,11\n50,0,1\n", "--header"),
        (b"T,T,1.5\n0,1,0\n", "row 1, column 1: 'T'"),
        (b"1.234;5\n0;7\n", "decimal or a thousand"),
        (b"a,b\n", "no numbers"),
        (b"PK\x03\x04\x00\x00\x08\x00\x01", "not text"),
        (b"date,A,B\n43831,0,1.5\n43832,2,0\n", "'date' .* --label-columns 1"),
        (b"day,A,B\nMon,1,2\nTue,4,3\nGesamt,5,5\n", "last row, .Gesamt.*--totals"),
        (b"A,B,Somme\n1,2,3\n0,3,3\n", "last column, .Somme.*--totals"),
    ],
)
def test_doubtful_csv_is_refused(content, message, path):
    path.write_bytes(content)
    with pytest.raises(ms.DataError, match=f"a.csv: .*{message}"):
        io.read_field(path)


def test_a_column_of_latitudes_is_no_data(path):
    latitudes = pd.Index(np.linspace(52, 46.25, 24), name="Breite")
    pd.DataFrame(RAIN, latitudes, STATIONS).to_csv(path)
    np.testing.assert_array_equal(io.read_field(path), RAIN)
    assert io.read_field(path, label_columns=0).shape == (24, 7)


def test_stations_with_numbers_for_names(path):
    pd.DataFrame(RAIN, DAYS, [260, 240, 380, 310, 235, 344]).to_csv(path)
    with pytest.raises(ms.DataError, match="first row may be labels: say --header"):
        io.read_field(path)
    np.testing.assert_array_equal(io.read_field(path, header=True), RAIN)


def test_totals_are_left_out_and_brought_up_to_date(path):
    table = pd.DataFrame(RAIN, DAYS, STATIONS)
    table.assign(Summe=table.sum(axis=1).round(1)).to_csv(path)
    np.testing.assert_array_equal(io.read_field(path, totals=True), RAIN)
    assert io.read_field(path, totals=False).shape == (24, 7)

    output = path.with_name("out.csv")
    io.write_field(output, 2 * RAIN, like=path, totals=True)
    np.testing.assert_allclose(pd.read_csv(output)["Summe"], 2 * RAIN.sum(axis=1))


def test_a_long_table_in_any_order(path):
    field = rain((24, 6))
    latitudes = pd.Index(np.arange(24) / 4, name="lat")
    longitudes = pd.Index(np.arange(6) / 4, name="lon")
    long = pd.DataFrame(field.T, longitudes, latitudes).stack().dropna().rename("mm")
    long.sample(frac=1, random_state=0).to_csv(path)
    np.testing.assert_array_equal(io.read_field(path), field)

    output = path.with_name("out.csv")
    io.write_field(output, np.nan_to_num(field), like=path)
    filled = pd.read_csv(output).pivot(index="lat", columns="lon", values="mm")
    np.testing.assert_array_equal(filled, np.nan_to_num(field))


def test_numeric_labels_are_kept_as_numbers(path):
    path.write_text(",-10.5,-10\n-33,1,\n")
    np.testing.assert_array_equal(io.read_field(path, header=True), [[1, np.nan]])
    output = path.with_name("out.tsv")
    io.write_field(output, [[1.0, 2.0]], like=path, header=True)
    assert output.read_text() == "\t-10.5\t-10\n-33\t1\t2.0\n"


@pytest.mark.parametrize("code", [-9999, -999.9, -1, 9999, 1e20])
def test_an_undeclared_code_is_refused_until_it_is_declared(code, path):
    field = rain((24, 24))
    np.savetxt(path, np.nan_to_num(field, nan=code), "%g", ",")
    with pytest.raises(ms.DataError, match=r"may stand for no data.*--missing="):
        io.read_field(path)
    np.testing.assert_array_equal(io.read_field(path, missing=code), field)
    assert (io.read_field(path, missing=()) == code).sum() == np.isnan(field).sum()
