import numpy as np
import pandas as pd
import pytest

from bayestrees import BARTClassifier, explain
from bayestrees.classic import Forest
from bayestrees.data.examples import simulate_rollbacks
from bayestrees.errors import InputError
from bayestrees.explain.importance import compute_null_thresholds


@pytest.mark.slow
def test_id_column_is_important_by_impurity_only():
    data = simulate_rollbacks(2000).sample(frac=1, random_state=0)
    X, y = data.drop(columns=["rollback", "true_probability"]), data["rollback"]
    forest = Forest(n_trees=100, random_state=0).fit(X[:1500], y[:1500])
    bart = BARTClassifier(random_state=0).fit(X[:1500], y[:1500])
    table = explain.importance_table(forest, bart, X[1500:], y[1500:])
    batch = table.loc["batch"]
    assert (batch[["gini", "entropy"]] > table.loc["strategy", ["gini", "entropy"]]).all()
    for name in ("out_of_bag", "held_out"):
        assert abs(batch[name]) < 3 * batch[f"{name}_std_error"] < table[name].max() / 10
    assert table["inclusion_share"].idxmin() == "batch"
    assert table.index[table["impurity_only"]].tolist() == ["batch"]
    assert table.index[0] == "canary_error_rate" and table["root_splits"].sum() == 100


@pytest.mark.parametrize(("target", "criterion"), [("regression", "rss"), ("multiclass", "gini")])
def test_impurity_importance_matches_scikit_learn(interaction_data, targets, target, criterion):
    forest = Forest(n_trees=10, random_state=0).fit(interaction_data[0], targets[target])
    proportions = explain.importance_table(forest).loc[interaction_data[0].columns, criterion]
    expected = np.bincount(forest.column_indices_, forest.estimator_.feature_importances_)
    np.testing.assert_allclose(proportions, expected)


def test_correlated_columns_are_grouped_and_permuted_jointly():
    rng = np.random.default_rng(0)
    peaks = rng.normal(size=(200, 2))
    X = pd.DataFrame(peaks.repeat([12, 2], axis=1) + rng.normal(0, 0.05, (200, 14))).add_prefix("w")
    X = X.assign(w13=-X["w13"], independent=rng.normal(size=200), constant=1, kind=["p", "q"] * 100)
    table = explain.importance_table(Forest(n_trees=50, random_state=0).fit(X, peaks[:, 0]))
    assert table["group"].value_counts().to_dict() == {
        "w0 … w11 (12 columns)": 12,
        "": 3,
        "w12 & w13": 2,
    }
    assert table["group_out_of_bag"].max() > 5 * table["out_of_bag"].max()
    assert not table["impurity_only"].any()
    assert explain.correlated_groups(X, 1.0).tolist() == list(X.columns)


def test_mismatched_or_non_bart_models_are_rejected(interaction_data, bart_models):
    forest = Forest(n_trees=5).fit(interaction_data[0][["a"]], interaction_data[1])
    with pytest.raises(InputError, match="different columns"):
        explain.importance_table(forest, bart_models["regression"])
    with pytest.raises(InputError, match="BART"):
        explain.interacting_pairs(forest, interaction_data[0])


@pytest.mark.slow
def test_selection_has_power_and_controls_familywise_error():
    selected = []
    for rng in np.random.default_rng(0).spawn(8):
        X = pd.DataFrame(rng.uniform(size=(250, 12))).add_prefix("n")
        X["switch"] = rng.choice(["on", "off"], 250)
        X["code"] = [f"c{level}" for level in rng.integers(50, size=250)]
        y = 2 * (X["switch"] == "on") + 3 * X["n3"] + rng.normal(0, 0.5, 250)
        result = explain.select_columns(X, y, permutations=19, warmup=100, draws=100)
        selected.append(set(result.index[result["selected"]]))
    # The familywise error rate is 0.05, so 3 or more of 8 tables err with probability 0.006.
    assert sum(bool(columns - {"switch", "n3"}) for columns in selected) <= 2
    assert sum(columns >= {"switch", "n3"} for columns in selected) >= 6


@pytest.mark.slow
def test_selection_can_select_most_columns_of_narrow_table():
    X = np.random.default_rng(0).uniform(size=(300, 4))
    result = explain.select_columns(X, X[:, :3].sum(axis=1), permutations=19, warmup=100, draws=100)
    assert set(result.index[result["selected"]]) == {"x0", "x1", "x2"}


@pytest.mark.slow
def test_null_thresholds_have_nominal_error_rate():
    rng = np.random.default_rng(0)
    rejections = []
    for proportions in rng.dirichlet(np.full(8, 20), size=(400, 51)):
        exceeds = compute_null_thresholds(pd.DataFrame(proportions[1:]), 0.9).lt(
            proportions[0], axis=0
        )
        rejections.append(
            [exceeds["local"].iloc[0], exceeds["global_se"].any(), exceeds["global_max"].any()]
        )
    np.testing.assert_allclose(np.mean(rejections, axis=0), 0.1, atol=3 * np.sqrt(0.09 / 400))


def test_selection_rejects_too_few_permutations(interaction_data):
    with pytest.raises(InputError, match="at least 19"):
        explain.select_columns(*interaction_data, permutations=18)
