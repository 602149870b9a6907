"""Selecting a regression's family, and its transform, from the training rows.

A skewed y can come from skewed inputs and normal errors, so the rules judge the residuals of pilot
fits. They do not depend on the seed.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayestrees.data.dataset import Dataset
from bayestrees.data.training import get_spaced_indices
from bayestrees.families.base import Family
from bayestrees.families.count import Count
from bayestrees.families.normal import Normal, Student
from bayestrees.families.registry import FAMILIES_BY_NAME
from bayestrees.families.transform import MonotoneTransform
from bayestrees.families.transformed import Hurdle, Positive, Transformed
from bayestrees.selection.outliers import find_outliers
from bayestrees.selection.pilot import PilotFit, run_pilot

MAX_PILOT_ROWS, MIN_TOTAL_WEIGHT = 2000, 20
NOISE_FREE_VARIANCE = 0.03  # a residual variance so low that the inputs almost determine y

SCALE_NAMES = {1.0: "its own", 0.5: "a square-root", 0.25: "a fourth-root", 0.0: "a log"}
POWER_TOLERANCE = 0.01  # in log likelihood per row, between successive powers
MIN_GAIN, MIN_GAIN_PER_ROW = 6.0, 0.03  # in log likelihood, of a power over y's own scale
MAX_CROSSING_RATE, MAX_HETEROSCEDASTICITY = 0.05, 0.08  # beyond these, powers are tried
# Mixture errors can absorb signal: require n >= 300 or abs(skewness) > 1.3.
MIN_MIXTURE_WEIGHT, MIN_MIXTURE_SKEWNESS = 300, 1.3
MIN_PROPORTION_MAXIMUM = 0.5  # a target in [0, 1] that exceeds this is taken as bounded by 1
ROUND_BOUNDS, ROUND_BOUND_TOLERANCE = (0, 5, 10, 100), 0.03  # as a fraction of y's range

# An atom is a value of y with positive probability. If there are few values, all are atoms.
MAX_ORDINAL_VALUES, MIN_WEIGHT_PER_VALUE = 12, 4
MIN_END_ATOM_FRACTION, MIN_INNER_ATOM_FRACTION, MIN_ATOM_WEIGHT = 0.05, 0.3, 5
MAX_TAIL_WEIGHT, MAX_TAIL_FRACTION = 2, 0.015  # on the largest value of a count
# The residual variance over the mean. Far above these, a count mixes better as an amount.
DISPERSION_RANGE_WITH_ZEROS, DISPERSION_RANGE = (0.7, 40), (0.8, 2)
STUDENT_WINSORIZING_QUANTILES, STUDENT_INLIER_RANGE = (0.01, 0.99), (1, 10)


class Selection(NamedTuple):
    family: Family
    reason: str = ""
    is_skewed: bool = False  # variance trees would then bias the mean under normal errors


class FamilySelector:
    """With `is_restricted`, it selects only families made of normal and probit likelihoods."""

    def __init__(self, dataset: Dataset, is_restricted: bool = False) -> None:
        self.dataset, self.is_restricted = dataset, is_restricted
        self.values, inverse = np.unique(dataset.target, return_inverse=True)
        self.value_weights = np.bincount(inverse, dataset.weights)
        self.total_weight = self.value_weights.sum()
        self.fractions = self.value_weights / self.total_weight
        self.is_integer = bool((self.values == np.rint(self.values)).all())
        self.lower = 0.0 if self.values[0] >= 0 else None
        is_proportion = self.values[0] >= 0 and MIN_PROPORTION_MAXIMUM < self.values[-1] <= 1
        self.upper = 1.0 if is_proportion else None

    def select_automatically(self) -> Selection:
        if self.dataset.exposure is not None:
            return Selection(Count(), "an exposure was given")
        if len(self.values) == 1 or self.total_weight < MIN_TOTAL_WEIGHT:
            return Selection(self._build_normal(), "there are too few rows or values to judge y by")
        is_atom = self._find_atoms()
        if is_atom.any() and self._untransformed.variance < NOISE_FREE_VARIANCE:
            return Selection(self._build_normal(), "the inputs almost determine y")
        if not self.is_restricted and self._is_count():
            return Selection(Count(), "y is integers with the dispersion of counts")
        if is_atom[0] and self.values[0] == 0 and (is_atom.sum() == 1 or self.is_restricted):
            return self._select_hurdle()
        return self._select_censored(is_atom) if is_atom.any() else self._select_continuous()

    def select_named(self, name: str) -> Selection:
        match name:
            case "normal":
                family = Normal.from_dataset(self.dataset)
                return Selection(family, "", len(self.values) > 1 and self._untransformed.is_skewed)
            case "student":
                return Selection(self._build_student())
            case "positive":
                return self._select_positive()
            case "hurdle":
                return self._select_hurdle()
        return Selection(FAMILIES_BY_NAME[name].from_dataset(self.dataset))

    def _build_normal(self) -> Normal:
        return replace(Normal.from_dataset(self.dataset), lower=self.lower, upper=self.upper)

    def _build_student(self) -> Student:
        y, weights = self.dataset.target, self.dataset.weights
        limits = np.quantile(
            y, STUDENT_WINSORIZING_QUANTILES, weights=weights, method="inverted_cdf"
        )
        inliers = y[~find_outliers(self.dataset)]
        winsorized = y.clip(*limits).clip(inliers.min(), inliers.max())
        center, scale = self.dataset.compute_mean_and_sd(winsorized)
        bound = np.clip(np.abs(inliers - center).max() / scale, *STUDENT_INLIER_RANGE)
        return Student(center, scale, inlier_bound=float(bound))

    def _select_positive(self) -> Selection:
        if len(self.values) == 1:  # any transform fits one value, and this one fits it tightly
            y = float(self.values[0])
            transform = MonotoneTransform((-1e3, 1e3), (0.999 * y, 1.001 * y))
            return Selection(Positive(transform), "y has one value")
        linear = self._fit_pilot(1.0, 0.0, None, self._untransformed.fits)
        return self._select_errors(Positive, self._search_powers(linear, 0.0, None, min_gain=0))

    def _select_hurdle(self) -> Selection:
        amounts = self.dataset.select_rows(self.dataset.target > 0)
        amount, reason, _ = FamilySelector(amounts, self.is_restricted)._select_positive()
        assert isinstance(amount, Positive)
        zero_fraction = self.fractions[0] if self.values[0] == 0 else 0
        return Selection(Hurdle(amount), f"{zero_fraction:.0%} of y is 0. Elsewhere, {reason}")

    def _select_continuous(self) -> Selection:
        best = linear = self._untransformed
        lower, upper, trend = self.lower, self.upper, linear.heteroscedasticity
        is_misspecified = (
            linear.is_skewed or linear.compute_crossing_rate(lower, upper) > MAX_CROSSING_RATE
        )
        if is_misspecified or abs(trend) > MAX_HETEROSCEDASTICITY:
            if upper is None and linear.compute_moment(3) < 0 and trend < MAX_HETEROSCEDASTICITY:
                upper = self._estimate_upper_bound()
            if (lower, upper) != (None, None):
                min_gain = max(MIN_GAIN_PER_ROW, MIN_GAIN / linear.dataset.weights.sum())
                best = self._search_powers(linear, lower, upper, min_gain)
        if best is linear and not is_misspecified:
            is_noisy = linear.variance > NOISE_FREE_VARIANCE
            if linear.is_heavy_tailed and is_noisy and not self.is_restricted:
                return Selection(self._build_student(), "the errors are symmetric and heavy-tailed")
            return Selection(self._build_normal(), "the errors are about symmetric")
        if best is linear:
            best = self._fit_pilot(1.0, lower, self.upper, linear.fits)
        is_positive = self.values[0] > 0 and best.transform.y[0] == 0 and upper is None
        return self._select_errors(Positive if is_positive else Transformed, best)

    def _select_errors(self, family_type: type[Transformed], pilot: PilotFit) -> Selection:
        has_evidence = (
            pilot.dataset.weights.sum() >= MIN_MIXTURE_WEIGHT
            or abs(pilot.compute_moment(3)) > MIN_MIXTURE_SKEWNESS
        )
        is_mixture = bool(not self.is_restricted and pilot.is_skewed and has_evidence)
        ends = pilot.transform.y[0], pilot.transform.y[-1]
        is_censored = not self.is_restricted and bool(np.isin(self.values[[0, -1]], ends).any())
        sd = float(np.sqrt(pilot.variance))
        subject = "y is above 0, and" if family_type is Positive else "y, though skewed or bounded,"
        errors = "Gaussian-mixture" if is_mixture else "normal"
        return Selection(
            family_type(pilot.transform, is_mixture, is_censored, self.is_integer, sd, pilot.scale),
            f"{subject} can be fitted on {SCALE_NAMES[pilot.power]} scale with {errors} errors",
        )

    def _select_censored(self, is_atom: np.ndarray) -> Selection:
        reason = f"{self.fractions[is_atom].sum():.0%} of y lies on point masses"
        if is_atom.all():
            reason = f"y takes only {len(self.values)} values"
        if self.is_restricted:
            lower, upper = self.values[[0, -1]].tolist()
            return Selection(replace(self._build_normal(), lower=lower, upper=upper), reason)
        transform = MonotoneTransform.from_ranks(self.dataset, is_atom, self.lower, self.upper)
        sd = float(np.sqrt(self._untransformed.variance))
        family = Transformed(transform, False, True, self.is_integer, sd)
        return Selection(family, f"{reason}, so each is an interval-censored normal score")

    def _find_atoms(self) -> np.ndarray:
        n_values = len(self.values)
        # Counts thin out towards their largest value, and ratings do not.
        has_tail = self._has_thin_tail and n_values > 2 and self.is_integer and self.values[0] == 0
        is_ordinal = n_values <= min(MAX_ORDINAL_VALUES, self.total_weight / MIN_WEIGHT_PER_VALUE)
        if is_ordinal and not has_tail:
            return np.ones(n_values, bool)
        min_fractions = np.full(n_values, MIN_INNER_ATOM_FRACTION)
        min_fractions[[0, -1]] = MIN_END_ATOM_FRACTION
        return (self.fractions >= min_fractions) & (self.value_weights >= MIN_ATOM_WEIGHT)

    @property
    def _has_thin_tail(self) -> bool:
        return self.value_weights[-1] <= max(MAX_TAIL_WEIGHT, MAX_TAIL_FRACTION * self.total_weight)

    def _is_count(self) -> bool:
        has_zeros, n_values = self.values[0] == 0, len(self.values)
        if not (self.is_integer and self.values[0] >= 0 and self._has_thin_tail):
            return False
        if has_zeros and self._has_trough_at_one():
            return False
        pilot = self._untransformed
        ratio = pilot.variance * pilot.scale**2 / pilot.dataset.compute_mean(pilot.dataset.target)
        if has_zeros and n_values > 2 and _is_between(ratio, DISPERSION_RANGE_WITH_ZEROS):
            return True
        return n_values > MAX_ORDINAL_VALUES and _is_between(ratio, DISPERSION_RANGE)

    def _has_trough_at_one(self) -> bool:
        """Many zeros, few ones, then more again: rounded amounts, not counts of events."""
        ones = self.value_weights[self.values == 1].sum()
        smaller_mode = min(self.value_weights[0], self.value_weights[1:].max())
        return bool(smaller_mode > 2 * ones + 4 * np.sqrt(ones + 1))  # twice, plus 4 Poisson sds

    def _estimate_upper_bound(self) -> float:
        """The top of a scale such as 0 to 100, or else a little above the largest value."""
        maximum, tolerance = self.values[-1], ROUND_BOUND_TOLERANCE * np.ptp(self.values)
        extrapolated = maximum + (maximum - self.values[-min(6, len(self.values))])
        return float(next((x for x in ROUND_BOUNDS if 0 <= x - maximum < tolerance), extrapolated))

    def _search_powers(
        self, linear: PilotFit, lower: float | None, upper: float | None, min_gain: float
    ) -> PilotFit:
        """Descend the powers until one fits worse. The best must beat `linear` by `min_gain`."""
        best = linear
        for power in list(SCALE_NAMES)[1:]:
            pilot = self._fit_pilot(power, lower, upper)
            gain = pilot.log_likelihood - best.log_likelihood
            if gain < -POWER_TOLERANCE:
                break
            best = pilot if gain > POWER_TOLERANCE else best
        return best if best.log_likelihood - linear.log_likelihood > min_gain else linear

    @cached_property
    def _untransformed(self) -> PilotFit:
        return self._fit_pilot(1.0, None, None)

    @cached_property
    def _subsample(self) -> Dataset:
        """Evenly spaced rows, whose total weight is also at most MAX_PILOT_ROWS."""
        rows = self.dataset.select_rows(get_spaced_indices(self.dataset.n_rows, MAX_PILOT_ROWS))
        return replace(rows, weights=rows.weights * min(1, MAX_PILOT_ROWS / rows.weights.sum()))

    def _fit_pilot(
        self, power: float, lower: float | None, upper: float | None, fits: np.ndarray | None = None
    ) -> PilotFit:
        transform, scale = MonotoneTransform.from_power(self.dataset, power, lower, upper)
        if fits is None:
            fits = run_pilot(self._subsample, transform.to_latent(self._subsample.target))
        return PilotFit(self._subsample, power, transform, scale, fits)


def _is_between(value: float, bounds: tuple[float, float]) -> bool:
    return bool(bounds[0] < value < bounds[1])
