"""Each file format and dialect must give the same table as the equivalent plain CSV file."""

import datetime as dt
import decimal
import gzip
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from bayestrees.data.reading import read_chunks
from bayestrees.data.schema import Schema
from bayestrees.errors import InputError

PLAIN_CSV = "x,g,y\n1.5,a,10\n2.5,b,20\n3.5,a,30\n"
TABLE = pd.DataFrame({"x": [1.5, 2.5, 3.5], "g": pd.Categorical(list("aba")), "y": [10, 20, 30]})


@pytest.fixture
def workbook_factory(tmp_path):
    def write_workbook(rows, modify_sheet=lambda sheet: None):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        modify_sheet(book.active)
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return write_workbook


@pytest.fixture
def parquet_factory(tmp_path):
    def write_parquet(columns, **options):
        pq.write_table(pa.table(columns), tmp_path / "t.parquet", **options)
        return tmp_path / "t.parquet"

    return write_parquet


@pytest.mark.parametrize(
    "text",
    [
        "x g y\n1.5  a 10\n 2.5  b 20 \n3.5  a 30\n",
        '"x" "g" "y"\n"1" 1.5 "a" 10\n"2" 2.5 "b" 20\n"3" 3.5 "a" 30\n',
        '"x"\t"g"\t"y"\n"1"\t1.5\t"a"\t10\n"2"\t2.5\t"b"\t20\n"3"\t3.5\t"a"\t30\n',
        "x\tg\ty\nAda\t1.5\ta\t10\nBo\t2.5\tb\t20\nCy\t3.5\ta\t30\n",
        "x\tg\ty\n1.5\ta\t10\t\n2.5\tb\t20\t\n3.5\ta\t30\t\n",
        '"x;""g"";""y"""\n"1.5;""a"";10"\n"2.5;""b"";20"\n"3.5;""a"";30"\n',
        '"x,g,y"\n"1.5,a,10"\n"2.5,b,20"\n"3.5,a,30"',
    ],
)
def test_space_delimiters_row_names_and_quoted_rows(reader, text):
    assert_frame_equal(reader(text), TABLE)


@pytest.mark.parametrize("text", ["full name\nAda King\nBo Li\n", 'name\n"King, Ada"\n"Li, Bo"\n'])
def test_single_column_is_not_split(reader, text):
    assert reader(text).shape == (2, 1)


@pytest.mark.parametrize("title", ["Sales\n", "Sales\tnorth\n"])
def test_short_title_is_not_parsed_as_header_without_row_names(reader, title):
    assert_frame_equal(reader(title + PLAIN_CSV.replace(",", "\t")), TABLE)
    assert list(reader("Sales\nland\t2020\nA\t1\nB\t2\n")) == ["land", "2020"]


def test_header_row_beyond_the_search_range(reader):
    text = "A long preamble, of many words\n" * 900 + PLAIN_CSV.replace(",", ";")
    assert_frame_equal(reader(text, header_row=901), TABLE)


def test_unquoted_decimal_comma_does_not_imply_row_names(reader):
    with pytest.raises(InputError, match="Row 2 has '5' beyond"):
        reader("n,x\n1,2,5\n2,3,5\n")


@pytest.mark.parametrize(
    "text",
    [
        "6.2,3.1,red\n5.4,2.8,blue\n7.3,3.6,red\n",
        "5.1,3.5,1.4,0.2\n4.9,3.0,1.4,0.2\n4.7,3.2,1.3,0.2\n",
        "1,2,3,red\n5,2,7,blue\n7,3,1,red\n",
        "2024-01-31,?,7\n2024-02-01,2,8\n2024-02-02,3,9\n",
        "p,x,s\ne,x,s\np,b,y\n",
    ],
)
def test_headerless_file_requires_header_row(reader, text):
    with pytest.raises(InputError, match=r"looks like data.*`header_row=0`.*`header_row=1`"):
        reader(text)
    assert len(reader(text, header_row=0, target="column_2")) == 3
    assert len(reader(text, header_row=1, rename_duplicates=True)) == 2


@pytest.mark.parametrize(
    "header", ["850,852.5,855,kind", "2020,2010,2005,land", "0,1,2,3", "7,3,y,z"]
)
def test_numeric_column_names_are_accepted(reader, header):
    assert list(reader(f"{header}\n1,5,3,red\n4,2,6,blue\n")) == header.split(",")


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip", "zst"])
def test_compressed_text(reader, tmp_path, suffix):
    path = tmp_path / f"t.csv.{suffix}"
    if suffix == "zst":
        path.write_bytes(pa.compress(PLAIN_CSV.encode(), "zstd", asbytes=True))
    else:
        TABLE.to_csv(path, index=False)
    assert_frame_equal(reader(path), TABLE)
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match="cannot be read"):
        reader(path)


def test_multi_file_and_misnamed_archives_are_rejected(reader, file_factory, tmp_path):
    with zipfile.ZipFile(tmp_path / "two.zip", "w") as archive:
        for name in ("train.csv", "test.csv"):
            archive.writestr(name, PLAIN_CSV)
    with pytest.raises(InputError, match=r"'train.csv', 'test.csv', not one"):
        reader(tmp_path / "two.zip")
    with pytest.raises(InputError, match=r"compressed file must keep its suffix"):
        reader(file_factory(gzip.compress(PLAIN_CSV.encode())))


def test_hidden_sheet_is_read_only_by_name(reader, workbook_factory):
    def hide_sheet(sheet):
        visible_sheet = sheet.parent.create_sheet("data")
        visible_sheet.append(["y"])
        visible_sheet.append([1])
        sheet.parent.active, sheet.sheet_state = visible_sheet, "hidden"

    path = workbook_factory([["y"], [100]], hide_sheet)
    assert reader(path)["y"][0] == reader(path, target="y")["y"][0] == 1
    assert reader(path, sheet="Sheet")["y"][0] == 100


def test_merged_cells_fill_rows_but_not_columns(reader, workbook_factory):
    rows = [["Sales"], ["region", "x", "y"], ["N", 1, 1], [None, 2, 2], ["S", 3, 3], [None, 4, 4]]
    path = workbook_factory(
        rows, lambda sheet: [*map(sheet.merge_cells, ["A1:C1", "A3:A4", "A5:A9", "F1:F2"])]
    )
    assert reader(path)["region"].tolist() == ["N", "N", "S", "S"]


def test_workbook_numbers_as_labels_and_ids(reader, workbook_factory):
    path = workbook_factory([["id", "code"], [1.125, 1.125], [2, 3.5]])
    table = reader(path, categories=["code"], drop=["id"])
    (chunk,) = read_chunks(path, Schema.learn(table), id_column="id")
    assert table["code"].tolist() == chunk["code"].tolist() == ["1.125", "3.5"]
    assert chunk.index.tolist() == ["1.125", "2"]


def test_durations_and_dotted_times_are_hours(reader, workbook_factory):
    path = workbook_factory([["d"], [dt.timedelta(minutes=90)], [dt.timedelta(hours=30)]])
    assert reader(path)["d"].tolist() == [1.5, 30]
    assert reader("t;y\n00.00.00;0,5\n13.30.00;1,5\n01.01.00;2\n")["t"][1] == 13.5
    assert reader("t;y\n13.01.24;0,5\n01.02.24;1,5\n")["t"][1] == pd.Timestamp("2024-02-01")


def test_parquet_types(reader, parquet_factory):
    codes = [decimal.Decimal(12345678901234567890 + n) for n in range(2)]
    columns = {
        "sentinel": pa.array([dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1)]),
        "code": pa.array(codes, pa.decimal128(38, 0)),
        "price": [decimal.Decimal("1.125"), None],
        "count": [b"12", b"13"],
        "side": [b"north", b"south"],
        "at": pa.array([5400 * 10**9 + 1, 0], pa.time64("ns")),
    }
    path = parquet_factory(columns, use_deprecated_int96_timestamps=True)
    table = reader(path, decimal="comma")
    expected = [pd.Timestamp("9999-12-31"), "12345678901234567890", 1.125, 12, "north", 1.5]
    assert table.iloc[0].tolist() == expected
    schema = Schema.learn(table)
    for new_table in (
        reader(path, schema=schema),
        pd.DataFrame(table.to_dict("list") | {"code": codes}),
    ):
        np.testing.assert_array_equal(schema.encode(new_table), schema.encode(table))


@pytest.mark.slow
def test_pandas_and_polars_parquet_extensions(reader, tmp_path):
    months = pd.period_range("2024-01", periods=2, freq="M")
    pd.DataFrame({"month": months}, pd.RangeIndex(5, 7, name="id")).to_parquet(tmp_path / "t.pq")
    # A subprocess, where pandas has not yet registered its extension types with Arrow.
    script = "import sys, bayestrees; print(bayestrees.read_table(sys.argv[1]).to_csv(index=False))"
    process = subprocess.run([sys.executable, "-c", script, tmp_path / "t.pq"], capture_output=True)
    assert process.stdout.split() == [b"month,id", b"2024-01-01,5", b"2024-02-01,6"]
    enum = pl.DataFrame({"g": pl.Series(["b", "a", None], dtype=pl.Enum(["b", "a"]))})
    enum.write_parquet(tmp_path / "t.pq")
    assert reader(tmp_path / "t.pq")["g"].tolist()[:2] == ["b", "a"]
    assert Schema.learn(enum).columns[0].levels == ("a", "b")


def test_partitioned_parquet_directory(reader, tmp_path):
    table = TABLE.assign(g=["007", "a/b", None], year=[2023, 2024, 2024])
    table.to_parquet(tmp_path / "parts", partition_cols=["year", "g"])
    (tmp_path / "parts" / "_SUCCESS").touch()
    actual = reader(tmp_path / "parts").sort_values("x", ignore_index=True)
    assert_frame_equal(actual[table.columns], table.astype({"g": "category"}))
    TABLE[["x"]].to_parquet(tmp_path / "parts" / "z.parquet")
    with pytest.raises(InputError, match=r"z.parquet does not have the columns"):
        reader(tmp_path / "parts")


def build_csv(cells):
    return "a,b\n" + "".join(f"{cell},x\n" for cell in cells)


@pytest.mark.parametrize(
    "cells",
    [
        [f"QX {40000 + n}" if n % 4 == 3 else 40000 + n for n in range(20)],
        [f"C{n}" if n % 50 == 7 else n for n in range(536000, 537500)],
        ["0", "1", "2", "0", "3+"] * 2,
        [*range(1, 10), *range(1, 10), "<1", "10 or more"],
    ],
)
def test_codes_and_ranges_make_integer_column_categorical(reader, notes, cells):
    assert reader(build_csv(cells))["a"].tolist() == list(map(str, cells))
    assert "Column 'a'" in notes[0]


@pytest.mark.parametrize("typos", [["1O"], ["1O", "2o", "3l"], ["<5", "<5"], ["O5"] * 4])
def test_typos_among_numbers_are_errors(reader, typos):
    with pytest.raises(InputError, match=f"row 42: '{typos[0]}' is not a number"):
        reader(build_csv([*range(40), *typos]))


@pytest.mark.parametrize(
    ("sentinel", "value_range", "is_reported"),
    [(-200, (10, 20), True), (-99, (0, 2000), True), (9999, (-5, 80), True), (100, (0, 99), False)],
)
def test_possible_missing_value_sentinel_is_reported(
    reader, notes, sentinel, value_range, is_reported
):
    reader(build_csv([*np.linspace(*value_range, 21), sentinel, sentinel, sentinel]))
    assert any(f"`missing=['{sentinel}']`" in note for note in notes) == is_reported


@pytest.mark.parametrize("format_code", [int, "s{}".format])
def test_thousands_of_levels_are_all_kept(reader, format_code):
    codes = [*range(2972), *np.random.default_rng(0).integers(0, 2972, 5000)]
    table = reader(build_csv(map(format_code, codes)), categories=["a"] * (format_code is int))
    assert len(Schema.learn(table).columns[0].levels) == 2972
