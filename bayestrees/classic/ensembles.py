"""Random forests, bagging and gradient boosting, with conformal prediction intervals."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
from sklearn import ensemble
from sklearn.base import clone

from bayestrees.classic.base import (
    MAX_LEAVES,
    TableModel,
    TreeModel,
    compute_error,
    compute_row_losses,
)
from bayestrees.classic.residuals import (
    ResidualDistribution,
    ResidualScaleModel,
    compute_interval_quantiles,
    generate_inner_splits,
)
from bayestrees.data.schema import Schema
from bayestrees.errors import InputError

_MAX_SCALE_MODEL_ROWS = 5000
_MIN_BOOSTING_ROWS = 5
_MIN_POISSON_SKEWNESS = 1.0


class IntervalModel(TableModel):
    """A `TableModel` that has predictive quantiles in regression."""

    def predict_quantiles(self, X: Any, quantiles: ArrayLike) -> np.ndarray:
        """Predict quantiles of a new observation in regression, with shape (row, quantile).

        Parameters
        ----------
        X : table with the training columns.
        quantiles : probabilities in (0, 1).
        """
        matrix = self.build_matrix(X)
        if self.task_ != "regression":
            raise InputError(f"Expected `task='regression'` for intervals; got {self.task_!r}.")
        return self._predict_quantiles(matrix, quantiles)

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """Predict equal-tailed prediction intervals in regression, with shape (row, 2).

        Parameters
        ----------
        X : table with the training columns.
        level : nominal coverage, in (0, 1).
        """
        return self.predict_quantiles(X, compute_interval_quantiles(level))

    def _predict_quantiles(self, matrix: np.ndarray, quantiles: ArrayLike) -> np.ndarray:
        raise NotImplementedError


class Forest(IntervalModel, TreeModel):
    """scikit-learn's random forest on a raw table.

    Its quantiles are those of the out-of-bag residuals, scaled by the trees' standard deviation.
    `fit` sets `oob_error_` (out-of-bag RMSE or error rate), `oob_std_error_`, the mask
    `out_of_bag_` (tree, row), the training data `matrix_` and `target_`, scikit-learn's forest
    `estimator_` and, in regression, the out-of-bag predictions `unseen_`.

    Parameters
    ----------
    task : "regression" or "classification"; None infers it from the target.
    n_trees, min_leaf : number of trees, and minimum number of rows in a leaf.
    max_features : features tried at each split. None is half of them in regression, and the square
        root of their number in classification; 1.0 is bagging.
    n_jobs, random_state : number of threads, and seed.
    """

    def __init__(
        self,
        task: str | None = None,
        n_trees: int = 500,
        max_features: float | str | None = None,
        n_jobs: int | None = None,
        random_state: int | None = None,
        min_leaf: int = 1,
    ) -> None:
        self.task = task
        self.n_trees = n_trees
        self.max_features = max_features
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.min_leaf = min_leaf

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the trees, and compute the out-of-bag error.

        Parameters
        ----------
        X, y, sample_weight : training table, its target, and optional row weights.
        """
        matrix, target = self.matrix_, self.target_ = self._fit_encoding(X, y)
        n_rows, is_regression = len(matrix), self.task_ == "regression"
        if n_rows < 2:
            raise InputError(f"Expected at least 2 rows for a forest; got {n_rows}.")
        self.estimator_ = (
            ensemble.RandomForestRegressor if is_regression else ensemble.RandomForestClassifier
        )(
            self.n_trees,
            max_features=self.max_features or (0.5 if is_regression else "sqrt"),
            min_samples_leaf=max(self.min_leaf, math.ceil(n_rows / MAX_LEAVES)),
            n_jobs=self.n_jobs,
            random_state=self.random_state,
        ).fit(matrix, self._standardize_target(target), sample_weight)
        samples = self.estimator_.estimators_samples_
        self.out_of_bag_ = np.array([np.bincount(rows, minlength=n_rows) == 0 for rows in samples])
        scored = self.out_of_bag_.any(axis=0)
        if not scored.any():
            raise InputError("Expected an out-of-bag row; got none. Use more rows or more trees.")
        mean, std = self.compute_mean_and_std(matrix[scored], self.out_of_bag_[:, scored])
        losses = compute_row_losses(mean, target[scored], self.task_)
        self.oob_error_, self.oob_std_error_ = compute_error(losses, self.task_)
        if is_regression:
            self.unseen_ = np.full(n_rows, np.nan)
            self.unseen_[scored] = mean[:, 0]
            self._residuals = ResidualDistribution(target[scored], mean[:, 0], std[:, 0])
        return self

    def predict_outputs(self, matrix: np.ndarray) -> np.ndarray:
        return self.compute_mean_and_std(matrix)[0]

    def _predict_quantiles(self, matrix: np.ndarray, quantiles: ArrayLike) -> np.ndarray:
        mean, std = self.compute_mean_and_std(matrix)
        return self._residuals.predict_quantiles(mean[:, 0], std[:, 0], quantiles)

    def iter_tree_outputs(
        self, matrix: np.ndarray, mask: np.ndarray | None = None
    ) -> Iterator[tuple[slice | np.ndarray, np.ndarray]]:
        """Yield, for each tree, the rows that `mask` (tree, row) selects, and their outputs."""
        for index, tree in enumerate(self.estimator_.estimators_):
            rows = slice(None) if mask is None else np.flatnonzero(mask[index])
            yield rows, self.compute_node_outputs(tree)[tree.tree_.apply(matrix[rows])]

    def compute_mean_and_std(
        self, matrix: np.ndarray, mask: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and standard deviation over trees, each with shape (row, output)."""
        total, squares = np.zeros((2, len(matrix), self.n_outputs))
        for rows, outputs in self.iter_tree_outputs(matrix, mask):
            total[rows] += outputs
            squares[rows] += (outputs - self.target_offset_) ** 2
        count = len(self.out_of_bag_) if mask is None else mask.sum(axis=0)[:, None]
        mean = total / count
        return mean, np.sqrt(np.maximum(squares / count - (mean - self.target_offset_) ** 2, 0))


class ResidualQuantileModel:
    """Predictive quantiles for any regressor, scaled by a forest fitted to its absolute residuals.

    `held_out` has the regressor's out-of-sample prediction for each row of `X`, or NaN if none.
    """

    def __init__(
        self, X: Any, y: np.ndarray, held_out: np.ndarray, random_state: int | None
    ) -> None:
        self._schema = Schema.learn(X)
        rng = np.random.default_rng(random_state)
        rows = rng.permutation(np.flatnonzero(~np.isnan(held_out)))[:_MAX_SCALE_MODEL_ROWS]
        min_leaf = max(20, len(rows) // 100)
        forest = Forest("regression", n_trees=40, random_state=random_state, min_leaf=min_leaf)
        features = self._build_features(X)[rows]
        self._scale_model = ResidualScaleModel(forest).fit(features, held_out[rows], y[rows])
        # Out-of-bag scales, so that no residual is divided by a scale that was fitted to it.
        scale = np.full(len(y), np.nan)
        scale[rows] = forest.unseen_
        self._residuals = ResidualDistribution(y, held_out, scale)

    def predict_quantiles(self, X: Any, prediction: np.ndarray, quantiles: ArrayLike) -> np.ndarray:
        scale = self._scale_model.predict(self._build_features(X), prediction)
        return self._residuals.predict_quantiles(prediction, scale, quantiles)

    def _build_features(self, X: Any) -> np.ndarray:
        return self._schema.encode_one_hot(self._schema.encode(X))[0]


class Boosting(IntervalModel):
    """scikit-learn's histogram gradient boosting on a raw table.

    Cross-validation selects the number of iterations, and for a skewed, non-negative target the
    loss with the lower squared error: squared, or Poisson with a log link. `fit` then refits
    `estimator_` on all rows. In regression, `unseen_` has the held-out predictions, or NaN if none.

    Parameters
    ----------
    task : "regression" or "classification"; None infers it from the target.
    random_state : seed.
    """

    def __init__(self, task: str | None = None, random_state: int | None = None) -> None:
        self.task = task
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Select the number of iterations and the loss, and fit the model.

        Parameters
        ----------
        X, y, sample_weight : training table, its target, and optional row weights.
        groups : a label for each row; rows with the same label are held out together.
        """
        matrix, target = self._fit_encoding(X, y)
        if (n_rows := len(matrix)) < _MIN_BOOSTING_ROWS:
            raise InputError(f"Boosting requires at least {_MIN_BOOSTING_ROWS} rows; got {n_rows}.")
        matrix[:, np.isnan(matrix).all(axis=0)] = 0  # scikit-learn cannot bin an all-NaN column
        weight = np.ones(n_rows) if sample_weight is None else np.asarray(sample_weight, float)
        splits = list(generate_inner_splits(n_rows, groups, self.random_state))
        boosters = self._build_candidates(target)
        results = [_tune_booster(booster, matrix, target, weight, splits) for booster in boosters]
        best, held_out = min(results, key=lambda pair: np.nansum(weight * (pair[1] - target) ** 2))
        self.estimator_ = best.fit(matrix, target, sample_weight=sample_weight)
        if self.task_ == "regression":
            self.unseen_ = held_out
            self._residuals = ResidualQuantileModel(matrix, target, held_out, self.random_state)
        return self

    def _predict_quantiles(self, matrix: np.ndarray, quantiles: ArrayLike) -> np.ndarray:
        return self._residuals.predict_quantiles(matrix, self.estimator_.predict(matrix), quantiles)

    def _build_candidates(self, target: np.ndarray) -> list[Any]:
        params = {
            "learning_rate": 0.05,
            "max_iter": 2000,
            "n_iter_no_change": 30,
            "early_stopping": True,
            "tol": 0,  # the default is in the target's squared units
            # The defaults, 31 and 20, suit thousands of rows.
            "max_leaf_nodes": int(np.clip(len(target) // 100, 6, 31)),
            "min_samples_leaf": int(np.clip(len(target) // 40, 2, 20)),
            "random_state": self.random_state,
        }
        if self.task_ != "regression":
            return [ensemble.HistGradientBoostingClassifier(**params)]
        losses = ["squared_error"]
        if target.min() >= 0 and np.ptp(target) > 0 and stats.skew(target) > _MIN_POISSON_SKEWNESS:
            losses.append("poisson")
        return [ensemble.HistGradientBoostingRegressor(loss, **params) for loss in losses]


def _tune_booster(
    booster: Any, matrix: np.ndarray, target: np.ndarray, weight: np.ndarray, splits: list
) -> tuple[Any, np.ndarray]:
    """Return an unfitted clone with the best `max_iter`, and a regressor's held-out predictions."""
    is_regression, fits = isinstance(booster, ensemble.HistGradientBoostingRegressor), []
    for train, test in splits:
        if not is_regression:  # a class that is absent from `train` has no probability to score
            test = test[np.isin(target[test], target[train])]
        if len(test) and np.ptp(target[train]) > 0:
            params = {"X_val": matrix[test], "y_val": target[test]}
            if np.ptp(weight) > 0:  # equal weights would only slow the fit
                params |= {"sample_weight": weight[train], "sample_weight_val": weight[test]}
            fits.append((clone(booster).fit(matrix[train], target[train], **params), test))
    # A fold that stopped early keeps its last score.
    scores = [fit.validation_score_ for fit, _ in fits]
    length = max(map(len, scores), default=0)
    total = sum(np.pad(score, (0, length - len(score)), mode="edge") for score in scores)
    n_iterations = max(int(np.argmax(total)), 1)
    held_out = np.full(len(target), np.nan if fits else target.mean(), dtype=float)
    for fit, test in fits if is_regression else []:
        stages = fit.staged_predict(matrix[test])
        held_out[test] = next(islice(stages, min(n_iterations, fit.n_iter_) - 1, None))
    return clone(booster).set_params(max_iter=n_iterations, early_stopping=False), held_out
