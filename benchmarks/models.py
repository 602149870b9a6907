"""Adapters for the models that several benchmarks fit.

Test predictions are class probabilities, or the columns (mean, lower, upper) of a 90% interval.
The boosters and the forest use one thread and also return their CPU seconds. A booster stops early
on a validation set of 20% of the training rows, then refits on all rows; both fits are timed.
"""

import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from bayestrees import BARTClassifier, BARTRegressor
from benchmarks.datasets import LARGE_MAX_ROWS, Split, split_rows
from benchmarks.measurement import time_call

MAX_TREES, EARLY_STOPPING_ROUNDS, LEVEL, N_CHAINS = 2000, 100, 0.9, 4
REFIT_TREE_FACTOR = 1.2  # the refit has more rows
CATBOOST_OPTIONS = {
    "learning_rate": 0.08,
    "thread_count": 1,
    "verbose": False,
    "allow_writing_files": False,
}


class SamplerRun(NamedTuple):
    fit_seconds: float
    predict_seconds: float
    draws: np.ndarray  # (chain, draw, row)
    sigma: np.ndarray | None = None  # (chain, draw); dbarts only


def build_bart(n_classes: int, random_state: int = 0, **parameters: Any) -> Any:
    return (BARTClassifier if n_classes else BARTRegressor)(random_state=random_state, **parameters)


def predict_bart(model: Any, split: Split) -> np.ndarray:
    if split.n_classes:
        return model.predict_proba(split.X_test)
    return np.column_stack(model.predict_summary(split.X_test, kind="predictive")[:3])


def split_validation(X: Any, split: Split) -> Split:
    return split_rows(X, split.y_train, split.n_classes, test_size=0.2)


def _get_refit_size(n_trees: int) -> int:
    return min(round(REFIT_TREE_FACTOR * n_trees), MAX_TREES)


def _add_interval(mean: np.ndarray, residuals: np.ndarray, sd: Any = 1) -> np.ndarray:
    half_width = np.quantile(np.abs(residuals), LEVEL) * sd
    return np.column_stack([mean, mean - half_width, mean + half_width])


def run_catboost(split: Split) -> tuple[np.ndarray, float]:
    """Intervals come from a second, untimed variance model, calibrated on the validation set."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    categorical = list(split.X_train.select_dtypes("category"))
    X, X_test = (
        part.assign(**{name: part[name].cat.codes for name in categorical})
        for part in (split.X_train, split.X_test)
    )
    X_fit, X_valid, y_fit, y_valid, _ = split_validation(X, split)
    options = CATBOOST_OPTIONS | {"cat_features": categorical, "random_seed": 0}
    stopping = {"eval_set": (X_valid, y_valid), "early_stopping_rounds": EARLY_STOPPING_ROUNDS}
    estimator = CatBoostClassifier if split.n_classes else CatBoostRegressor
    start = time.process_time()
    if len(X) > LARGE_MAX_ROWS:
        # One fit of MAX_TREES already takes minutes, so it gets two threads and no interval.
        model = estimator(MAX_TREES, **options | {"thread_count": 2}).fit(X, split.y_train)
        seconds = time.process_time() - start
        return _add_interval(model.predict(X_test), np.array([np.nan])), seconds
    pilot = estimator(MAX_TREES, **options).fit(X_fit, y_fit, **stopping)
    model = estimator(_get_refit_size(pilot.tree_count_), **options).fit(X, split.y_train)
    seconds = time.process_time() - start
    if split.n_classes:
        return model.predict_proba(X_test), seconds
    variance_model = CatBoostRegressor(MAX_TREES, loss_function="RMSEWithUncertainty", **options)
    variance_model.fit(X_fit, y_fit, **stopping)
    sd_valid, sd_test = (np.sqrt(variance_model.predict(part)[:, 1]) for part in (X_valid, X_test))
    residuals = (y_valid - pilot.predict(X_valid)) / sd_valid
    return _add_interval(model.predict(X_test), residuals, sd_test), seconds


def run_lightgbm(split: Split) -> tuple[np.ndarray, float]:
    from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping

    X_fit, X_valid, y_fit, y_valid, _ = split_validation(split.X_train, split)
    options = {"learning_rate": 0.05, "n_jobs": 1, "random_state": 0, "verbose": -1}
    estimator = LGBMClassifier if split.n_classes else LGBMRegressor
    start = time.process_time()
    pilot = estimator(n_estimators=MAX_TREES, **options)
    stopping = early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)
    pilot.fit(X_fit, y_fit, eval_set=[(X_valid, y_valid)], callbacks=[stopping])
    model = estimator(n_estimators=_get_refit_size(pilot.best_iteration_), **options)
    model.fit(split.X_train, split.y_train)
    seconds = time.process_time() - start
    if split.n_classes:
        return model.predict_proba(split.X_test), seconds
    return _add_interval(model.predict(split.X_test), y_valid - pilot.predict(X_valid)), seconds


def run_forest(split: Split) -> tuple[np.ndarray, float]:
    """200 trees, with a constant-width interval from the out-of-bag residuals."""
    X, X_test = split.encode_one_hot()
    if split.n_classes:
        model = RandomForestClassifier(200, random_state=0)
    else:
        model = RandomForestRegressor(200, max_features=1 / 3, oob_score=True, random_state=0)
    seconds, _ = time_call(model.fit, X, split.y_train, clock=time.process_time)
    if split.n_classes:
        return model.predict_proba(X_test), seconds
    return _add_interval(model.predict(X_test), split.y_train - model.oob_prediction_), seconds


def sample_dbarts(
    X: np.ndarray, y: np.ndarray, X_test: np.ndarray, n_trees: int = 200, n_sweeps: int = 1000
) -> SamplerRun:
    """A 0/1 target gets a probit model, whose draws are probabilities."""
    with tempfile.TemporaryDirectory() as directory:
        for name, array in {"x": X, "y": y, "x_test": X_test}.items():
            np.savetxt(Path(directory, f"{name}.csv"), array, delimiter=",")
        script = Path(__file__).with_name("dbarts.R")
        subprocess.run(["Rscript", script, directory, str(n_trees), str(n_sweeps)], check=True)
        seconds, draws, sigma = (
            np.fromfile(Path(directory, f"{name}.bin")) for name in ("seconds", "draws", "sigma")
        )
    return SamplerRun(*seconds, draws.reshape(N_CHAINS, n_sweeps, -1), sigma.reshape(N_CHAINS, -1))
