"""Display formats of metrics and numbers, for the report and the terminal."""

import math
from collections.abc import Iterable

METRIC_LABELS = {
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "crps": "CRPS",
    "error": "Error",
    "accuracy": "Accuracy",
    "majority_accuracy": "Accuracy of always calling the commonest class",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "auc": "AUC",
    "log_loss": "Log loss",
    "brier": "Brier score",
    "bias": "Bias",
    "true_rmse": "RMSE against the true probability",
    "coverage": "Interval coverage",
    "above": "Outcomes above the interval",
    "below": "Outcomes below the interval",
    "true_coverage": "Coverage of the true probability",
    "width": "Interval width",
    "interval_score": "Interval score",
    "oob_rmse": "Out-of-bag RMSE",
    "oob_error": "Out-of-bag error",
    "review_rate": "Sent to review",
    "kept_rmse": "RMSE of automated rows",
    "routed_rmse": "RMSE of rows sent to review",
    "kept_error": "Error of automated rows",
    "routed_error": "Error of rows sent to review",
    "fit_seconds": "Seconds a fit",
}
_PERCENTAGE_SUFFIXES = (
    "error", "accuracy", "precision", "recall", "coverage", "above", "below", "review_rate",
    "automated", "missed",
)  # fmt: skip


def format_inline_label(metric: str) -> str:
    """Format the label of `metric` for the middle of a sentence."""
    label = METRIC_LABELS[metric]
    return label if label.isupper() else label.lower()


def format_conjunction(items: Iterable[str]) -> str:
    """Join `items` as "a, b and c"."""
    *leading, last = [*items] or [""]
    return f"{', '.join(leading)} and {last}" if leading else last


def format_number(value: float, digits: int = 3) -> str:
    """Round `value` to `digits` significant digits, or to an integer if that has more."""
    if not math.isfinite(value):
        return "n/a"
    if value == 0:
        return "0"
    if not 1e-5 <= abs(value) < 1e12:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"


def format_percent(fraction: float) -> str:
    """Format a setting, such as a level of 0.995, as a percentage that is not rounded."""
    return f"{fraction * 100:g}%"


def format_metric(metric: str, value: float, digits: int = 3) -> str:
    """Format a value of `metric`, as a percentage if it is a fraction of rows."""
    is_percentage = metric.endswith(_PERCENTAGE_SUFFIXES) and math.isfinite(value)
    return f"{value:.1%}" if is_percentage else format_number(value, digits)


def format_with_std_error(metric: str, value: float, std_error: float) -> str:
    """Format "`value` ± `std_error`", with equal decimals where 1 to 3 digits allow it."""
    if not (math.isfinite(value) and math.isfinite(std_error)):
        return format_metric(metric, value)
    digits = 2
    if value and std_error:
        digits = 3 - math.floor(math.log10(abs(value))) + math.floor(math.log10(std_error))
    formatted_error = format_metric(metric, std_error, min(max(digits, 1), 3))
    return f"{format_metric(metric, value)} ± {formatted_error}"
