"""The engine protocol, and the engine that runs our own chains on threads."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from bayestrees.families.base import Likelihood
from bayestrees.kernels.threads import map_threads
from bayestrees.mcmc import stopping
from bayestrees.mcmc.chain import Chain, Trace, run_chain_group
from bayestrees.mcmc.progress import ProgressBar, show_progress
from bayestrees.mcmc.settings import BartSettings, specify_model
from bayestrees.mcmc.stopping import RequiredLengthRatio, SweepBudget
from bayestrees.mcmc.warmup import should_keep_term
from bayestrees.terms.base import LateTerm, Term
from bayestrees.terms.registry import configure_terms

DEFAULT_WARMUP = 1000  # when only `draws` is given
# A block of sweeps returns to Python after this much work, for Ctrl-C and the progress bar.
_BLOCK_COST, _MAX_BLOCK_LENGTH = 1e8, 1000

type ChainGrid = list[list[Chain]]  # by likelihood, then chain
type ConvergenceCheck = Callable[[SamplingResult], RequiredLengthRatio]


class SamplingResult(NamedTuple):
    traces: list[Trace]  # by likelihood, each with its chains concatenated
    n_chains: int
    n_trees: int
    n_sweeps: int  # of each chain, warm-up included
    acceptance: dict[str, float]  # by kind of move


class Engine(Protocol):
    can_resume: bool

    def __init__(
        self, likelihoods: list[Likelihood], settings: BartSettings, seed: np.random.SeedSequence
    ) -> None: ...

    def sample(self, check_convergence: ConvergenceCheck) -> SamplingResult:
        """Sample, or resume."""


class GibbsEngine:
    can_resume = True

    def __init__(
        self, likelihoods: list[Likelihood], settings: BartSettings, seed: np.random.SeedSequence
    ) -> None:
        self.settings, self.seed = settings, seed
        self.fixed_warmup = settings.warmup
        if settings.warmup is None and settings.draws:
            self.fixed_warmup = DEFAULT_WARMUP
        min_warmup = stopping.get_min_warmup(likelihoods[0])
        self.warmup = min_warmup if self.fixed_warmup is None else self.fixed_warmup
        models = [specify_model(likelihood, settings) for likelihood in likelihoods]
        self.n_trees = models[0][1].n_trees
        self.chains = [
            self._create_chains(likelihood, configure_terms(options), settings.n_chains)
            for likelihood, options in models
        ]
        self.traces: list[Trace] = []
        self.is_kept = np.zeros(0, bool)  # by sweep, whether the traces hold it

    def sample(self, check_convergence: ConvergenceCheck) -> SamplingResult:
        settings, n_sweeps_done = self.settings, len(self.is_kept)
        for chains in self.chains:
            chains[0].compile_kernels()
        with show_progress(settings.progress) as bar:
            if not n_sweeps_done:
                self._select_optional_terms(bar)
                if settings.draws:
                    return self._extend_chains(self.warmup + settings.draws, bar)
            budget = SweepBudget.from_chains(_flatten_grid(self.chains), settings.budget)
            budget = budget.start_from(self.fixed_warmup or 0, n_sweeps_done)
            length, may_add_chains = budget.initial_length, settings.chains is None
            while True:
                result = self._extend_chains(length, bar)
                ratio = check_convergence(result)
                while may_add_chains and (n := budget.count_extra_chains(result.n_chains, ratio)):
                    result, budget = self._add_chains(n, bar), budget._replace(max_length=length)
                    ratio = check_convergence(result)
                if (length := budget.compute_next_length(length, ratio)) == result.n_sweeps:
                    return result

    def _create_chains(
        self, likelihood: Likelihood, terms: Sequence[Term], n_chains: int
    ) -> list[Chain]:
        rngs = map(np.random.default_rng, self.seed.spawn(n_chains))
        return [Chain(likelihood, terms, self.warmup, rng) for rng in rngs]

    def _select_optional_terms(self, bar: ProgressBar) -> None:
        """Warm up to the selection sweep, and remove the optional terms that explain too little."""
        optional = [
            (term, chains)
            for chains in self.chains
            for term in chains[0].states
            if isinstance(term, LateTerm) and term.is_optional
        ]
        if optional:
            selection_sweep = self.chains[0][0].schedule.late_terms.selection_sweep
            self._run_chains(self.chains, np.zeros(selection_sweep, bool), bar)
        for term, chains in optional:
            ratios = [term.compute_variance_ratio(c.states[term], c.rows) for c in chains]
            if not should_keep_term(ratios):
                for chain in chains:
                    chain.remove_term(term)

    def _extend_chains(self, length: int, bar: ProgressBar) -> SamplingResult:
        # On copies, so that an interrupted `resume` leaves the fit as it was.
        grid = (
            [[c.copy() for c in chains] for chains in self.chains] if self.traces else self.chains
        )
        is_kept = self._select_sweeps(length, grid)
        parts = self._run_chains(grid, is_kept[grid[0][0].n_sweeps :], bar)
        return self._collect_draws(grid, parts, is_kept)

    def _add_chains(self, n_chains: int, bar: ProgressBar) -> SamplingResult:
        """Add chains for each likelihood, on the same terms and as long as the others."""
        added = [
            self._create_chains(first.likelihood, list(first.states), n_chains)
            for first, *_ in self.chains
        ]
        grid = [old + new for old, new in zip(self.chains, added, strict=True)]
        is_kept = self._select_sweeps(len(self.is_kept), grid)
        return self._collect_draws(grid, self._run_chains(added, is_kept, bar), is_kept)

    def _select_sweeps(self, length: int, grid: ChainGrid) -> np.ndarray:
        scaled_warmup = int(length * stopping.WARMUP_FRACTION) if self.fixed_warmup is None else 0
        max_draws = self.settings.draws or stopping.get_max_draws(_flatten_grid(grid))
        return stopping.select_kept_sweeps(length, max(self.warmup, scaled_warmup), max_draws)

    def _run_chains(
        self, grid: ChainGrid, is_kept: np.ndarray, bar: ProgressBar
    ) -> dict[Chain, list[Trace]]:
        parts: dict[Chain, list[Trace]] = {chain: [] for chain in _flatten_grid(grid)}
        first, stop_event = grid[0][0], threading.Event()
        bar.start(
            f"Sampling to {first.n_sweeps + len(is_kept):,} sweeps", len(is_kept) * len(parts)
        )

        def run_group(group: Sequence[Chain]) -> None:
            block_length = int(np.clip(_BLOCK_COST / group[0].sweep_cost, 1, _MAX_BLOCK_LENGTH))
            for length, traces in run_chain_group(list(group), is_kept, block_length):
                for chain, chain_traces in zip(group, traces, strict=True):
                    parts[chain] += chain_traces
                bar.advance(length * len(group))
                if stop_event.is_set():
                    break

        groups = zip(*grid, strict=True) if first.likelihood.is_coupled else zip(parts)
        map_threads(run_group, list(groups), self.settings.n_jobs, stop_event)
        return parts

    def _collect_draws(
        self, grid: ChainGrid, parts: dict[Chain, list[Trace]], is_kept: np.ndarray
    ) -> SamplingResult:
        """Adopt `grid`, with each chain's new draws after the earlier ones that are still kept."""
        is_still_kept, traces = is_kept[: len(self.is_kept)][self.is_kept], []
        n_old_chains = len(self.chains[0]) if self.traces else 0
        for index, chains in enumerate(grid):
            ordered = []
            for position, chain in enumerate(chains):
                if position < n_old_chains:
                    mask = np.outer(np.arange(n_old_chains) == position, is_still_kept).ravel()
                    ordered.append(self.traces[index].select_draws(mask))
                ordered += parts.get(chain, [])
            traces.append(Trace.concatenate(ordered))
        self.chains, self.traces, self.is_kept = grid, traces, is_kept
        acceptance = _compute_acceptance(_flatten_grid(grid))
        return SamplingResult(traces, len(grid[0]), self.n_trees, len(is_kept), acceptance)


def _flatten_grid(grid: ChainGrid) -> list[Chain]:
    return [chain for chains in grid for chain in chains]


def _compute_acceptance(chains: list[Chain]) -> dict[str, float]:
    totals: dict[str, np.ndarray] = {}
    for chain in chains:
        for term, state in chain.states.items():
            for move, counts in term.count_moves(state).items():
                totals[move] = totals.get(move, 0) + counts
    return {move: float(counts[0] / max(counts[1], 1)) for move, counts in totals.items()}
