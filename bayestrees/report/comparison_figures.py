"""Figures of a comparison's held-out predictions, intervals and class probabilities."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bayestrees.comparison.base import BaseComparison
from bayestrees.comparison.formatting import format_percent
from bayestrees.comparison.gate_replay import RankingRule
from bayestrees.report.plotting import (
    BLUE,
    CHARCOAL,
    GREY,
    MAX_WIDTH,
    RED,
    add_shared_legend,
    create_figure,
    create_grid,
    format_label,
    get_colour,
    set_percent_ticks,
    set_row_labels,
)
from bayestrees.validation.splits import select_evenly_spaced

MAX_CONFUSION_CLASSES = 10
_MAX_PREDICTION_ROWS = 70
_MAX_PREDICTION_MODELS = 3
_MAX_SCATTER_POINTS = 1500
_MAX_CURVE_POINTS = 2000
_MAX_INCLUSION_COLUMNS = 15
_BUILTIN_MODELS = ("bart", "forest", "pymc-bart", "tree", "bagging", "boosting", "linear")


def _get_model_colour(result: BaseComparison, name: str) -> str:
    """A built-in model has a fixed colour; any other is coloured by its index in `result`."""
    return get_colour([*_BUILTIN_MODELS, *result.outcomes].index(name))


def plot_predictions(result: BaseComparison) -> Figure:
    """Three models' predictions for the same held-out rows, over BART's intervals."""
    problem, n_classes = result.problem, result.problem.n_classes
    column = "probability" if n_classes else "prediction"
    outcomes = {name: pooled for name, pooled in result.outcomes.items() if column in pooled}
    primary_name = result.gated or next(iter(outcomes))
    primary, primary_label = outcomes[primary_name], format_label(primary_name)
    preferred = dict.fromkeys([primary_name, "forest", *result.ranking])
    names = [name for name in preferred if name in outcomes][:_MAX_PREDICTION_MODELS]
    rows = select_evenly_spaced(np.argsort(primary[column], kind="stable"), _MAX_PREDICTION_ROWS)
    x = np.arange(1, len(rows) + 1)
    figure, ax = create_figure(size=(MAX_WIDTH, 4.4))
    if "lower" in primary:
        routed = primary["review"][rows] if primary.is_bart else np.zeros(len(rows), dtype=bool)
        interval = f"{primary_label}'s {format_percent(result.level)} interval"
        for mask, colour, label in ((~routed, BLUE, interval), (routed, RED, "sent to review")):
            if mask.any():
                bounds = primary["lower"][rows[mask]], primary["upper"][rows[mask]]
                ax.vlines(x[mask], *bounds, color=colour, alpha=0.3, linewidth=5, label=label)
    # With over two classes, every model's probability is for the primary model's predicted class.
    event = np.ones(len(rows), dtype=int) if n_classes == 2 else primary["prediction"][rows]
    for name in names:
        probabilities, is_primary = outcomes[name].probabilities, name == primary_name
        y = outcomes[name][column][rows] if probabilities is None else probabilities[rows, event]
        style = {"color": _get_model_colour(result, name), "ms": 4, "zorder": 3 + is_primary}
        ax.plot(x, y, "o" if is_primary else "D", label=format_label(name), **style)
    if result.truth is not None:
        ax.plot(x, result.truth[rows], "_", color=CHARCOAL, zorder=5, label="true probability")
    observed = problem.observed[rows]
    if n_classes:
        observed = np.where(observed == event, 1.05, -0.05)
        subject = format_label(problem.classes[1]) if n_classes == 2 else f"{primary_label}'s class"
        ax.set_ylabel(f"Probability of {subject}")
    else:
        ax.set_ylabel(format_label(problem.target))
    label = "outcome (top: that class)" if n_classes else "observed"
    ax.plot(x, observed, "x", color=CHARCOAL, markersize=4, zorder=5, label=label)
    ax.set(xticks=[], xlabel=f"{len(rows)} held-out rows, in order of {primary_label}'s {column}")
    add_shared_legend(figure)
    return figure


def plot_agreement(result: BaseComparison) -> Figure:
    """Each model's predictions against the observed value, or against the true probability."""
    is_simulated = result.truth is not None
    actual = result.problem.observed if result.truth is None else result.truth
    column = "probability" if is_simulated else "prediction"
    outcomes = {name: pooled for name, pooled in result.outcomes.items() if column in pooled}
    rows = select_evenly_spaced(np.argsort(actual, kind="stable"), _MAX_SCATTER_POINTS)
    figure, axes = create_grid(len(outcomes), sharey=True)
    for ax, (name, pooled) in zip(axes, outcomes.items(), strict=True):
        colour = _get_model_colour(result, name)
        ax.scatter(actual[rows], pooled[column][rows], s=9, alpha=0.45, linewidths=0, color=colour)
        ax.plot(*[[actual.min(), actual.max()]] * 2, color=GREY, linewidth=1)
        ax.set_title(format_label(name), fontsize=11)
        ax.set_xlabel("True probability" if is_simulated else "Observed")
    axes[0].set_ylabel("Predicted")
    return figure


def plot_risk_coverage(result: BaseComparison) -> Figure:
    """Error against the fraction of rows automated, for each ranking rule of two models."""
    routing, is_classification = result.routing, result.problem.n_classes > 0
    ranked = routing.loc[routing["rule"] != RankingRule.RANDOM, "model"].unique()
    primary = result.gated or ranked[0]
    others = [name for name in ["forest", *ranked] if name in ranked and name != primary]
    figure, ax = create_figure(size=(MAX_WIDTH, 4.2))
    for name in [primary, *others[:1]]:
        for rule, curve in routing[routing["model"] == name].groupby("rule", sort=False):
            if rule != RankingRule.RANDOM:
                is_dashed = is_classification and rule == RankingRule.INTERVAL_WIDTH
                line_style, label = "--" if is_dashed else "-", f"by {rule}"
            elif name == primary:
                line_style, label = ":", "at random"
            else:
                continue
            colour, label = _get_model_colour(result, name), f"{format_label(name)}, {label}"
            ax.plot(curve["automated"], curve["error"], line_style, color=colour, lw=2, label=label)
    if result.gated and not result.outcomes[primary]["review"].all():
        automated = 1 - result.value(primary, "review_rate")
        error = result.value(primary, "kept_error" if is_classification else "kept_rmse")
        label = f"{format_label(primary)}'s default gate"
        ax.plot(automated, error, "o", clip_on=False, color=RED, markersize=8, label=label)
    ax.set(xlabel="Share of rows automated", xlim=(0, 1.01), ylim=(0, None))
    ax.set_ylabel(f"{'Error' if is_classification else 'RMSE'} of automated rows")
    set_percent_ticks(ax.xaxis, *[ax.yaxis] * is_classification)
    add_shared_legend(figure)
    return figure


def plot_inclusion(result: BaseComparison) -> Figure:
    """Each BART model's variable inclusion proportions, for the most used columns."""
    tables = {name: rows.set_index("column") for name, rows in result.inclusion.groupby("model")}
    columns = tables[result.gated]["share"].nlargest(_MAX_INCLUSION_COLUMNS).index
    size = MAX_WIDTH, 1.4 + len(columns) * (0.2 + 0.1 * len(tables))
    figure, (split_ax, rate_ax) = create_figure(1, 2, size, sharey=True, width_ratios=[2, 1])
    step = 0.7 / len(tables)
    for index, (name, table) in enumerate(tables.items()):
        table, colour = table.reindex(columns), _get_model_colour(result, name)
        y = np.arange(len(columns)) + step * (index - (len(tables) - 1) / 2)
        split_ax.hlines(y, table["lower"], table["upper"], color=colour, alpha=0.4, linewidth=4)
        split_ax.plot(table["share"], y, "o", color=colour, label=format_label(name))
        rate_ax.barh(y, table["rate"], height=0.85 * step, color=colour)
    set_row_labels(split_ax, columns)
    split_ax.set(xlabel="Share of all splits, with its interval", xlim=(0, None))
    rate_ax.set(xlabel="Inclusion probability", xlim=(0, 1))
    set_percent_ticks(split_ax.xaxis, rate_ax.xaxis)
    add_shared_legend(figure)
    return figure


def plot_conditional_coverage(result: BaseComparison) -> Figure:
    """Each model's interval coverage and bias, by quantile bin of its predictions."""
    figure, (coverage_ax, bias_ax) = create_figure(1, 2, (MAX_WIDTH, 3.6))
    bins_by_model = result.bands.groupby("model", sort=False)
    for index, (name, bins) in enumerate(bins_by_model):
        # Tied predictions make bins unequal, so x is the cumulative fraction of rows.
        midpoints = (bins["rows"].cumsum() - bins["rows"] / 2) / bins["rows"].sum()
        x = midpoints + 0.02 * (index - (bins_by_model.ngroups - 1) / 2)
        style = {"fmt": "o-", "ms": 4, "linewidth": 1, "color": _get_model_colour(result, name)}
        for ax, metric in ((coverage_ax, "coverage"), (bias_ax, "bias")):
            errors = 2 * bins[f"{metric}_std_error"]
            ax.errorbar(x, bins[metric], errors, label=format_label(name), **style)
    for ax, nominal in ((coverage_ax, result.level), (bias_ax, 0)):
        ax.axhline(nominal, color=GREY, linewidth=1, linestyle="--", label="nominal")
        ax.set(xlabel="Rows, in order of prediction", xlim=(0, 1))
        ax.set_xticks([0.1, 0.5, 0.9], ["lowest", "middle", "highest"])
    y_min = min(coverage_ax.get_ylim()[0], result.level - 0.1)
    coverage_ax.set(ylabel="Outcomes inside the interval", ylim=(y_min, 1.005))
    bias_ax.set_ylabel("Prediction minus outcome")
    set_percent_ticks(coverage_ax.yaxis)
    add_shared_legend(figure)
    return figure


def plot_predictive_check(result: BaseComparison, model_name: str) -> Figure:
    """The fraction of outcomes in each bin: observed, and under a BART posterior predictive."""
    bins, colour = result.predictive_check(model_name), _get_model_colour(result, model_name)
    figure, ax = create_figure(size=(7, 1.4 + 0.27 * len(bins)))
    y, label = np.arange(len(bins)), f"simulated by {format_label(model_name, 20)}"
    ax.barh(y, bins["observed"], 0.7, color="#c9d0d8", label="observed")
    ax.hlines(y, bins["lower"], bins["upper"], colour, linewidth=2)
    ax.plot(bins["simulated"], y, "o", color=colour, label=label)
    is_integer = np.array_equal(result.problem.observed, result.problem.observed.round())
    labels = [_format_bin(start, end, is_integer) for start, end in bins[["start", "end"]].values]
    set_row_labels(ax, labels, max_length=40)
    ax.set_ylabel(format_label(result.problem.target), color=CHARCOAL)
    ax.set(xlabel="Share of held-out rows", xlim=(0, None))
    set_percent_ticks(ax.xaxis)
    add_shared_legend(figure)
    return figure


def _format_bin(start: float, end: float, is_integer: bool) -> str:
    """Describe the half-open interval [`start`, `end`)."""
    start_text = f"{start if abs(start) > np.finfo(float).tiny else 0:,.10g}"
    if np.isinf(start):
        return f"below {end:,.10g}"
    if np.isinf(end):
        return f"{start_text} or more"
    if end == (start + 1 if is_integer else np.nextafter(start, np.inf)):
        return f"exactly {start_text}"
    return f"{start_text} to {end - is_integer:,.10g}"


def merge_rare_classes(
    classes: np.ndarray, counts: np.ndarray, max_labels: int
) -> tuple[list[str], np.ndarray]:
    """Up to `max_labels` labels, and a (label, class) matrix that sums the rarest classes."""
    identity = np.eye(len(classes), dtype=int)
    if len(classes) <= max_labels:
        return [str(label) for label in classes], identity
    order = np.argsort(-counts, kind="stable")
    common, rare = np.sort(order[: max_labels - 1]), order[max_labels - 1 :]
    labels = [*map(str, classes[common]), f"{len(rare)} others"]
    return labels, np.vstack([identity[common], identity[rare].sum(axis=0)])


def plot_confusion_matrices(result: BaseComparison) -> Figure:
    """Each model's confusion matrix, shaded by the fraction of each observed class."""
    classes = result.problem.classes
    figure, axes = create_grid(len(result.outcomes), 3 if len(classes) <= 5 else 2)
    class_counts = np.bincount(result.problem.observed, minlength=len(classes))
    names, merge_matrix = merge_rare_classes(classes, class_counts, MAX_CONFUSION_CLASSES)
    labels = [format_label(name, 14) for name in names]
    text_style = {"ha": "center", "va": "center", "fontsize": np.clip(60 / len(labels), 7.5, 11)}
    tick_style = {"rotation": 45, "ha": "right"} if sum(map(len, labels)) > 24 else {}
    for ax, name in zip(axes, result.outcomes, strict=True):
        counts = merge_matrix @ result.confusion(name).to_numpy() @ merge_matrix.T
        fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1.15, aspect="auto")
        for (row, column), count in np.ndenumerate(counts):
            if count or len(labels) <= 3:
                colour = "white" if fractions[row, column] > 0.6 else CHARCOAL
                ax.text(column, row, f"{count:,}", color=colour, **text_style)
        ax.set_xticks(range(len(labels)), labels, **tick_style)
        ax.set_yticks(range(len(labels)), labels)
        ax.set_xlabel("Predicted")
        ax.set_title(format_label(name), fontsize=11)
        ax.grid(False)
        ax.spines[:].set_visible(False)
    axes[0].set_ylabel("Observed")
    return figure


def plot_classifier_curves(result: BaseComparison) -> Figure:
    """ROC, precision-recall and calibration curves of every model that has probabilities."""
    figure, (roc_ax, precision_ax, calibration_ax) = create_figure(1, 3, (MAX_WIDTH, 3.5))
    for name, pooled in result.outcomes.items():
        if pooled.probabilities is None:
            continue
        colour, curve = _get_model_colour(result, name), _thin_curve(result.roc(name))
        roc_ax.plot(curve["false_alarms"], curve["recall"], color=colour, label=format_label(name))
        curve = _thin_curve(result.precision_recall(name))
        # Each precision extends down to the next lower recall, and the last one down to zero.
        precisions = [*curve["precision"], curve["precision"].iloc[-1]]
        precision_ax.step([*curve["recall"], 0], precisions, where="post", color=colour)
        bins = result.calibration(name)
        x = bins["probability"]
        calibration_ax.plot(x, bins["observed"], "o-", color=colour, markersize=4)
        calibration_ax.vlines(x, bins["observed_lower"], bins["observed_upper"], colour, alpha=0.4)
    n_classes = result.problem.n_classes
    prevalence = result.problem.observed.mean() if n_classes == 2 else 1 / n_classes
    reference_style = {"color": GREY, "linewidth": 1, "linestyle": ":"}
    precision_ax.axhline(prevalence, **reference_style)
    for ax in (roc_ax, calibration_ax):
        ax.plot([0, 1], [0, 1], **reference_style)
    roc_ax.set(title="ROC", xlabel="False positive rate", ylabel="Recall")
    precision_ax.set(title="Precision and recall", xlabel="Recall", ylabel="Precision")
    calibration_ax.set(title="Calibration", xlabel="Predicted probability", ylabel="Observed rate")
    for ax in figure.axes:
        ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    add_shared_legend(figure)
    return figure


def _thin_curve(curve: pd.DataFrame) -> pd.DataFrame:
    return curve.loc[select_evenly_spaced(curve.index.to_numpy(), _MAX_CURVE_POINTS)]
