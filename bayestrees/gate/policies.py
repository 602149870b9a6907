"""Routing policies: by interval width, by review rate, or by certified risk."""

import math
import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bayestrees.data.checks import FiniteFloat, declare_keys
from bayestrees.gate.assessment import Assessment
from bayestrees.gate.certificate import Certificate, RiskCheck
from bayestrees.gate.reasons import Mask, Reason, ReasonMasks
from bayestrees.gate.risks import (
    ACCEPT_ALL,
    ACCEPT_NONE,
    RiskConstraint,
    RiskSample,
    certify_cutoff,
    count_by_class,
    find_errors,
)
from bayestrees.gate.settings import Fraction, NonNegative, RiskKind

type Side = bool | None  # True: positive predictions; False: the others; None: all


@dataclass(frozen=True)
class WidthPolicy:
    """Route wide intervals and ambiguous class predictions."""

    limit: float | NDArray

    def compute_reasons(self, rows: Assessment) -> ReasonMasks:
        return _apply_width_limit(rows, self.limit) | {Reason.CLOSE_CALL: rows.is_ambiguous}


@declare_keys("rate cutoff")
@dataclass(frozen=True)
class RatePolicy:
    """Route the rows of highest doubt, up to a fraction of all rows."""

    rate: Fraction
    cutoff: FiniteFloat  # the largest doubt that is automated

    @classmethod
    def calibrate(cls, rows: Assessment, rate: float) -> Self:
        doubt, n_rows = np.sort(rows.doubt_bound[rows.is_eligible]), len(rows.doubt)
        n_automated = n_rows - math.floor(round(rate * n_rows, 9))
        if len(doubt) < n_automated:
            warnings.warn(
                f"{1 - len(doubt) / n_rows:.1%} of the calibration rows are unstable or novel. "
                f"Such rows go to review even beyond `review_rate={rate:g}`.",
                stacklevel=4,
            )
        first_routed = doubt[n_automated] if n_automated < len(doubt) else np.inf
        return cls(rate, float(np.nextafter(first_routed, -np.inf)) if n_automated else ACCEPT_NONE)

    def compute_reasons(self, rows: Assessment) -> ReasonMasks:
        return _apply_cutoff(rows, self.cutoff)

    def __str__(self) -> str:
        return (
            f"The gate routes {self.rate * 100:g}% of rows like the calibration rows, or more if "
            "more are unlike the training rows."
        )


@declare_keys("cutoffs certificate max_width")
@dataclass(frozen=True)
class RiskControlPolicy:
    """Automate as many rows as the risk constraints can be certified for."""

    # The largest automated doubt for negative and for positive predictions; None if uncertified.
    cutoffs: tuple[FiniteFloat | None, FiniteFloat | None]
    certificate: Certificate
    max_width: NonNegative | None = None  # set if certification assumed a width limit (format 1)

    @classmethod
    def calibrate(
        cls,
        rows: Assessment,
        observed: NDArray,
        constraints: tuple[RiskConstraint, ...],
        confidence: float,
        is_pilot: Mask,
        groups: NDArray[np.intp] | None = None,
        pilot_rows: Assessment | None = None,
    ) -> Self:
        """Certify on `rows[~is_pilot]`. The pilot is `pilot_rows`, or else `rows[is_pilot]`."""
        sides, tested = _group_by_side(constraints), ~is_pilot
        delta = (1 - confidence) / len(sides)  # Bonferroni
        side_cutoffs = {}
        for side, side_constraints in sides.items():
            doubt, samples = _mask_doubt(rows, side), []
            for risk in side_constraints:
                counted, losses = risk.compute_losses(rows.prediction[tested], observed[tested])
                denominator = counted if risk.kind.is_class_conditional else None
                samples.append(RiskSample(risk.limit, losses, denominator))
            pilot = doubt[is_pilot] if pilot_rows is None else _mask_doubt(pilot_rows, side)
            tested_groups = None if groups is None else groups[tested]
            side_cutoffs[side] = certify_cutoff(doubt[tested], samples, delta, pilot, tested_groups)

        default = side_cutoffs.get(None, ACCEPT_ALL)
        cutoffs = side_cutoffs.get(False, default), side_cutoffs.get(True, default)
        accepted = rows.is_eligible & (rows.doubt_bound <= _broadcast_cutoffs(cutoffs, rows))
        checks = []
        for risk in constraints:
            counted, losses = risk.compute_losses(rows.prediction, observed, accepted)
            checks.append(RiskCheck(risk, int(counted.sum()), int(losses.sum())))
        first, is_regression = constraints[0], rows.probability is None
        is_error = find_errors(rows.prediction, observed, first.tolerance, first.relative)
        certificate = Certificate(
            checks=tuple(checks),
            confidence=confidence,
            certified=any(cutoff is not None for cutoff in side_cutoffs.values()),
            rows=len(observed),
            eligible=int(rows.is_eligible.sum()),
            accepted=int(accepted.sum()),
            errors=int(is_error[rows.is_eligible if cutoffs == (None, None) else accepted].sum()),
            classes=() if is_regression else count_by_class(rows.prediction, observed, accepted),
            groups=None if groups is None else len(np.unique(groups)),
            closed=(cutoffs[0] is None, cutoffs[1] is None),
        )
        return cls(cutoffs, certificate)

    def compute_reasons(self, rows: Assessment) -> ReasonMasks:
        cutoff = _broadcast_cutoffs(self.cutoffs, rows)
        masks = _apply_cutoff(rows, cutoff) | {Reason.UNCERTIFIED: np.isnan(cutoff)}
        if self.max_width:
            for reason, mask in _apply_width_limit(rows, self.max_width).items():
                masks[reason] = masks.get(reason, False) | mask
        return masks

    def __str__(self) -> str:
        return str(self.certificate)


def compute_review_reasons(
    policy: WidthPolicy | RatePolicy | RiskControlPolicy, rows: Assessment
) -> ReasonMasks:
    """Combine the policy's reasons with those that apply under every policy."""
    masks = rows.novelty | policy.compute_reasons(rows)
    is_borderline = masks.pop(Reason.UNSTABLE) | rows.is_unreliable
    is_unstable = rows.is_class_unstable | (is_borderline & ~has_any_reason(masks))
    return masks | {Reason.UNSTABLE: is_unstable}


def has_any_reason(masks: ReasonMasks) -> Mask:
    return np.logical_or.reduce(list(masks.values()))


def _apply_width_limit(rows: Assessment, limit: float | NDArray) -> ReasonMasks:
    return {Reason.WIDE_INTERVAL: rows.width > limit, Reason.UNSTABLE: rows.width_bound > limit}


def _apply_cutoff(rows: Assessment, cutoff: float | NDArray) -> ReasonMasks:
    reason = Reason.WIDE_INTERVAL if rows.probability is None else Reason.CLOSE_CALL
    return {reason: rows.doubt > cutoff, Reason.UNSTABLE: rows.doubt_bound > cutoff}


def _broadcast_cutoffs(cutoffs: tuple[float | None, float | None], rows: Assessment) -> NDArray:
    """Each row's cutoff; NaN if its side is uncertified."""
    return np.array(cutoffs, dtype=np.float64)[rows.is_predicted_positive.astype(np.intp)]


def _group_by_side(constraints: tuple[RiskConstraint, ...]) -> dict[Side, list[RiskConstraint]]:
    """The constraints that each side can violate. An error limit on both sides holds overall."""
    if not any(risk.kind.is_class_conditional for risk in constraints):
        return {None: list(constraints)}
    return {
        side: applicable
        for side, inapplicable in [(False, RiskKind.FALSE_ALARM), (True, RiskKind.MISS)]
        if (applicable := [risk for risk in constraints if risk.kind != inapplicable])
    }


def _mask_doubt(rows: Assessment, side: Side) -> NDArray:
    """The doubt bound; infinite for rows that are ineligible or not on `side`."""
    is_on_side = True if side is None else rows.is_predicted_positive == side
    return np.where(rows.is_eligible & is_on_side, rows.doubt_bound, np.inf)
