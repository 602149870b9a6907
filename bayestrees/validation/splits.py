"""Train/test splits for `compare` and `fit`: random, by group or in time order."""

import warnings
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from bayestrees.data.labels import quote_value, quote_values
from bayestrees.errors import InputError

MAX_FOLDS = 100
# Stratification loops over groups in Python, and this many groups are balanced without it.
_MAX_STRATIFIED_GROUPS = 2000


class Split(NamedTuple):
    """Indices of the training rows and of the test rows."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class SplitPlan:
    """Splits and their description. Rows with one value of `clusters` have dependent errors."""

    splits: list[Split]
    description: str
    clusters: np.ndarray | None = None


def plan_splits(
    n_rows: int,
    strata: np.ndarray | None = None,
    *,
    folds: int = 5,
    holdout: float | None = None,
    groups: pd.Series | None = None,
    time: pd.Series | None = None,
    random_state: int = 0,
) -> SplitPlan:
    """Split rows into folds or a holdout. `strata` holds each row's class index."""
    if not (isinstance(folds, Integral) and 2 <= folds <= MAX_FOLDS):
        raise InputError(f"`folds` must be an integer from 2 to {MAX_FOLDS}; got {folds!r}.")
    if holdout is not None and not (isinstance(holdout, Real) and 0 < holdout < 1):
        raise InputError(f"`holdout` must be a fraction between 0 and 1; got {holdout!r}.")
    if groups is not None and time is not None:
        raise InputError("Split by `groups` or by `time`, not by both.")
    if time is not None:
        return _plan_time_splits(time, folds, holdout)
    codes = None if groups is None else pd.factorize(groups)[0]
    if holdout is not None:
        return _plan_holdout(n_rows, strata, codes, holdout, random_state)
    return _plan_folds(n_rows, strata, codes, folds, random_state)


def extract_column(
    X: pd.DataFrame, column: Any, parameter: str
) -> tuple[pd.DataFrame, pd.Series | None]:
    """Resolve `column` to one value per row. If it is a name, also drop that column from `X`."""
    if column is None:
        return X, None
    if isinstance(column, str):
        if list(X.columns).count(column) != 1:
            raise InputError(
                f"`{parameter}` must name one column; got {quote_value(column)}. "
                f"The columns are {quote_values(list(X.columns))}."
            )
        X, column = X.drop(columns=column), X[column]
    if (shape := np.shape(column)) != (len(X),):
        raise InputError(f"`{parameter}` needs one value for each of {len(X):,} rows; got {shape}.")
    values = pd.Series(column, name=getattr(column, "name", parameter)).reset_index(drop=True)
    if n_missing := values.isna().sum():
        raise InputError(f"`{parameter}` is missing in {n_missing:,} rows. Drop those rows.")
    return X, values


def select_evenly_spaced(values: np.ndarray, max_count: int) -> np.ndarray:
    """Up to `max_count` evenly spaced entries, including the first and the last."""
    return values[np.linspace(0, len(values) - 1, min(max_count, len(values))).round().astype(int)]


def _plan_folds(
    n_rows: int, strata: np.ndarray | None, groups: np.ndarray | None, folds: int, seed: int
) -> SplitPlan:
    n_units, unit = (n_rows, "rows") if groups is None else (groups.max() + 1, "groups")
    if n_units < folds:
        raise InputError(f"`folds={folds}` needs at least {folds} {unit}; got {n_units}.")
    stratify = strata is not None and int(np.bincount(strata).max()) >= folds
    if groups is None:
        splitter, suffix = StratifiedKFold if stratify else KFold, ""
    else:
        stratify &= int(n_units) <= _MAX_STRATIFIED_GROUPS
        splitter = StratifiedGroupKFold if stratify else GroupKFold
        suffix = f" over {n_units:,} whole groups"
    with warnings.catch_warnings():
        # A class with fewer rows than folds is scored like any other.
        warnings.filterwarnings("ignore", "The (least populated class|number of unique classes)")
        cv = splitter(folds, shuffle=True, random_state=seed)
        splits = [
            Split(*pair) for pair in cv.split(np.empty(n_rows), strata, groups) if len(pair[1])
        ]
    description = f"{len(splits)}-fold {'stratified ' * stratify}cross-validation{suffix}"
    return SplitPlan(splits, description, groups)


def _plan_holdout(
    n_rows: int, strata: np.ndarray | None, groups: np.ndarray | None, fraction: float, seed: int
) -> SplitPlan:
    units = np.arange(n_rows) if groups is None else groups
    order = np.random.default_rng(seed).permutation(units.max() + 1)
    if strata is not None and groups is None:
        order = order[np.argsort(strata[order], kind="stable")]
    # Systematic sampling along `order` takes the same fraction of every class, however rare.
    is_sampled = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0
    is_test = np.isin(units, order[is_sampled])
    split = Split(np.flatnonzero(~is_test), np.flatnonzero(is_test))
    description = f"a {fraction:.0%} hold-out of {'rows' if groups is None else 'whole groups'}"
    return SplitPlan([split], description, groups)


def _plan_time_splits(time: pd.Series, folds: int, holdout: float | None) -> SplitPlan:
    if time.dtype.kind not in "iufMm":
        raise InputError(f"Time column {time.name!r} must hold dates or numbers; got {time.dtype}.")
    # Tied times share a rank, so no split separates them.
    rank, n_rows = time.rank(method="min").to_numpy(dtype=int) - 1, len(time)
    if holdout is None:
        period = rank * (folds + 1) // n_rows
    else:
        period = rank >= round((1 - holdout) * n_rows)
    splits = [
        Split(np.flatnonzero(period < test_period), np.flatnonzero(period == test_period))
        for test_period in np.unique(period)[1:]
    ]
    if not splits:
        raise InputError(
            f"Time column {time.name!r} has too few different values to split on: {time.nunique()}."
        )
    n_test_rows = sum(len(split.test) for split in splits)
    if len(splits) == 1:
        description = f"the latest {n_test_rows / n_rows:.0%} of rows, trained on earlier ones"
    else:
        description = f"{len(splits)} periods in time order, each trained on earlier rows"
    # Errors are autocorrelated in time, so standard errors use batch means.
    return SplitPlan(splits, description, rank // int(np.sqrt(n_test_rows)))
