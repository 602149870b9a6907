import csv
import datetime as dt
import io
from unittest import mock

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

from bayestrees.data import delimited, limits, sources
from bayestrees.data.options import ReadOptions
from bayestrees.data.reading import read_raw_table, read_table
from bayestrees.data.schema import Schema
from bayestrees.errors import InputError

CLEAN_CSV = """\
size,colour,day,count
1.5,red,2024-01-31,1000
,blue,2024-02-01,20
2.125,red,,3
4.25,red,2024-03-02,4
"""
EXPECTED = pd.DataFrame(
    {
        "size": [1.5, np.nan, 2.125, 4.25],
        "colour": pd.Categorical(["red", "blue", "red", "red"]),
        "day": np.array(["2024-01-31", "2024-02-01", "NaT", "2024-03-02"], "datetime64[ms]"),
        "count": [1000, 20, 3, 4],
    }
)
DECIMAL_COMMA_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")


def replace_dates(*dates):
    text = CLEAN_CSV
    for old, new in zip(["2024-01-31", "2024-02-01", "2024-03-02"], dates, strict=True):
        text = text.replace(old, new)
    return text


CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "pipes": CLEAN_CSV.replace(",", "|"),
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "decimal commas": DECIMAL_COMMA_CSV,
    "thousands points": DECIMAL_COMMA_CSV.replace("1000", "1.000"),
    "thousands commas": CLEAN_CSV.replace("1000", '"1,000"'),
    "byte-order mark": "\ufeff" + CLEAN_CSV.replace("size", '"size"'),
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "no final newline": CLEAN_CSV.strip(),
    "title": "Deployments\n\n" + CLEAN_CSV,
    "padded title": "Deployments,,,\n,,,\n" + CLEAN_CSV,
    "titles with commas": "Sales, north\nMade: today, by me, again\n" + DECIMAL_COMMA_CSV,
    "title of three cells": "Sales,north,final\n" + CLEAN_CSV,
    "sep line": "sep=;\n" + DECIMAL_COMMA_CSV,
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,,\n  \n"),
    "spaces": CLEAN_CSV.replace(",", " ,\u00a0"),
    "spaces around quotes": CLEAN_CSV.replace(",red", ', "red"'),
    "trailing delimiter": CLEAN_CSV.replace("\n", ",\n"),
    "margin": "".join(f",{line}\n" for line in CLEAN_CSV.splitlines()),
    "case": CLEAN_CSV.replace("red", "RED", 1),
    "missing-value tokens": CLEAN_CSV.replace("\n,", "\nN/A,").replace(",,", ",-,"),
    "error cells": CLEAN_CSV.replace("\n,", "\n#DIV/0!,"),
    "units": CLEAN_CSV.replace("count\n", "count\nm,,date,pieces\n"),
    "units in brackets": CLEAN_CSV.replace("count\n", "count\n(m),(name),,\n"),
    "dashes for units": CLEAN_CSV.replace("count\n", "count\n-,,,-\n"),
    "totals": CLEAN_CSV + "Total,,,1027\n",
    "day first": replace_dates("31/01/2024", "1/2/2024", "02/03/24"),
    "month first": replace_dates("01/31/2024", "2/1/2024", "03/02/2024 12:00 AM"),
    "dotted dates": replace_dates("31.01.2024", "01.02.2024", "02.03.2024"),
    "named months": replace_dates("31 Jan 2024", '"February 1, 2024"', "02-MAR-24"),
    "time zones": replace_dates("2024-01-31T00:00:00Z", "2024-02-01 01:00+01:00", "2024/3/2"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_table(reader, variant):
    assert_frame_equal(reader(CSV_VARIANTS[variant]), EXPECTED)


def test_clean_file_emits_no_note(reader, notes):
    reader(CLEAN_CSV)
    assert notes == []


def test_notes_are_warnings_by_default(file_factory):
    with pytest.warns(UserWarning, match="Row 3 is the header"):
        read_table(file_factory(CSV_VARIANTS["title"]))


def test_parquet_with_unnamed_index(reader, tmp_path):
    EXPECTED.set_axis([5, 3, 9, 4]).to_parquet(tmp_path / "t.parquet")
    assert_frame_equal(reader(tmp_path / "t.parquet"), EXPECTED)


def test_excel_with_a_cover_sheet_and_a_title(reader, tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"Read me": ["first"]}).to_excel(book, sheet_name="Cover", index=False)
        EXPECTED.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
        book.sheets["Data"]["A1"] = "Deployments"
    assert_frame_equal(reader(tmp_path / "t.xlsx", target="count"), EXPECTED)
    assert_frame_equal(reader(tmp_path / "t.xlsx", sheet="data"), EXPECTED)
    with pytest.raises(InputError, match="`sheet` must be one of 'Cover', 'Data'; got 'x'"):
        reader(tmp_path / "t.xlsx", sheet="x")


def test_excel_float_ignores_decimal_option(reader, tmp_path):
    book = openpyxl.Workbook()
    for row in (["a", "b"], [1.234, "0,5"], [2.345, "1.234"]):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    table = reader(tmp_path / "t.xlsx", decimal="comma")
    assert table.to_dict("list") == {"a": [1.234, 2.345], "b": [0.5, 1234]}


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("$1,234.50", 1234.5),
        ("-12 \u20ac", -12),
        ("(3.5)", -3.5),
        ("\u22122", -2),
        ("45%", 0.45),
        ("1 234 567", 1234567),
        ("1'234.5", 1234.5),
        ("12,34,567", 1234567),
        ("+1E-2", 0.01),
        (".5", 0.5),
    ],
)
def test_number_formats(reader, cell, expected):
    assert_allclose(reader(f"a\tb\n{cell}\tx\n7\ty\n")["a"], [expected, 7])


INTEGER_CSV = "a,b\n" + "".join(f"{n},x\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        (
            INTEGER_CSV + "oops,x",
            "'a', row 11: 'oops'.*`missing=.'oops'",
            {"missing": ["OOPS"]},
            None,
        ),
        (INTEGER_CSV + "9+,x", "`categories=.'a'.`", {"categories": ["A"]}, "9+"),
        ("T\n\n" + INTEGER_CSV + "oops,x", "'a', row 13", {"missing": ["oops"]}, None),
        ("a;b\n1,234;x", "'a', row 2: '1,234'.*`decimal=", {"decimal": "comma"}, 1.234),
        ("a;b\n1.234;x", "'a', row 2: '1.234'.*`decimal=", {"decimal": "comma"}, 1234),
        ("a;b\n1.5;x\n2,5;x", "'1.5' in row 2 and '2,5' in row 3", {"decimal": "point"}, 2.5),
        (
            "a,b\n01/01/2024,x\n01/02/2024,x",
            "'a', row 3: '01/02/2024'.*`date_order=",
            {"date_order": "dmy"},
            dt.datetime(2024, 2, 1),
        ),
        ("a,a,a_2\n1,2,3", "1 and 2 are both 'a'.*`rename_d", {"rename_duplicates": True}, 1),
        ("a,b\né,x".encode("cp1252"), "Row 2 .*`encoding", {"encoding": "cp1252"}, "é"),
        ("a,b\né,x".encode("utf-16"), "Row 1 .*`encoding", {"encoding": "utf-16"}, "é"),
        (
            ("a,b\n" + "e,x\n" * 200 + "é,x").encode("cp1252"),
            "Row 202 .*`encoding",
            {"encoding": "cp1252"},
            "é",
        ),
    ],
)
def test_ambiguity_error_names_location_and_option(reader, text, message, options, expected):
    with pytest.raises(InputError, match=message):
        reader(text)
    value = reader(text, **options)["a"].iloc[-1]
    assert pd.isna(value) if expected is None else value == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "empty"),
        ("a,b\n", {}, "header but no rows"),
        (CLEAN_CSV, {"target": "y"}, "no column 'y'. Its columns are 'size', 'colour'"),
        (CLEAN_CSV, {"drop": ["y"]}, "no column 'y'"),
        (CLEAN_CSV, {"drop": ["size"], "target": "Size"}, "cannot be dropped"),
        (CLEAN_CSV, {"encoding": "nonsense"}, "`encoding` must be a text codec; got 'nonsense'"),
        (CLEAN_CSV, {"encoding": "utf-32"}, "as utf-32 text"),
        (CLEAN_CSV, {"header_row": 9}, "Row 9"),
        (INTEGER_CSV + "1,x,y\n", {}, "Row 11 has 'y' beyond"),
        (INTEGER_CSV + '1,"x\n2,x\n', {}, "Row 11 .*unclosed quote"),
        (INTEGER_CSV + "9:30,x", {}, "row 11: '9:30' is not a number"),
        ("a\n9:30\n9:45\n10:00\nlate", {}, "row 5: 'late' is not a number"),
        (INTEGER_CSV.replace("0,x", "oops,y"), {}, "row 2: 'oops' is not a number"),
        (INTEGER_CSV + "-inf,x", {}, "'a', row 11 is infinite"),
        (INTEGER_CSV + "1e999,x", {}, "'a', row 11 is infinite"),
        ("a\n2024-01-01\n2024-02-30", {}, "row 3: '2024-02-30' is not a date"),
        ("a\n13/01/2024\n01/13/2024", {}, "mixes two date formats"),
        ("a\n01/13/2024", {"date_order": "dmy"}, "not a date in dmy order"),
        ("a\n" + "\n".join(f"{n} kg" for n in range(40)), {}, "'0 kg' is not a number"),
        ("a\n" + "\n".join(f"{n}.5\nlow\nlow" for n in range(20)), {}, "'low' is not a number"),
    ],
)
def test_invalid_files_are_rejected(reader, text, options, message):
    with pytest.raises(InputError, match=message):
        reader(text, **options)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_content_that_mismatches_suffix_is_rejected(reader, file_factory, name):
    with pytest.raises(InputError, match=f"{name} cannot be read as"):
        reader(file_factory(CLEAN_CSV, name))


def test_size_limits_abort_reading(reader, file_factory, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 1000)
    with pytest.raises(InputError, match="limit of 1,000 rows"):
        reader("a\n" + "1\n" * 200_000 + '"never reached')
    monkeypatch.setattr(sources, "MAX_WORKBOOK_BYTES", 10)
    with pytest.raises(InputError, match=r"limit of .* for a workbook"):
        reader(file_factory(CLEAN_CSV, "t.xlsx"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CSV_VARIANTS["totals"], "Row 6 is skipped"),
        (CSV_VARIANTS["dashes for units"], "Row 2 is skipped as a row of units"),
        ("a\n09:30\n17:00", "'a' has times of day"),
        (CLEAN_CSV + ",,,\n", "1 row(s), first row 6, are empty"),
        (CLEAN_CSV + "1.5,red\n", "first row 6, end before the last column"),
        (CSV_VARIANTS["margin"], "Column 1 has no name"),
        (CSV_VARIANTS["case"], "'red', 'RED' are read as one label"),
        ('a,b\n1,"\n2,x\n3,"\n', "join 2 line(s)"),
        ("a\n007\n12", "such as '007'. If it is numeric, pass `numbers=['a']`"),
        ("a\n1\n2\nrefused", "read as labels, since it has values such as 'refused'"),
        ("a\n" + "\n".join(f"id-{n}" for n in range(40)), "identifier or free text"),
        ("a\n" + "\n".join(map(str, range(40))), "'a' looks like an identifier"),
        ("user_id\n5\n2\n9", "'user_id' looks like an identifier"),
    ],
)
def test_skipped_or_changed_content_is_reported(reader, notes, text, expected):
    reader(text)
    assert any(expected in note for note in notes), notes


def test_labels_that_resemble_missing_tokens_or_numbers(reader):
    text = "a,b,c\nNone,007,NA\nbig,12,na\n?,007,\n"
    table = reader(text, categories=["c"]).astype("str").fillna("<missing>")
    assert table.to_dict("list") == {
        "a": ["None", "big", "<missing>"],
        "b": ["007", "12", "007"],
        "c": ["NA", "na", "<missing>"],
    }
    assert reader(text, numbers=["b"])["b"].tolist() == [7, 12, 7]


@pytest.mark.parametrize(
    ("first_row", "options"),
    [
        ("-,x", {}),
        ("-,y", {}),
        ("NA,", {}),
        ("lost,", {"missing": ["lost"]}),
        ("-,", {"header_row": 1}),
    ],
)
def test_first_row_with_missing_values_is_not_a_units_row(reader, first_row, options):
    assert len(reader(INTEGER_CSV.replace("0,x", first_row), **options)) == 9


def test_times_of_day_are_hours_in_any_format(reader, tmp_path):
    times = pd.DataFrame({"a": [dt.time(0, 15), dt.time(12, 30), dt.time(17, 0, 36), None], "b": 1})
    times.to_parquet(tmp_path / "t.parquet")
    book = openpyxl.Workbook()
    for row in [["a", "b"], *times.to_numpy().tolist()]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    twelve_hour_csv = "a,b\n12:15 AM,1\n12:30pm,1\n5:00:36 p.m.,1\n-,1\n"
    hours = [0.25, 12.5, 17.01, np.nan]
    for source in (
        times.to_csv(index=False),
        twelve_hour_csv,
        tmp_path / "t.parquet",
        tmp_path / "t.xlsx",
    ):
        assert_allclose(reader(source)["a"], hours)
    assert_allclose(Schema.learn(times).encode(times)[:, 0], hours)
    assert reader("a\n19:30\n45:10\n21:02\n22:40")["a"].dtype == "category"


def test_numeric_missing_token_matches_by_value(reader, tmp_path):
    pd.DataFrame({"a": [-999, 1]}).to_parquet(tmp_path / "t.parquet")
    for source in (tmp_path / "t.parquet", "a\n-999.0\n1\n"):
        assert_allclose(reader(source, missing=["-999"])["a"], [np.nan, 1])


def test_dropped_column_is_not_parsed(reader):
    assert list(reader("When sent,b\n01/02/2024,1", drop=["when_sent"])) == ["b"]


@pytest.mark.slow
@settings(max_examples=60)
@given(
    rows=st.lists(
        st.tuples(st.floats(allow_nan=False, allow_infinity=False), st.text('xy,;"', min_size=1)),
        min_size=1,
        max_size=8,
    ),
    delimiter=st.sampled_from(",;\t"),
    decimal=st.sampled_from(["point", "comma"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_pandas_csv_round_trips(tmp_path_factory, rows, delimiter, decimal, newline):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    frame = pd.DataFrame(rows, columns=["number", "label"])
    separator = "." if decimal == "point" else ","
    frame.to_csv(path, index=False, sep=delimiter, decimal=separator, lineterminator=newline)
    table = read_table(path, decimal=decimal, numbers=["number"], notify=lambda note: None)
    assert list(zip(table["number"], table["label"], strict=True)) == rows


TOKENS = [*b'a b 1 007 2.5 1,234 1/2/2024 2024-13-45 NA % $ ( ) - e " , ; \xff \0'.split(), b"\n"]


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(st.sampled_from([*TOKENS, b"\n", b"\r", b"\t", b" ", b","]), max_size=25))
def test_arbitrary_bytes_are_read_or_raise_input_error(tmp_path_factory, tokens):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(b"".join(tokens))
    try:
        table = read_table(path, notify=lambda note: None)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert table.size > 0
        assert table.columns.is_unique


CELLS = ["1", "x", "", " y ", '"a,b"', '"a""b"', ' "a,b"', 'a"b', '"a\nb"', '"a\n\n"",b"', '""']
LINES = st.tuples(
    st.lists(st.sampled_from(CELLS), max_size=3).map(",".join),
    st.sampled_from(["\n", "\r\n", "\r"]),
).map("".join)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(LINES, min_size=1, max_size=5), st.sampled_from([1, 7, 1000]))
def test_cells_and_row_numbers_match_csv_module(tmp_path_factory, lines, size):
    path = tmp_path_factory.getbasetemp() / "long.csv"
    text = "a,b,c\n" + "p,q,r\n" * 30 + "".join(lines)
    path.write_text(text, newline="")
    rows = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True, strict=True)
    padded = {n: [cell.strip() for cell in [*row, "", "", ""][:3]] for n, row in enumerate(rows, 1)}
    with mock.patch.multiple(delimited, _CHUNK_CHARACTERS=size, _SAMPLE_CHARACTERS=size):
        table = read_raw_table(path, ReadOptions(), ["a"])
    assert table.T.to_dict("list") == {n: row for n, row in padded.items() if n > 1 and any(row)}
