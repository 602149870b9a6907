"""Gates replayed on held-out rows: risk-coverage curves, certification and parameter sweeps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context
from enum import StrEnum
from functools import partial

import numpy as np
import pandas as pd

from bayestrees.comparison.fitting import PooledFits
from bayestrees.comparison.metrics import count_confusion
from bayestrees.comparison.problem import Problem
from bayestrees.gate.assessment import Assessment, Scores, assess_scores
from bayestrees.gate.policies import (
    RiskControlPolicy,
    WidthPolicy,
    compute_review_reasons,
    has_any_reason,
)
from bayestrees.gate.reasons import Reason
from bayestrees.gate.risks import build_risk_constraints, select_pilot_rows
from bayestrees.gate.settings import GateSettings

_AUTOMATION_RATES = np.arange(5, 101) / 100
_DEFAULT_MAX_ERRORS = (0.01, 0.02, 0.05, 0.1, 0.2)
_DEFAULT_TOLERANCE = 0.5  # in standard deviations of the target
_THRESHOLDS = [0.005, 0.01, *(step / 50 for step in range(1, 50)), 0.99, 0.995]
_MAX_LIMITS = 25


class RankingRule(StrEnum):
    """The uncertainty measure that orders rows; the `rule` column of `Comparison.routing`."""

    INTERVAL_WIDTH = "interval width"
    CLASS_CONFIDENCE = "class confidence"
    RANDOM = "random"


@dataclass(frozen=True)
class GateSweep:
    """Totals over a grid of `ReviewGate`'s `threshold` and `max_width`; None is the default.

    If `relative`, every limit is a multiple of the prediction. The trailing axes of the totals hold
    a confusion matrix or, in regression, the row count, summed squared error and covered count.
    """

    thresholds: list[float | None]
    limits: list[float | None]
    relative: bool
    default_limit: float  # the median, because each split has its own
    automated_totals: np.ndarray  # (threshold, limit, ...), over automated rows
    overall_totals: np.ndarray  # (threshold, ...), over all rows


def certify_automation(
    problem: Problem,
    outcomes: dict[str, PooledFits],
    max_error: float | None,
    tolerance: float | None,
) -> pd.DataFrame:
    """Compute each model's automation rate at `max_error`, or at each of `_DEFAULT_MAX_ERRORS`.

    The held-out rows of all splits calibrate one gate, and `error` is the rate among the automated
    rows. In regression an error is an absolute residual above `tolerance`.
    """
    n_classes, observed = problem.n_classes, problem.observed
    if tolerance is None and not n_classes:
        tolerance = float(f"{_DEFAULT_TOLERANCE * problem.y.std():.2g}")
    groups = None if "time" in problem.split_options else problem.clusters
    sampling_units = np.arange(len(observed)) if groups is None else groups
    rows = []
    for name, pooled in outcomes.items():
        if pooled.probabilities is None and "lower" not in pooled:
            continue  # the model has no measure of uncertainty
        assessment = _rebuild_assessment(problem, pooled)
        for rate in _DEFAULT_MAX_ERRORS if max_error is None else [max_error]:
            settings = GateSettings(max_error=rate, tolerance=tolerance)
            constraints = build_risk_constraints(settings.resolve_for_classes(range(n_classes)), ())
            pilot_rows = select_pilot_rows(sampling_units, rate, 1 - settings.confidence)
            certificate = RiskControlPolicy.calibrate(
                assessment, observed, constraints, settings.confidence, pilot_rows, groups
            ).certificate
            automated = certificate.accepted / certificate.rows
            error = certificate.errors / certificate.accepted if certificate.accepted else np.nan
            rows.append((name, rate, tolerance, automated, error, certificate.certified))
    columns = ["model", "max_error", "tolerance", "automated", "error", "certified"]
    return pd.DataFrame(rows, columns=columns).astype({"tolerance": float})


def _rebuild_assessment(
    problem: Problem, pooled: PooledFits, threshold: float | None = None
) -> Assessment:
    """Assess a model's held-out rows as its gate would, with class indices as labels."""
    classes, settings = np.arange(problem.n_classes), GateSettings(threshold=threshold)
    mean = pooled["prediction"] if pooled.probabilities is None else pooled.probabilities
    mean = mean[:, 1] if problem.n_classes == 2 else mean
    if not pooled.is_bart:
        bounds = () if problem.n_classes else (pooled["lower"], pooled["upper"])
        return assess_scores(Scores.from_predictions(mean, *bounds), classes, settings)
    lower, upper = pooled["lower"], pooled["upper"]
    doubt_margin, width_margin = pooled["doubt_margin"], pooled["width_bound"] - (upper - lower)
    novelty = {Reason.UNFAMILIAR: pooled["is_novel"]}
    if problem.n_classes <= 2:
        scores = Scores(mean, lower, upper, doubt_margin, width_margin, novelty)
        return assess_scores(scores, classes, settings)
    # Only the predicted class's interval is stored, with its overlap with the runner-up's.
    return replace(
        assess_scores(Scores.from_predictions(mean), classes, settings),
        width=upper - lower,
        doubt_margin=doubt_margin,
        width_margin=width_margin,
        is_ambiguous=pooled["is_ambiguous"],
        is_class_unstable=pooled["is_class_unstable"],
        novelty=novelty,
    )


def compute_routing_curves(problem: Problem, outcomes: dict[str, PooledFits]) -> pd.DataFrame:
    """Compute the error among the least uncertain rows, for each model and `RankingRule`."""
    curves = []
    for name, pooled in outcomes.items():
        uncertainties = {}
        if "lower" in pooled:
            uncertainties[RankingRule.INTERVAL_WIDTH] = pooled["upper"] - pooled["lower"]
        if pooled.probabilities is not None:
            uncertainties[RankingRule.CLASS_CONFIDENCE] = -pooled.probabilities.max(axis=1)
        uncertainties[RankingRule.RANDOM] = np.zeros(len(pooled.rows))
        for rule, uncertainty in uncertainties.items():
            loss = _compute_cumulative_mean(uncertainty, pooled.compute_losses(problem))
            error = loss if problem.n_classes else np.sqrt(loss)
            curve = {"model": name, "rule": rule.value, "automated": _AUTOMATION_RATES}
            curves.append(pd.DataFrame(curve).assign(error=error))
    return pd.concat(curves, ignore_index=True)


def _compute_cumulative_mean(uncertainty: np.ndarray, losses: np.ndarray) -> np.ndarray:
    # Interpolating across tied rows gives the mean over every order of breaking the tie.
    _, ranks, counts = np.unique(uncertainty, return_inverse=True, return_counts=True)
    row_counts = np.cumulative_sum(counts, include_initial=True)
    totals = np.cumulative_sum(np.bincount(ranks, losses), include_initial=True)
    automated_counts = _AUTOMATION_RATES * len(losses)
    return np.interp(automated_counts, row_counts, totals) / automated_counts


def sweep_gate(problem: Problem, pooled: PooledFits) -> GateSweep:
    """Replay a BART model's gate on its held-out rows at every threshold and width limit."""
    n_classes, observed = problem.n_classes, problem.observed
    thresholds = [None if t == 0.5 else t for t in (_THRESHOLDS if n_classes == 2 else [0.5])]
    is_relative = bool(pooled["is_relative"].all())
    scale = np.abs(pooled["prediction"]) if is_relative else np.ones(len(observed))

    def select_automated(assessment: Assessment, limit: float | None) -> np.ndarray:
        if limit is None:
            policy = WidthPolicy(pooled["width_limit"])
        else:
            policy = WidthPolicy(limit if limit == math.inf else limit * scale)
        return ~has_any_reason(compute_review_reasons(policy, assessment))

    def compute_totals(assessment: Assessment, mask: np.ndarray) -> np.ndarray:
        if n_classes:
            return count_confusion(observed[mask], assessment.prediction[mask], n_classes)
        is_covered = (pooled["lower"] <= observed) & (observed <= pooled["upper"])
        return np.array([np.ones(len(mask)), pooled.compute_losses(problem), is_covered]) @ mask

    with np.errstate(divide="ignore", invalid="ignore"):
        widths = pooled["width_bound"] / scale
        default_limit = float(np.nanmedian(pooled["width_limit"] / scale))
    limits = _select_limits(partial(select_automated, _rebuild_assessment(problem, pooled)), widths)
    automated, overall = [], []
    for threshold in thresholds:
        assessment = _rebuild_assessment(problem, pooled, threshold)
        masks = (select_automated(assessment, limit) for limit in limits)
        automated.append([compute_totals(assessment, mask) for mask in masks])
        overall.append(compute_totals(assessment, np.ones(len(observed), dtype=bool)))
    totals = np.array(automated), np.array(overall)
    return GateSweep(thresholds, limits, is_relative, default_limit, *totals)


def _select_limits(
    select_automated: Callable[[float | None], np.ndarray], widths: np.ndarray
) -> list[float | None]:
    """Select rounded limits, including the default, in increasing order of rows automated."""
    widths = widths[select_automated(math.inf) & np.isfinite(widths)]
    levels = np.arange(1, _MAX_LIMITS) / _MAX_LIMITS
    quantiles = np.quantile(widths, levels, method="higher") if len(widths) else []
    candidates = [*map(_round_up_width, quantiles), math.inf, None]
    by_row_count = {select_automated(limit).sum(): limit for limit in candidates}
    limits = [by_row_count[row_count] for row_count in sorted(by_row_count)]
    return limits if math.inf in limits else [*limits, math.inf]


def _round_up_width(width: float) -> float:
    """Round up to three significant digits, so that the displayed limit is the evaluated one."""
    return float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(str(width)))


@np.errstate(divide="ignore", invalid="ignore")
def compute_sweep_metrics(problem: Problem, totals: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the fraction of rows `automated`, and their metrics, from a `GateSweep`'s totals."""
    if not problem.n_classes:
        count, squared_error, covered_count = np.moveaxis(totals, -1, 0)
        metrics = {"rmse": np.sqrt(squared_error / count), "coverage": covered_count / count}
    else:
        count = totals.sum(axis=(-2, -1))
        metrics = {"error": (count - totals.trace(axis1=-2, axis2=-1)) / count}
    # Binary only: a macro average would rise as the difficult classes were routed to review.
    if problem.n_classes == 2:
        false_negatives, true_positives = totals[..., 1, 0], totals[..., 1, 1]
        metrics["missed"] = false_negatives / problem.observed.sum()
        metrics["precision"] = true_positives / (true_positives + totals[..., 0, 1])
        metrics["recall"] = true_positives / (true_positives + false_negatives)
    return {"automated": count / len(problem.observed), **metrics}
