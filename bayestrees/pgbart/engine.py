"""pymc-bart as an engine: its defaults, and the options that it rejects."""

import numpy as np

from bayestrees.errors import InputError
from bayestrees.families.base import Likelihood
from bayestrees.kernels.threads import get_thread_count
from bayestrees.mcmc.engine import ConvergenceCheck, SamplingResult
from bayestrees.mcmc.progress import show_progress
from bayestrees.mcmc.settings import BartSettings

# Selected with benchmarks/pymc_settings.py.
N_TREES, N_PARTICLES, WARMUP, N_DRAWS = 200, 10, 250, 250
BATCH_FRACTION = 0.1  # of the trees, updated in one step
# The Rust core keeps about 8 kB for each tree that it updates after warm-up, until the chain ends.
MAX_KEPT_UPDATES = 250_000


class PymcEngine:
    can_resume = False

    def __init__(
        self, likelihoods: list[Likelihood], settings: BartSettings, seed: np.random.SeedSequence
    ) -> None:
        self.likelihoods, self.settings, self.seed = likelihoods, settings, seed
        self.n_trees, self.n_draws = (
            int(settings.n_trees or N_TREES),
            int(settings.draws or N_DRAWS),
        )
        self.warmup = WARMUP if settings.warmup is None else int(settings.warmup)
        self.has_sampled = False
        self._validate_settings()

    def sample(self, check_convergence: ConvergenceCheck) -> SamplingResult:
        if self.has_sampled:
            raise InputError("engine='pymc' cannot resume(). Fit again with more draws.")
        from bayestrees.pgbart.model import RunPlan, sample_likelihood

        n_chains, n_steps = self.settings.n_chains, self.warmup + self.n_draws
        sizes = n_chains, self.warmup, self.n_draws, int(get_thread_count(self.settings.n_jobs))
        plan = RunPlan(self.n_trees, BATCH_FRACTION, N_PARTICLES, *sizes)
        rngs = np.random.default_rng(self.seed).spawn(len(self.likelihoods))
        with show_progress(self.settings.progress) as bar:
            bar.start("Sampling with PyMC", len(self.likelihoods) * n_chains * n_steps)
            traces = [
                sample_likelihood(likelihood, plan, rng, bar)
                for likelihood, rng in zip(self.likelihoods, rngs, strict=True)
            ]
        self.has_sampled = True
        result = SamplingResult(traces, n_chains, self.n_trees, n_steps, acceptance={})
        check_convergence(result)  # the chains end here regardless, but the fit may warn
        return result

    def _validate_settings(self) -> None:
        for likelihood in self.likelihoods:
            if likelihood.name not in ("normal", "probit"):
                raise InputError(
                    f"engine='pymc' cannot fit the {likelihood.name} family: expected normal, "
                    "positive or hurdle, with no exposure. Use engine='gibbs'."
                )
        for name in ("soft", "sparse", "deep", "varying_noise"):
            if getattr(self.settings, name):
                raise InputError(
                    f"With engine='pymc', expected `{name}` to be None or False; got True. "
                    "Omit it, or use engine='gibbs'."
                )
        if self.settings.budget != 1:
            raise InputError(
                f"With engine='pymc', whose chains have a fixed length, expected `budget` to be 1; "
                f"got {self.settings.budget:g}. Set warmup and draws, or use engine='gibbs'."
            )
        max_draws = int(MAX_KEPT_UPDATES / max(BATCH_FRACTION * self.n_trees, 1))
        if self.n_draws > max_draws:
            raise InputError(
                f"With engine='pymc' and {self.n_trees} trees, expected `draws` <= {max_draws:,}; "
                f"got {self.n_draws:,}. Use more chains, or engine='gibbs'."
            )
