"""Every public figure renders for each task and column kind, with users' text shown literally."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

from bayestrees import classic, explain, gated_predict
from bayestrees.bart.estimators import create_bart
from bayestrees.report import explain_figures, tree_figures

FAST_OPTIONS = {"n_trees": 20, "chains": 2, "warmup": 100, "draws": 100}
# A column name and a category that are invalid as mathtext.
PRICE, LEVEL = r"$\nope$ price", r"$\bad{$"


def render_text(figure):
    figure.draw_without_rendering()
    return " ".join(text.get_text() for text in figure.findobj(Text)).replace(r"\$", "$")


@pytest.fixture(
    scope="module",
    params=["regression", "binary", pytest.param("multiclass", marks=pytest.mark.slow)],
)
def fitted(request):
    """X, y, a forest and a BART model. X has numbers, categories, dates and missing values."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            PRICE: rng.uniform(-1, 1, 400),
            "colour": rng.choice(["blue", "green", LEVEL], 400),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 99, 400), "D"),
            "noise": np.where(rng.random(400) < 0.15, np.nan, rng.uniform(-1, 1, 400)),
        },
        index=np.arange(400) * 2 + 5,
    )
    y = 2 * X[PRICE] + 1.5 * (X["colour"] == LEVEL) + rng.normal(0, 1, 400)
    if request.param == "binary":
        y = y.gt(0.5).map({True: LEVEL, False: "no"})
    elif request.param == "multiclass":
        y = pd.qcut(y, 3, labels=["low", "mid", LEVEL]).astype(str)
    task = "regression" if request.param == "regression" else "classification"
    forest = classic.Forest(n_trees=10, random_state=0).fit(X, y)
    return X, y, forest, create_bart(task, random_state=0, **FAST_OPTIONS).fit(X, y)


@pytest.mark.slow
def test_tree_and_forest_figures_show_labels_and_values(fitted):
    X, y, forest, _ = fitted
    tree = classic.Tree(random_state=0).fit(X, y)
    assert PRICE in render_text(tree_figures.tree_figure(classic.tree_nodes(tree)))
    expected = f"chosen: {tree.estimator_.get_n_leaves()} leaves"
    assert expected in render_text(tree_figures.pruning_figure(tree.pruning_curve_))
    for column, expected in ((PRICE, PRICE), ("colour", LEVEL), ("day", "2020-")):
        scan = classic.scan_thresholds(X, y, column)
        assert expected in render_text(tree_figures.threshold_figure(scan))
    instability = classic.tree_instability(X, y, n_samples=5)
    assert PRICE in render_text(tree_figures.instability_figure(instability))
    figure = tree_figures.forest_curve_figure(classic.forest_curve(forest, X, y))
    assert figure.axes[0].lines[0].get_ydata()[-1] == pytest.approx(forest.oob_error_)


@pytest.mark.slow
def test_importance_figures_show_column_names(fitted):
    X, y, forest, bart = fitted
    selection = explain.select_columns(X, y, permutations=4, level=0.8, warmup=20, draws=20)
    for figure in (
        explain_figures.importance_figure(explain.importance_table(forest, bart, X, y)),
        explain_figures.joint_importance_figure(explain.joint_importance(forest)),
        explain_figures.interaction_figure(explain.interacting_pairs(bart, X)),
        explain_figures.selection_figure(selection),
    ):
        assert PRICE in render_text(figure)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [(PRICE, PRICE), ("colour", LEVEL), ("day", "2020-"), (["day", "colour"], LEVEL)],
)
def test_dependence_figure_labels_each_column_kind(fitted, columns, expected):
    X, _, _, bart = fitted
    dependence = explain.partial_dependence(bart, X, columns, n_points=5, n_rows=20, n_curves=2)
    assert expected in render_text(explain_figures.dependence_figure(dependence))


@pytest.mark.slow
def test_dependence_figure_selects_classes_with_largest_range():
    X = np.random.default_rng(0).random((400, 2))
    y = np.where(X[:, 1] < 0.3, (X[:, 1] > 0.15) * 1, 2 + (6 * X[:, 0]).astype(int))
    forest = classic.Forest(n_trees=10, random_state=0).fit(X, y)
    figure = explain_figures.dependence_figure(explain.partial_dependence(forest, X, 0))
    assert [ax.get_ylabel() for ax in figure.axes] == [f"P({k})" for k in range(2, 8)]
    assert "Of 8 classes" in render_text(figure)


@pytest.mark.slow
def test_boundaries_figure_hatches_review_region(fitted):
    X, y, _, bart = fitted
    columns = [PRICE, "colour"] if hasattr(bart, "classes_") else ["day", "colour"]
    boundaries = explain.decision_boundaries(X[:80], y[:80], columns, gated_predict, **FAST_OPTIONS)
    figure = explain_figures.boundaries_figure(boundaries)
    assert LEVEL in render_text(figure)
    assert len(figure.axes[3].collections[-1].get_paths()) == boundaries.review.sum()


@pytest.mark.slow
@pytest.mark.parametrize("values", [np.arange(40.0), np.ones(40)])
def test_figures_accept_single_column(values):
    X, y = pd.DataFrame({"only": values}), np.random.default_rng(0).normal(np.arange(40.0))
    tree = classic.Tree(random_state=0).fit(X, y)
    forest = classic.Forest(n_trees=10, random_state=0).fit(X, y)
    bart = create_bart("regression", random_state=0, **FAST_OPTIONS).fit(X, y)
    for expected, figure in (
        ("only", explain_figures.importance_figure(explain.importance_table(forest, bart))),
        ("only", explain_figures.dependence_figure(explain.partial_dependence(bart, X, 0))),
        ("Departure", explain_figures.interaction_figure(explain.interacting_pairs(bart, X))),
        ("all rows", tree_figures.tree_figure(classic.tree_nodes(tree))),
        ("Leaves", tree_figures.instability_figure(classic.tree_instability(X, y, n_samples=5))),
    ):
        assert expected in render_text(figure)
    assert explain.main_drivers(bart, X[:1]).item().startswith("only = 0") == (values[0] == 0)


def test_importance_figure_sums_correlated_group_into_one_row():
    signal = np.random.default_rng(0).normal(size=60)
    forest = classic.Forest(n_trees=10, random_state=0).fit(np.column_stack([signal] * 30), signal)
    figure = explain_figures.importance_figure(explain.importance_table(forest))
    assert [bar.get_width() for bar in figure.axes[0].patches] == pytest.approx([1])
    assert "x0 … x29 (30 columns)" in render_text(figure)
