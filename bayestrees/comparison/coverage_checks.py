"""Tests of whether intervals have calibrated coverage around an unbiased mean."""

from collections.abc import Iterable
from enum import IntEnum, StrEnum
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from bayestrees.comparison.fitting import PooledFits
from bayestrees.comparison.metrics import CONFIDENCE, Estimate, estimate_mean
from bayestrees.comparison.problem import Problem
from bayestrees.validation.bounds import compute_binomial_interval

_MAX_CALIBRATION_BINS = 10
_MIN_BIN_ROWS = 20
_MAX_BANDS = 5
_MIN_BAND_ROWS = 50
_FAILURE_CONFIDENCE = 0.99  # stricter than `CONFIDENCE`, because there are several tests
# With enough rows any deviation is significant, so deviations up to these tolerances pass.
_BIAS_TOLERANCE = 0.05  # times the RMSE, or the mean of the target if that is smaller
_MISCOVERAGE_TOLERANCE = 0.2  # times the nominal miscoverage, 1 - level
_ASYMMETRY_TOLERANCE = 0.3  # likewise, for the difference between the two tails
_BAND_TOLERANCE = 0.5  # likewise, within one band of predictions
# Beyond these limits a test is inconclusive even when its deviation is not significant.
_MAX_RELATIVE_BIAS = 0.2  # times the mean of the target
_MAX_COVERAGE_MARGIN = 0.1


class Severity(IntEnum):
    PASSED = 0
    CONSERVATIVE = 1
    INCONCLUSIVE = 2
    FAILED = 3


class Finding(StrEnum):
    """The defect that a check tests for. Values are display labels."""

    BIAS = "biased"
    ASYMMETRY = "lopsided"
    UNDERCOVERAGE = "too narrow"
    OVERCOVERAGE = "cautious"
    BAND_UNDERCOVERAGE = "uneven"
    MISCALIBRATION = "at odds with what happened"
    INSUFFICIENT_DATA = "too few rows to tell"


class IntervalCheck(NamedTuple):
    """The result of one test. `worst_band` is the row of `bands` behind `BAND_UNDERCOVERAGE`."""

    severity: Severity
    finding: Finding
    worst_band: dict[str, float] | None = None


def _assign_quantile_bins(values: np.ndarray, max_bins: int, min_rows: int) -> np.ndarray:
    """Return each row's bin index. Ties share a bin, so the result is independent of row order."""
    n_bins = np.clip(len(values) // min_rows, 1, max_bins)
    bin_indices = np.sort(values).searchsorted(values) * n_bins // len(values)
    return np.unique(bin_indices, return_inverse=True)[1]


def compute_calibration_bins(problem: Problem, pooled: PooledFits) -> pd.DataFrame:
    """Compute a classifier's reliability curve, with an exact interval for each observed rate."""
    event_class = 1 if problem.n_classes == 2 else pooled["prediction"]
    rows = pooled.rows.filter(["probability", "lower", "upper"])
    indices = _assign_quantile_bins(pooled["probability"], _MAX_CALIBRATION_BINS, _MIN_BIN_ROWS)
    bins = rows.assign(observed=problem.observed == event_class).groupby(indices)
    table = bins.mean().assign(rows=bins.size()).reset_index(drop=True)
    counts = zip(bins["observed"].sum(), table["rows"], strict=True)
    lower, upper = np.transpose([compute_binomial_interval(k, n, CONFIDENCE) for k, n in counts])
    return table.assign(observed_lower=lower, observed_upper=upper)


def compute_coverage_bands(problem: Problem, pooled: PooledFits) -> pd.DataFrame:
    """Compute bias and coverage in up to `_MAX_BANDS` quantile bins of the prediction."""
    observed, prediction = problem.observed, pooled["prediction"]
    is_below, is_above = observed < pooled["lower"], observed > pooled["upper"]
    band_indices = _assign_quantile_bins(prediction, _MAX_BANDS, _MIN_BAND_ROWS)
    per_row = {"bias": prediction - observed, "coverage": ~(is_below | is_above)}
    rows = []
    for index in range(band_indices.max() + 1):
        mask = band_indices == index
        row = {"band": index + 1, "rows": mask.sum()}
        row |= {"prediction": prediction[mask].mean(), "observed": observed[mask].mean()}
        for name, values in per_row.items():
            mean = estimate_mean(values, mask)
            row |= {name: mean.value, f"{name}_std_error": mean.compute_std_error(problem.clusters)}
        rows.append(row | {"below": is_below[mask].mean(), "above": is_above[mask].mean()})
    return pd.DataFrame(rows)


def check_intervals(problem: Problem, pooled: PooledFits, level: float) -> list[IntervalCheck]:
    """Test a regression's intervals, and return the checks that did not pass, most severe first."""
    observed, lower, upper = problem.observed, pooled["lower"], pooled["upper"]
    alpha, tail = 1 - level, (1 - level) / 2
    below = _estimate_tail_rate(observed < lower, observed == lower, tail)
    above = _estimate_tail_rate(observed > upper, observed == upper, tail)
    coverage = check_coverage(problem, below + above, level)
    asymmetry = _grade_deviation(problem, above - below, _ASYMMETRY_TOLERANCE * alpha, alpha)
    larger_tail = max(below, above, key=lambda rate: rate.value)
    if larger_tail.value > tail and coverage.finding != Finding.UNDERCOVERAGE:
        excess = Estimate(larger_tail.value - tail, larger_tail.influence)
        tolerance, variance = _MISCOVERAGE_TOLERANCE * alpha, tail * (1 - tail)
        asymmetry = max(asymmetry, _grade_deviation(problem, excess, tolerance, variance))
    bias = check_bias(problem, pooled["prediction"])
    checks = [bias, IntervalCheck(asymmetry, Finding.ASYMMETRY), coverage]
    if coverage.severity < Severity.FAILED:
        checks.append(_check_bands(compute_coverage_bands(problem, pooled), level))
    return sort_findings(checks)


def sort_findings(checks: Iterable[IntervalCheck]) -> list[IntervalCheck]:
    """Drop the checks that passed, and sort the rest by descending severity."""
    return sorted((check for check in checks if check.severity), key=lambda check: -check.severity)


def check_bias(problem: Problem, prediction: np.ndarray) -> IntervalCheck:
    """Test the mean of `prediction`, a value or a positive-class probability, for bias."""
    observed = problem.observed
    bias = estimate_mean(prediction - observed)
    scale = observed.mean() if observed.min() >= 0 else np.inf
    tolerance = _BIAS_TOLERANCE * min(scale, np.sqrt(np.mean(np.square(prediction - observed))))
    severity = _grade_deviation(problem, bias, tolerance)
    if abs(bias.value) > _MAX_RELATIVE_BIAS * scale:
        severity = max(severity, Severity.INCONCLUSIVE)
    return IntervalCheck(severity, Finding.BIAS)


def check_coverage(problem: Problem, miscoverage: Estimate, level: float) -> IntervalCheck:
    """Test `miscoverage` against its nominal value, 1 - `level`."""
    excess = Estimate(miscoverage.value - (1 - level), miscoverage.influence)
    variance = level * (1 - level)
    severity = _grade_deviation(problem, excess, _MISCOVERAGE_TOLERANCE * (1 - level), variance)
    if excess.value > 0 and severity:
        return IntervalCheck(severity, Finding.UNDERCOVERAGE)
    if not _compute_margin(problem, excess, CONFIDENCE, variance) <= _MAX_COVERAGE_MARGIN:
        return IntervalCheck(Severity.INCONCLUSIVE, Finding.INSUFFICIENT_DATA)
    return IntervalCheck(min(severity, Severity.CONSERVATIVE), Finding.OVERCOVERAGE)


def _estimate_tail_rate(is_beyond: np.ndarray, is_tied: np.ndarray, tail: float) -> Estimate:
    """Estimate the rate beyond one bound, resolving ties on the bound toward the nominal `tail`.

    A discrete target has a point mass on the bound, so no bound gives exactly `tail`. The bound is
    a valid quantile if `tail` lies between the strict and the inclusive rate.
    """
    strict, inclusive = estimate_mean(is_beyond), estimate_mean(is_beyond | is_tied)
    if strict.value <= tail <= inclusive.value:
        return Estimate(tail, strict.influence)
    return strict if strict.value > tail else inclusive


def _check_bands(bands: pd.DataFrame, level: float) -> IntervalCheck:
    std_error = np.fmax(bands["coverage_std_error"], np.sqrt(level * (1 - level) / bands["rows"]))
    margin = stats.norm.isf((1 - _FAILURE_CONFIDENCE) / len(bands)) * std_error
    is_undercovered = level - bands["coverage"] > np.maximum(margin, _BAND_TOLERANCE * (1 - level))
    if len(bands) == 1 or not is_undercovered.any():
        return IntervalCheck(Severity.PASSED, Finding.BAND_UNDERCOVERAGE)
    worst_band = bands.loc[bands.loc[is_undercovered, "coverage"].idxmin()]
    return IntervalCheck(Severity.FAILED, Finding.BAND_UNDERCOVERAGE, worst_band.to_dict())


def _grade_deviation(
    problem: Problem, deviation: Estimate, tolerance: float, variance: float = 0.0
) -> Severity:
    """Grade a `deviation` that exceeds `tolerance` by the confidence at which it is significant."""
    confidences = {Severity.FAILED: _FAILURE_CONFIDENCE, Severity.INCONCLUSIVE: CONFIDENCE}
    for severity, confidence in confidences.items():
        margin = _compute_margin(problem, deviation, confidence, variance)
        if abs(deviation.value) > np.maximum(tolerance, margin):
            return severity
    return Severity.PASSED


def _compute_margin(
    problem: Problem, excess: Estimate, confidence: float, variance: float
) -> float:
    """`variance` is per row under the null. It bounds the margin if no miscoverage is observed."""
    null_margin = stats.norm.isf((1 - confidence) / 2) * np.sqrt(variance / len(problem.observed))
    return float(np.maximum(excess.compute_margin(problem.clusters, confidence), null_margin))
