"""A user's training table with its sample weights and exposure, and its reduction to a Dataset."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayestrees.data.dataset import Dataset
from bayestrees.data.design import Design
from bayestrees.data.labels import normalize_column_name, quote_value, quote_values
from bayestrees.data.schema import Schema
from bayestrees.errors import InputError

_MAX_WEIGHT = 1e12
_MIN_WEIGHT = 1e-15  # smaller weights would underflow the sampler's float32
# Weights that are typically below this are fractions or in another unit, not frequencies.
_MIN_TYPICAL_WEIGHT = 0.25


@dataclass(frozen=True, eq=False)
class TrainingTable:
    """Rows with positive weight, in the user's order. A classifier's target is a class index."""

    schema: Schema
    encoded: np.ndarray
    target: np.ndarray
    weights: np.ndarray
    n_classes: int  # 0 in regression
    exposure: np.ndarray | None = None
    exposure_column: int | None = None

    @cached_property
    def _distinct_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """An index for each distinct row, sorted by content, and the row's total weight.

        Fitting these makes a weight of 2 equal to a repeated row, and row order irrelevant.
        """
        exposure = [] if self.exposure is None else [self.exposure]
        table = np.column_stack([self.target, self.encoded, *exposure]) + 0.0  # -0.0 becomes 0.0
        table[np.isnan(table)] = np.nan
        keys = np.ascontiguousarray(table).view(f"V{table[0].nbytes}")[:, 0]
        order = keys.argsort(kind="stable")
        sorted_keys = keys[order]
        starts = np.flatnonzero(np.r_[True, sorted_keys[1:] != sorted_keys[:-1]])
        return order[starts], np.add.reduceat(self.weights[order], starts)

    @cached_property
    def dataset(self) -> Dataset:
        indices, weights = self._distinct_rows
        encoded, exposure = self.get_inputs(indices)
        design = Design.learn(self.schema, encoded, weights, self.exposure_column)
        features = design.build_matrix(encoded)
        return Dataset(design, features, self.target[indices], weights, exposure)

    def get_inputs(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The encoded rows at `indices`, and their exposure."""
        return self.encoded[indices], None if self.exposure is None else self.exposure[indices]

    def select_spaced_indices(self, max_rows: int) -> np.ndarray:
        """Indices of up to `max_rows` distinct rows, evenly spaced in sorted order."""
        indices = self._distinct_rows[0]
        return indices[get_spaced_indices(len(indices), max_rows)]

    def attach_exposure(
        self, exposure: Any, positions: np.ndarray, n_input_rows: int
    ) -> tuple[Self, np.ndarray]:
        """The rows with a positive exposure, and their `positions` in the input table."""
        if isinstance(exposure, str):
            column, values = read_exposure_column(self.schema, self.encoded, exposure)
        else:
            column, values = None, validate_exposure(exposure, n_input_rows)[positions]
        is_exposed = values > 0
        if (is_invalid := ~is_exposed & ((self.target > 0) | ~is_exposed.any())).any():
            raise InputError(
                f"Expected a positive `exposure` for a count of {self.target[is_invalid][0]:g}; "
                f"got 0 at position {positions[is_invalid.argmax()]}."
            )
        encoded, target, weights, values = (
            array[is_exposed] for array in (self.encoded, self.target, self.weights, values)
        )
        table = type(self)(self.schema, encoded, target, weights, 0, values, column)
        return table, positions[is_exposed]


def get_spaced_indices(n_rows: int, max_rows: int) -> np.ndarray:
    return np.linspace(0, n_rows - 1, min(max_rows, n_rows)).astype(int)


def validate_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n_rows)
    expected = f"Expected each `sample_weight` to be a number from 0 to {_MAX_WEIGHT:g}"
    try:
        weights = np.asarray(sample_weight, dtype=np.float64)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{expected}; got an invalid value ({error}).") from error
    if weights.shape != (n_rows,):
        raise InputError(f"Expected `sample_weight` of shape ({n_rows},); got {weights.shape}.")
    if not (is_valid := (weights >= 0) & (weights <= _MAX_WEIGHT)).all():
        index = is_valid.argmin()
        raise InputError(f"{expected}; got {weights[index]:g} at position {index}.")
    if not weights.any():
        raise InputError("Expected at least one positive `sample_weight`; got only zero weights.")
    typical_weight = np.average(weights, weights=weights / weights.max())
    if typical_weight < _MIN_TYPICAL_WEIGHT:
        weights = weights / typical_weight  # they now sum to Kish's effective sample size
    return np.where(weights < _MIN_WEIGHT, 0.0, weights)


def read_exposure_column(schema: Schema, encoded: np.ndarray, name: str) -> tuple[int, np.ndarray]:
    """The index of the column `name`, and its values."""
    names, label = schema.names, f"the exposure column {quote_value(name)}"
    normalized_names = list(map(normalize_column_name, names))
    if (normalized := normalize_column_name(name)) not in normalized_names:
        raise InputError(
            f"Expected `exposure` to name one of the columns {quote_values(names)}; "
            f"got {quote_value(name)}."
        )
    index = names.index(name) if name in names else normalized_names.index(normalized)
    if (kind := schema.columns[index].kind) != "number":
        raise InputError(f"Expected {label} to hold numbers; got a {kind} column.")
    return index, validate_exposure(encoded[:, index], len(encoded), label)


def validate_exposure(exposure: Any, n_rows: int, label: str = "`exposure`") -> np.ndarray:
    """One nonnegative number for each row. A scalar is broadcast."""
    try:
        values = np.broadcast_to(np.asarray(exposure, dtype=np.float64), n_rows)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"Expected {label} to have one number for each of the {n_rows:,} rows; "
            f"got {exposure!r:.60}."
        ) from error
    if not (is_valid := (values >= 0) & (values < np.inf)).all():
        index = is_valid.argmin()
        actual = "a missing value" if np.isnan(values[index]) else f"{values[index]:g}"
        raise InputError(f"Expected {label} to be finite, >= 0; got {actual} at position {index}.")
    return values
