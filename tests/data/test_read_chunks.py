import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from bayestrees.data.reading import read_chunks
from bayestrees.data.schema import UNSEEN, Schema
from bayestrees.errors import InputError

SCHEMA = Schema.learn(
    pd.DataFrame(
        {"code": ["007", "A1"], "net_size": [1.0, 2.0], "day": pd.to_datetime(["2024-01-01"] * 2)}
    )
)


def read_all_chunks(path, **options):
    return list(read_chunks(path, SCHEMA, notify=lambda note: None, **options))


@pytest.mark.parametrize("chunk_rows", [1, 2, 3, 100])
def test_values_are_independent_of_chunk_rows(file_factory, chunk_rows):
    # Only the last row determines the decimal comma and the date order.
    text = "Day;Net Size; CODE\n01/02/1970;1.234;007\n;1,234;7\n02/01/1970;;NA\n13/01/1970;0,5;a1\n"
    chunks = read_all_chunks(file_factory(text), chunk_rows=chunk_rows)
    table = pd.concat(chunks)
    assert max(map(len, chunks)) == min(chunk_rows, 4)
    assert table.index.tolist() == [0, 1, 2, 3]
    assert table["code"].fillna("").tolist() == ["007", "7", "", "A1"]
    expected = [[0, 1234, 31], [UNSEEN, 1.234, np.nan], [np.nan, np.nan, 1], [1, 0.5, 12]]
    assert_array_equal(SCHEMA.encode(table), expected)


@pytest.mark.parametrize("chunk_rows", [1, 100])
def test_conflicting_date_orders_are_rejected_across_chunks(file_factory, chunk_rows):
    path = file_factory("code,net_size,day\n007,1,13/01/2024\n007,1,01/02/2024\n007,1,01/13/2024\n")
    with pytest.raises(InputError, match="'13/01/2024' in row 2 and '01/13/2024' in row 4"):
        read_all_chunks(path, chunk_rows=chunk_rows)


def test_ids_and_extra_columns_are_verbatim(file_factory):
    text = "id,code,net_size,day,remark\n0012,007,1,,1.50\n12345678901234567890,007,1,,NA\n"
    (table,) = read_all_chunks(file_factory(text), id_column="ID")
    assert table.index.tolist() == ["0012", "12345678901234567890"]
    assert table["remark"].tolist() == ["1.50", "NA"]


def test_numeric_ids_are_verbatim(file_factory):
    rows = "".join(f"{name},007,1,\n" for name in ("12.0", "1.10", "v2.0"))
    (table,) = read_all_chunks(file_factory(f"id,code,net_size,day\n{rows}"), id_column="id")
    assert table.index.tolist() == ["12.0", "1.10", "v2.0"]


def test_times_of_day_require_a_training_range_within_24_hours(file_factory):
    hours, seconds = (Schema.learn(pd.DataFrame({"time": [1.0, high]})) for high in (23.5, 5400))
    path, frame = file_factory("time\n01:30:00\n"), pd.DataFrame({"time": ["01:30:00"]})
    assert next(read_chunks(path, hours))["time"][0] == hours.encode(frame).item() == 1.5
    with pytest.raises(InputError, match="numbers from 1 to 5400"):
        next(read_chunks(path, seconds))
    with pytest.raises(InputError, match="numbers from 1 to 5400"):
        seconds.encode(frame)


def test_units_row_is_skipped(file_factory):
    (table,) = read_all_chunks(
        file_factory("id,code,net_size,day\n-,,-,\n4,007,1,\n5,A1,2,\n"), id_column="id"
    )
    assert table.index.tolist() == ["4", "5"]


def test_parquet_matches_csv(file_factory, tmp_path):
    columns = {
        "code": [7, 7],
        "net_size": ["2.5", None],
        "day": pd.to_datetime(["2024-01-31", None]),
        "id": pd.array([2**60 + 1, None]),
    }
    pd.DataFrame(columns).to_parquet(tmp_path / "t.parquet")
    text = f"code,net_size,day,id\n007,2.5,2024-01-31,{2**60 + 1}\n007,,,\n"
    (from_parquet,) = read_all_chunks(tmp_path / "t.parquet", id_column="id")
    (from_csv,) = read_all_chunks(file_factory(text), id_column="id")
    assert_frame_equal(from_parquet.drop(columns="id"), from_csv.drop(columns="id"))


def test_row_with_every_value_missing_is_kept(file_factory):
    (table,) = read_all_chunks(file_factory("code,net_size,day\n007,1,\n\n,,\n007,2,\n"))
    assert table.isna().all(axis=1).tolist() == [False, True, False]
    (table,) = read_all_chunks(file_factory("id,code,net_size,day\na,,,\n,,,\n"), id_column="id")
    assert table.index.tolist() == ["a"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("code,day\n007,\n", "no column 'net_size'"),
        ("code,net_size,day\n", "no rows"),
        ("code,net_size,day,code\n007,1,,A1\n", "Duplicate name"),
        (
            "code,net_size,day\n007,1,\n007,big,\n",
            "'net_size', row 3: 'big' is not a.*missing value.$",
        ),
    ],
)
def test_invalid_files_are_rejected(file_factory, text, message):
    with pytest.raises(InputError, match=message):
        read_all_chunks(file_factory(text), chunk_rows=1)


def test_peak_memory_is_independent_of_file_size(file_factory, monkeypatch):
    monkeypatch.setattr("bayestrees.data.delimited._CHUNK_CHARACTERS", 1 << 17)

    def measure_peak_bytes(n_rows):
        path = file_factory("code,net_size,day\n" + "007,1.5,2024-01-01\n" * n_rows)
        baseline = pa.total_allocated_bytes()
        allocated = [
            pa.total_allocated_bytes() for _ in read_chunks(path, SCHEMA, chunk_rows=10_000)
        ]
        return max(allocated) - baseline

    assert measure_peak_bytes(300_000) < 1.5 * measure_peak_bytes(75_000)
