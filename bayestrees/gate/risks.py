"""Risk constraints, and their certification by Learn-then-Test (Angelopoulos et al., 2021).

Every floating-point number is a candidate cutoff on doubt, with the null hypothesis "a constraint
is violated" and an exact binomial p-value. Fixed-sequence testing needs no multiplicity
correction, but a sequence that starts on too few rows stops at once. So several sequences split
`delta`, and one that reaches the next start passes its level on (the fallback procedure).

The starts must be independent of the tested rows. They come from untested pilot rows: BART's
training rows if available, or else a few calibration rows.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
from annotated_types import Interval
from numpy.typing import NDArray

from bayestrees.data.checks import declare_keys
from bayestrees.data.labels import quote_value
from bayestrees.gate.reasons import Mask
from bayestrees.gate.settings import GateSettings, Label, NonNegative, Rate, RiskKind
from bayestrees.validation.bounds import compute_binomial_p_value, compute_min_sample_size

Count = Annotated[int, Interval(ge=0, lt=2**63)]
ACCEPT_NONE, ACCEPT_ALL = -1.0, sys.float_info.max  # cutoffs
_START_QUANTILES = (0.2, 0.5)  # of the eligible rows' doubts
_PILOT_FRACTION, _PILOT_SIZE_RANGE = 1 / 20, (10, 100)
_SAMPLE_SIZE_FACTOR = 1.25  # a safety factor on the minimum sample size


@declare_keys("name limit positive tolerance relative")
@dataclass(frozen=True)
class RiskConstraint:
    """An upper limit on one kind of error rate. It prints as a phrase, such as "5% error"."""

    kind: RiskKind
    limit: Rate
    positive: Label | None = None
    tolerance: NonNegative | None = None
    relative: bool = False

    def compute_losses(
        self, prediction: Any, observed: Any, automated: Any = True
    ) -> tuple[Mask, Mask]:
        """Mask the rows in the rate's denominator, and the losses among them.

        The denominator is the automated rows for ERROR, all truly positive rows for MISS, and all
        other rows for FALSE_ALARM. Only an automated row can be a loss.
        """
        prediction, observed = np.asarray(prediction), np.asarray(observed)
        automated = np.broadcast_to(np.asarray(automated, dtype=bool), observed.shape)
        if self.kind == RiskKind.ERROR:
            is_error = find_errors(prediction, observed, self.tolerance, self.relative)
            return automated, automated & is_error
        is_positive = observed == self.positive
        counted = is_positive if self.kind == RiskKind.MISS else ~is_positive
        return counted, counted & automated & ((prediction == self.positive) != is_positive)

    def __str__(self) -> str:
        percent, positive = f"{self.limit * 100:g}%", quote_value(self.positive)
        return {
            RiskKind.ERROR: f"{percent} error",
            RiskKind.MISS: f"{percent} of {positive} rows missed",
            RiskKind.FALSE_ALARM: f"{percent} of other rows falsely called {positive}",
        }[self.kind]


@declare_keys("label rows automated wrong")
@dataclass(frozen=True)
class ClassCount:
    """The decisions on the rows of one true class. It prints as a phrase."""

    label: Label
    rows: Count
    automated: Count
    errors: Count  # among the automated rows

    def __str__(self) -> str:
        return (
            f"of {self.rows:,} {quote_value(self.label)} rows, {self.automated:,} automated and "
            f"{self.errors:,} wrongly"
        )


class RiskSample(NamedTuple):
    """One constraint, evaluated on the tested rows."""

    limit: float
    losses: Mask  # rows that are a loss if automated
    counted: Mask | None = None  # the fixed denominator; None: the automated rows


def get_positive_class(settings: GateSettings, classes: Any) -> Any:
    """`settings.positive`, or else the second of two classes, or else None."""
    if settings.positive is None and len(classes) == 2:
        return np.asarray(classes).tolist()[1]
    return settings.positive


def build_risk_constraints(settings: GateSettings, classes: Any) -> tuple[RiskConstraint, ...]:
    """The constraints that `settings` specify, in the order of `RiskKind`."""
    class_options = {"positive": get_positive_class(settings, classes)}
    error_options = {"tolerance": settings.tolerance, "relative": bool(settings.relative)}
    constraints = []
    for kind in settings.risk_kinds:
        options: dict[str, Any] = class_options if kind.is_class_conditional else error_options
        constraints.append(RiskConstraint(kind, getattr(settings, kind), **options))
    return tuple(constraints)


def find_errors(
    prediction: Any, observed: Any, tolerance: float | None = None, relative: bool = False
) -> Mask:
    """Mask misclassifications, or residuals beyond `tolerance` (if `relative`, of `observed`)."""
    prediction, observed = np.asarray(prediction), np.asarray(observed)
    if tolerance is None:
        return prediction != observed
    return ~(np.abs(prediction - observed) <= tolerance * (np.abs(observed) if relative else 1))


def count_by_class(prediction: Any, observed: Any, automated: Any = True) -> tuple[ClassCount, ...]:
    """Count the decisions for each class in `observed`, the most frequent first."""
    codes, labels = pd.factorize(np.asarray(observed))
    automated = np.broadcast_to(np.asarray(automated, dtype=bool), codes.shape)
    subsets = (..., automated, automated & find_errors(prediction, observed))
    columns = (np.bincount(codes[rows], minlength=len(labels)).tolist() for rows in subsets)
    counts = map(ClassCount, labels.tolist(), *columns, strict=True)
    return tuple(sorted(counts, key=lambda count: (-count.rows, str(count.label))))


def select_pilot_rows(units: NDArray[np.intp], limit: float, delta: float) -> Mask:
    """Mask a few random `units` (row or group indices), unless `limit` needs nearly all of them."""
    n_units = int(units.max(initial=-1)) + 1
    size = int(np.clip(n_units * _PILOT_FRACTION, *_PILOT_SIZE_RANGE))
    size *= n_units - size > _SAMPLE_SIZE_FACTOR * compute_min_sample_size(limit, delta)
    return np.random.default_rng(0).permutation(n_units)[units] < size


def certify_cutoff(
    doubt: NDArray,
    samples: Sequence[RiskSample],
    delta: float,
    pilot_doubt: NDArray,
    groups: NDArray[np.intp] | None = None,
) -> float | None:
    """The largest certified cutoff, or None. Ineligible rows have infinite `doubt`.

    With probability `1 - delta` over the draw of the rows, or of their `groups`, the result is
    None or a cutoff at which every constraint holds.
    """
    n_units = len(doubt) if groups is None else len(np.unique(groups))
    limits = [sample.limit for sample in samples if sample.counted is None]
    # A class-conditional rate is monotone in the cutoff, so one sequence can start below all rows.
    starts = _choose_starts(pilot_doubt, n_units, limits[0], delta) if limits else [ACCEPT_NONE]
    cutoffs = np.union1d(starts, doubt[np.isfinite(doubt) & (doubt > starts[0])])
    p_values = np.zeros(len(cutoffs))
    for limit, losses, counted in samples:
        counted_from = doubt if counted is None else np.where(counted, -np.inf, np.inf)
        thresholds = counted_from, np.where(losses, doubt, np.inf)
        p_values = np.maximum(p_values, _compute_p_values(cutoffs, *thresholds, groups, limit))

    passed, level = np.zeros(len(cutoffs), dtype=bool), 0.0
    start_indices = np.searchsorted(cutoffs, starts).tolist()
    for sequence in map(slice, start_indices, [*start_indices[1:], None], strict=True):
        level += delta / len(starts)
        passed[sequence] = np.logical_and.accumulate(p_values[sequence] <= level)
        level *= passed[sequence].all()
    if not passed.any():
        return None
    # The p-value is constant up to the next row's doubt.
    return float(np.append(np.nextafter(cutoffs[1:], -np.inf), cutoffs[-1])[passed][-1])


def _choose_starts(pilot_doubt: NDArray, n_units: int, limit: float, delta: float) -> list[float]:
    """The sequences' first cutoffs, omitting those that would pass only with zero losses."""
    eligible = pilot_doubt[np.isfinite(pilot_doubt)]
    if not len(eligible):
        return [ACCEPT_ALL]
    n_rows, levels = n_units * len(eligible) / len(pilot_doubt), list(_START_QUANTILES)
    while levels and compute_binomial_p_value(1, levels[0] * n_rows, limit) > delta / len(levels):
        del levels[0]
    levels = levels or [_SAMPLE_SIZE_FACTOR * compute_min_sample_size(limit, delta) / n_rows]
    if levels[0] >= 1:
        return [ACCEPT_ALL]
    return np.quantile(eligible, levels, method="weibull").tolist()


def _compute_p_values(
    cutoffs: NDArray, counted_from: NDArray, loss_from: NDArray, groups: Any, limit: float
) -> NDArray:
    """One p-value per cutoff, given the cutoff from which each row is counted, and is a loss."""

    def count_at_cutoffs(thresholds: NDArray) -> NDArray:
        return np.searchsorted(np.sort(thresholds), cutoffs, side="right")

    n_rows, n_losses = count_at_cutoffs(counted_from), count_at_cutoffs(loss_from)
    if groups is None:
        return compute_binomial_p_value(n_losses, n_rows, limit)

    # The exact test samples one counted row of each group: the first in a random order.
    order = np.random.default_rng(0).permutation(len(groups))
    groups, counted_from, loss_from = groups[order], counted_from[order], loss_from[order]
    running_min = pd.Series(counted_from).groupby(groups).cummin()
    sampled_until = running_min.groupby(groups).shift(fill_value=np.inf).to_numpy()
    n_group_losses, n_groups = (
        count_at_cutoffs(np.minimum(thresholds, sampled_until)) - count_at_cutoffs(sampled_until)
        for thresholds in (loss_from, counted_from)
    )
    exact = compute_binomial_p_value(n_group_losses, n_groups, limit)

    # That weights groups equally. To cover large groups too, also test the rate over all rows at
    # Kish's effective sample size, which treats each group's outcomes as perfectly correlated.
    sorted_groups = groups[np.argsort(counted_from)]
    group_sizes = pd.Series(sorted_groups).groupby(sorted_groups).cumcount()
    weight = n_rows / np.append(1, np.cumsum(2 * group_sizes + 1))[n_rows]  # over sum of size**2
    return np.maximum(exact, compute_binomial_p_value(weight * n_losses, weight * n_rows, limit))
