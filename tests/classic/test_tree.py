import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.tree import DecisionTreeRegressor

from bayestrees.classic import Tree, describe_path, tree_instability, tree_nodes, tree_rules
from bayestrees.errors import InputError

FOLDS = KFold(5, shuffle=True, random_state=0)


@pytest.fixture(scope="module")
def sine_data():
    rng = np.random.default_rng(0)
    x = rng.permutation(200)[:, None] * 1.0
    return x, np.sin(x[:, 0] / 20) + rng.normal(0, 0.4, 200)


def test_pruning_curve_matches_refitting_at_each_penalty(sine_data):
    x, y = sine_data
    tree = Tree(random_state=0).fit(x, y)
    table = tree.pruning_curve_.table
    for point in table.iloc[::7].itertuples():
        pruned = DecisionTreeRegressor(ccp_alpha=point.penalty * y.var()).fit(x, y)
        held_out = cross_val_predict(clone(pruned), x, y, cv=FOLDS)
        assert point.leaves == pruned.get_n_leaves()
        assert point.training == pytest.approx(np.sqrt(np.mean((pruned.predict(x) - y) ** 2)))
        assert point.cross_validated == pytest.approx(np.sqrt(np.mean((held_out - y) ** 2)))
    chosen = table[table["chosen"]].squeeze()
    assert chosen["cross_validated"] == table["cross_validated"].min()
    assert 2 < tree.estimator_.get_n_leaves() == chosen["leaves"] < 30


@pytest.mark.slow
def test_grid_size_matches_grid_search_cv(sine_data):
    x, y = sine_data
    grid = {"max_depth": [1, 2, 3, 4, 6, 8, 12, 20], "min_samples_leaf": [50, 20, 10, 5, 2, 1]}
    search = GridSearchCV(DecisionTreeRegressor(), grid, cv=FOLDS, scoring="neg_mean_squared_error")
    tree = Tree(size="grid", random_state=0).fit(x, y)
    np.testing.assert_allclose(tree.predict(x), search.fit(x, y).predict(x))


def test_full_tree_has_zero_training_error(sine_data):
    x, y = sine_data
    assert Tree(size="full", criterion="entropy").fit(x, y > 0).score(x, y > 0) == 1


def test_pruning_accepts_singleton_class():
    x, y = np.arange(41.0)[:, None], ["a"] + ["b"] * 20 + ["c"] * 20
    assert Tree(random_state=0).fit(x, y).pruning_curve_.table["cross_validated"].min() <= 3 / 41


def evaluate_condition(condition, X):
    """Parse a formatted condition, and return the mask of the rows of `X` that satisfy it."""
    if match := re.fullmatch(r"\((.*) or missing\)", condition):
        return evaluate_condition(match[1], X) | X[re.search("size|kind", condition)[0]].isna()
    if match := re.fullmatch(r"(\w+) is (not )?(.*)", condition):
        values = X[match[1]]
        matches = values.isna() if match[3] == "missing" else values.isin(match[3].split(" or "))
        return values.notna() & ~matches if match[2] else matches
    return X.eval(condition.replace("≤", "<="))


@pytest.mark.slow
@settings(max_examples=15, deadline=None)
@given(st.integers(0, 10_000), st.sampled_from([0, 1e9]))
def test_each_rule_selects_exactly_its_leaf(seed, offset):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {"size": offset + rng.integers(-9, 9, 60), "kind": rng.choice(list("pqrst"), 60)}
    ).mask(rng.random((60, 2)) < 0.15)
    tree = Tree("regression", "full", max_depth=5, random_state=0).fit(X, rng.normal(size=60))
    leaves = tree.estimator_.apply(tree.build_matrix(X))
    for leaf, rule in tree_rules(tree)["rule"].items():
        selected = np.all(
            [evaluate_condition(condition, X) for condition in rule.split(" and ")], axis=0
        )
        np.testing.assert_array_equal(selected, leaves == leaf, rule)


def test_rules_name_levels_of_high_cardinality_category():
    X = pd.DataFrame({"kind": np.repeat([f"k{code:02}" for code in range(100)], 3)})
    tree = Tree("classification", "full", random_state=0).fit(X, X["kind"] == "k42")
    assert tree_rules(tree).query("prediction")["rule"].tolist() == ["kind is k42"]


def test_describe_path_formats_sentence_and_validates_row():
    X = pd.DataFrame({"age": range(10, 90, 10)})
    tree = Tree("regression", "full", max_depth=1).fit(X, [7, 5, 7, 1, 2, 1, 5, 4])
    assert describe_path(tree, X, 1) == (
        "Because age is 20 (at most 35), the tree predicts 6.333, the mean of 3 training rows."
    )
    with pytest.raises(InputError, match=r"`row` in \[0, 8\); got 8"):
        describe_path(tree, X, 8)


def test_date_thresholds_are_formatted_as_dates():
    X = pd.DataFrame({"day": pd.to_datetime(["2024-03-01", "2024-03-03"])})
    tree = Tree(size="full").fit(X, ["old", "new"])
    assert tree_nodes(tree)["condition"].tolist() == ["", "day ≤ 2024-03-02", "day > 2024-03-02"]
    assert "predicts new, the class of 100% of 1 training row." in describe_path(tree, X, 1)


def test_truncated_rules_cover_every_row(mixed_data):
    X, targets = mixed_data
    rules = tree_rules(Tree(size="full").fit(X, targets["multiclass"]), max_depth=2)
    assert len(rules) <= 4 and rules["rows"].sum() == len(X)
    stump = Tree("regression").fit(X[["constant"]], targets["regression"])
    assert tree_rules(stump)["rule"].tolist() == ["always"]


def test_instability_reflects_duplicate_columns_and_label_noise():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=400)
    X = pd.DataFrame({"a": signal, "duplicate": signal, "noise": rng.normal(size=400)})
    noiseless = tree_instability(X, signal > 0)
    assert noiseless.roots.to_dict() == pytest.approx({"a": 0.5, "duplicate": 0.5}, abs=3 * 0.05)
    assert noiseless.trees["threshold"].abs().max() < 0.1
    assert noiseless.disagreement < 0.02
    assert 0.25 < tree_instability(X, rng.random(400) < 0.5, n_samples=30).disagreement < 0.5
