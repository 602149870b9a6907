"""Metrics with standard errors, and paired differences between models.

An estimate's error is approximately a sum of per-row influence values. One formula therefore gives
the standard error of any metric or paired difference, for independent or clustered rows.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from bayestrees.comparison.fitting import PooledFits
from bayestrees.comparison.problem import Problem

type Estimates = dict[str, Estimate]  # by metric

CONFIDENCE = 0.95
LOWER_IS_BETTER = (
    "rmse", "mae", "crps", "error", "log_loss", "brier", "interval_score", "true_rmse",
)  # fmt: skip
HIGHER_IS_BETTER = ("r2", "precision", "recall", "f1", "auc")
# Without clipping, one zero probability from a forest would make its log loss infinite.
_MIN_PROBABILITY = 0.001


@dataclass(frozen=True)
class Estimate:
    """A value and each row's influence on it. `clusters` holds each row's cluster index."""

    value: float
    influence: np.ndarray

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(self.value - other.value, self.influence - other.influence)

    def __add__(self, other: Estimate) -> Estimate:
        return Estimate(self.value + other.value, self.influence + other.influence)

    def compute_complement(self) -> Estimate:
        return Estimate(1 - self.value, -self.influence)

    def compute_sqrt(self) -> Estimate:
        value = float(np.sqrt(self.value))
        return Estimate(value, self.influence / (2 * value or 1))

    def compute_std_error(self, clusters: np.ndarray | None = None) -> float:
        terms = self._sum_by_cluster(clusters)
        if np.isnan(self.value) or len(terms) < 2:
            return np.nan
        small_sample_correction = 1 if clusters is None else len(terms) / (len(terms) - 1)
        return float(np.sqrt(small_sample_correction * np.square(terms).sum()))

    def compute_margin(self, clusters: np.ndarray | None, confidence: float = CONFIDENCE) -> float:
        """Compute the half-width of a confidence interval."""
        std_error = self.compute_std_error(clusters)
        if not std_error > 0:
            return std_error
        # Satterthwaite's degrees of freedom are low when a few rows dominate the variance.
        squares = np.square(self._sum_by_cluster(clusters) / std_error)
        degrees_of_freedom = min(squares.sum() ** 2 / np.square(squares).sum(), len(squares) - 1)
        return float(stats.t.ppf((1 + confidence) / 2, degrees_of_freedom) * std_error)

    def _sum_by_cluster(self, clusters: np.ndarray | None) -> np.ndarray:
        return self.influence if clusters is None else np.bincount(clusters, self.influence)


def estimate_ratio(numerator: ArrayLike, denominator: ArrayLike) -> Estimate:
    """Estimate a ratio of sums over rows; NaN if `denominator` sums to zero."""
    numerator, denominator = np.asarray(numerator, float), np.asarray(denominator, float)
    total = denominator.sum()
    if total == 0:
        return Estimate(np.nan, np.zeros(len(numerator)))
    value = float(numerator.sum() / total)
    return Estimate(value, (numerator - value * denominator) / total)


def estimate_mean(values: np.ndarray, mask: np.ndarray | None = None) -> Estimate:
    mask = np.ones(len(values)) if mask is None else mask
    return estimate_ratio(values * mask, mask)


def estimate_auc(is_positive: np.ndarray, scores: np.ndarray) -> Estimate:
    """Estimate the area under the ROC curve, with DeLong's influence values."""
    if is_positive.all() or not is_positive.any():
        return Estimate(np.nan, np.zeros(len(scores)))
    # A placement is the fraction of the other class that a row is ranked correctly against.
    placements, influence = stats.rankdata(scores), np.zeros(len(scores))  # ties count half
    for mask in (is_positive, ~is_positive):
        fraction_below = (placements[mask] - stats.rankdata(scores[mask])) / (~mask).sum()
        placements[mask] = np.where(is_positive[mask], fraction_below, 1 - fraction_below)
        # DeLong uses sample variances, with n - 1, which matters for a rare class.
        n = mask.sum()
        influence += estimate_mean(placements, mask).influence * np.sqrt(n / max(n - 1, 1))
    return Estimate(float(placements[is_positive].mean()), influence)


def _average_estimates(estimates: list[Estimate]) -> Estimate:
    value = float(np.mean([estimate.value for estimate in estimates]))
    return Estimate(value, np.mean([estimate.influence for estimate in estimates], axis=0))


def estimate_metrics(
    problem: Problem, pooled: PooledFits, level: float, true_probability: np.ndarray | None
) -> Estimates:
    """Estimate a model's metrics over the pooled held-out rows."""
    losses = pooled.compute_losses(problem)
    if problem.n_classes:
        metrics = _estimate_classification_metrics(problem, pooled, losses, true_probability)
    else:
        metrics = _estimate_regression_metrics(problem.observed, pooled, losses, level)
    if pooled.is_bart:
        metrics["review_rate"] = estimate_mean(pooled["review"])
        for subset, mask in (("kept", ~pooled["review"]), ("routed", pooled["review"])):
            loss = estimate_mean(losses, mask)
            if problem.n_classes:
                metrics[f"{subset}_error"] = loss
            else:
                metrics[f"{subset}_rmse"] = loss.compute_sqrt()
    return metrics


def _estimate_regression_metrics(
    observed: np.ndarray, pooled: PooledFits, losses: np.ndarray, level: float
) -> Estimates:
    metrics = {
        "rmse": estimate_mean(losses).compute_sqrt(),
        "mae": estimate_mean(np.sqrt(losses)),
        "r2": estimate_ratio(losses, np.square(observed - observed.mean())).compute_complement(),
        "bias": estimate_mean(pooled["prediction"] - observed),
    }
    if "lower" not in pooled:
        return metrics
    lower, upper = pooled["lower"], pooled["upper"]
    distance_outside = np.maximum(lower - observed, 0) + np.maximum(observed - upper, 0)
    return metrics | {
        "crps": estimate_mean(pooled["crps"]),
        "width": estimate_mean(upper - lower),
        "coverage": estimate_mean(distance_outside == 0),
        "above": estimate_mean(observed > upper),
        "below": estimate_mean(observed < lower),
        "interval_score": estimate_mean(upper - lower + 2 / (1 - level) * distance_outside),
    }


def _estimate_classification_metrics(
    problem: Problem, pooled: PooledFits, losses: np.ndarray, truth: np.ndarray | None
) -> Estimates:
    observed = problem.observed
    majority_class = np.empty(len(problem.y_test), dtype=int)
    for train, test in problem.plan.splits:
        majority_class[test] = np.bincount(problem.y[train]).argmax()
    metrics = {"error": estimate_mean(losses), "accuracy": estimate_mean(1 - losses)}
    metrics["majority_accuracy"] = estimate_mean(majority_class[problem.scored_indices] == observed)
    metrics |= estimate_precision_recall_f1(observed, pooled["prediction"], problem.n_classes)
    if pooled.probabilities is not None:
        metrics |= _estimate_probability_metrics(observed, pooled.probabilities)
        if problem.n_classes == 2:
            metrics["bias"] = estimate_mean(pooled["probability"] - observed)
        if truth is not None:
            squared_errors = np.square(pooled["probability"] - truth)
            metrics["true_rmse"] = estimate_mean(squared_errors).compute_sqrt()
    if "lower" in pooled:
        lower, upper = pooled["lower"], pooled["upper"]
        metrics["width"] = estimate_mean(upper - lower)
        if truth is not None:
            metrics["true_coverage"] = estimate_mean((lower <= truth) & (truth <= upper))
    return metrics


def count_confusion(observed: np.ndarray, predicted: np.ndarray, n_classes: int) -> np.ndarray:
    counts = np.bincount(observed * n_classes + predicted, minlength=n_classes**2)
    return counts.reshape(n_classes, n_classes)


def estimate_precision_recall_f1(
    observed: np.ndarray, predicted: np.ndarray, n_classes: int
) -> Estimates:
    """Estimate the metrics of the positive class, or their macro average if `n_classes` > 2."""
    by_metric: dict[str, list[Estimate]] = {"precision": [], "recall": [], "f1": []}
    for class_index in [1] if n_classes == 2 else np.union1d(observed, predicted):
        is_observed, is_predicted = observed == class_index, predicted == class_index
        denominators = is_predicted, is_observed, (is_observed.astype(float) + is_predicted) / 2
        for estimates, denominator in zip(by_metric.values(), denominators, strict=True):
            ratio = estimate_ratio(is_observed & is_predicted, denominator)
            # As in scikit-learn, a class that is never predicted has a precision of zero.
            value = np.nan_to_num(ratio.value) if n_classes > 2 else ratio.value
            estimates.append(Estimate(value, ratio.influence))
    return {metric: _average_estimates(estimates) for metric, estimates in by_metric.items()}


def _estimate_probability_metrics(observed: np.ndarray, probabilities: np.ndarray) -> Estimates:
    is_binary = probabilities.shape[1] == 2
    likelihood = probabilities[np.arange(len(observed)), observed]
    squared_distance = np.square(probabilities).sum(axis=1) - 2 * likelihood + 1
    classes = [1] if is_binary else np.unique(observed)
    aucs = [estimate_auc(observed == k, probabilities[:, k]) for k in classes]
    return {
        "auc": _average_estimates(aucs),
        "log_loss": estimate_mean(-np.log(likelihood.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))),
        "brier": estimate_mean(squared_distance / 2 if is_binary else squared_distance),
    }


def tabulate_differences(
    by_model: dict[str, Estimates], clusters: np.ndarray | None
) -> pd.DataFrame:
    """Tabulate `model` minus `other` for each pair and metric, with a 95% confidence interval."""
    rows = []
    for other, model in combinations(by_model, 2):
        for metric, estimate in by_model[model].items():
            if metric in by_model[other] and metric in LOWER_IS_BETTER + HIGHER_IS_BETTER:
                difference = estimate - by_model[other][metric]
                value, margin = difference.value, difference.compute_margin(clusters)
                rounding_error = 1e-9 * abs(estimate.value)
                within_noise = not abs(value) > margin + rounding_error
                std_error = difference.compute_std_error(clusters)
                interval = value - margin, value + margin
                rows.append((model, other, metric, value, std_error, *interval, within_noise))
    columns = ["model", "other", "metric", "difference", "std_error", "lower", "upper"]
    return pd.DataFrame(rows, columns=[*columns, "within_noise"])
