from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayestrees.classic import Forest
from bayestrees.errors import InputError
from bayestrees.explain import joint_importance, permutation_importance
from bayestrees.explain.permutation import compute_loss_increases, permute_out_of_bag_rows

SEED_AND_CLASS_COUNT = st.integers(0, 10_000), st.sampled_from([0, 2, 3])


def fit_small_forest(seed, n_classes):
    """Return a forest fitted to noise with missing values and a category, and one-hot targets."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(70, 5)), columns=list("abcde"))
    X.insert(2, "kind", rng.choice(list("pqr"), 70))
    X = X.mask(rng.random(X.shape) < 0.1)
    y = np.arange(70) % n_classes if n_classes else rng.normal(size=70)
    targets = np.eye(n_classes)[y] if n_classes else y[:, None]
    return Forest(n_trees=4, random_state=seed).fit(X, y), targets


def compute_squared_error(outputs, targets):
    return ((outputs - targets) ** 2).sum(axis=1) / (2 if targets.shape[1] == 2 else 1)


@settings(max_examples=12, deadline=None)
@given(*SEED_AND_CLASS_COUNT, st.sampled_from([1, 2, 3]))
def test_joint_importance_matches_brute_force(seed, n_classes, size):
    forest, targets = fit_small_forest(seed, n_classes)
    matrix, expected = forest.matrix_, {}
    for members in combinations(range(6), size):
        increases = []
        for tree, rows, donors in permute_out_of_bag_rows(forest, seed):
            permuted = np.where(
                np.isin(forest.column_indices_, members), matrix[donors], matrix[rows]
            )
            after, before = (
                compute_squared_error(
                    forest.compute_node_outputs(tree)[tree.apply(inputs)], targets[rows]
                ).mean()
                for inputs in (permuted, matrix[rows])
            )
            increases.append(after - before)
        expected[tuple(forest.schema_.names[j] for j in members)] = np.mean(increases)
    actual = joint_importance(forest, size, top=100, random_state=seed)
    by_set = {tuple(row[:size]): row[size] for row in actual.to_numpy()}
    assert by_set == pytest.approx(expected, abs=1e-12)
    best = joint_importance(forest, size, top=2, random_state=seed)["importance"]
    assert best.tolist() == pytest.approx(sorted(expected.values())[::-1][:2], abs=1e-12)


@settings(max_examples=12, deadline=None)
@given(*SEED_AND_CLASS_COUNT)
def test_loss_increases_match_brute_force(seed, n_classes):
    forest, targets = fit_small_forest(seed, n_classes)
    rows = forest.out_of_bag_.any(axis=0)
    matrix, targets, mask = forest.matrix_[rows], targets[rows], forest.out_of_bag_[:, rows]
    donors = np.random.default_rng(seed).integers(len(matrix), size=(2, len(matrix)))
    actual = compute_loss_increases(forest, matrix, targets, mask, donors, forest.column_indices_)

    def compute_loss(inputs):
        return compute_squared_error(forest.compute_mean_and_std(inputs, mask)[0], targets)

    for column in range(6):
        after = [
            compute_loss(np.where(forest.column_indices_ == column, matrix[d], matrix))
            for d in donors
        ]
        np.testing.assert_allclose(
            actual[:, column], np.mean(after, 0) - compute_loss(matrix), atol=1e-12
        )


@pytest.mark.slow
def test_top_triple_of_wide_table_is_its_relevant_columns():
    X = np.random.default_rng(0).normal(size=(300, 200))
    forest = Forest(n_trees=30, random_state=0).fit(X, X[:, [7, 90, 199]].sum(axis=1))
    assert joint_importance(forest).iloc[0, :3].tolist() == ["x7", "x90", "x199"]


def test_importance_of_identity_feature_is_twice_its_variance():
    X = np.random.default_rng(0).uniform(size=(1500, 1))
    forest = Forest(n_trees=20, random_state=0).fit(X[:1000], X[:1000, 0])
    for rows in ((), (X[1000:], X[1000:, 0])):
        importance, std_error = permutation_importance(forest, *rows).loc["x0"]
        # Donors come from the same rows, which doubles the error of the mean over rows.
        assert importance == pytest.approx(2 / 12, abs=6 * std_error)
        assert std_error < 0.01


@pytest.mark.slow
def test_out_of_bag_standard_error_is_conservative_for_noise_columns():
    rng = np.random.default_rng(0)
    z_scores = []
    for seed in range(15):
        X = rng.normal(size=(200, 5))
        forest = Forest(n_trees=60, random_state=seed).fit(X, X[:, 0] + rng.normal(size=200))
        noise = permutation_importance(forest)[1:]
        z_scores += list(noise["importance"] / noise["std_error"])
    # The effective sample size is between n / 2 and n, and the standard error assumes n / 2.
    margin = 3 / np.sqrt(2 * len(z_scores))
    assert np.sqrt(0.5) * (1 - margin) < np.std(z_scores) < 1 + margin


def test_joint_importance_rejects_infeasible_set_sizes():
    X = np.random.default_rng(0).normal(size=(10, 900))
    with pytest.raises(InputError, match="fewer columns"):
        joint_importance(Forest(n_trees=2, random_state=0).fit(X, X[:, 0]))
    with pytest.raises(InputError, match="at least 3 columns for sets of 3; got 2"):
        joint_importance(Forest(n_trees=2, random_state=0).fit(X[:, :2], X[:, 0]))


def test_importance_is_independent_of_n_jobs():
    X = np.random.default_rng(0).random((101, 3))
    forest = Forest(n_trees=10, random_state=0).fit(X, X[:, 0])
    serial = permutation_importance(forest)
    assert permutation_importance(forest.set_params(n_jobs=3)).equals(serial)
