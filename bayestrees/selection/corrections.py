"""Corrections to predictions after sampling. The likelihood never sees them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from annotated_types import Interval
from scipy.optimize import brentq, minimize_scalar

from bayestrees.data.checks import FiniteFloat, declare_keys
from bayestrees.data.dataset import Dataset
from bayestrees.families.base import BlockDraws, Family
from bayestrees.selection.outliers import find_outliers

# The intercept is calibrated on about this many predictions: draws times rows.
_MAX_ROWS, _N_PREDICTIONS, _MIN_DRAWS, _MAX_DRAWS = 50_000, 500_000, 16, 256
_MAX_SHIFT = 1.0  # in standard units, or on the log scale
# The temperature is learned on folds, until enough rows have been held out.
_MIN_ROWS, _N_FOLDS, _MAX_FITS, _ENOUGH_HELD_OUT, _MAX_FOLD_ROWS = 60, 5, 3, 800, 2000
_TEMPERATURE_BOUNDS, _LOG_TEMPERATURE_SD = (0.6, 3.0), 0.4  # the prior on its logarithm
_MIN_PROBABILITY = 1e-4  # so that one mislabelled row cannot determine it


@declare_keys("intercept_shift inverse_temperature max_rate")
@dataclass(frozen=True)
class Corrections:
    intercept_shift: FiniteFloat = 0.0
    # Multiplies each row's mean logits, and leaves the draws' deviations from them unchanged.
    inverse_temperature: Annotated[float, Interval(gt=0, lt=100)] = 1.0
    max_rate: Annotated[float, Interval(gt=0, lt=math.inf)] | None = None

    def apply(self, draws: BlockDraws) -> BlockDraws:
        parameters, shift = draws.parameters, self.intercept_shift
        if shift and "means" in parameters and parameters["means"].shape[1] > 1:
            # Mixture errors shift in proportion to variance, as their narrow core is well known.
            variances = parameters["sds"] ** 2
            total = (parameters["shares"] * variances).sum(axis=1, keepdims=True)
            parameters = parameters | {"means": parameters["means"] + shift * variances / total}
            shift = 0.0

        def evaluate(name: str) -> np.ndarray:
            values = draws[name]
            if name == "mean" and shift:
                values = values + np.float32(shift)
            if name == "mean" and self.max_rate:
                values = np.minimum(values, math.log(self.max_rate))
            if self.inverse_temperature != 1:
                values = values + np.float32(self.inverse_temperature - 1) * values.mean(axis=0)
            return values

        return BlockDraws(evaluate, parameters, draws.exposure)


def estimate_max_rate(dataset: Dataset) -> float:
    """The highest rate that a training row could have had, at about two standard errors.

    Where the predictor is uncertain, a few huge draws of exp(predictor) would dominate the mean.
    """
    exposure = 1.0 if dataset.exposure is None else dataset.exposure
    return float(np.max((np.sqrt(dataset.target) + 1) ** 2 / exposure))


def calibrate_intercept(
    family: Family,
    corrections: Corrections,
    dataset: Dataset,
    evaluate_draws: Callable[[Dataset, int], BlockDraws],
) -> Corrections:
    """Shift the intercept so that the training rows' mean prediction equals their mean target.

    The mean of a skewed target depends on its far tail, which no likelihood knows well. The sample
    mean needs no such knowledge. `evaluate_draws` takes the rows and a number of draws.
    """
    if (is_outlier := find_outliers(dataset)).any():
        dataset = dataset.select_rows(~is_outlier)
    target_mean, (center, scale) = dataset.compute_mean(dataset.target), family.units
    if dataset.n_rows > _MAX_ROWS:
        order = np.argsort(dataset.target, kind="stable")
        dataset = dataset.select_rows(order[:: -(-dataset.n_rows // _MAX_ROWS)])
    n_draws = int(np.clip(_N_PREDICTIONS // dataset.n_rows, _MIN_DRAWS, _MAX_DRAWS))
    draws = evaluate_draws(dataset, n_draws)

    def compute_bias(shift: float) -> float:
        shifted = replace(corrections, intercept_shift=shift).apply(draws)
        means = family.compute_mean(shifted).mean(axis=0, dtype=np.float64)
        return center + scale * dataset.compute_mean(means[: dataset.n_rows]) - target_mean

    if not compute_bias(-_MAX_SHIFT) < 0 < compute_bias(_MAX_SHIFT):
        return corrections  # a constant target, or a fit that diverged
    shift = brentq(compute_bias, -_MAX_SHIFT, _MAX_SHIFT, xtol=1e-4)
    return replace(corrections, intercept_shift=shift)


def calibrate_temperature(
    family: Family, dataset: Dataset, fit_and_evaluate: Callable[[Dataset, Dataset], BlockDraws]
) -> Corrections:
    """Temperature scaling, since averaging over draws makes separable classes underconfident.

    `fit_and_evaluate` makes a short fit on its first argument, and evaluates it on the second.
    """
    n_rows = dataset.n_rows
    if n_rows < _MIN_ROWS:
        return Corrections()
    # Distinct rows are sorted by class, so these folds are stratified.
    fold, folds = np.arange(n_rows) % max(_N_FOLDS, n_rows // _MAX_FOLD_ROWS), []
    for index in range(min(-(-_ENOUGH_HELD_OUT * _N_FOLDS // n_rows), _MAX_FITS)):
        held_out = dataset.select_rows(fold == index)
        folds.append((held_out, fit_and_evaluate(dataset.select_rows(fold != index), held_out)))

    def compute_loss(log_value: float) -> float:
        corrections, loss = Corrections(inverse_temperature=float(np.exp(log_value))), 0.0
        for held_out, draws in folds:
            probabilities = family.compute_mean(corrections.apply(draws)).mean(axis=0)
            observed = probabilities[np.arange(held_out.n_rows), held_out.target.astype(np.intp)]
            loss -= held_out.weights @ np.log(observed + _MIN_PROBABILITY)
        return loss + (log_value / _LOG_TEMPERATURE_SD) ** 2 / 2

    best = minimize_scalar(
        compute_loss, bounds=np.log(_TEMPERATURE_BOUNDS), options={"xatol": 0.02}
    )
    return Corrections(inverse_temperature=round(float(np.exp(best.x)), 2))
