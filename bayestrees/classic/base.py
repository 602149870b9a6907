"""Conversion between a raw table and the matrices that scikit-learn's estimators read."""

import math
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from bayestrees.data.labels import locate_columns
from bayestrees.data.schema import UNSEEN, Column, Schema
from bayestrees.data.target import (
    encode_class_target,
    infer_task,
    to_regression_target,
    validate_target,
    validate_task,
)
from bayestrees.errors import InputError

ERROR_METRICS = {"regression": "rmse", "classification": "error"}
# The minimum leaf size is ceil(n_rows / MAX_LEAVES), which bounds memory on large tables.
MAX_LEAVES = 20_000
_MAX_MAGNITUDE = 1e30  # within the range of float32


class TableModel(BaseEstimator):
    """An estimator that accepts text, categories and missing values, and matches columns by name.

    `fit` sets `schema_`, `task_`, `classes_` (in classification) and `column_indices_`, the index
    of the table column that each matrix column encodes.
    """

    task: str | None
    estimator_: Any

    def fit(self, X: Any, y: Any) -> Self:
        raise NotImplementedError

    def predict_outputs(self, matrix: np.ndarray) -> np.ndarray:
        """Return class probabilities (row, class), or regression predictions (row, 1)."""
        if self.task_ == "regression":
            return self.estimator_.predict(matrix).reshape(-1, 1)
        return self.estimator_.predict_proba(matrix)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the value or class of each row.

        Parameters
        ----------
        X : table with the training columns.
        """
        return self.decode_outputs(self.predict_outputs(self.build_matrix(X)))

    def _has_probabilities(self) -> bool:
        return getattr(self, "task_", self.task) != "regression"

    @available_if(lambda self: self._has_probabilities())
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`, with shape (row, class)."""
        return self.predict_outputs(self.build_matrix(X))

    def score(self, X: Any, y: Any) -> float:
        """Return R² in regression, and accuracy in classification.

        Parameters
        ----------
        X, y : test table and its target.
        """
        metric = r2_score if self.task_ == "regression" else accuracy_score
        return float(metric(y, self.predict(X)))

    def build_matrix(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.expand_encoded(self.schema_.encode(X))

    def expand_encoded(self, encoded: np.ndarray) -> np.ndarray:
        return self.schema_.encode_one_hot(encoded)[0]

    def encode_target(self, y: Any, n_rows: int) -> np.ndarray:
        """Return floats in regression, else indices into `classes_` (-1 for an unknown class)."""
        if self.task_ == "regression":
            return to_regression_target(y, n_rows)
        return pd.Index(self.classes_).get_indexer(validate_target(y, n_rows))

    def decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0] if self.task_ == "regression" else self.classes_[outputs.argmax(1)]

    def _fit_encoding(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        """Learn the encoding, and return the training matrix and the encoded target."""
        self.task_ = validate_task(self.task or infer_task(y))
        self.schema_ = Schema.learn(X)
        matrix, self.column_indices_ = self.schema_.encode_one_hot(self.schema_.encode(X))
        if self.task_ == "classification":
            self.classes_ = encode_class_target(y, len(matrix))[0]
        return matrix, self.encode_target(y, len(matrix))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.target_tags.required = True
        task = getattr(self, "task_", self.task)
        if task == "classification":
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        elif task == "regression":
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags


class TreeModel(TableModel):
    """A `TableModel` that standardizes its features and regression target for scikit-learn's trees.

    Those read float32 and merge values within 1e-7, which would erase timestamps and tiny values.
    """

    @property
    def n_outputs(self) -> int:
        return 1 if self.task_ == "regression" else len(self.classes_)

    def expand_encoded(self, encoded: np.ndarray) -> np.ndarray:
        return self._standardize_features(super().expand_encoded(encoded))

    def compute_node_outputs(self, tree: Any) -> np.ndarray:
        """Return the prediction of each node of `tree` in target units, as (node, output)."""
        return tree.tree_.value[:, 0] * self.target_scale_ + self.target_offset_

    def _fit_encoding(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        matrix, target = super()._fit_encoding(X, y)
        self.feature_offset_, self.feature_scale_ = _compute_offset_and_scale(matrix)
        self.target_offset_, self.target_scale_ = 0.0, 1.0
        if self.task_ == "regression":
            (self.target_offset_,), (self.target_scale_,) = _compute_offset_and_scale(target)
        return self._standardize_features(matrix), target

    def _standardize_features(self, matrix: np.ndarray) -> np.ndarray:
        scaled = (matrix - self.feature_offset_) / self.feature_scale_
        return scaled.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE).astype(np.float32, order="C")

    def _standardize_target(self, y: np.ndarray) -> np.ndarray:
        return (y - self.target_offset_) / self.target_scale_ if self.task_ == "regression" else y


def _compute_offset_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's median, and a power of two near its range, which divides exactly."""
    quantiles = pd.DataFrame(values).quantile([0, 0.05, 0.5, 0.95, 1]).fillna(0)
    minimum, low, median, high, maximum = quantiles.to_numpy()
    return median, np.ldexp(1.0, np.frexp(np.where(high > low, high - low, maximum - minimum))[1])


def compute_row_losses(outputs: np.ndarray, target: np.ndarray, task: str) -> np.ndarray:
    """Return each row's squared error in regression, and its 0-1 loss in classification."""
    if task == "regression":
        return (outputs[:, 0] - target) ** 2
    return (outputs.argmax(axis=1) != target).astype(float)


def compute_error(losses: np.ndarray, task: str) -> tuple[float, float]:
    """Return the RMSE or the error rate of row `losses`, and its standard error."""
    mean, std_error = losses.mean(), losses.std() / np.sqrt(len(losses))
    if task == "regression" and mean > 0:
        return float(np.sqrt(mean)), float(std_error / (2 * np.sqrt(mean)))
    return float(mean), float(std_error)


def validate_minimum(minimum: int, **values: int) -> None:
    for name, value in values.items():
        if value < minimum:
            raise InputError(f"Expected `{name}` to be at least {minimum}; got {value}.")


def get_column_index(schema: Schema, column: str | int) -> int:
    if isinstance(column, str):
        return locate_columns([column], schema.names, "The table")[0]
    if not 0 <= column < len(schema.names):
        raise InputError(f"Expected a column index in [0, {len(schema.names)}); got {column}.")
    return column


def decode_values(column: Column, encoded: np.ndarray) -> np.ndarray:
    """Convert encoded training values back to numbers, dates or levels."""
    if column.kind == "category":
        return np.array(column.levels, dtype=object)[encoded.astype(int)]
    return (encoded * 86_400).round().astype("datetime64[s]") if column.kind == "date" else encoded


def format_value(column: Column, value: float) -> str:
    """Format an encoded value. A number gets 6 digits beyond those constant in its column."""
    if math.isnan(value):
        return "missing"
    if column.kind == "category":
        return "a new level" if value == UNSEEN else column.levels[int(value)]
    if column.kind == "date":
        timestamp = pd.Timestamp(decode_values(column, np.array([value]))[0])
        return str(timestamp).removesuffix(" 00:00:00")
    span = column.high - column.low
    constant_digits = int(math.log10(abs(value)) - math.log10(span)) if abs(value) > span > 0 else 0
    return format_number(value, min(6 + constant_digits, 15))


def format_number(value: float, digits: int = 4) -> str:
    """Format with at least `digits` significant digits, and no positive exponent below 1e15."""
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"
