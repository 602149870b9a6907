"""Conversion of in-memory tables of any supported type to pandas."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bayestrees.data.labels import quote_value, to_label
from bayestrees.errors import InputError

_SURROGATE = re.compile("[\ud800-\udfff]")
_INFERRED_DTYPES = {"boolean": "boolean", "string": "str", "timedelta": "timedelta64[us]"}


class CellTypeError(InputError, TypeError):
    """A cell contains a list or another container, for which scikit-learn expects a TypeError."""


def to_frame(X: Any) -> pd.DataFrame:
    """Convert an array, nested list, records, or polars or Arrow table to a frame."""
    table = to_table(X)
    return table if isinstance(table, pd.DataFrame) else pd.DataFrame(table, copy=False)


def to_table(X: Any) -> pd.DataFrame | np.ndarray:
    """Convert `X` to a non-empty frame, or to a 2-D array if it has no column names."""
    if hasattr(X, "toarray") and not isinstance(X, pd.DataFrame | pd.Series):
        raise InputError("Sparse data is not supported. Convert it with X.toarray().")
    if (records := extract_records(X)) is not None:
        index = [X.name] if isinstance(X, pd.Series) and X.name is not None else None
        X = pd.DataFrame(list(map(dict, records)), index, dtype=object)
    elif isinstance(X, Mapping):
        try:
            X = pd.DataFrame(dict(X))
        except ValueError as error:
            raise InputError("The columns of X differ in length.") from error
    if isinstance(X, pd.DataFrame):
        validate_cells(X.columns, "The name of column")
    elif hasattr(X, "__arrow_c_stream__") and hasattr(X, "columns"):
        X = from_arrow(X.to_arrow() if hasattr(X, "to_arrow") else pa.table(X))
    else:
        X = _to_2d_array(X)
    if X.shape[0] == 0:
        raise InputError("The table is empty: it has no rows.")
    if X.shape[1] == 0:
        raise InputError(
            f"The table is empty: 0 feature(s) (shape={X.shape}) while a minimum of 1 is required."
        )
    return X


def extract_records(X: Any) -> list[Mapping[Any, Any]] | None:
    """Return the rows of `X` if it is a record (a dict or Series by name) or a list of records."""
    if isinstance(X, Mapping):  # a sparse DOK matrix is a Mapping too
        is_table = hasattr(X, "toarray") or (X and all(map(pd.api.types.is_list_like, X.values())))
        return None if is_table else [X]
    rows = X if isinstance(X, list | tuple) and X else [X]
    for index, row in enumerate(rows):
        has_names = isinstance(row, pd.Series) and row.index.inferred_type == "string"
        if not (isinstance(row, Mapping) or (has_names and row.index.is_unique)):
            if index and isinstance(rows[0], Mapping):
                raise InputError(f"Row {index} is not a dict, as row 0 is; got {type(row)}.")
            return None
    return [row if isinstance(row, Mapping) else row.to_dict() for row in rows]


def from_arrow(table: pa.Table) -> pd.DataFrame:
    """Convert an Arrow table to a frame. 64-bit integers stay exact in a column with nulls."""
    for index, dtype in enumerate(table.schema.types):  # cast two types that pandas may reject
        if pa.types.is_dictionary(dtype) and pa.types.is_unsigned_integer(dtype.index_type):
            column = table.column(index).cast(pa.dictionary(pa.int32(), dtype.value_type))
        elif pa.types.is_time64(dtype):
            column = table.column(index).cast(pa.time64("us"), safe=False)
        else:
            continue
        table = table.set_column(index, table.field(index).name, column)
    nullable = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    return table.to_pandas(date_as_object=False, ignore_metadata=True, types_mapper=nullable.get)


def normalize_dtype(values: pd.Series) -> pd.Series:
    """Convert a column to a dtype that determines its kind, or else to strings."""
    name = quote_value(values.name)
    if isinstance(values.dtype, pd.CategoricalDtype):
        validate_cells(values.dtype.categories, f"Column {name}, level")
    if values.dtype.kind == "c":
        raise InputError(f"Complex data not supported (column {name}).")
    if isinstance(values.dtype, pd.PeriodDtype):
        return values.dt.to_timestamp()
    if values.dtype.kind in "iufbmM" or values.dtype in ("str", "category"):
        return values
    values = values.astype(object)
    validate_cells(values, f"Column {name}, row")
    inferred_type = pd.api.types.infer_dtype(values, skipna=True)
    if inferred_type in ("floating", "integer", "mixed-integer-float", "decimal"):
        numbers = values.where(values.notna(), np.nan).astype(float)
        if inferred_type == "floating" or not (numbers.abs() >= 1e15).any():  # float64 is exact
            return numbers
    if inferred_type in ("date", "datetime", "datetime64"):
        return pd.to_datetime(values, utc=True)
    if inferred_type in _INFERRED_DTYPES:
        return values.astype(_INFERRED_DTYPES[inferred_type])
    for row, cell in values.items():
        if pd.api.types.is_list_like(cell):
            raise CellTypeError(
                f"Column {name}, row {row} contains a {type(cell).__name__}: "
                "each cell of the argument must be a string, a date or a number."
            )
    return values.map(to_label, na_action="ignore").astype("str")


def validate_cells(cells: pd.Series | pd.Index | np.ndarray, location: str) -> None:
    """Reject values that float64 or UTF-8 cannot represent. `location` precedes the row label."""
    if cells.dtype != object and not (isinstance(cells, np.ndarray) and cells.dtype.kind == "U"):
        return
    rows = cells.index if isinstance(cells, pd.Series) else range(cells.size)
    for index, cell in enumerate(cells.tolist()):
        if isinstance(cell, str) and not cell.isascii() and _SURROGATE.search(cell):
            raise InputError(f"{location} {rows[index]} is not valid text (a lone surrogate).")
        if isinstance(cell, int) and abs(cell) > sys.float_info.max:
            raise InputError(f"{location} {rows[index]} is too large for float64.")


def _to_2d_array(X: Any) -> np.ndarray:
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(object), np.nan)
    try:
        array = np.asarray(X)
    except ValueError as error:
        raise InputError("The rows of X differ in length.") from error
    if array.ndim != 2:
        raise InputError(
            f"Expected a 2-D table for X; got {array.ndim} dimension(s). "
            "Reshape your data: X.reshape(-1, 1) for one column, X.reshape(1, -1) for one row."
        )
    if array.dtype.kind in "OU":
        for index, column in enumerate(array.T):
            validate_cells(column, f"Column {index}, row")
    return array
