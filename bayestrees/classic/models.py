"""The classic models by name, and adapters for arbitrary scikit-learn estimators."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin, clone, is_classifier
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from bayestrees.classic.base import TableModel
from bayestrees.classic.ensembles import Boosting, Forest
from bayestrees.classic.tree import Tree
from bayestrees.data.target import validate_task
from bayestrees.errors import InputError

MODEL_NAMES = ("forest", "tree", "bagging", "boosting", "linear")


def make_model(
    name: str, task: str, random_state: int | None = None, n_jobs: int | None = None
) -> TableModel:
    """Create an unfitted model that accepts raw tables.

    Parameters
    ----------
    name : "forest", "tree" or "boosting" for a default `Forest`, `Tree` or `Boosting`; "bagging"
        for `Forest(max_features=1.0)`; "linear" for standardized ridge or logistic regression.
    task : "regression" or "classification".
    random_state, n_jobs : seed, and a forest's number of threads.
    """
    is_regression = validate_task(task) == "regression"
    match name:
        case "forest" | "bagging":
            max_features = 1.0 if name == "bagging" else None
            return Forest(task, max_features=max_features, n_jobs=n_jobs, random_state=random_state)
        case "tree":
            return Tree(task, random_state=random_state)
        case "boosting":
            return Boosting(task, random_state)
        case "linear":
            # A penalty selected by leave-one-out keeps least squares stable on wide tables.
            ridge = RidgeCV(alphas=np.logspace(-6, 4, 21))
            estimator = ridge if is_regression else LogisticRegression(max_iter=2000)
            return Wrapped(make_pipeline(StandardScaler(), estimator))
    raise InputError(f"Expected a model name in {MODEL_NAMES}; got {name!r}.")


def wrap_estimator(estimator: Any) -> Any:
    """Return an unfitted clone of a scikit-learn estimator, adapted to accept raw tables.

    Parameters
    ----------
    estimator : any estimator. One that accepts text or has a `ColumnTransformer` is only cloned.
    """
    selects_columns = any(isinstance(p, ColumnTransformer) for p in estimator.get_params().values())
    if selects_columns or get_tags(estimator).input_tags.string:
        return clone(estimator)
    return Wrapped(clone(estimator))


class Wrapped(TableModel):
    """Fits a clone of `estimator`, `estimator_`, on one-hot categories and dates in days.

    If it rejects NaN and has no imputer, it gets median imputation with missing-value indicators.
    """

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    @property
    def task(self) -> str:  # type: ignore[override]
        return "classification" if is_classifier(self.estimator) else "regression"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if sample_weight is not None and _find_weight_parameter(self) is None:
            raise InputError(f"{type(self.estimator).__name__} does not accept `sample_weight`.")
        matrix, target = self._fit_encoding(X, y)
        estimator = clone(self.estimator)
        has_imputer = any(hasattr(p, "missing_values") for p in estimator.get_params().values())
        if not (has_imputer or get_tags(estimator).input_tags.allow_nan):
            imputer = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
            estimator = make_pipeline(imputer, estimator)
        # Pass the original labels, so that a parameter such as `class_weight` can name them.
        y = target if self.task_ == "regression" else self.classes_[target]
        self.estimator_ = estimator.fit(matrix, y, **build_fit_params(estimator, sample_weight))
        return self

    def predict(self, X: Any) -> np.ndarray:
        matrix = self.build_matrix(X)  # raises NotFittedError before `estimator_` is read
        return self.estimator_.predict(matrix)

    def _has_probabilities(self) -> bool:
        return hasattr(self.estimator, "predict_proba")


class ExposureRegressor(RegressorMixin, BaseEstimator):
    """Fits a clone of `estimator`, `estimator_`, to the rate `y / X[column]`, weighted by exposure.

    Predictions are the rate times the exposure. An estimator that accepts no weights would be
    dominated by the noisy rates of short exposures, so it is fitted to `y` with the exposure as a
    feature, and `learns_rate_` is False.
    """

    def __init__(self, estimator: Any, column: str) -> None:
        self.estimator = estimator
        self.column = column

    def fit(self, X: pd.DataFrame, y: np.ndarray, groups: Any = None) -> Self:
        self.learns_rate_ = _find_weight_parameter(self.estimator) is not None
        features, exposure = self._split_exposure(X)
        rows = exposure > 0  # zero exposure carries no information about the rate
        weight, rate = exposure[rows] / exposure[rows].mean(), y[rows] / exposure[rows]
        params = build_fit_params(self.estimator, weight, None if groups is None else groups[rows])
        self.estimator_ = clone(self.estimator).fit(features[rows], rate, **params)
        if hasattr(self.estimator_, "unseen_"):
            self.unseen_ = np.zeros(len(y))
            self.unseen_[rows] = self.estimator_.unseen_ * exposure[rows]
        return self

    def predict(self, X: pd.DataFrame) -> np.ndarray:
        features, exposure = self._split_exposure(X)
        return np.ravel(self.estimator_.predict(features)) * exposure

    def _split_exposure(self, X: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
        if not self.learns_rate_:
            return X, np.ones(len(X))
        return X.drop(columns=self.column), X[self.column].to_numpy(dtype=float)


def _find_weight_parameter(estimator: Any) -> str | None:
    """Return the keyword under which `estimator.fit` accepts sample weights, if any."""
    if isinstance(estimator, Wrapped):
        return _find_weight_parameter(estimator.estimator) and "sample_weight"
    if isinstance(estimator, Pipeline):
        keyword = _find_weight_parameter(estimator.steps[-1][1])
        return keyword and f"{estimator.steps[-1][0]}__{keyword}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def build_fit_params(estimator: Any, sample_weight: Any = None, groups: Any = None) -> dict:
    """Return those of `sample_weight` and `groups` that are set and `estimator.fit` accepts."""
    params = {}
    if sample_weight is not None and (keyword := _find_weight_parameter(estimator)):
        params[keyword] = sample_weight
    if groups is not None and has_fit_parameter(estimator, "groups"):
        params["groups"] = groups
    return params
