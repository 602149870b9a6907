"""The report's sections on metrics, prediction intervals and classes."""

from collections.abc import Iterator

import pandas as pd

from bayestrees.comparison.base import BaseComparison
from bayestrees.comparison.formatting import (
    METRIC_LABELS,
    format_metric,
    format_percent,
    format_with_std_error,
)
from bayestrees.comparison.metrics import HIGHER_IS_BETTER, LOWER_IS_BETTER
from bayestrees.comparison.verdict import format_checks
from bayestrees.report import comparison_figures as figures
from bayestrees.report.panels import Panel, build_model_table, build_table, render_panel

_METRIC_DEFINITIONS = {
    "rmse": "Root mean squared error: the typical residual. Large ones count most.",
    "mae": "Mean absolute error: the average size of a residual.",
    "r2": "Coefficient of determination: the share of the target's variance that is predicted.",
    "crps": "Continuous ranked probability score: the error of the whole predictive distribution.",
    "error": "Misclassification rate: the share of wrong predictions.",
    "accuracy": "The share of correct predictions.",
    "majority_accuracy": "The majority-class baseline, which needs no model.",
    "precision": "Of the rows predicted to be in a class, the share that are.",
    "recall": "Of the rows in a class, the share that are predicted to be.",
    "f1": "The harmonic mean of precision and recall.",
    "auc": "Area under the ROC curve: how well rows are ranked. 0.5 is chance and 1 is perfect.",
    "log_loss": "Cross-entropy of the probabilities. Confident mistakes cost most.",
    "brier": "The mean squared error of the probabilities.",
    "bias": "The mean prediction minus the mean outcome. It should be near 0.",
    "true_rmse": "Known only because the data is simulated.",
    "coverage": "The share of outcomes inside their prediction interval.",
    "true_coverage": "The share of true probabilities inside their credible interval.",
    "width": "Narrower is better, as long as coverage is calibrated.",
    "interval_score": "Winkler score: the width, plus a penalty for each outcome outside.",
    "oob_rmse": "The forest's own estimate, from the training rows that each tree left out.",
    "oob_error": "The forest's own estimate, from the training rows that each tree left out.",
    "review_rate": "The abstention rate of the default gate.",
}


def build_score_panels(result: BaseComparison) -> Iterator[Panel]:
    """Every metric, the paired differences, and the predictions themselves."""
    cells = result.table()
    caption = "The ± is one standard error: how much a score varies with the held-out sample."
    if len(result.outcomes) > 1:
        caption += " Where a score has a best value, it is bold."
    if result.problem.n_classes > 2:
        caption += " Precision, recall, F1 and AUC are macro averages: means over the classes."
    definitions = {METRIC_LABELS[metric]: text for metric, text in _METRIC_DEFINITIONS.items()}
    notes = tuple(definitions.get(label, "") for label in cells.index)
    table = build_model_table(cells, _find_best_cells(result, cells), "", notes)
    yield Panel("metrics", "Every score", caption, table=table)
    if len(result.outcomes) > 1:
        yield Panel(
            "differences",
            "Are the differences real?",
            "Paired differences from the best model on the same rows, which cancels much of the "
            "noise. A difference could be luck when its 95% confidence interval includes zero.",
            table=build_table(_tabulate_differences(result), ["Difference", "95% interval"]),
        )
    is_regression = not result.problem.n_classes
    if is_regression or _has_probabilities(result):
        yield render_panel(
            "predictions",
            "Predictions side by side",
            "Marks above one another belong to one held-out row. The rows are picked evenly, from "
            "the lowest prediction to the highest.",
            figures.plot_predictions(result),
        )
        if is_regression or result.truth is not None:
            yield render_panel(
                "agreement",
                f"Predicted against {'observed' if is_regression else 'true'}",
                "A perfect model would put every point on the line.",
                figures.plot_agreement(result),
            )


def _has_probabilities(result: BaseComparison) -> bool:
    return any("probability" in pooled for pooled in result.outcomes.values())


def _find_best_cells(result: BaseComparison, cells: pd.DataFrame) -> pd.DataFrame:
    values = result.metrics.pivot(index="metric", columns="model", values="value")
    losses = pd.concat([values.reindex(LOWER_IS_BETTER), -values.reindex(HIGHER_IS_BETTER)])
    losses = losses.dropna(thresh=2).rename(METRIC_LABELS).reindex_like(cells)
    return losses.eq(losses.min(axis=1), axis=0)


def _tabulate_differences(result: BaseComparison) -> pd.DataFrame:
    best, *others = result.ranking
    secondary_metric = "error" if result.problem.n_classes else "crps"
    if any((name, secondary_metric) not in result.indexed_metrics.index for name in result.ranking):
        secondary_metric = "mae"
    rows = []
    for metric in dict.fromkeys([result.lead_metric, secondary_metric]):
        for other in others:
            paired = result.gap(other, best, metric)
            label = f"{METRIC_LABELS[metric]}, {other} minus {best}"
            difference = format_with_std_error(metric, paired.difference, paired.std_error)
            bounds = (format_metric(metric, bound, 2) for bound in (paired.lower, paired.upper))
            better = best if paired.difference > 0 else other
            conclusion = "could be luck" if paired.within_noise else f"{better} is better"
            rows.append((label, difference, " to ".join(bounds), conclusion))
    return pd.DataFrame(rows, columns=["Score", "Difference", "95% interval", "Reading"])


def build_interval_panels(result: BaseComparison) -> Iterator[Panel]:
    """Checks of a regression's bias, interval coverage and predictive distribution."""
    if not result.interval_checks:
        return
    level, tail = format_percent(result.level), format_percent((1 - result.level) / 2)
    labels = {"bias": "Bias", "below": "Below", "coverage": "Inside", "above": "Above"}
    rows = []
    for name, checks in result.interval_checks.items():
        row = {"Model": name, "Reading": format_checks(checks)}
        for metric, label in labels.items():
            value, std_error = result.value(name, metric), result.std_error(name, metric)
            row[label] = format_with_std_error(metric, value, std_error)
        rows.append(row)
    yield Panel(
        "coverage",
        "Where outcomes fall",
        f"With calibrated coverage, {level} of outcomes are inside their prediction intervals and "
        f"{tail} on each side. A side can rightly have fewer where outcomes are tied at the bound, "
        "as zeros and counts are. Bias is the mean prediction minus the mean outcome.",
        table=build_table(pd.DataFrame(rows), labels.values()),
    )
    if result.bands["band"].max() > 1:
        yield render_panel(
            "bands",
            "Coverage and bias, from low predictions to high",
            "Conditional coverage: a model can be right on average and wrong at both ends. Each "
            "point is a bin of rows, with a bar of two standard errors. Bars should reach the "
            "dashed line, though coverage above it is only conservative.",
            figures.plot_conditional_coverage(result),
        )
    if result.gated:
        yield render_panel(
            "predictive_check",
            f"Does {result.gated} simulate outcomes like the real ones?",
            "A posterior predictive check: the model simulated the held-out outcomes many times. "
            f"Each line spans {level} of the simulations, so most grey bars should end on their "
            "line. A bar far from it shows values expected too often or too seldom.",
            figures.plot_predictive_check(result, result.gated),
        )


def build_class_panels(result: BaseComparison) -> Iterator[Panel]:
    """Confusion matrices, and ROC, precision-recall and calibration curves."""
    n_classes, best = result.problem.n_classes, result.ranking[0]
    if not n_classes:
        return
    caption = (
        f"All held-out rows, with no review. Correct predictions lie on the diagonal. {best} has "
        f"{result.value(best, 'accuracy'):.1%} accuracy; always predicting the majority class "
        f"would score {result.value(best, 'majority_accuracy'):.1%}."
    )
    if n_classes > figures.MAX_CONFUSION_CLASSES:
        caption += " The rarest classes are drawn as one, which hides mistakes among them."
    figure = figures.plot_confusion_matrices(result)
    yield render_panel("confusion", "Confusion matrices", caption, figure)
    if _has_probabilities(result):
        caption = (
            "On the receiver operating characteristic (ROC) and precision-recall curves, higher is "
            "better and the dotted line is chance. On the reliability diagram, calibrated "
            "probabilities follow the dotted line, within their 95% bars."
        )
        if n_classes > 2:
            caption += " The first two are micro-averaged over each class against the rest; the "
            caption += "third is of the predicted class."
        figure = figures.plot_classifier_curves(result)
        yield render_panel("curves", "Ranking and calibration", caption, figure)
