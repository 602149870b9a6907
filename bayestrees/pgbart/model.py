"""The PyMC model, compiled once per process, and one run of `pm.sample` on it."""

import multiprocessing
import sys
import threading
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import log_ndtr

from bayestrees.families.base import Likelihood
from bayestrees.mcmc.chain import Trace
from bayestrees.mcmc.progress import ProgressBar
from bayestrees.pgbart.columns import ColumnEncoder
from bayestrees.pgbart.private import SeededPGBART, create_bart_variable
from bayestrees.terms.registry import PredictorDraws
from bayestrees.terms.soft_trees.draws import TreeDraws

# Chipman et al.'s prior: three degrees of freedom, and 90% probability of a noise sd below y's.
_VARIANCE_PRIOR = {"alpha": 1.5, "beta": 0.292}
# Fits share the compiled models, and PyMC's log levels. The Rust core holds the GIL in any case.
_LOCK = threading.Lock()


class RunPlan(NamedTuple):
    n_trees: int
    batch_fraction: float
    n_particles: int
    n_chains: int
    warmup: int
    n_draws: int
    n_processes: int


def interpolate_log_normal_cdf(z: Any) -> Any:
    """Within 2e-6 above -40. Exact values would double a fit's time."""
    knots, spacing = np.linspace(-40, 10, 50 * 256 + 1, retstep=True)
    values = log_ndtr(knots)
    slopes = np.diff(values) / spacing
    intercepts = values[:-1] - slopes * knots[:-1]
    segment = pt.clip((z - knots[0]) / spacing, 0, len(slopes) - 1).astype("int64")
    return pt.constant(intercepts)[segment] + pt.constant(slopes)[segment] * z


class _Model(pm.Model):
    def compile_fn(self, *args: Any, **kwargs: Any) -> Any:
        # Each `pm.sample` compiles a trivial function, which Numba would never free.
        return super().compile_fn(*args, **kwargs | {"mode": "FAST_COMPILE"})


class _Sampler:
    """A regression or a probit model with its steps, reusable for any table."""

    def __init__(self, is_binary: bool) -> None:
        with _Model(model=None) as self.model:
            X, y = pm.Data("X", np.eye(2)), pm.Data("y", np.arange(2.0))
            weights = pm.Data("weights", np.ones(2))
            mu = create_bart_variable("mu", X, y, pm.Data("n_trees", 1))
            if is_binary:
                log_likelihood = interpolate_log_normal_cdf((2 * y - 1) * mu)
            else:
                variance = pm.InverseGamma("variance", **_VARIANCE_PRIOR)
                log_likelihood = -((y - mu) ** 2 / variance + pt.log(variance)) / 2
            pm.Potential("likelihood", weights * log_likelihood)
            # PyMC needs one variable to record, and `mu` would take memory for every row and draw.
            pm.Deterministic("sd", 1 + 0 * mu[0] if is_binary else pt.sqrt(variance))
            self.tree_step = SeededPGBART([mu], model=self.model)
            noise_steps = [] if is_binary else [pm.Slice([variance])]
        self.step = pm.step_methods.CompoundStep([self.tree_step, *noise_steps])
        self.initial_state = self.step.sampling_state
        for step in noise_steps:  # compile now, or each forked chain of each fit would
            step.step(self.model.initial_point())

    def sample(
        self, likelihood: Likelihood, plan: RunPlan, rng: np.random.Generator, bar: ProgressBar
    ) -> Trace:
        dataset, encoder = likelihood.dataset, ColumnEncoder(likelihood.dataset)
        data = {"X": encoder.matrix, "y": dataset.target, "weights": dataset.weights}
        pm.set_data(data | {"n_trees": plan.n_trees}, self.model)
        self.tree_step.load_data(encoder, plan.batch_fraction, plan.n_particles)
        self.step.sampling_state = self.initial_state
        try:
            trees, sd = self._run_chains(plan, rng, bar)
        finally:
            self.tree_step.release_data()
            pm.set_data({name: np.zeros((0,) * a.ndim) for name, a in data.items()}, self.model)
        parameters = likelihood.name_parameters(sd[:, None] ** -2, np.ones(len(sd)))
        return Trace(PredictorDraws(len(sd), (trees,)), PredictorDraws(len(sd)), parameters)

    def _run_chains(
        self, plan: RunPlan, rng: np.random.Generator, bar: ProgressBar
    ) -> tuple[TreeDraws, np.ndarray]:
        by_chain: dict[int, TreeDraws] = {}
        # Only a forked process inherits the compiled model, and a daemon may have no children.
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        n_processes = min(plan.n_processes, plan.n_chains) if can_fork else 1

        def handle_step(trace: Any, draw: Any) -> None:
            if n_processes == 1 and draw.chain > len(by_chain):
                raise KeyboardInterrupt  # PyMC took Ctrl-C to mean "skip to the next chain"
            bar.advance(1)
            if (trees := draw.stats[0]["trees"]) is not None:
                by_chain[draw.chain] = trees

        try:
            result = pm.sample(
                plan.n_draws,
                tune=plan.warmup,
                chains=plan.n_chains,
                cores=n_processes,
                mp_ctx="fork" if n_processes > 1 else "spawn",
                blas_cores=None,
                random_seed=rng,
                step=self.step,
                model=self.model,
                var_names=["sd"],
                callback=handle_step,
                quiet=True,
                compute_convergence_checks=False,
            )
        except ValueError as error:
            if "Not enough samples" not in str(error):
                raise
        if len(by_chain) < plan.n_chains:
            raise KeyboardInterrupt  # PyMC suppressed it
        trees = TreeDraws.concatenate([by_chain[chain] for chain in range(plan.n_chains)])
        return trees, result["posterior"]["sd"].to_numpy().ravel()


get_sampler = cache(_Sampler)


def sample_likelihood(
    likelihood: Likelihood, plan: RunPlan, rng: np.random.Generator, bar: ProgressBar
) -> Trace:
    with _LOCK:
        return get_sampler(likelihood.name == "probit").sample(likelihood, plan, rng, bar)
