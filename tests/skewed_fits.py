"""Regressors fitted to the simulated skewed datasets, cached across test modules."""

from functools import cache

from bayestrees import BARTRegressor
from benchmarks.skewed_datasets import simulate_dataset

SHORT_FIT = {"n_trees": 20, "chains": 2, "warmup": 300, "draws": 200, "random_state": 0}
TINY_FIT = {"n_trees": 5, "chains": 2, "warmup": 40, "draws": 20, "random_state": 0}


def fit_dataset(name, n_rows=None):
    """The model and its training sample. "student" is the Student family on "delays"."""
    dataset_name, family = ("delays", "student") if name == "student" else (name, "auto")
    return _fit_once(dataset_name, family, n_rows or (300 if name == "zeros" else 1500))


@cache
def _fit_once(name, family, n_rows):
    train = simulate_dataset(name, n_rows, 0)
    return BARTRegressor(**SHORT_FIT, family=family).fit(train.X, train.y), train
