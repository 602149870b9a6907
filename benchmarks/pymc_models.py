"""`bayestrees.pymc.BART` against `pymc_bart.BART` in the same PyMC models, named by arguments."""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
from numpy.random import Generator
from scipy.special import expit

from benchmarks.datasets import simulate_friedman
from benchmarks.measurement import print_header, print_row, round_significant, run_isolated
from benchmarks.metrics import score_draws

SEED, N_ROWS, N_GROUPS = 2027, 1000, 20
X, _, TRUE_MEAN = simulate_friedman(N_ROWS, SEED)
SIGNAL = (TRUE_MEAN - TRUE_MEAN.mean()) / TRUE_MEAN.std()
PYMC_BART_TREES = {"bayestrees": None, "pymc-bart": 50, "pymc-bart, 200 trees": 200}

# Takes the term's name and the outcome on the term's scale, which only pymc-bart reads.
type TermFactory = Callable[[str, np.ndarray], Any]

# Each model builder simulates its outcome, and returns the estimand and the estimand's true value.


def build_counts(add_term: TermFactory, rng: Generator) -> tuple:
    group = rng.integers(N_GROUPS, size=N_ROWS)
    true_log_mean = 1 + 0.8 * SIGNAL + rng.normal(0, 0.5, N_GROUPS)[group]
    y = rng.negative_binomial(5, 5 / (5 + np.exp(true_log_mean)))
    effect = pm.Normal("effect", 0, pm.HalfNormal("sd"), shape=N_GROUPS)
    log_mean = add_term("f", np.log(y + 0.5)) + effect[group]
    pm.NegativeBinomial("y", pm.math.exp(log_mean), pm.Exponential("alpha", 0.2), observed=y)
    return log_mean, true_log_mean


def build_survival(add_term: TermFactory, rng: Generator) -> tuple:
    censoring_times = rng.uniform(1, 5, N_ROWS)
    times = np.minimum(np.exp(SIGNAL) * rng.weibull(1.5, N_ROWS), censoring_times)
    log_scale = add_term("f", np.log(times))
    lifetime = pm.Weibull.dist(pm.Gamma("shape", 2, 1), pm.math.exp(log_scale))
    pm.Censored("y", lifetime, lower=None, upper=censoring_times, observed=times)
    return log_scale, SIGNAL


def build_ordered(add_term: TermFactory, rng: Generator) -> tuple:
    y = np.digitize(2 * SIGNAL + rng.logistic(size=N_ROWS), [-2, 0, 1.5])
    cutpoints = pm.Normal("cuts", [-1, 0, 1], 3, transform=pm.distributions.transforms.ordered)
    f = add_term("f", 2.0 * y - 3)
    pm.OrderedLogistic("y", f, cutpoints, observed=y, compute_p=False)
    return f - cutpoints[1], 2 * SIGNAL


def build_treatment(add_term: TermFactory, rng: Generator) -> tuple:
    is_treated, true_effect = rng.random(N_ROWS) < expit(SIGNAL), 2 * X[:, 5]
    y = 2 * SIGNAL + is_treated * true_effect + rng.standard_normal(N_ROWS)
    baseline, effect = add_term("baseline", y), add_term("effect", y - y.mean())
    pm.Normal("y", baseline + effect * is_treated, pm.HalfNormal("sigma", 2), observed=y)
    return effect, true_effect


BUILDERS = (build_counts, build_survival, build_ordered, build_treatment)
MODELS = {builder.__name__.removeprefix("build_"): builder for builder in BUILDERS}


def score_model(name: str, pymc_bart_trees: int | None, n_draws: int) -> list[float]:
    timestamps: list[list[float]] = [[], []]

    def add_term(name: str, y: np.ndarray) -> Any:
        if pymc_bart_trees is None:
            from bayestrees.pymc import BART

            return BART(name, X)
        import pymc_bart

        return pymc_bart.BART(name, X, y, m=pymc_bart_trees)

    def record_time(trace: Any, draw: Any) -> None:
        timestamps[draw.chain].append(time.perf_counter())

    options = {"chains": 2, "cores": 2, "random_seed": SEED, "callback": record_time}
    options |= {"quiet": True, "compute_convergence_checks": False, "mp_ctx": "fork"}
    with pm.Model():
        estimand, true_value = MODELS[name](add_term, np.random.default_rng(SEED + 1))
        pm.Deterministic("quantity", estimand)
        start = time.perf_counter()
        draws = pm.sample(n_draws, tune=n_draws, **options).posterior["quantity"]
        total_seconds = time.perf_counter() - start
    seconds = max(chain[-1] - chain[0] for chain in timestamps)  # excludes compilation
    rmse, coverage, r_hat, ess_rate = score_draws(draws.to_numpy(), true_value, seconds)
    scores = round(rmse, 3), round(coverage, 2), round(r_hat, 3), round_significant(ess_rate)
    return [round_significant(seconds), round_significant(total_seconds), *scores]


def main(names: list[str], n_draws: int = 500) -> None:
    columns = ["sampling, s", "total, s", "RMSE", "coverage", "R-hat", "ESS per second"]
    print_header("model", "sampler", *columns)
    for name in names or MODELS:
        for label, n_trees in PYMC_BART_TREES.items():
            run_isolated(score_model, name, n_trees, 2)  # fills the compilation caches
            print_row(name, label, *run_isolated(score_model, name, n_trees, n_draws))


if __name__ == "__main__":
    main(sys.argv[1:])
