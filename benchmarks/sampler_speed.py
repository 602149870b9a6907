"""Speed, mixing and accuracy on Friedman's function, against other BART implementations.

Arguments are the numbers of training rows.
"""

import sys
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor

from bayestrees import BARTRegressor
from benchmarks.datasets import simulate_friedman
from benchmarks.measurement import is_installed, print_header, print_row, run_isolated, time_call
from benchmarks.metrics import compute_rmse, score_draws
from benchmarks.models import N_CHAINS, SamplerRun, sample_dbarts

SEED, REPLICATION_COUNT = 2027, 5
COLUMN_FORMATS = {
    "fit, s": ".3g",
    "predict, s": ".2g",
    "RMSE": ".3f",
    "coverage": ".2f",
    "R-hat": ".3f",
    "ESS per second": ".3g",
}


def sample_bart(X: np.ndarray, y: np.ndarray, X_test: np.ndarray, **params: Any) -> SamplerRun:
    warnings.simplefilter("ignore")
    model = BARTRegressor(n_jobs=2, random_state=0, **params)
    pilot = BARTRegressor(engine=model.engine, warmup=2, draws=2).fit(X[:50], y[:50])
    pilot.predict_interval(X_test)  # keeps imports and compilation out of the timings
    fit_seconds, _ = time_call(model.fit, X, y)
    predict_seconds, _ = time_call(model.predict_interval, X_test)
    return SamplerRun(fit_seconds, predict_seconds, model.predict_draws(X_test))


def sample_bartz(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> SamplerRun:
    """bartz's defaults: 200 trees and 4 chains of 1,000 + 1,000 sweeps."""
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    from bartz import Bart

    def fit() -> Any:
        model = Bart(np.float32(X.T), np.float32(y), printevery=None, num_chain_devices=2)
        return jax.block_until_ready(model)

    def predict(model: Any) -> np.ndarray:
        return np.asarray(model.predict(np.float32(X_test.T), kind="mean_samples"))

    predict(fit())  # compiles
    fit_seconds, model = time_call(fit)
    predict_seconds, draws = time_call(predict, model)
    return SamplerRun(fit_seconds, predict_seconds, draws.reshape(N_CHAINS, -1, len(X_test)))


def sample_stochtree(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> SamplerRun:
    """stochtree's defaults: 200 trees and one thread."""
    from stochtree import BARTModel

    model, general_params = BARTModel(), {"num_chains": N_CHAINS, "random_seed": 0}
    lengths = {"num_gfr": 0, "num_burnin": 1000, "num_mcmc": 1000}
    fit_seconds, _ = time_call(model.sample, X, y, general_params=general_params, **lengths)
    predict_seconds, draws = time_call(model.predict, X_test, terms="y_hat")
    return SamplerRun(fit_seconds, predict_seconds, draws.T.reshape(N_CHAINS, -1, len(X_test)))


sample_fixed_length = partial(sample_bart, warmup=1000, draws=1000)
sample_classic = partial(sample_fixed_length, soft=False, sparse=False, n_trees=200)
# Label, required package, sampler, and maximum number of training rows.
SAMPLERS = [
    ("bayestrees", "bayestrees", sample_fixed_length, np.inf),
    ("bayestrees, until converged", "bayestrees", sample_bart, np.inf),
    ("bayestrees, classic", "bayestrees", sample_classic, np.inf),
    ("bartz", "bartz", sample_bartz, np.inf),
    ("dbarts", "dbarts", sample_dbarts, np.inf),
    ("dbarts, 75 trees", "dbarts", partial(sample_dbarts, n_trees=75), np.inf),
    ("stochtree", "stochtree", sample_stochtree, 1000),
    ("pymc-bart", "pymc_bart", partial(sample_fixed_length, engine="pymc"), 1000),
]


def simulate_split(n_rows: int, seed: int) -> tuple[np.ndarray, ...]:
    X, y, _ = simulate_friedman(n_rows, seed)
    X_test, _, true_mean = simulate_friedman(1000, seed + 1)
    return X, y, X_test, true_mean


def score_sampler(sampler: Callable[..., SamplerRun], n_rows: int, seed: int) -> list[float]:
    X, y, X_test, true_mean = simulate_split(n_rows, seed)
    fit_seconds, predict_seconds, draws, _ = run_isolated(sampler, X, y, X_test)
    return [fit_seconds, predict_seconds, *score_draws(draws, true_mean, fit_seconds)]


def print_scores(label: str, scores: Iterable[float]) -> None:
    cells = list(map(format, scores, COLUMN_FORMATS.values(), strict=False))
    print_row(label, *cells, *[""] * (len(COLUMN_FORMATS) - len(cells)))


def compare_samplers(n_rows: int) -> None:
    print_header(f"{n_rows:,} rows", *COLUMN_FORMATS)
    for label, package, sampler, max_rows in SAMPLERS:
        if not is_installed(package):
            print_row(label, "not installed")
        elif n_rows <= max_rows:
            print_scores(label, score_sampler(sampler, n_rows, SEED))
    X, y, X_test, true_mean = simulate_split(n_rows, SEED)
    for label, model in {
        "forest": RandomForestRegressor(500, max_features=0.5, n_jobs=2, random_state=0),
        "boosting": HistGradientBoostingRegressor(max_iter=500, max_depth=3, random_state=0),
    }.items():
        fit_seconds, _ = time_call(model.fit, X, y)
        predict_seconds, predicted = time_call(model.predict, X_test)
        print_scores(label, [fit_seconds, predict_seconds, compute_rmse(predicted, true_mean)])
    # Accuracy and mixing vary between simulated data sets.
    seeds = SEED + 2 * np.arange(1, REPLICATION_COUNT + 1)
    scores = [score_sampler(sample_fixed_length, n_rows, seed) for seed in seeds]
    print_scores(f"bayestrees, mean of {REPLICATION_COUNT} replications", np.mean(scores, axis=0))


if __name__ == "__main__":
    for n_rows in list(map(int, sys.argv[1:])) or (1000, 10_000):
        compare_samplers(n_rows)
