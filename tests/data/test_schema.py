import datetime as dt
import decimal
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from bayestrees.data import limits
from bayestrees.data.schema import UNSEEN, Schema
from bayestrees.errors import InputError

nan = np.nan
TABLE = pd.DataFrame(
    {
        "size": [1.5, nan, 3.0, 4.0],
        "colour": ["red", "Blue", None, "red"],
        "day": pd.to_datetime(["1970-01-02", "1970-01-11", None, "1970-01-01"]),
        "urgent": [True, False, False, True],
    }
)
ENCODED = [[1.5, 1, 1, 1], [nan, 0, 10, 0], [3, nan, nan, 0], [4, 1, 0, 1]]
SCHEMA = Schema.learn(TABLE)


def encode_column(training, new_values):
    return Schema.learn(pd.DataFrame({"a": training})).encode(pd.DataFrame({"a": new_values}))[:, 0]


def test_learn_infers_kind_levels_and_range():
    size, colour, day, urgent = SCHEMA.columns
    assert (size.kind, size.low, size.high, size.has_missing) == ("number", 1.5, 4, True)
    assert (colour.kind, colour.levels, colour.has_missing) == ("category", ("Blue", "red"), True)
    assert (day.kind, day.low, day.high) == ("date", 0, 10)
    assert (urgent.levels, urgent.has_missing) == (("False", "True"), False)


@pytest.mark.parametrize(
    "convert_frame",
    [
        lambda frame: frame,
        lambda frame: frame.astype(object),
        lambda frame: frame.astype("str"),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype({"colour": "category"}),
        lambda frame: frame.to_numpy(),
        lambda frame: frame.to_numpy().tolist(),
        lambda frame: frame.astype(object).to_numpy().astype(str),
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.to_dict("list"),
        lambda frame: [row for _, row in frame.iterrows()],
        pa.table,
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).cast({"colour": pl.Categorical, "day": pl.Date}),
        lambda frame: pl.from_pandas(frame).cast({"colour": pl.Enum(["red", "Blue", "unused"])}),
    ],
)
def test_encoding_is_independent_of_container_and_dtype(convert_frame):
    table = convert_frame(TABLE)
    assert_array_equal(SCHEMA.encode(table), ENCODED)
    assert_array_equal(Schema.learn(table).encode(table), ENCODED)


def test_single_row_as_dict_or_series():
    row = {"Colour": "RED", "size": "1.5", "day": "1970-01-02T01:00+01:00", "urgent": 1, "x": []}
    for record in (row, pd.Series(row), TABLE.iloc[0]):
        assert_array_equal(SCHEMA.encode(record), ENCODED[:1])
        assert_array_equal(SCHEMA.encode(SCHEMA.select(record)), ENCODED[:1])


def test_frames_are_matched_by_name():
    reordered = TABLE.iloc[:, ::-1].rename(columns={"size": " SIZE "}).assign(extra=[[1]] * 4)
    assert_array_equal(SCHEMA.encode(reordered), ENCODED)


def test_names_that_differ_in_case_are_distinct_columns():
    schema = Schema.learn(pd.DataFrame({"t": [1], "T": [2]}))
    assert_array_equal(schema.encode(pd.DataFrame({"T": [2], "t": [1]})), [[1, 2]])
    with pytest.raises(InputError, match="no column 'T'"):
        schema.encode(pd.DataFrame({"t": [1]}))


def test_single_level_batch_keeps_training_code():
    assert_array_equal(encode_column(["a", "b", "c"], pd.Categorical(["c", "c"])), [2, 2])


@pytest.mark.parametrize(
    ("training", "new_values", "expected"),
    [
        (["a", "b"], [" B", "z", "", "N/A", None], [1, UNSEEN, nan, nan, nan]),
        (["AA", "aa"], ["aa", "AA", "Aa"], [1, 0, UNSEEN]),
        (pd.Categorical(["EU", "NA"]), ["NA", "n/a"], [1, nan]),
        (pd.Categorical([1, 2, 3]), [3.0, nan, 9.0], [2, nan, UNSEEN]),
        (pd.Categorical([1.0, 2.5]), ["1", "2.5", "1.0"], [0, 1, 0]),
        (["007", "012"], [12, 7], [1, 0]),
        (["007", "012"], ["007", "7"], [0, UNSEEN]),
        (["007", "7"], [7], [1]),
        ([True, False], [1, 0], [1, 0]),
        ([True, False], ["TRUE", "0", "maybe"], [1, 0, UNSEEN]),
        ([0, 1], [True, False], [1, 0]),
        ([0.5, 1], ["2.5", " 1e3", "n/a", "1,234.5"], [2.5, 1000, nan, 1234.5]),
        ([0.5, 1], [decimal.Decimal("2.5"), None], [2.5, nan]),
        ([0.5, 1], pd.Categorical([10, 20]), [10, 20]),
        ([0.5, 1], [None, None], [nan, nan]),
        ([dt.date(2020, 1, 1)], ["1970-01-03", "14/01/1970"], [2, 13]),
        ([dt.date(2020, 1, 1)], pd.to_datetime(["1970-01-01 13:00+01:00"]), [0.5]),
        ([dt.date(2020, 1, 1)], [nan], [nan]),
        (pd.to_timedelta(["1s"]), pd.to_timedelta(["1min", None]), [60, nan]),
        (pd.cut([1, 9], [0, 5, 10]), pd.cut([7], [0, 5, 10]), [1]),
        (pd.Categorical([dt.date(2020, 1, 1)]), pd.Categorical([dt.date(2020, 1, 1)]), [0]),
        ([dt.date(2020, 1, 1)], pd.PeriodIndex(["1970Q2"], freq="Q"), [90]),
        (["2024Q1", "2024Q2"], pd.PeriodIndex(["2024Q2"], freq="Q"), [1]),
        (["a", "b"], [nan, nan], [nan, nan]),
    ],
)
def test_values_with_a_different_type_than_in_training(training, new_values, expected):
    assert_array_equal(encode_column(training, new_values), expected)
    # 100 copies exceed the row limit of the scalar path.
    repeated = pd.concat([pd.Series(new_values)] * 100, ignore_index=True)
    assert_array_equal(encode_column(training, repeated), list(expected) * 100)


def test_free_text_keeps_only_recurring_labels_as_levels():
    ids = [f"order-{n}" for n in range(100)]
    assert_array_equal(encode_column(ids, ["order-1", "order-500"]), [nan, nan])
    assert_array_equal(encode_column(ids + ["late"] * 20, ["late", "order-500"]), [0, nan])
    assert Schema.learn(pd.DataFrame({"a": ids})).columns[0].has_missing


def test_new_label_is_missing_if_many_labels_are_singletons():
    cabins = [f"C{n}" for n in range(40)] + [f"D{n}" for n in range(30)] * 2
    assert_array_equal(encode_column(cabins, ["C0", "E1"]), [0, nan])
    assert_array_equal(encode_column(cabins + ["D0"] * 100, ["C0", "E1"]), [0, UNSEEN])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (np.empty((0, 3)), "no rows"),
        (np.empty((3, 0)), "0 feature"),
        (np.arange(3), "Reshape your data"),
        ([[1, 2], [3]], "differ in length"),
        (np.eye(2) * 1j, "Complex data"),
        (scipy.sparse.eye(3), "Sparse"),
        (scipy.sparse.eye(3).todok(), "Sparse"),
        (pd.DataFrame({"a": [1, np.inf]}, index=["p", "q"]), "'a', row q is infinite"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "Duplicate column names: 'a'"),
        (pd.DataFrame({"a": [1, 2, 3, 4, "five"]}), "'a', row 4: 'five' is not a number"),
        (pd.DataFrame({"a": ["01/02/2024"]}), "day first or month first"),
        (pd.DataFrame({"a": [[1], [2]]}), "contains a list"),
        (np.zeros((1, limits.MAX_COLUMNS + 1)), "limit is 10,000"),
        (np.broadcast_to(0.0, (limits.MAX_ROWS + 1, 1)), "limit of 10,000,000 rows"),
        (np.broadcast_to(0.0, (1_000_000, 201)), "limit of 200,000,000 cells"),
        (pd.DataFrame({"a": [f"v{n // 2}" for n in range(20_002)]}), "10,001 levels"),
    ],
)
def test_learn_rejects_invalid_tables(table, message):
    with pytest.raises(InputError, match=message):
        Schema.learn(table)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.drop(columns=["size", "day"]), "no columns 'size', 'day'"),
        (np.zeros((2, 3)), "X has 3 features, but the model is expecting 4"),
        (TABLE.assign(size=-np.inf), "'size', row 0 is infinite"),
        (TABLE.assign(size="big"), "'big' is not a number"),
        ([dict(TABLE.iloc[0]), {"size": 1}], "Row 1 has no columns 'colour'"),
        ([dict(TABLE.iloc[0]), 5], "Row 1 is not a dict"),
        (dict(TABLE.iloc[0], size="big"), "'size', row 0: 'big' is not a number"),
        (dict(TABLE.iloc[0], size=10**400), "'size', row 0 is too large"),
        (dict(TABLE.iloc[0], size=np.inf), "'size', row 0 is infinite"),
        (dict(TABLE.iloc[0], colour={"a": 1}), "'colour', row 0 contains a dict"),
        (dict(TABLE.iloc[0], day="2024-02-30"), "'day', row 0: '2024-02-30' is not a date"),
        (TABLE.assign(day=45000), "'45000' is not a date"),
        (pd.concat([TABLE, TABLE["size"]], axis=1), "Duplicate"),
    ],
)
def test_encode_rejects_invalid_tables(table, message):
    with pytest.raises(InputError, match=message):
        SCHEMA.encode(table)


def test_encode_returns_a_copy():
    array = np.ones((2, 2))
    for table in (array, pd.DataFrame(array, copy=False)):
        assert not np.shares_memory(Schema.learn(table).encode(table), array)


def test_masked_cells_are_missing():
    table = np.ma.masked_equal([[1, -999]], -999)
    assert_array_equal(Schema.learn(np.eye(2)).encode(table), [[1, nan]])


def test_one_hot_propagates_nan_and_zeros_unseen_level():
    schema = Schema.learn(TABLE[["size", "colour"]])
    matrix, source_columns = schema.encode_one_hot(np.array([[2, 1], [nan, nan], [3, UNSEEN]]))
    assert_array_equal(matrix, [[2, 0, 1], [nan, nan, nan], [3, 0, 0]])
    assert source_columns.tolist() == [0, 1, 1]


def test_two_hot_encoding_is_narrow_and_injective():
    schema = Schema.learn(pd.DataFrame({"a": [f"v{n}" for n in range(900)] * 2}))
    matrix, _ = schema.encode_one_hot(np.arange(-1.0, 900)[:, None])
    assert matrix.shape[1] == 60
    assert len(np.unique(matrix, axis=0)) == 901
    assert not matrix[0].any()


def test_serialized_keys_and_values_are_frozen():
    frame = TABLE[["size", "colour", "day"]].iloc[[0, 1] * 15]
    schema = Schema.learn(frame.assign(note=[f"note {n}" for n in range(30)]))
    serialized = (
        '{"named": true, "columns": ['
        '{"name": "size", "kind": "number", "levels": [], "low": 1.5, "high": 1.5, '
        '"has_gaps": true, "free_text": false}, '
        '{"name": "colour", "kind": "category", "levels": ["Blue", "red"], "low": null, '
        '"high": null, "has_gaps": false, "free_text": false}, '
        '{"name": "day", "kind": "date", "levels": [], "low": 1.0, "high": 10.0, '
        '"has_gaps": false, "free_text": false}, '
        '{"name": "note", "kind": "category", "levels": [], "low": null, "high": null, '
        '"has_gaps": true, "free_text": true}]}'
    )
    assert json.dumps(schema.to_dict()) == serialized
    assert json.dumps(Schema.from_dict(json.loads(serialized)).to_dict()) == serialized


def test_schema_round_trips_through_json_and_pickle():
    schema = Schema.learn(TABLE.assign(empty=nan, huge=[-1e308, 0, 0, 1e308]))
    assert Schema.from_dict(json.loads(json.dumps(schema.to_dict(), allow_nan=False))) == schema
    assert pickle.loads(pickle.dumps(schema)) == schema


@pytest.mark.parametrize(
    "corruption",
    [{"kind": "other"}, {"levels": ["a"]}, {"low": 9.0}, {"high": None}, {"name": "colour"}],
)
def test_from_dict_rejects_invalid_column(corruption):
    serialized = SCHEMA.to_dict()
    serialized["columns"][0] |= corruption
    with pytest.raises(InputError, match="damaged"):
        Schema.from_dict(serialized)


LABELS = st.lists(st.none() | st.text("abAB é", max_size=3), min_size=1, max_size=12)


@pytest.mark.slow
@given(LABELS, LABELS, st.randoms())
def test_encoding_is_independent_of_other_rows(training, new_values, random):
    shuffled = random.sample(training, len(training))
    encoded_singly = [encode_column(shuffled, [label])[0] for label in new_values]
    assert_array_equal(encode_column(training, new_values), encoded_singly)
    assert UNSEEN not in encode_column(training, training)
