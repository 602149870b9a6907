"""Validation and splitting of the data that all compared models share."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayestrees.data.frames import to_frame
from bayestrees.data.labels import quote_value
from bayestrees.data.schema import Schema
from bayestrees.data.target import (
    encode_class_target,
    infer_task,
    to_regression_target,
    validate_target,
    validate_task,
)
from bayestrees.data.training import validate_exposure
from bayestrees.errors import InputError
from bayestrees.validation.duplicates import find_duplicate_groups
from bayestrees.validation.splits import Split, SplitPlan, extract_column, plan_splits

type LabeledData = tuple[pd.DataFrame, np.ndarray]

_MIN_TRAINING_ROWS = 5
_MIN_GROUPS = 20
_MIN_DUPLICATE_RATE = 0.02


@dataclass(frozen=True)
class Problem:
    """Splits index `X` and `y` for training, and `X_test` and `y_test` for scoring.

    Without a separate test table the two pairs are the same. Class targets are indices into
    `classes`, which is empty in regression.
    """

    target: str
    classes: np.ndarray
    X: pd.DataFrame
    y: np.ndarray
    X_test: pd.DataFrame
    y_test: np.ndarray
    plan: SplitPlan
    split_options: dict[str, Any] = field(default_factory=dict)  # the options that produced `plan`
    exposure: str | None = None  # a column name of `X`
    shuffled_date_column: str | None = None  # a date feature, if the splits ignore time

    @property
    def n_classes(self) -> int:
        return len(self.classes)

    @property
    def task(self) -> str:
        return "classification" if self.n_classes else "regression"

    @cached_property
    def scored_indices(self) -> np.ndarray:
        """The sorted indices of the rows that some split holds out."""
        return np.sort(np.concatenate([split.test for split in self.plan.splits]))

    @cached_property
    def observed(self) -> np.ndarray:
        """The target of the scored rows."""
        return self.y_test[self.scored_indices]

    @property
    def clusters(self) -> np.ndarray | None:
        """The cluster index of each scored row; None if rows are independent."""
        labels = self.plan.clusters
        return None if labels is None else pd.factorize(labels[self.scored_indices])[0]

    def decode_target(self, values: np.ndarray) -> np.ndarray:
        """Map class indices to labels. Regression values are returned unchanged."""
        return self.classes[values] if self.n_classes else values

    def get_training_data(self, split: Split) -> LabeledData:
        return self.X.iloc[split.train], self.decode_target(self.y[split.train])

    def get_test_data(self, split: Split) -> LabeledData:
        return self.X_test.iloc[split.test], self.decode_target(self.y_test[split.test])

    def divide_by_exposure(self, X: pd.DataFrame, y: np.ndarray) -> LabeledData:
        """With an exposure, return the other columns and the rate, for rows with exposure > 0."""
        if self.exposure is None:
            return X, y
        exposure = X[self.exposure].to_numpy()
        is_exposed = exposure > 0
        return X[is_exposed].drop(columns=self.exposure), y[is_exposed] / exposure[is_exposed]

    def compute_fingerprint(self) -> str:
        """Compute the SHA-256 hash of the column names, the features and the target."""
        digest = hashlib.sha256(repr([list(self.X.columns), self.classes.tolist()]).encode())
        test_data = [self.X_test, pd.Series(self.y_test)] if self.X_test is not self.X else []
        for data in [self.X, pd.Series(self.y), *test_data]:
            digest.update(pd.util.hash_pandas_object(data, index=False).to_numpy())
        return digest.hexdigest()


def build_problem(
    X: Any, y: Any, task: str | None, test: Any, exposure: Any, **options: Any
) -> Problem:
    """Validate the data and plan its splits. `options` are the keywords of `plan_splits`."""
    X = _to_uniquely_indexed_frame(X)
    for name in ("groups", "time"):
        X, options[name] = extract_column(X, options[name], name)
    X, exposure = _attach_exposure(X, exposure, test is not None)
    schema = Schema.learn(X)  # only to reject an invalid table early: each fit learns its own
    labels, X_test = validate_target(y, len(X)), X
    if test is not None:
        for name in ("holdout", "groups", "time"):
            if options[name] is not None:
                raise InputError(f"Expected no `{name}` with `test`, which defines the split.")
        if not isinstance(test, tuple | list) or len(test) != 2:
            raise InputError(f"Expected `test` to be a pair (X, y); got {type(test).__name__}.")
        X_test = _to_uniquely_indexed_frame(test[0])
        schema.encode(X_test, owner="the comparison")
        if exposure is not None:
            X_test = schema.select(X_test).set_axis(X.columns, axis=1)
            X_test, _ = _attach_exposure(X_test, exposure)
        test_labels = validate_target(test[1], len(X_test))
        labels = pd.concat([pd.Series(labels), pd.Series(test_labels)]).to_numpy()

    if validate_task(task or infer_task(y)) == "classification":
        classes, values = encode_class_target(labels)
    else:
        classes, values = np.empty(0), to_regression_target(labels)
    target, y, y_test = getattr(y, "name", None) or "y", values[: len(X)], values[-len(X_test) :]
    plan = SplitPlan([Split(np.arange(len(X)), np.arange(len(X_test)))], "a separate test table")
    problem = Problem(str(target), classes, X, y, X_test, y_test, plan, exposure=exposure)
    if test is None:
        problem = _split_rows(problem, schema, options)
    _validate_splits(problem)
    if exposure is not None and not problem.n_classes:
        rows = X.index[(X[exposure] == 0) & (y != 0)]
        if len(rows):
            raise InputError(f"Expected target 0 where `exposure` is 0; row {rows[0]} is nonzero.")
    return problem


def _split_rows(problem: Problem, schema: Schema, options: dict[str, Any]) -> Problem:
    keys = [name for name in ("groups", "time") if options[name] is not None]
    duplicates = None if keys else _find_leaking_duplicates(schema.encode(problem.X))
    if duplicates is not None:
        options = options | {"groups": duplicates}
    plan = plan_splits(len(problem.X), problem.y if problem.n_classes else None, **options)
    if duplicates is not None:
        plan = replace(plan, description=f"{plan.description} of repeated rows")
    holdout = options["holdout"]
    recorded: dict[str, Any]
    recorded = {"folds": int(options["folds"])} if holdout is None else {"holdout": float(holdout)}
    recorded |= {name: str(options[name].name) for name in keys}
    dates = (column.name for column in schema.columns if column.kind == "date")
    date_column = None if "time" in keys else next(dates, None)
    return replace(problem, plan=plan, split_options=recorded, shuffled_date_column=date_column)


def _find_leaking_duplicates(encoded: np.ndarray) -> pd.Series | None:
    """Group duplicate rows, if there are enough of them to inflate held-out scores."""
    groups = find_duplicate_groups(encoded)
    max_groups = (1 - _MIN_DUPLICATE_RATE) * len(encoded)
    if groups is None or not _MIN_GROUPS <= groups.max() + 1 < max_groups:
        return None
    return pd.Series(groups)


def _to_uniquely_indexed_frame(X: Any) -> pd.DataFrame:
    frame = to_frame(X)
    is_valid_index = frame.index.is_unique and frame.index.nlevels == 1
    return frame if is_valid_index else frame.reset_index(drop=True)


def _attach_exposure(
    X: pd.DataFrame, exposure: Any, has_test: bool = False
) -> tuple[pd.DataFrame, str | None]:
    """Return `X` with `exposure` as a numeric column, and the name of that column."""
    if exposure is None:
        return X, None
    if has_test and not isinstance(exposure, str):
        raise InputError("With `test`, expected `exposure` to name a column of both tables.")
    features, values = extract_column(X, exposure, "exposure")
    if features.columns.empty:
        raise InputError("Expected at least one feature column besides `exposure`; got none.")
    numeric_values = validate_exposure(values, len(X))
    name = exposure if isinstance(exposure, str) else "exposure"
    features = features.set_axis(Schema.learn(features).names, axis=1)
    while name in features:
        name += "_"
    return features.assign(**{name: numeric_values}), name


def _validate_splits(problem: Problem) -> None:
    for train, test in problem.plan.splits:
        if len(train) < _MIN_TRAINING_ROWS or len(test) == 0:
            raise InputError(
                f"Expected at least {_MIN_TRAINING_ROWS} training rows and 1 test row in each "
                f"split; got {len(train):,} and {len(test):,}."
            )
        labels = problem.decode_target(np.unique(problem.y[train]))
        if len(labels) == 1:
            raise InputError(
                "Expected at least 2 target values among the training rows of each split; got only "
                f"{quote_value(labels[0])}. Add rows with other values, or split another way."
            )
    if problem.n_classes and not np.isin(problem.observed, problem.y).any():
        raise InputError("Expected a label of the test table in the training table; found none.")
