"""The report's sections on variable importance, model behaviour, and trees and forests."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from bayestrees.comparison.analyses import DEPENDENCE_NAMES
from bayestrees.comparison.base import BaseComparison
from bayestrees.explain import Boundaries, Dependence
from bayestrees.report import explain_figures, tree_figures
from bayestrees.report.comparison_figures import plot_inclusion
from bayestrees.report.panels import Panel, build_table, render_panel


class PanelSpec(NamedTuple):
    """How to present one analysis. Each callable takes the analysis's result."""

    title: str
    caption: str | Callable[[Any], str]
    plot: Callable[[Any], Figure] | None = None
    tabulate: Callable[[Any], pd.DataFrame] | None = None


def _plot_forest_importance(table: pd.DataFrame) -> Figure:
    """BART's inclusion proportions have a panel of their own."""
    return explain_figures.importance_figure(table.filter(regex="^(?!inclusion_)"))


def _tabulate_importance(table: pd.DataFrame) -> pd.DataFrame:
    measures = table.filter(["rss", "gini", "entropy", "out_of_bag", "held_out", "root_splits"])
    return measures.rename(columns={"rss": "impurity"}).reset_index(names="column")


def _format_dependence_caption(dependence: Dependence) -> str:
    average = dependence.average
    is_discrete = dependence.columns[0].kind == "category" or average.index.nunique() == 1
    subject = "Blue dots are" if is_discrete else "The blue line is"
    band = ", with BART's credible band" if average["lower"].notna().any() else ""
    return (
        f"{subject} the partial dependence: the average over rows as this one column changes"
        f"{band}. Grey is single rows, or individual conditional expectation (ICE)."
    )


def _format_boundaries_caption(boundaries: Boundaries) -> str:
    region = "the hatched zone" if boundaries.review.any() else "none of this area"
    return (
        "Approximate decision surfaces: each model is refitted on the two most important columns "
        "alone, and BART's chains may not have converged. Dots are training rows. BART would send "
        f"{region} to review."
    )


_JOINT_PAIRS_SPEC = PanelSpec(
    "Pairs of columns that matter together",
    "Joint permutation importance: how much worse the forest's trees get with all shuffled.",
    explain_figures.joint_importance_figure,
)
_DEPENDENCE_SPEC = PanelSpec(
    "How the prediction follows {column}",
    _format_dependence_caption,
    explain_figures.dependence_figure,
)
# By analysis name, in page order.
_COLUMN_SPECS = {
    "importance": PanelSpec(
        "Columns that the forest relies on",
        "Trust permutation importance most: how much worse predictions get when a column is "
        "shuffled. Impurity importance favours columns with many distinct values, such as IDs.",
        _plot_forest_importance,
        _tabulate_importance,
    ),
    "selection": PanelSpec(
        "Columns that beat a shuffled target",
        "A permutation test selects the columns that BART splits on more than with a shuffled "
        "target. It makes small fits of its own, so its shares are not the compared model's.",
        explain_figures.selection_figure,
        lambda selection: selection.reset_index(names="column"),
    ),
    "interactions": PanelSpec(
        "Pairs that interact",
        "Interactions in BART's trees: the effect of one column depends on the other.",
        explain_figures.interaction_figure,
    ),
    "joint_pairs": _JOINT_PAIRS_SPEC,
    "joint_triples": _JOINT_PAIRS_SPEC._replace(title="Triples of columns that matter together"),
}
BEHAVIOUR_SPECS = {
    **dict.fromkeys(DEPENDENCE_NAMES, _DEPENDENCE_SPEC),
    "boundaries": PanelSpec(
        "Four models on two columns",
        _format_boundaries_caption,
        explain_figures.boundaries_figure,
    ),
}
TREE_SPECS = {
    "forest_curve": PanelSpec(
        "Does the forest have enough trees?",
        "It does if the curves have gone flat. The out-of-bag error needs no held-out rows, but "
        "is too low when rows come in groups or in time order.",
        tree_figures.forest_curve_figure,
    ),
    "tree": PanelSpec(
        "A single tree", "Its top levels, from left to right.", tree_figures.tree_figure
    ),
    "rules": PanelSpec("The tree as rules", "Largest first.", tabulate=pd.DataFrame),
    "path": PanelSpec("One held-out row's path", str),
    "pruning": PanelSpec(
        "How far the tree was pruned",
        "Cost-complexity pruning: more leaves always fit the training rows better, and "
        "cross-validation shows when to stop.",
        tree_figures.pruning_figure,
    ),
    "thresholds": PanelSpec(
        "Choosing one split",
        "The impurity after each split of the most important column. A tree takes the lowest.",
        tree_figures.threshold_figure,
        lambda scan: scan.table.nsmallest(10, "impurity"),
    ),
    "instability": PanelSpec(
        "How much a single tree depends on its sample",
        "Full trees grown on bootstrap samples of the same rows. Averaging such trees (bagging) "
        "is what reduces a forest's variance.",
        tree_figures.instability_figure,
    ),
}


def build_analysis_panels(result: BaseComparison, specs: dict[str, PanelSpec]) -> Iterator[Panel]:
    """A panel for each attempted analysis in `specs`."""
    for name, spec in specs.items():
        if name in result.analyses.skipped:
            caption = f"Not available here. {result.analyses.skipped[name]}"
            yield Panel(name, spec.title.format(column="a column"), caption)
        elif name in result.analyses.found:
            yield _build_panel(name, spec, result.analyses.found[name])


def build_column_panels(result: BaseComparison) -> Iterator[Panel]:
    """BART's inclusion proportions, and the analyses of variable importance."""
    if result.gated:
        n_fits = len(result.problem.plan.splits)
        averaging = f" and averaged over the {n_fits} fits" if n_fits > 1 else ""
        yield render_panel(
            "inclusion",
            "Columns that BART splits on",
            f"Variable inclusion proportions, counted from the sampled trees{averaging}. A column's"
            " share says how much detail it needs, which is not always how large its effect is.",
            plot_inclusion(result),
        )
    yield from build_analysis_panels(result, _COLUMN_SPECS)


def _build_panel(name: str, spec: PanelSpec, analysis: Any) -> Panel:
    title, table = spec.title, None
    if isinstance(analysis, Dependence):
        title = title.format(column=analysis.columns[0].name)
    caption = spec.caption if isinstance(spec.caption, str) else spec.caption(analysis)
    if spec.tabulate:
        frame = spec.tabulate(analysis)
        table = build_table(frame.rename(columns=lambda key: key.replace("_", " ").capitalize()))
    if spec.plot:
        return render_panel(name, title, caption, spec.plot(analysis), table)
    return Panel(name, title, caption, table=table)
