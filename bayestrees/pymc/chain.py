"""One PyMC term in one chain, sampled by surrogate transitions (Liu, 2001).

A reversible run of the terms' ordinary updates, under a normal surrogate for the likelihood, is a
Metropolis-Hastings proposal. It satisfies detailed balance for the surrogate's posterior, so priors
and proposal probabilities cancel, and the ratio is that of the two likelihoods. All values are in
the term's own units, in which its prior has mean 0 and an sd of about 1.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayestrees.data.dataset import Dataset
from bayestrees.kernels.dispatch import StepTable, run_step_table
from bayestrees.kernels.memory import allocate_matrix, copy_into
from bayestrees.kernels.variates import accept_metropolis_in_python
from bayestrees.pymc.density import Gradient
from bayestrees.pymc.packing import LocationScale, PackedDraw, get_max_splits, pack_draw
from bayestrees.pymc.term import TermFunction
from bayestrees.terms.base import TermOptions
from bayestrees.terms.registry import PredictorDraws, configure_terms
from bayestrees.terms.rows import N_ROW_VECTORS, PRECISION, RESIDUAL, create_context
from bayestrees.terms.soft_trees.term import (
    compute_intercept_variance,
    get_intercept,
    shift_intercept,
)

type LogDensity = Callable[[np.ndarray], float]

_TARGET_ACCEPTANCE = 0.55  # to which the length of a run is tuned
_MAX_PASSES = 8  # over all trees, in one run
_MAX_RUNS_PER_SWEEP = 2  # or a difficult likelihood would make one step very slow
_MAX_STEP = 1000.0  # a working response further out would lose the fit to float32's rounding
_INITIAL_PRECISION = 2000.0  # of all rows together, when tempering starts
_PRIOR_SWEEPS = 150  # overrelaxed leaves keep a correlation of 0.95 ** 300 with their start
_INITIAL_SD, _MIN_SD, _MAX_NEWTON_STEPS = 0.1, 1e-4, 20
# Equally probable points of a normal distribution, scaled to a variance of 1.
_COARSE_NODES, _FINE_NODES = np.array([-1.0, 1.0]), np.array([-1.363, -0.377, 0.377, 1.363])


class Quadratic(NamedTuple):
    """By row, a log likelihood's gradient and curvature (positive at a maximum) at `center`."""

    center: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray


class Surrogate:
    """Learns where the posterior lies during tuning.

    After that the quadratic depends on the other parameters alone. If it depended on the trees
    too, the reverse move would have another one, and the ratio would be wrong.
    """

    def __init__(self, n_rows: int) -> None:
        self.center, self.variance = np.zeros(n_rows), np.full(n_rows, _INITIAL_SD**2)

    def update_moments(self, fit: np.ndarray, rate: float) -> None:
        error = fit - self.center
        self.center = self.center + rate * error
        self.variance += rate * (np.square(error - error.mean()) - self.variance)

    def fit_quadratic(
        self, gradient: Gradient, center: np.ndarray, nodes: np.ndarray = _COARSE_NODES
    ) -> Quadratic:
        """Regress on gradients across the posterior's width, so that a kink counts as curvature."""
        sd = np.sqrt(self.variance) + _MIN_SD
        gradients = np.array([gradient(center + node * sd) for node in nodes])
        curvature = -(nodes[:, None] * gradients).mean(axis=0) / sd
        return Quadratic(center, gradients.mean(axis=0), np.maximum(curvature, 0))

    def fit_recentered(self, gradient: Gradient) -> Quadratic:
        """Newton's method first finds the intercept that matches the other parameters."""
        center, tolerance = self.center, 0.5 * np.sqrt(self.variance.mean())
        max_step, step = 0.5, 0.0
        for _ in range(_MAX_NEWTON_STEPS):
            coarse = self.fit_quadratic(gradient, center)
            newton_step = (coarse.gradient.sum() - center.mean()) / (coarse.curvature.sum() + 1)
            if newton_step * step < 0:
                max_step = abs(step) / 2
            step = float(np.clip(newton_step, -max_step, max_step))
            center = center + step
            if abs(step) < tolerance:
                break
        return self.fit_quadratic(gradient, center, _FINE_NODES)


class TermChain:
    """`fit` is the predictor at the rows, and the PyMC term is mean + scale * fit."""

    def __init__(
        self,
        function: TermFunction,
        encoded: np.ndarray,
        prior: LocationScale,
        rng: np.random.Generator,
    ) -> None:
        settings, design, n_rows = function.settings, function.table.design, len(encoded)
        self.function, self.prior, self.rng, self.n_trees = function, prior, rng, settings.n_trees
        self.dataset = Dataset(design, design.build_matrix(encoded), *np.ones((2, n_rows)))
        # The terms may not depend on the rows, as they fix the length of a packed draw.
        options = TermOptions(
            design, 0, self.n_trees, 1.0, settings.soft, settings.sparse, is_reversible=True
        )
        self.states = {
            term: term.initialize_state(self.dataset) for term in configure_terms(options)
        }
        self.workspaces = [
            (term, term.create_workspace(state, self.dataset, 1))
            for term, state in self.states.items()
        ]
        self.tree_state = next(iter(self.states.values()))
        self._checkpoint = [(a, a.copy()) for state in self.states.values() for a in state]
        self.context, self.rows = create_context(n_rows), allocate_matrix(N_ROW_VECTORS, n_rows)
        self._tables: dict[tuple[str, bool], StepTable] = {}
        self.fit, self.surrogate = np.zeros(n_rows), Surrogate(n_rows)
        self.run_length, self.next_tree, self.max_step = float(self.n_trees), 0, 0.5
        self.intercept, self.n_tree_updates = 0.0, 0
        self.draw = PredictorDraws.from_buffers(self.workspaces, 1, design)  # only its shapes count

    @property
    def values(self) -> np.ndarray:
        return self.to_model_units(self.fit)

    def to_model_units(self, fit: np.ndarray) -> np.ndarray:
        return self.prior.mean + self.prior.scale * fit

    def compile_kernels(self) -> None:
        self.propose_run(0, 0, 1)
        self.record_draw()

    def approach_posterior(
        self, logp: LogDensity, gradient: Gradient, n_sweeps: int, progress: float
    ) -> float:
        """Early tuning, from so far outside the posterior that exact steps would all be rejected.

        It takes damped Newton steps from the current fit, with likelihood tempering.
        """
        density, accepted = logp(self.fit), []
        for _ in range(-(-n_sweeps // _MAX_PASSES)):
            quadratic = self.surrogate.fit_quadratic(gradient, self.fit)
            initial_weight = min(_INITIAL_PRECISION / (quadratic.curvature.sum() + 1e-9), 1)
            weight = initial_weight ** (1 - progress)
            self._set_working_response(quadratic, self.max_step, weight)
            fit, surrogate_ratio = self.propose_run(0, self.n_trees, _MAX_PASSES)
            proposed = logp(fit) if np.isfinite(surrogate_ratio) else -math.inf
            # A step may lower the density by as much as its own noise explains, but not overshoot.
            accepted.append(weight * (proposed - density) > 1.5 * min(surrogate_ratio, 0) - 5)
            if accepted[-1]:
                self.fit, density = fit, proposed
            else:
                self._restore_checkpoint()
            self.max_step = min(self.max_step * (1.5 if accepted[-1] else 0.25), _MAX_STEP)
        self.surrogate.update_moments(self.fit, 0.3)
        return float(np.mean(accepted))

    def update_state(
        self, logp: LogDensity, gradient: Gradient, n_sweeps: int, adaptation_rate: float
    ) -> float:
        """Exact once `adaptation_rate` is 0. Returns the fraction of runs that were accepted."""
        self.context["is_adaptive"] = True
        self._set_working_response(self.surrogate.fit_recentered(gradient), _MAX_STEP)
        density, accepted = logp(self.fit), []
        n_runs = min(n_sweeps * self.n_trees / self.run_length, _MAX_RUNS_PER_SWEEP * n_sweeps)
        for _ in range(math.ceil(n_runs)):
            residual = self.rows[RESIDUAL].copy()
            fit, surrogate_ratio = self.propose_run(*self._select_next_run())
            proposed = logp(fit) if np.isfinite(surrogate_ratio) else -math.inf
            log_ratio = proposed - density - surrogate_ratio
            accepted.append(accept_metropolis_in_python(self.rng, log_ratio))
            if accepted[-1]:
                self.fit, density = fit, proposed
            else:
                self._restore_checkpoint()
                self.rows[RESIDUAL] = residual
        acceptance = float(np.mean(accepted))
        if adaptation_rate:
            self.surrogate.update_moments(self.fit, adaptation_rate)
            factor = math.exp(4 * adaptation_rate * (acceptance - _TARGET_ACCEPTANCE))
            self.run_length = min(max(self.run_length * factor, 1.0), _MAX_PASSES * self.n_trees)
        return acceptance

    def sample_prior(self) -> None:
        """With negligible precision, the same updates sample the prior. Use it on a new chain."""
        for term, state in self.states.items():
            term.fix_hyperparameters(self.rng, state)
        self.rows[PRECISION] = 1e-30
        while not np.isfinite(self.propose_run(0, self.n_trees, _PRIOR_SWEEPS)[1]):
            self._restore_checkpoint()

    def record_draw(self) -> None:
        """Also recomputes `fit`, which drops its accumulated rounding error."""
        self._run_kernels(*map(self._get_addresses, ("update_hyperparameters", "record_draw")))
        self.intercept = get_intercept(self.tree_state)
        self.draw = PredictorDraws.from_buffers(self.workspaces, 1, self.dataset.design)
        self.fit = self.draw.evaluate(self.dataset.features)[0, : len(self.fit)].astype(np.float64)

    def compute_shift_ratio(self, shift: float) -> float:
        """The log prior ratio of raising the recorded term by `shift`, in the model's units."""
        shifted = self.intercept + shift / self.prior.scale
        return (self.intercept**2 - shifted**2) / (2 * compute_intercept_variance(self.tree_state))

    def shift_values(self, shift: float) -> None:
        shift /= self.prior.scale
        shift_intercept(self.tree_state, shift)
        self.draw.trees.offsets[0] += shift
        self.intercept, self.fit = self.intercept + shift, self.fit + shift

    def pack_draw(self) -> np.ndarray:
        content = PackedDraw(self.draw, self.prior, self.n_trees)
        return pack_draw(self.rng, content, self.fit, self.function.table.checksum)

    def propose_run(self, start: int, stop: int, n_passes: int) -> tuple[np.ndarray, float]:
        """The new fit and the surrogate's log ratio, which is NaN beyond the prior's truncation.

        Each update is reversible, but a fixed order of them is not. That order or its mirror image,
        chosen at random, is. Hyperparameter updates leave the fit alone, so need no correction.
        """
        residual, precision = self.rows[RESIDUAL, : len(self.fit)], self.rows[PRECISION]
        previous = residual.astype(np.float64)
        self._run_kernels(between := self._get_addresses("update_hyperparameters"))
        for array, saved in self._checkpoint:
            copy_into(saved, array)
        is_reversed = self.rng.random() < 0.5
        self.context["start_index"], self.context["stop_index"] = start, stop
        self.context["is_reversed"] = is_reversed
        # All passes run in one call, with the hyperparameter updates between them.
        one_pass = [between, self._get_addresses("update_state", is_reversed)]
        self._run_kernels(*(one_pass * n_passes)[1:])
        self.n_tree_updates += (stop - start) * n_passes
        change = previous - residual
        log_ratio = float((precision[: len(change)] * change * (previous + residual)).sum()) / 2
        is_in_support = self.tree_state.prior["n_splits"][0] <= get_max_splits(self.n_trees)
        return self.fit + change, log_ratio if is_in_support else math.nan

    def _get_addresses(self, name: str, is_reversed: bool = False) -> np.ndarray:
        if (table := self._tables.get((name, is_reversed))) is None:
            steps = [(getattr(term, name), workspace) for term, workspace in self.workspaces]
            table = StepTable(steps[::-1] if is_reversed else steps, self.context)
            self._tables[name, is_reversed] = table
        return table.addresses

    def _run_kernels(self, *addresses: np.ndarray) -> None:
        run_step_table(self.rng, np.concatenate(addresses), self.context, self.rows)

    def _restore_checkpoint(self) -> None:
        for array, saved in self._checkpoint:
            copy_into(array, saved)

    def _set_working_response(
        self, quadratic: Quadratic, max_step: float, weight: float = 1.0
    ) -> None:
        """The response is at most `max_step` from the quadratic's center."""
        center, gradient, curvature = quadratic
        precision = np.maximum(curvature, np.abs(gradient) / max_step) + 1e-9
        self.rows[RESIDUAL, : len(center)] = center + gradient / precision - self.fit
        self.rows[PRECISION, : len(center)] = weight * precision

    def _select_next_run(self) -> tuple[int, int, int]:
        """Some runs are shorter, for where the surrogate is worse than it was in tuning."""
        length = self.run_length / (4 if self.rng.random() < 0.15 else 1)
        if length >= self.n_trees:
            return 0, self.n_trees, round(length / self.n_trees)
        start, stop = self.next_tree, min(self.next_tree + math.ceil(length), self.n_trees)
        self.next_tree = stop % self.n_trees
        return start, stop, 1
