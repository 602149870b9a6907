import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayestrees.errors import InputError
from bayestrees.validation.splits import plan_splits

seeds = st.integers(0, 2**32 - 1)
holdouts = st.none() | st.floats(0.2, 0.5)


@given(seeds, st.integers(30, 120), st.integers(2, 6), st.booleans(), st.booleans())
def test_folds_score_every_row_once(seed, n_rows, folds, is_stratified, is_grouped):
    rng = np.random.default_rng(seed)
    strata = rng.choice(3, n_rows, p=[0.7, 0.28, 0.02]) if is_stratified else None
    groups = pd.Series(rng.permutation(n_rows) % 11) if is_grouped else None
    plan = plan_splits(n_rows, strata, folds=folds, groups=groups, random_state=seed)
    assert sorted(np.concatenate([test for _, test in plan.splits])) == list(range(n_rows))
    for train, test in plan.splits:
        assert sorted([*train, *test]) == list(range(n_rows))


@given(seeds, holdouts)
def test_groups_are_disjoint_between_train_and_test(seed, holdout):
    rng = np.random.default_rng(seed)
    groups = pd.Series(rng.permutation(90) % 13).astype(str)
    plan = plan_splits(90, rng.integers(2, size=90), groups=groups, holdout=holdout)
    for train, test in plan.splits:
        assert len(test) and set(groups[train]).isdisjoint(groups[test])


@given(seeds, holdouts)
def test_time_split_trains_on_strictly_earlier_rows(seed, holdout):
    days = np.random.default_rng(seed).integers(25, size=100)
    time = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"))
    splits = plan_splits(100, time=time, holdout=holdout).splits
    for train, test in splits:
        assert time[train].max() < time[test].min()
    assert len(splits[-1].train) + len(splits[-1].test) == 100


@given(seeds, st.floats(0.1, 0.9))
def test_holdout_is_stratified_by_class(seed, fraction):
    strata = np.repeat([0, 1, 2], [80, 19, 1])
    ((_, test),) = plan_splits(100, strata, holdout=fraction, random_state=seed).splits
    test_counts = np.bincount(strata[test], minlength=3)
    assert np.abs(test_counts - fraction * np.bincount(strata)).max() <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "`folds` must be"),
        ({"folds": 11}, "at least 11 rows"),
        ({"holdout": 20}, "between 0 and 1"),
        ({"groups": pd.Series([0, 1] * 5)}, "at least 5 groups"),
        ({"time": pd.Series(list("abcdefghij"))}, "dates or numbers"),
        ({"time": pd.Series([1] * 10)}, "too few different values"),
        ({"time": pd.Series(range(10)), "groups": pd.Series(range(10))}, "not by both"),
    ],
)
def test_plan_splits_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        plan_splits(10, **options)
