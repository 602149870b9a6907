"""Conversion of features to pymc-bart's columns, and of its trees to draws."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayestrees.data.schema import Schema
from bayestrees.data.training import TrainingTable
from bayestrees.errors import InputError
from bayestrees.pgbart import columns
from bayestrees.pgbart.columns import ColumnEncoder, HeapTree
from bayestrees.terms.registry import PredictorDraws

LEAF = np.nan


def build_dataset(X):
    schema, y = Schema.learn(X), np.arange(len(X), dtype=float)
    return TrainingTable(schema, schema.encode(X), y, np.ones(len(X)), 0).dataset


def simulate_mixed_dataset(rng, n_rows=60):
    table = {
        "binary": rng.integers(2, size=n_rows),
        "incomplete": np.where(rng.random(n_rows) < 0.3, np.nan, rng.random(n_rows)),
        "imbalanced": rng.choice(["a", "b", None], n_rows, p=[0.7, 0.2, 0.1]),
        "high_cardinality": [f"level {i % 40}" for i in range(n_rows)],
    }
    return build_dataset(pd.DataFrame(table))


def sample_tree(rng, encoder):
    tree = HeapTree([0] * 31, [LEAF] * 31, rng.normal(size=31))
    for node in range(15):
        if rng.random() < 0.7:
            tree.column[node] = rng.choice(len(encoder.columns), p=encoder.split_prior / 4)
            values = encoder.matrix[:, tree.column[node]]
            tree.threshold[node] = rng.choice(values[~np.isnan(values)])
    return tree


def evaluate_tree(tree, row):
    node = 0
    while not np.isnan(tree.threshold[node]):
        node = 2 * node + (1 if row[tree.column[node]] <= tree.threshold[node] else 2)
    return tree.value[node]


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_converted_draws_equal_the_sum_of_their_heap_trees(seed):
    rng = np.random.default_rng(seed)
    dataset = simulate_mixed_dataset(rng)
    encoder = ColumnEncoder(dataset)
    trees, members = [sample_tree(rng, encoder) for _ in range(6)], rng.integers(6, size=(4, 3))
    by_tree = np.array([[evaluate_tree(tree, row) for row in encoder.matrix] for tree in trees])
    draws = PredictorDraws(len(members), (encoder.convert_draws(trees, members),))
    sums = draws.evaluate(dataset.features)[:, : dataset.n_rows]
    np.testing.assert_allclose(sums, by_tree[members].sum(axis=1), atol=1e-5)


def test_matrix_holds_no_integer_value():
    matrix = ColumnEncoder(simulate_mixed_dataset(np.random.default_rng(0))).matrix
    assert not (matrix % 1 == 0).any()


def test_split_prior_weights_categorical_and_numeric_columns_equally():
    dataset = simulate_mixed_dataset(np.random.default_rng(0))
    encoder = ColumnEncoder(dataset)
    sources = dataset.design.feature_columns[[column.feature for column in encoder.columns]]
    np.testing.assert_allclose(np.bincount(sources, encoder.split_prior), np.ones(4))


@pytest.mark.parametrize("values", [[0, 1, 1], ["a", "b", "b"], [5, 5, 5]])
def test_split_that_separates_no_rows_is_omitted(values):
    encoder = ColumnEncoder(build_dataset(pd.DataFrame({"x": values})))
    tree = HeapTree([0, 0, 0], [encoder.matrix[:, 0].max(), LEAF, LEAF], [np.nan, 2.0, 7.0])
    draws = encoder.convert_draws([tree], np.array([[0]]))
    assert (len(draws.splits), draws.offsets.tolist()) == (0, [2.0])


def test_tree_with_too_many_splits_is_rejected():
    encoder = ColumnEncoder(build_dataset(pd.DataFrame({"x": [0, 1]})))
    tree = HeapTree([0] * 1023, [0.5] * 511 + [LEAF] * 512, [0.0] * 1023)
    with pytest.raises(RuntimeError, match="at most 255 splits; got 511"):
        encoder.convert_draws([tree], np.array([[0]]))


def test_levels_count_towards_the_cell_limit(monkeypatch):
    monkeypatch.setattr(columns, "MAX_CELLS", 1000)
    with pytest.raises(InputError, match="at most 1,000 cells"):
        ColumnEncoder(simulate_mixed_dataset(np.random.default_rng(0)))
