"""Validation and encoding of the target, and inference of the task from it."""

from typing import Any, Literal

import numpy as np
import pandas as pd

from bayestrees.data.cells import ColumnParser, parse_floats
from bayestrees.data.checks import validate_option
from bayestrees.data.frames import validate_cells
from bayestrees.data.labels import quote_value, quote_values
from bayestrees.data.limits import MAX_CLASSES
from bayestrees.errors import InputError

Task = Literal["regression", "classification"]


def validate_task(task: str) -> str:
    return validate_option(Task, task, "task")


def validate_target(y: Any, n_rows: int | None = None) -> np.ndarray:
    """Return `y` as a 1-D array with no missing or infinite value, of length `n_rows` if set."""
    if y is None:
        raise InputError("Fitting requires y to be passed, but the target y is None.")
    # np.asarray would convert the NaN in ["a", nan] to a string.
    is_list = isinstance(y, list | tuple) and len(y) > 0
    values = pd.DataFrame(y, dtype=object).to_numpy() if is_list else np.asarray(y)
    if values.ndim == 2 and values.shape[1] == 1:
        if not is_list or np.ndim(y[0]):
            from sklearn.utils import column_or_1d

            column_or_1d(np.zeros(values.shape), warn=True)
        values = values[:, 0]
    if values.ndim != 1:
        raise InputError(f"y should be a 1d array, one value per row; got shape {values.shape}.")
    validate_cells(values, "The target at position")
    if values.dtype == object:
        values = pd.Series(values).infer_objects().to_numpy()
    if values.dtype.kind == "c":
        raise InputError("Complex data not supported in the target.")
    if n_rows is not None and len(values) != n_rows:
        raise InputError(f"X has {n_rows:,} rows but y has {len(values):,} values.")
    if len(values) == 0:
        raise InputError("The target is empty: it has no rows.")
    if (is_missing := pd.isna(values)).any():
        raise InputError(
            f"The target is missing (NaN) in {is_missing.sum():,} of {len(values):,} rows, first "
            f"at position {is_missing.argmax()}. Drop those rows."
        )
    if values.dtype.kind == "f" and np.isinf(values).any():
        raise InputError(f"The target is infinite (inf) at position {np.isinf(values).argmax()}.")
    return values


def infer_task(y: Any) -> Task:
    """Classify labels, two integers, or up to ten recurring consecutive integers from 0 or 1."""
    if isinstance(getattr(y, "dtype", None), pd.CategoricalDtype):
        return "classification"
    values = validate_target(y)
    if values.dtype.kind not in "iuf":
        if ColumnParser(pd.Series(values).astype("str")).kind == "category":
            return "classification"
        values = to_regression_target(values)
    uniques, counts = np.unique(values, return_counts=True)
    if (uniques != np.round(uniques)).any():
        return "regression"
    is_consecutive = uniques[0] in (0, 1) and uniques[-1] - uniques[0] == len(uniques) - 1
    is_class_code = is_consecutive and len(uniques) <= 10 and counts.min() >= 5
    return "classification" if len(uniques) <= 2 or is_class_code else "regression"


def to_regression_target(y: Any, n_rows: int | None = None) -> np.ndarray:
    """Convert `y` to finite float64 values."""
    values = validate_target(y, n_rows)
    if values.dtype.kind in "iufb":
        return values.astype(np.float64)
    try:
        numbers = parse_floats(pd.Series(values), "number")
    except InputError as error:
        actual = quote_values(pd.unique(values), 5)
        raise InputError(f"Expected a numeric target for regression; got {actual}.") from error
    return validate_target(numbers)


def encode_class_target(y: Any, n_rows: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes and each row's class index. Of two, the second is positive."""
    values = validate_target(y, n_rows)
    if values.dtype.kind == "f" and (values != np.round(values)).any():
        raise InputError("Expected class labels, but the target is continuous. Use regression.")
    if pd.api.types.infer_dtype(values).startswith("mixed"):
        raise InputError("Unknown label type: the target mixes strings with other types.")
    codes, classes = pd.factorize(values, sort=True)
    if len(classes) == 1:
        label = quote_value(classes[0])
        raise InputError(f"The target has only one class, {label}; expected at least two.")
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"The target has {len(classes):,} classes; the limit is {MAX_CLASSES}. "
            "Group them, or use regression if they are quantities."
        )
    return classes.astype(values.dtype), codes
