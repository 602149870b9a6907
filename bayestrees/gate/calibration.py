"""What a gate estimates on held-out rows: its routing policy and its conformal intervals."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayestrees.data.checks import declare_keys
from bayestrees.data.labels import quote_values
from bayestrees.data.target import to_regression_target, validate_target
from bayestrees.errors import InputError
from bayestrees.gate.assessment import Scores, assess_scores
from bayestrees.gate.policies import RatePolicy, RiskControlPolicy
from bayestrees.gate.reasons import Mask, Reason
from bayestrees.gate.risks import build_risk_constraints, select_pilot_rows
from bayestrees.gate.scorers import EstimatorScorer, Scorer, attach_novelty
from bayestrees.gate.settings import FiniteNonNegative, GateSettings
from bayestrees.validation.bounds import compute_conformal_rank
from bayestrees.validation.duplicates import find_duplicate_groups
from bayestrees.validation.splits import extract_column

_MIN_HALF_WIDTH = 0.05  # as a fraction of the mean width
_MAX_UNFAMILIAR_RATE = 0.15  # if new groups fail the joint support check this often, disable it


@declare_keys("factor least_arm from_zero whole")
@dataclass(frozen=True)
class ConformalScale:
    """Split conformal calibration: scales an interval about its point nearest the prediction."""

    factor: FiniteNonNegative
    min_half_width: FiniteNonNegative = 0.0  # lets an interval of zero width grow
    is_nonnegative: bool = False  # of the target
    is_integer: bool = False

    @classmethod
    def fit(cls, scores: Scores, observed: NDArray, level: float) -> Self:
        """The smallest scale that covers a new row with probability `level`."""
        rank = compute_conformal_rank(len(observed), level)
        if rank > len(observed):
            min_rows = math.ceil(round(level / (1 - level), 9))
            raise InputError(
                f"Conformal intervals at `level={level:g}` need at least {min_rows} calibration "
                f"rows; got {len(observed)}."
            )
        values = np.concatenate([observed, scores.lower, scores.upper])
        unscaled = cls(
            factor=1.0,
            min_half_width=_MIN_HALF_WIDTH * float(np.mean(scores.upper - scores.lower)) or 1.0,
            is_nonnegative=bool((values >= 0).all()),
            is_integer=bool((values == np.round(values)).all()),
        )
        center, below, above = unscaled._split_intervals(scores)
        nonconformity = np.maximum((center - observed) / below, (observed - center) / above)
        # Many counts tie at the quantile, and rounding must not exclude them.
        return replace(unscaled, factor=float(np.sort(nonconformity)[rank - 1]) * (1 + 1e-9))

    def scale_intervals(self, scores: Scores) -> Scores:
        center, below, above = self._split_intervals(scores)
        lower, upper = center - self.factor * below, center + self.factor * above
        if self.is_nonnegative:
            lower, upper = np.maximum(lower, 0), np.maximum(upper, 0)
        if self.is_integer:
            lower, upper = np.minimum(np.ceil(lower), np.floor(upper)), np.floor(upper)
        margin = self.factor * scores.width_margin
        return replace(scores, lower=lower, upper=upper, width_margin=margin)

    def _split_intervals(self, scores: Scores) -> tuple[NDArray, NDArray, NDArray]:
        center = np.clip(scores.mean, scores.lower, scores.upper)  # a skewed mean can lie outside
        half_widths = [center - scores.lower, scores.upper - center]
        below, above = np.maximum(half_widths, self.min_half_width)
        return center, below, above


@declare_keys("policy stretch combinations")
@dataclass(frozen=True)
class Calibration:
    """The state that a model file stores beside the gate's settings."""

    policy: RatePolicy | RiskControlPolicy | None = None  # None: a width limit
    conformal_scale: ConformalScale | None = None
    check_joint: bool = True  # whether novelty detection includes the joint support check


def calibrate_gate(
    scorer: Scorer, settings: GateSettings, X: Any, y: Any, groups: Any, exposure: Any
) -> Calibration:
    """Calibrate on held-out rows. A regression `scorer` without intervals is fitted with some."""
    scores, encoded = scorer.score_rows(X, settings.level, exposure)
    constraints = build_risk_constraints(settings, scorer.classes)
    lacks_intervals = not (len(scorer.classes) or scorer.has_intervals)
    observed, is_used = np.zeros(len(encoded)), np.ones(len(encoded), dtype=bool)
    if settings.needs_target or lacks_intervals:
        observed = _validate_observed(y, len(encoded), scorer.classes)
        if detector := scorer.novelty_detector:
            is_used = _exclude_training_rows(detector.find_training_rows(encoded))
    units = _assign_units(groups, encoded, group_duplicates=bool(constraints) or lacks_intervals)

    if lacks_intervals and isinstance(scorer, EstimatorScorer):
        is_used &= ~scorer.fit_intervals(scores.mean, encoded, observed, units)
        scores = scorer.predict_intervals(scores.mean, encoded)
    scores, encoded, observed = scores.select_rows(is_used), encoded[is_used], observed[is_used]
    units = pd.factorize(units[is_used])[0]

    is_pilot, pilot_rows, check_joint = np.zeros(len(units), dtype=bool), None, True
    if settings.max_error is not None and groups is None:
        training = scorer.score_training_rows(settings.level)
        pilot_rows = assess_scores(training, scorer.classes, settings) if training else None
    if constraints and not pilot_rows and (settings.max_error is not None or groups is not None):
        is_pilot = select_pilot_rows(units, constraints[0].limit, 1 - settings.confidence)
    if groups is not None and (detector := scorer.novelty_detector):
        # The tested rule must not depend on the tested rows.
        pilot = encoded[is_pilot] if constraints else encoded
        n_unfamiliar = detector.detect_novelty(pilot)[Reason.UNFAMILIAR].sum()
        check_joint = bool(n_unfamiliar < _MAX_UNFAMILIAR_RATE * len(pilot))

    scores = attach_novelty(scorer, scores, encoded, check_joint)
    rows = assess_scores(scores, scorer.classes, settings)
    policy: RatePolicy | RiskControlPolicy | None = None
    if constraints:
        group_indices = units if units.max() + 1 < len(units) else None
        policy = RiskControlPolicy.calibrate(
            rows, observed, constraints, settings.confidence, is_pilot, group_indices, pilot_rows
        )
    elif settings.review_rate is not None:
        policy = RatePolicy.calibrate(rows, settings.review_rate)
    is_conformal = settings.conformal or lacks_intervals
    scale = ConformalScale.fit(scores, observed, settings.level) if is_conformal else None
    return Calibration(policy, scale, check_joint)


def _validate_observed(y: Any, n_rows: int, classes: NDArray) -> NDArray:
    if not len(classes):
        return to_regression_target(y, n_rows)
    observed = validate_target(y, n_rows)
    if set(classes).isdisjoint(observed):
        raise InputError(
            f"No calibration label is one of the classes {quote_values(classes)}; "
            f"`y` has {quote_values(pd.unique(observed), 5)}."
        )
    return observed


def _exclude_training_rows(is_training_row: Mask) -> Mask:
    if is_training_row.all():
        raise InputError(
            "These calibration rows are training rows or duplicates of them, so they understate "
            "the error. Calibrate on held-out rows, or let bayestrees.fit_gate split the table."
        )
    if is_training_row.any():
        warnings.warn(
            f"{is_training_row.sum():,} of {len(is_training_row):,} calibration rows duplicate a "
            "training row, and are excluded.",
            stacklevel=4,
        )
    return ~is_training_row


def _assign_units(groups: Any, encoded: NDArray, group_duplicates: bool) -> NDArray[np.intp]:
    """The zero-based index of each row's independent sampling unit."""
    if isinstance(groups, str):
        raise InputError(f"`groups` needs one value for each row, such as X[{groups!r}].")
    if groups is not None:
        no_columns = pd.DataFrame(index=range(len(encoded)))
        return pd.factorize(extract_column(no_columns, groups, "groups")[1])[0]
    duplicates = find_duplicate_groups(encoded) if group_duplicates else None
    return np.arange(len(encoded)) if duplicates is None else duplicates
