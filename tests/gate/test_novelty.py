import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bayestrees.data.schema import Schema
from bayestrees.gate.novelty import NoveltyDetector, estimate_support


def detect_novel_rows(train, weights, new):
    schema = Schema.learn(train)
    detector = NoveltyDetector.fit(schema, schema.encode(train), np.asarray(weights))
    masks = detector.detect_novelty(schema.encode(new)).items()
    return {reason.to_text(): np.flatnonzero(rows).tolist() for reason, rows in masks if rows.any()}


def sample_uniform(n_rows, n_columns, seed=0):
    return np.random.default_rng(seed).random((n_rows, n_columns))


def test_single_outlier_does_not_extend_range():
    train = np.vstack([sample_uniform(300, 1), [[999]]])
    new = [[0.5], [1.05], [-0.05], [5], [-1], [999]]
    assert detect_novel_rows(train, [1], new) == {"out_of_range": [3, 4, 5]}


def test_value_in_hole_is_unfamiliar():
    train = sample_uniform(300, 1) / 2
    train[train > 0.25] += 0.5
    assert detect_novel_rows(train, [1], [[0.2], [0.5], [0.8]]) == {"unfamiliar": [1]}


def test_joint_support_check_uses_only_relevant_columns():
    x = sample_uniform(600, 2)
    train = pd.DataFrame({"x": x[:, 0], "z": x[:, 1], "site": np.where(x[:, 0] > 0.5, "a", "b")})
    new = pd.DataFrame({"x": [0.9, 0.9, 0.1], "z": 0.5, "site": ["a", "b", "a"]})
    assert detect_novel_rows(train, [1, 1, 1], new) == {"unfamiliar": [1, 2]}
    assert detect_novel_rows(train, [1, 1, 0.01], new) == {}


def test_date_support_ends_at_last_training_date():
    def build_table(days):
        return pd.DataFrame({"day": pd.Timestamp("2020") + pd.to_timedelta(days, "D")})

    new = build_table([700, 731, 750])
    assert detect_novel_rows(build_table(np.arange(730)), [1], new) == {"out_of_range": [2]}
    assert detect_novel_rows(build_table(np.arange(730)), [0.01], new) == {}


DISTRIBUTIONS = {
    "heavy tails": lambda rng, n: rng.lognormal(0, 2, (n, 6)),
    "mostly zero": lambda rng, n: rng.exponential(9, (n, 6)) * (rng.random((n, 6)) < 0.1),
    "counts": lambda rng, n: rng.poisson(0.5, (n, 6)),
    "correlated": lambda rng, n: rng.standard_normal((n, 6)).cumsum(axis=1).cumsum(axis=1),
}


@pytest.mark.parametrize("sampler", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_false_positive_rate_is_at_most_2_percent(sampler):
    rng = np.random.default_rng(0)
    masks = detect_novel_rows(sampler(rng, 800), np.ones(6), sampler(rng, 5000))
    assert sum(map(len, masks.values())) <= 100


@given(arrays(float, st.integers(0, 40), elements=st.floats(allow_infinity=False)), st.booleans())
def test_support_intervals_are_finite_and_sorted(values, is_date):
    intervals = estimate_support(values, is_date and np.nanmax(abs(values), initial=0) < 1e9, 0.01)
    assert np.isfinite(intervals).all() and (intervals.ravel()[1:] >= intervals.ravel()[:-1]).all()


def test_irrelevant_columns_are_ignored():
    train = pd.DataFrame({"x": [0.0, 1.0], "batch": [1, 2], "site": ["a", "b"]})
    new = pd.DataFrame({"x": [0.5, 0.5], "batch": [1e9, np.nan], "site": ["c", None]})
    assert detect_novel_rows(train, [1, 0.005, 0.005], new) == {}
    assert detect_novel_rows(train, [1, 1, 1], new) == {
        "out_of_range": [0],
        "unseen_category": [0],
        "unexpected_missing": [1],
    }


def test_missing_values_seen_in_training_are_accepted_unless_all_are_missing():
    train = [[0, np.nan], [np.nan, 0], [1, 1]]
    new = [[np.nan, 0.5], [np.nan, np.nan]]
    assert detect_novel_rows(train, [1, 1], new) == {"unexpected_missing": [1]}


def test_small_weights_add_in_quadrature():
    new = [np.where(np.arange(400) == 0, 10, 0.5), np.full(400, 10)]
    train, weights = sample_uniform(50, 400), np.full(400, 0.02)
    assert detect_novel_rows(train, weights, new) == {"out_of_range": [1]}
