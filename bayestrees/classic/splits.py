"""Impurity criteria, and the exhaustive search for one column's best split."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr

from bayestrees.classic.base import decode_values, get_column_index
from bayestrees.data.schema import Schema
from bayestrees.data.target import infer_task, to_regression_target, validate_target
from bayestrees.errors import InputError

_REGRESSION_CRITERIA = ("rss", "mse")
_CRITERIA = (*_REGRESSION_CRITERIA, "gini", "entropy", "error")


@dataclass(frozen=True)
class ThresholdScan:
    """All candidate splits on one column. `before` is the impurity without a split.

    `table` has each candidate's `threshold`, the `impurity` after it, `left_rows`, `right_rows`,
    each side's mean or majority class as `left` and `right`, and in `gaps` the side that missing
    values take. The left side is `value <= threshold`, or `value == threshold` for a category.
    """

    column: str
    kind: str
    criterion: str
    before: float
    table: pd.DataFrame

    @property
    def best(self) -> pd.Series:
        """The row of `table` with the lowest impurity."""
        return self.table.loc[self.table["impurity"].idxmin()]


def impurity(y: Any, criterion: str) -> float:
    """Compute the impurity of a set of target values.

    Parameters
    ----------
    y : target values.
    criterion : "rss" or "mse" for numbers; "gini", "entropy" (in bits) or "error" for classes.
    """
    return _compute_impurity(criterion, _build_statistics(y, np.size(y), criterion).sum(0)).item()


def split_impurity(left: Any, right: Any, criterion: str) -> float:
    """Compute the impurity after a split: the sides' total RSS, or their row-weighted mean.

    Parameters
    ----------
    left, right, criterion : the target values of each side, and a criterion of `impurity`.
    """
    statistics = _build_statistics([*left, *right], len(left) + len(right), criterion)
    sides = (side.sum(axis=0) for side in np.split(statistics, [len(left)]))
    return _compute_impurity(criterion, *sides).item()


def scan_thresholds(X: Any, y: Any, column: str | int, criterion: str = "") -> ThresholdScan:
    """Evaluate every threshold of one column, or every level of a category against the rest.

    Parameters
    ----------
    X, y : table and its target.
    column : name or index. Its missing values take the side that gives the lower impurity.
    criterion : as for `impurity`; by default "mse" in regression and "gini" in classification.
    """
    schema = Schema.learn(X)
    index = get_column_index(schema, column)
    spec, values = schema.columns[index], schema.encode(X)[:, index]
    criterion = criterion or ("mse" if infer_task(y) == "regression" else "gini")
    statistics, is_missing = _build_statistics(y, len(values), criterion), np.isnan(values)
    thresholds, codes = np.unique(values[~is_missing], return_inverse=True)
    if (n_values := len(thresholds)) < 2:
        raise InputError(f"Expected at least 2 distinct values in {spec.name!r}; got {n_values}.")
    left = np.zeros((n_values, statistics.shape[1]))
    np.add.at(left, codes, statistics[~is_missing])
    if spec.kind != "category":
        thresholds, left = thresholds[:-1] / 2 + thresholds[1:] / 2, left.cumsum(axis=0)[:-1]
    total, with_missing = statistics.sum(axis=0), left + statistics[is_missing].sum(axis=0)
    impurities = [_compute_impurity(criterion, side, total - side) for side in (left, with_missing)]
    missing_left = impurities[1] < impurities[0]
    left = np.where(missing_left[:, None], with_missing, left)
    table = {
        "threshold": decode_values(spec, thresholds),
        "impurity": np.minimum(*impurities),
        "left_rows": left[:, 0].astype(int),
        "right_rows": (total - left)[:, 0].astype(int),
        "left": _predict_side(left, y, criterion),
        "right": _predict_side(total - left, y, criterion),
        "gaps": np.where(missing_left, "left", "right") if is_missing.any() else "",
    }
    before = _compute_impurity(criterion, total).item()
    return ThresholdScan(spec.name, spec.kind, criterion, before, pd.DataFrame(table))


def compute_class_impurity(proportions: np.ndarray, criterion: str) -> np.ndarray:
    """Return the impurity of class `proportions`, which run along the last axis."""
    if criterion == "gini":
        return 1 - (proportions**2).sum(axis=-1)
    if criterion == "entropy":
        return entr(proportions).sum(axis=-1) / np.log(2)
    return 1 - proportions.max(axis=-1)


def _build_statistics(y: Any, n_rows: int, criterion: str) -> np.ndarray:
    """Return each row's sufficient statistics: 1, then centered y and y², or the one-hot class."""
    if criterion not in _CRITERIA:
        raise InputError(f"Expected `criterion` in {_CRITERIA}; got {criterion!r}.")
    if criterion in _REGRESSION_CRITERIA:
        values = to_regression_target(y, n_rows)
        return (values - values.mean())[:, None] ** np.arange(3)
    labels = validate_target(y, n_rows)
    return np.column_stack([np.ones(n_rows), labels[:, None] == np.unique(labels)])


def _compute_impurity(criterion: str, *sides: np.ndarray) -> np.ndarray:
    total = np.zeros(sides[0].shape[:-1])
    for side in sides:
        count = np.maximum(side[..., 0], 1)
        if criterion in _REGRESSION_CRITERIA:
            total += np.maximum(side[..., 2] - side[..., 1] ** 2 / count, 0)
        else:
            proportions = side[..., 1:] / count[..., None]
            total += side[..., 0] * compute_class_impurity(proportions, criterion)
    return total if criterion == "rss" else total / sum(side[..., 0] for side in sides)


def _predict_side(side: np.ndarray, y: Any, criterion: str) -> np.ndarray:
    if criterion in _REGRESSION_CRITERIA:
        return to_regression_target(y).mean() + side[:, 1] / side[:, 0]
    return np.unique(validate_target(y))[side[:, 1:].argmax(axis=1)]
