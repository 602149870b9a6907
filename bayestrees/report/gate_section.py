"""The report's section on the review gate: its sliders, certified automation and review queue."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from bayestrees.comparison.base import BaseComparison
from bayestrees.comparison.formatting import format_metric, format_number, format_percent
from bayestrees.comparison.gate_replay import (
    GateSweep,
    RankingRule,
    compute_sweep_metrics,
    sweep_gate,
)
from bayestrees.gate.reasons import count_reason_codes, describe_code
from bayestrees.gate.settings import GateSettings
from bayestrees.report import snippets
from bayestrees.report.comparison_figures import merge_rare_classes, plot_risk_coverage
from bayestrees.report.panels import Panel, build_model_table, build_table, render_panel
from bayestrees.report.snippets import TableFile

_MAX_CASES = 8
_MAX_CLASS_COLUMNS = 3
_MAX_CLASS_ROWS = 30
# Warn of class imbalance if the majority-class error is below this multiple of the error limit.
_IMBALANCE_FACTOR = 2
_TILE_TEXTS = {
    "automated": ("Automated", "of all rows"),
    "error": ("Error", "of automated predictions are wrong"),
    "precision": ("Precision", "of automated “{}” predictions are right"),
    "recall": ("Recall", "of automated “{}” rows are found"),
    "missed": ("Missed", "of all “{}” rows are automated as the other class"),
    "rmse": ("RMSE", "root mean squared error of automated rows"),
    "coverage": ("Coverage", "of their intervals contain the outcome"),
}


def build_slider_data(result: BaseComparison, model_name: str) -> dict[str, Any]:
    """All that the sliders can show, indexed by threshold and limit. The script only looks up."""
    problem, classes = result.problem, result.problem.classes
    sweep = sweep_gate(problem, result.outcomes[model_name])
    overall = compute_sweep_metrics(problem, sweep.overall_totals)
    format_values = np.vectorize(format_metric, otypes=[object])
    positive_label = str(classes[-1])[:30] if len(classes) else ""
    data = {
        "thresholds": [
            _build_step(f"{value or 0.5:g}", threshold=value) for value in sweep.thresholds
        ],
        "limits": [_build_limit_step(limit, sweep) for limit in sweep.limits],
        "defaults": {"threshold": sweep.thresholds.index(None), "limit": sweep.limits.index(None)},
        "metrics": [
            {
                "name": name,
                "label": _TILE_TEXTS[name][0],
                "description": _TILE_TEXTS[name][1].format(positive_label),
                "automated": format_values(name, values).tolist(),
                "overall": format_values(name, overall[name]).tolist(),
            }
            for name, values in compute_sweep_metrics(problem, sweep.automated_totals).items()
        ],
    }
    return data | (_build_confusion_data(classes, sweep) if len(classes) else {})


def _build_step(label: str, **options: Any) -> dict[str, str]:
    flags, arguments = snippets.format_flags(options), snippets.format_arguments(options)
    return {"label": label, "flags": flags, "arguments": arguments}


def _build_limit_step(limit: float | None, sweep: GateSweep) -> dict[str, str]:
    unit = "times the prediction" if sweep.relative else "wide"
    if limit is None:
        return _build_step(f"about {format_number(sweep.default_limit, 2)} {unit} (the default)")
    if limit == math.inf:
        return _build_step("any width", max_width=limit)
    label = f"{format_number(limit)} {unit}"
    return _build_step(label, max_width=limit, relative=sweep.relative or None)


def _build_confusion_data(classes: np.ndarray, sweep: GateSweep) -> dict[str, Any]:
    """Counts by observed class: a confusion matrix or, with many classes, correct and incorrect."""
    class_counts, counts = sweep.overall_totals[0].sum(axis=1), sweep.automated_totals
    columns = [f"Predicted {label}" for label in classes]
    if len(classes) > _MAX_CLASS_COLUMNS:
        correct = counts.diagonal(axis1=-2, axis2=-1)
        counts = np.stack([correct, counts.sum(axis=-1) - correct], axis=-1)
        columns = ["Correct", "Incorrect"]
    labels, merge_matrix = merge_rare_classes(classes, class_counts, _MAX_CLASS_ROWS)
    return {
        "classes": labels,
        "columns": columns,
        "counts": (merge_matrix @ counts).tolist(),
        "observed": (merge_matrix @ class_counts).tolist(),
    }


def build_gate_panels(result: BaseComparison, table_file: TableFile | None) -> Iterator[Panel]:
    """How much each model can automate, and which rows BART's default gate sends to review."""
    if not result.automation.empty:
        yield _build_certified_panel(result, table_file)
    if (result.routing["rule"] != RankingRule.RANDOM).any():
        yield render_panel(
            "routing",
            "Error against share automated",
            "Risk-coverage curves: each automates the least uncertain rows first. The lower it "
            "runs, the better that measure of uncertainty finds the mistakes.",
            plot_risk_coverage(result),
        )
    queue = result.review_queue
    if queue.empty:
        return
    code_counts = count_reason_codes(Counter(queue["reason"])).most_common()
    rows = [(describe_code(code), code, f"{count:,}") for code, count in code_counts]
    yield Panel(
        "reasons",
        "Why rows go to review",
        "With the default gate. A row can have several reasons.",
        table=build_table(pd.DataFrame(rows, columns=["Reason", "Code", "Rows"]), ["Rows"]),
    )
    point_column = "probability" if result.problem.n_classes else "prediction"
    cases = queue.head(_MAX_CASES).astype(dict.fromkeys([point_column, "lower", "upper"], float))
    cases["case"] = "Row\N{NO-BREAK SPACE}" + cases["row"].astype(str)
    cases = cases.filter(["case", "prediction", "probability", "lower", "upper", "drivers"])
    yield Panel(
        "cases",
        "The most uncertain cases",
        f"The top of review_queue.csv, which holds all {len(queue):,}. Drivers are feature "
        "attributions: the values that move a prediction most. They are not causes.",
        table=build_table(cases.rename(columns=str.capitalize)),
    )


def _build_certified_panel(result: BaseComparison, table_file: TableFile | None) -> Panel:
    automation, problem = result.automation, result.problem
    fractions = automation.pivot(index="max_error", columns="model", values="automated")
    fractions = fractions[automation["model"].unique()]
    cells = fractions.map(lambda fraction: f"{fraction:.1%}" if fraction else "none")
    cells = cells.set_axis([f"At most {format_percent(rate)} wrong" for rate in fractions.index])
    is_best = fractions.eq(fractions.max(axis=1), axis=0) & (fractions > 0) & (cells.shape[1] > 1)
    rate, tolerance = map(float, result.headline_automation.iloc[0][["max_error", "tolerance"]])
    risk, snippet = {"max_error": rate}, None
    caption = (
        "Risk control: the share of rows that each model could decide alone, with "
        f"{GateSettings.confidence:.0%} confidence that its error on them stays within the promise."
    )
    if not math.isnan(tolerance):
        risk["tolerance"] = tolerance
        caption += f" Wrong means off by more than {tolerance:,.10g}."
    if not automation["certified"].any():
        unit = "groups" if "groups" in problem.split_options else "rows"
        flags = "--max-error or --tolerance" if "tolerance" in risk else "--max-error"
        caption += f" None can be certified here: that takes more {unit}, or a larger {flags}."
    elif result.gated:
        caption += (
            f" The command is for {format_percent(rate)}. It sets aside its own calibration rows, "
            f"and may certify less than these {len(problem.scored_indices):,} held-out rows do."
        )
        snippet = snippets.build_certified_snippet(result, result.gated, table_file, risk)
    if problem.n_classes:
        majority_error = 1 - result.value(result.ranking[0], "majority_accuracy")
        if majority_error < _IMBALANCE_FACTOR * fractions.index.max():
            caption += (
                f" Always predicting the majority class is only {majority_error:.1%} wrong, so a "
                "promise near that can be kept while the rarer class is missed. To bound that "
                "false negative rate, fit with --max-miss and --positive."
            )
    title = "How much can be automated, with a promise"
    table = build_model_table(cells, is_best, "Promise")
    return Panel("certified", title, caption, table=table, snippet=snippet)
