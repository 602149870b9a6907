"""Accuracy and convergence on public data sets, from pooled out-of-fold predictions.

Arguments name the models. Baselines get one-hot encoded, median-imputed inputs; BART gets raw ones.
"""

import sys
import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)

from benchmarks.datasets import SMALL_HELD_OUT, SMALL_TUNING, Split, Suite, iter_small_folds
from benchmarks.measurement import is_installed, print_header, print_row, time_call
from benchmarks.metrics import compute_metrics, print_ratios
from benchmarks.models import build_bart, predict_bart, sample_dbarts

type FoldResult = tuple[np.ndarray, dict[str, float]]  # test predictions and fit statistics


def run_bart(fold: Split, **parameters: Any) -> FoldResult:
    model = build_bart(fold.n_classes, n_jobs=1, **parameters)
    seconds, _ = time_call(model.fit, fold.X_train, fold.y_train)
    converged, steady = model.diagnostics_.converged, model.diagnostics_.steady
    statistics = {"s": seconds, "converged": converged, "steady": converged or steady}
    return predict_bart(model, fold), statistics


def run_baseline(predict: Any, fold: Split) -> FoldResult:
    seconds, predicted = time_call(lambda: predict(fold, *fold.encode_one_hot()))
    return predicted, {"s": seconds}


def predict_forest(fold: Split, X: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    from quantile_forest import RandomForestQuantileRegressor

    if fold.n_classes:
        classifier = RandomForestClassifier(500, n_jobs=2, random_state=0)
        return classifier.fit(X, fold.y_train).predict_proba(X_test)
    model = RandomForestQuantileRegressor(500, max_features=0.5, n_jobs=2, random_state=0)
    model.fit(X, fold.y_train)
    mean = np.mean([tree.predict(X_test) for tree in model.estimators_], axis=0)
    return np.column_stack([mean, model.predict(X_test, quantiles=[0.05, 0.95])])


def predict_boosting(fold: Split, X: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    options = {"max_iter": 1000, "learning_rate": 0.05, "max_depth": 4, "min_samples_leaf": 5}
    options |= {"early_stopping": True, "n_iter_no_change": 25, "random_state": 0}
    if fold.n_classes:
        return HistGradientBoostingClassifier(**options).fit(X, fold.y_train).predict_proba(X_test)
    mean = HistGradientBoostingRegressor(**options).fit(X, fold.y_train).predict(X_test)
    return np.column_stack([mean, np.full((len(X_test), 2), np.nan)])


def predict_dbarts(fold: Split, X: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    run = sample_dbarts(X, fold.y_train, X_test, n_sweeps=500)
    mean = run.draws.mean(axis=(0, 1))
    if fold.n_classes:
        return np.column_stack([1 - mean, mean])
    noise = run.sigma[:, :, None] * np.random.default_rng(0).standard_normal(run.draws.shape)
    return np.column_stack([mean, *np.quantile(run.draws + noise, [0.05, 0.95], axis=(0, 1))])


# The required package, the function that runs one fold, and the `Suite` fields that it supports.
MODELS = {
    "bayestrees": ("bayestrees", run_bart, Suite._fields),
    "constant noise": ("bayestrees", partial(run_bart, varying_noise=False), ["regression"]),
    "forest": ("quantile_forest", partial(run_baseline, predict_forest), Suite._fields),
    "boosting": ("sklearn", partial(run_baseline, predict_boosting), Suite._fields),
    "dbarts": ("dbarts", partial(run_baseline, predict_dbarts), ["regression", "binary"]),
    "pymc-bart": ("pymc_bart", partial(run_bart, engine="pymc"), Suite._fields),
}


def cross_validate(name: str, run_fold: Any) -> dict[str, float]:
    """Pooled metrics, the mean seconds per fit, and the counts of converged and steady fits."""
    folds = list(iter_small_folds(name))
    predictions, statistics = zip(*map(run_fold, folds), strict=True)
    y = np.concatenate([fold.y_test for fold in folds])
    totals = pd.DataFrame(statistics).sum().to_dict()
    totals["s"] /= len(folds)
    return compute_metrics(np.concatenate(predictions), y, folds[0].n_classes) | totals


def run_suite(suite: Suite, models: list[str]) -> None:
    scores = {}
    for model in models:
        package, run_fold, tasks = MODELS[model]
        if not is_installed(package):
            print(f"Skipped {model}: {package} is not installed.")
            continue
        for task in tasks:
            for name in getattr(suite, task):
                scores[name, model] = cross_validate(name, run_fold)
    results = pd.DataFrame(scores).T

    def select_metric(metric: str, sources: dict) -> pd.DataFrame:
        return results[metric].unstack().reindex(list(sources), columns=models)

    for metric in results:
        table = select_metric(metric, suite.sources).dropna(how="all").dropna(how="all", axis=1)
        print_header(metric, *table)
        for name, values in table.iterrows():
            print_row(name, *values)
    print_header(f"{models[0]} over (geometric mean)", *models[1:])
    for metric in ("RMSE", "interval score", "selective RMSE"):
        print_ratios(metric, select_metric(metric, suite.regression))
    print_ratios("log loss, two classes", select_metric("log loss", suite.binary))
    print_ratios("log loss, more classes", select_metric("log loss", suite.multiclass))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for suite in (SMALL_TUNING, SMALL_HELD_OUT):
        run_suite(suite, sys.argv[1:] or list(MODELS))
