"""Predictive distributions for a point predictor, from its out-of-sample residuals."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import GroupKFold, KFold

from bayestrees.validation.intervals import validate_level

_N_FOLDS = 5
# This fraction of the mean scale is added to each row's scale, so that no interval collapses.
_SCALE_FLOOR_FRACTION = 0.25
# The target's minimum or maximum is a bound of its support if this fraction of rows equal it.
_POINT_MASS_FRACTION = 0.02


class ResidualScaleModel:
    """Fits `regressor` to a model's absolute residuals, from its features and its prediction.

    Inputs are clipped to ±`max_magnitude`, for a regressor that casts them to float32.
    """

    def __init__(self, regressor: Any, max_magnitude: float = np.inf) -> None:
        self.regressor, self.max_magnitude = regressor, max_magnitude

    def fit(self, features: np.ndarray, prediction: np.ndarray, y: np.ndarray) -> Self:
        self.regressor.fit(self._stack_inputs(features, prediction), np.abs(y - prediction))
        return self

    def predict(self, features: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        return self.regressor.predict(self._stack_inputs(features, prediction))

    def _stack_inputs(self, features: np.ndarray, prediction: np.ndarray) -> np.ndarray:
        return np.column_stack([features, prediction]).clip(-self.max_magnitude, self.max_magnitude)


class ResidualDistribution:
    """Residuals divided by each row's `scale`, signed so that intervals can be asymmetric."""

    def __init__(self, y: np.ndarray, prediction: np.ndarray, scale: np.ndarray) -> None:
        has_prediction = ~np.isnan(prediction + scale)
        self._scale_floor = _SCALE_FLOOR_FRACTION * scale[has_prediction].mean() or 1.0
        self._residuals = ((y - prediction) / (scale + self._scale_floor))[has_prediction]
        self._is_integer = bool((y == np.round(y)).all())
        min_count = max(_POINT_MASS_FRACTION * len(y), 5)
        sign_bound = -np.inf if y.min() < 0 else 0.0
        self._lower = y.min() if (y == y.min()).sum() >= min_count else sign_bound
        self._upper = y.max() if (y == y.max()).sum() >= min_count else np.inf

    def predict_quantiles(
        self, mean: np.ndarray, scale: np.ndarray, quantiles: ArrayLike
    ) -> np.ndarray:
        """Return shape (row, quantile), restricted to the target's support."""
        quantiles = np.atleast_1d(np.asarray(quantiles, dtype=float))
        for quantile in quantiles.tolist():
            validate_level(quantile, "quantiles")
        # The Weibull plotting position counts the new row, as a conformal rank does.
        offsets = np.quantile(self._residuals, quantiles, method="weibull")
        values = mean[:, None] + (scale[:, None] + self._scale_floor) * offsets
        return (np.round(values) if self._is_integer else values).clip(self._lower, self._upper)


def compute_interval_quantiles(level: float) -> list[float]:
    """Return the two quantiles that bound an equal-tailed interval of coverage `level`."""
    validate_level(level)
    return [(1 - level) / 2, (1 + level) / 2]


def generate_inner_splits(
    n_rows: int, groups: ArrayLike | None, random_state: int | None, max_held_out: float = 2000
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield five cross-validation splits, stopping once `max_held_out` rows were held out."""
    n_groups = 0 if groups is None else len(np.unique(groups))
    splitter_class, n_units = (GroupKFold, n_groups) if n_groups > 1 else (KFold, n_rows)
    splitter = splitter_class(min(_N_FOLDS, n_units), shuffle=True, random_state=random_state)
    n_held_out = 0
    for train, test in splitter.split(np.empty(n_rows), groups=groups if n_groups > 1 else None):
        yield train, test
        if (n_held_out := n_held_out + len(test)) >= max_held_out:
            return
