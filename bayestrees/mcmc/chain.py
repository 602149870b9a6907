"""One Markov chain, and the Python loop that drives its compiled sweeps."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from bayestrees.families.base import Likelihood, Parameters
from bayestrees.kernels.dispatch import StepTable
from bayestrees.kernels.memory import allocate_matrix, copy_aligned
from bayestrees.mcmc.sweep import SweepSteps, bind_steps, run_sweeps
from bayestrees.mcmc.warmup import WarmupSchedule
from bayestrees.terms import rows as layout
from bayestrees.terms.base import LateTerm, Term
from bayestrees.terms.registry import PredictorDraws

# Equal addends all round the same way, so their float32 sum errs far more than one of unequal
# addends. The rows' precisions are therefore dithered, by too little to matter.
_DITHER = 5e-5
_MIN_LATENTS_PER_ROW, _MAX_LATENTS = 16, 50_000
# Sweeps of one coupled chain between updates of its link offset. Longer blocks mix a little worse,
# and shorter ones spend more time in Python.
_MAX_COUPLED_SWEEPS = 8


@dataclass(frozen=True)
class Trace:
    """Draws for one likelihood."""

    mean: PredictorDraws
    noise: PredictorDraws  # the logarithm of the factor on each row's precision
    parameters: Parameters

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        names = parts[0].parameters
        return cls(
            PredictorDraws.concatenate([part.mean for part in parts]),
            PredictorDraws.concatenate([part.noise for part in parts]),
            {name: np.concatenate([part.parameters[name] for part in parts]) for name in names},
        )

    def select_draws(self, mask: np.ndarray) -> Self:
        parameters = {name: values[mask] for name, values in self.parameters.items()}
        return type(self)(self.mean.select_draws(mask), self.noise.select_draws(mask), parameters)


class ChainWorkspace(NamedTuple):
    """What lasts for one run of a chain."""

    terms: list[tuple[Term, Any]]  # each with its own workspace
    tables: SweepSteps[StepTable]  # which keep `addresses` valid
    addresses: SweepSteps[np.ndarray]


class Chain:
    """It starts with every term at 0, and follows a `WarmupSchedule`."""

    def __init__(
        self, likelihood: Likelihood, terms: Sequence[Term], warmup: int, rng: np.random.Generator
    ) -> None:
        dataset = likelihood.dataset
        self.rng, self.likelihood = rng, likelihood
        self.states = {term: term.initialize_state(dataset) for term in terms}
        self.schedule = WarmupSchedule.from_terms(terms, warmup, dataset.weights.sum())
        max_latents = max(_MIN_LATENTS_PER_ROW, _MAX_LATENTS // dataset.n_rows)
        self.context = layout.create_context(
            dataset.n_rows, intercept=likelihood.intercept, max_latents=max_latents
        )
        self.rows = allocate_matrix(layout.N_ROW_VECTORS, dataset.n_rows)
        self.dither = (1 + rng.uniform(-_DITHER, _DITHER, self.rows[:1].shape)).astype(np.float32)
        self.rows[layout.WEIGHT, : dataset.n_rows] = dataset.weights
        self.rows[layout.LINK_OFFSET, : dataset.n_rows] = dataset.link_offset
        initial = likelihood.warmup_likelihood if self.schedule.adaptive_sweep else None
        self._activate_likelihood(initial or likelihood)
        # A likelihood with latent responses overwrites these; one without never touches them.
        target = self.active_likelihood.dataset.target
        self.rows[layout.RESPONSE, : dataset.n_rows] = np.nan_to_num(target, neginf=0)

    def copy(self) -> Self:
        """An independent chain in the same state. Only the data are shared."""
        chain = copy.copy(self)
        chain.rng, chain.rows = copy.deepcopy(self.rng), copy_aligned(self.rows)
        chain.context, chain.parameters = self.context.copy(), self.parameters.copy()
        chain.states = {
            term: state._make(map(copy_aligned, state)) for term, state in self.states.items()
        }
        return chain

    @property
    def n_sweeps(self) -> int:
        return int(self.context["sweep"][0])

    @property
    def sweep_cost(self) -> float:
        return sum(term.estimate_cost(self.likelihood.dataset.n_rows) for term in self.states)

    @property
    def fit(self) -> np.ndarray:
        """The predictor at each padded row."""
        if not self.n_sweeps:
            return np.full(self.rows.shape[1], self.likelihood.intercept, np.float32)
        return self.rows[layout.RESPONSE] - self.rows[layout.RESIDUAL]

    def remove_term(self, term: LateTerm) -> None:
        self.rows[layout.RESIDUAL] += term.get_fit(self.states.pop(term))

    def compile_kernels(self) -> None:
        """Load or compile the kernels now, on a thread that Ctrl-C can reach."""
        self.run_block(np.zeros(0, bool), self.create_workspace(0))
        self.likelihood.update.get_address(self.parameters, self.context)

    def run(
        self, is_kept: np.ndarray, block_length: int, pauses: Iterable[int] = ()
    ) -> Iterator[tuple[int, list[Trace]]]:
        """One sweep for each entry of `is_kept`. Yields each block's length and its draws."""
        breakpoints = (sweep - self.n_sweeps for sweep in self.schedule.breakpoints)
        edges = {*range(0, len(is_kept), block_length), *pauses, len(is_kept)}
        edges.update(index for index in breakpoints if 0 <= index < len(is_kept))
        blocks = [is_kept[start:stop] for start, stop in pairwise(sorted(edges))]
        max_draws, workspace = int(max(map(np.count_nonzero, blocks), default=0)), None
        for block in blocks:
            if self._is_adaptive and self.active_likelihood is not self.likelihood:
                self._activate_likelihood(self.likelihood)
                workspace = None
            workspace = workspace or self.create_workspace(max_draws)
            self._apply_schedule(workspace)
            yield len(block), self.run_block(block, workspace)

    def create_workspace(self, max_draws: int) -> ChainWorkspace:
        terms = [
            (term, term.create_workspace(state, self.likelihood.dataset, max_draws))
            for term, state in self.states.items()
        ]
        tables = bind_steps((self.active_likelihood.update, self.parameters), terms, self.context)
        return ChainWorkspace(terms, tables, SweepSteps._make(table.addresses for table in tables))

    def run_block(self, is_kept: np.ndarray, workspace: ChainWorkspace) -> list[Trace]:
        """Run sweeps with no change of schedule. The list holds their draws, if they keep any."""
        n_draws, design = int(np.count_nonzero(is_kept)), self.likelihood.dataset.design
        draws = np.empty((n_draws, len(self.parameters) + 1))
        self.context["is_adaptive"] = self._is_adaptive
        state = self.context, self.rows, self.dither
        run_sweeps(self.rng, workspace.addresses, *state, is_kept, self.parameters, draws)
        if not n_draws:
            return []
        # Seeded results depend, in their last bit, on this order of the float32 sum.
        terms = sorted(workspace.terms, key=lambda pair: pair[0].updates_first)
        mean, noise = (
            PredictorDraws.from_buffers(
                (t for t in terms if t[0].is_variance == v), n_draws, design
            )
            for v in (False, True)
        )
        return [Trace(mean, noise, self.likelihood.name_parameters(draws[:, :-1], draws[:, -1]))]

    @property
    def _is_adaptive(self) -> bool:
        return self.n_sweeps >= self.schedule.adaptive_sweep

    def _apply_schedule(self, workspace: ChainWorkspace) -> None:
        sweep, dataset, schedule = self.n_sweeps, self.likelihood.dataset, self.schedule.late_terms
        if factor := self.schedule.inverse_temperatures.get(sweep):
            self.rows[layout.WEIGHT, : dataset.n_rows] = factor * dataset.weights
        for term, term_workspace in workspace.terms:
            if isinstance(term, LateTerm) and schedule.start_sweep <= sweep <= schedule.end_sweep:
                split_counts = next(iter(self.states.values())).columns["n_splits"]
                term.adapt_state(self.rng, term_workspace, self.rows, sweep, schedule, split_counts)

    def _activate_likelihood(self, likelihood: Likelihood) -> None:
        self.active_likelihood, self.parameters = likelihood, likelihood.parameters.copy()
        dataset = likelihood.dataset
        self.rows[layout.TARGET, : dataset.n_rows] = dataset.target
        if dataset.upper_bounds is not None:
            self.rows[layout.UPPER_BOUND, : dataset.n_rows] = dataset.upper_bounds


def run_chain_group(
    chains: list[Chain], is_kept: np.ndarray, block_length: int
) -> Iterator[tuple[int, list[list[Trace]]]]:
    """`Chain.run` for one chain, or block Gibbs sampling over a family's coupled predictors.

    A kept sweep ends a block, so that the predictors' draws are of one joint state.
    """
    if not chains[0].likelihood.is_coupled:
        yield from ((length, [traces]) for length, traces in chains[0].run(is_kept, block_length))
        return
    pauses = np.flatnonzero(is_kept) + 1
    runs = [chain.run(is_kept, min(block_length, _MAX_COUPLED_SWEEPS), pauses) for chain in chains]
    fits, n_remaining = np.array([chain.fit for chain in chains]), len(is_kept)
    while n_remaining:
        traces = []
        for index, (chain, run) in enumerate(zip(chains, runs, strict=True)):
            chain.rows[layout.LINK_OFFSET] = chain.likelihood.compute_link_offset(fits, index)
            length, chain_traces = next(run)
            fits[index] = chain.fit
            traces.append(chain_traces)
        n_remaining -= length
        yield length, traces
