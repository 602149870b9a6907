"""Sequential tests of a gate's audited error rates against its risk constraints.

The alarm is a Shiryaev-Roberts e-process: a mixture of likelihood ratios over change points and
elevated rates. While each case's error probability is at most the limit, it is a nonnegative
supermartingale, so by Ville's inequality it ever reaches 1 / `alpha` with probability at most
`alpha`. Each ratio starts at its change point, so a long history does not mask a recent change.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bayestrees.data.labels import quote_value
from bayestrees.gate.reasons import Reason
from bayestrees.gate.risks import ClassCount, RiskConstraint, count_by_class, find_errors
from bayestrees.gate.settings import RiskKind
from bayestrees.review.cases import AUTOMATIC_CODES, hash_to_unit_interval
from bayestrees.review.cells import GateMetadata, hash_case_keys, parse_label_column
from bayestrees.validation.bounds import compute_binomial_interval

# The columns that `evaluate_sample` reads. `known_at` is the time of the first verdict.
SAMPLE_COLUMNS = (
    *("case", "decided_at", "known_at", "reason"),
    *("verdict", "prediction", "lower", "upper"),
)
ALARM_ALPHA = 0.05  # the false-alarm probability of one gate, over all constraints and all time

_WEIGHT_BY_ODDS_RATIO = {1.4: 0.15, 2.1: 0.55, 4.0: 0.2, 20.0: 0.1}  # the prior on elevated rates
_INITIAL_WEIGHT = 0.1  # the prior probability that the constraint never held
_MEDIAN_CHANGE_POINT = 3000  # of the remaining prior weight, in cases
_WARNING_ODDS_RATIO, _WARNING_THRESHOLD = 2.1, 3.5


def find_alarm_index(errors: NDArray, limit: float, alpha: float = ALARM_ALPHA) -> int | None:
    """The index of the first case at which the test rejects an error rate <= `limit`, if any."""
    horizons = _MEDIAN_CHANGE_POINT + np.arange(1, len(errors) + 1)
    remaining_weights = (1 - _INITIAL_WEIGHT) * _MEDIAN_CHANGE_POINT / horizons
    change_weights = -np.diff(remaining_weights, prepend=1.0)
    log_e_values = np.log(remaining_weights)
    for odds_ratio, weight in _WEIGHT_BY_ODDS_RATIO.items():
        log_ratios = _accumulate_log_ratios(errors, limit, odds_ratio)
        log_sums = np.logaddexp.accumulate(np.log(weight * change_weights) - log_ratios[:-1])
        log_e_values = np.logaddexp(log_e_values, log_ratios[1:] + log_sums)
    rejections = np.flatnonzero(log_e_values >= -np.log(alpha))
    return int(rejections[0]) if len(rejections) else None


def compute_warning_statistics(errors: NDArray, limit: float) -> NDArray[np.float64]:
    """Page's CUSUM after each case, scaled so that 1 is the warning threshold.

    It detects a change sooner than the alarm because it does not bound false warnings.
    """
    log_ratios = _accumulate_log_ratios(errors, limit, _WARNING_ODDS_RATIO)
    return (log_ratios - np.minimum.accumulate(log_ratios))[1:] / _WARNING_THRESHOLD


def _accumulate_log_ratios(errors: NDArray, limit: float, odds_ratio: float) -> NDArray[np.float64]:
    """Log likelihood ratios of the first 0, 1, 2... cases, for `odds_ratio` relative to `limit`."""
    increments = errors * np.log(odds_ratio) - np.log1p(limit * (odds_ratio - 1))
    return np.cumulative_sum(increments, include_initial=True)


@dataclass(frozen=True)
class Audit:
    """One gate's observed error rate under one constraint, or none. `str` gives a summary."""

    gate_id: str
    constraint: RiskConstraint | None
    description: str  # the counted rows and their error, as in "automatic decisions were wrong"
    # One row per case, in test order: `decided_at`, `known_at`, `error` and `waiting`.
    cases: pd.DataFrame = field(repr=False, compare=False)
    alarm_index: int | None = None
    class_counts: tuple[ClassCount, ...] = ()

    @property
    def reviewed_count(self) -> int:
        return int((~self.cases["waiting"]).sum())

    @property
    def error_count(self) -> int:
        return int(self.cases["error"].sum())

    @property
    def certified_error(self) -> float | None:
        return self.constraint.limit if self.constraint else None

    @property
    def interval(self) -> tuple[float, float]:
        """The exact (Clopper-Pearson) 95% interval of the error rate."""
        lower, upper = compute_binomial_interval(self.error_count, self.reviewed_count)
        return float(lower), float(upper)

    @property
    def alarm(self) -> bool:
        """Whether the sequential test has rejected the constraint."""
        return self.alarm_index is not None

    @property
    def warning(self) -> bool:
        """Whether the CUSUM is at its threshold, without an alarm."""
        if self.constraint is None or self.alarm:
            return False
        errors = self.cases["error"].to_numpy()
        return bool(compute_warning_statistics(errors, self.constraint.limit)[-1] >= 1)

    @property
    def headline(self) -> str:
        """One sentence on the CUSUM's highest excursion (alarm) or current one (warning), or ""."""
        if self.constraint is None or not (self.alarm or self.warning):
            return ""
        errors = self.cases["error"].to_numpy()
        statistics = compute_warning_statistics(errors, self.constraint.limit)
        end = int(statistics.argmax()) + 1 if self.alarm else len(errors)
        excursion = errors[np.flatnonzero(statistics[:end] == 0).max(initial=-1) + 1 : end]
        gate = f"Gate {self.gate_id}" if self.gate_id else "The gate"
        status = "has broken" if self.alarm else "may be breaking"
        return (
            f"{gate} {status} its promise of at most {self.constraint}: in one stretch, "
            f"{excursion.sum():,} of {len(excursion):,} {self.description}."
        )

    def __str__(self) -> str:
        lower, upper = self.interval
        waiting_count = len(self.cases) - self.reviewed_count
        sentences = [
            f"Audit: {self.error_count:,} of {self.reviewed_count:,} {self.description}: "
            f"{self.error_count / self.reviewed_count:.1%} "
            f"(95% interval {lower:.1%} to {upper:.1%}).",
            self._describe_comparison(self.constraint.limit) if self.constraint else "",
            f"{waiting_count:,} routed cases that may count still wait." if waiting_count else "",
        ]
        return " ".join(filter(None, sentences))

    def _describe_comparison(self, limit: float) -> str:
        limit_text = f"the certified {limit * 100:g}%"
        lower, upper = self.interval
        if lower > limit:
            return f"That is above {limit_text}: fit and calibrate again on recent rows."
        if self.alarm or self.warning:
            return f"That average hides a stretch above {limit_text}."
        if upper <= limit:
            return f"That is within {limit_text}."
        return f"That neither confirms nor contradicts {limit_text}."


def is_in_sample(metadata: GateMetadata, key: str, reason: str) -> bool:
    """Whether a case belongs to the random sample of its gate's decisions."""
    flags = Reason.from_text(reason)
    if reason in AUTOMATIC_CODES or Reason.PROMISE_BROKEN in flags or not metadata.audit_share:
        return flags == Reason.AUDIT
    return hash_to_unit_interval(f"sample {key}") < metadata.audit_share


def evaluate_sample(
    metadata: GateMetadata, sample: pd.DataFrame, skip_unreadable: bool = False
) -> list[Audit]:
    """Test each of a gate's constraints on an unbiased `sample` of its decisions."""
    sample = _sort_for_testing(sample)
    is_automated = sample["reason"].isin(AUTOMATIC_CODES).to_numpy()
    observed = parse_label_column(sample["verdict"], metadata.choices, skip_unreadable)
    predicted = parse_label_column(sample["prediction"], metadata.choices, skip_unreadable)
    is_known = (observed.notna() & predicted.notna()).to_numpy()
    observed, predicted = observed.to_numpy()[is_known], predicted.to_numpy()[is_known]
    outcomes = predicted, observed, is_automated[is_known]
    counts = count_by_class(*outcomes) if metadata.choices else ()

    audits = []
    constraints: Sequence[RiskConstraint | None] = metadata.constraints
    for constraint in constraints or [None]:
        alarm_index = None
        is_counted, errors = is_automated & is_known, np.zeros(len(sample), dtype=bool)
        if constraint is not None:
            is_counted[is_known], errors[is_known] = constraint.compute_losses(*outcomes)
            if constraint.kind.is_class_conditional:  # an unanswered case may be of that class
                is_counted |= ~is_known & ~is_automated
            alpha = ALARM_ALPHA / len(metadata.limits)
            alarm_index = find_alarm_index(errors[is_counted], constraint.limit, alpha)
        elif metadata.choices or metadata.tolerance is not None:
            errors[is_known] = find_errors(*outcomes[:2], metadata.tolerance, metadata.relative)
        else:
            lower = parse_label_column(sample["lower"][is_known], ())
            upper = parse_label_column(sample["upper"][is_known], ())
            errors[is_known] = (observed < lower) | (observed > upper)
        if (is_counted & is_known).any():
            cases = sample[["decided_at", "known_at"]].assign(error=errors, waiting=~is_known)
            cases, text = cases[is_counted], _describe_errors(metadata, constraint)
            audits.append(Audit(metadata.gate_id, constraint, text, cases, alarm_index, counts))
    return audits


def _sort_for_testing(sample: pd.DataFrame) -> pd.DataFrame:
    """Sort by the time of the audit verdicts, an order that must not depend on their values.

    Reviewers answer routed cases first, which would make the later audits look like a change
    point. So each routed case is tested together with the next audit that the gate sampled.
    """
    sort_columns = [name for name in ("decided_at", "source") if name in sample]
    sample = sample.assign(hash=hash_case_keys(sample)).sort_values([*sort_columns, "hash"])
    # A verdict entered in a spreadsheet has no timestamp.
    known_at = sample["known_at"].where(sample["known_at"] != "", sample["decided_at"])
    known_at = known_at.where(sample["verdict"] != "", "never")
    known_at = known_at.where(sample["reason"].isin(AUTOMATIC_CODES)).bfill()
    sample = sample.assign(known_at=known_at)[known_at.notna() & (known_at != "never")]
    return sample.sort_values("known_at", kind="stable")


def _describe_errors(metadata: GateMetadata, constraint: RiskConstraint | None) -> str:
    kind, positive = constraint and constraint.kind, quote_value(metadata.positive)
    if kind is RiskKind.MISS:
        return f"sampled {positive} rows were missed"
    if kind is RiskKind.FALSE_ALARM:
        return f"sampled rows other than {positive} were automatically called {positive}"
    if metadata.choices:
        return "automatic decisions were wrong"
    if metadata.tolerance is None:
        return "automatic decisions fell outside their interval"
    return f"automatic decisions missed by more than {metadata.tolerance_text}"
