"""A posterior's MCMC diagnostics, as they are reported to the user."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from bayestrees.bart.posterior import Exposure, Posterior
from bayestrees.mcmc.diagnostics import (
    ARVIZ_COLUMNS,
    MAX_STEADY_ERROR,
    compute_arviz_diagnostics,
    estimate_length_ratio,
)
from bayestrees.mcmc.engine import SamplingResult

_UNBOUNDED_ERROR = 1e100  # from an interval of zero width; its square could overflow

type Inputs = tuple[np.ndarray, Exposure]  # encoded rows, and their exposure


def collect_monitored_draws(posterior: Posterior, inputs: Inputs) -> np.ndarray:
    """(quantity, chain, draw): the family's scalar parameters, then the predictions."""
    draws = posterior.predict_draws(*inputs)
    draws = np.moveaxis(draws.reshape(*draws.shape[:2], -1), 2, 0)
    return np.concatenate(
        [*(values[None] for values in posterior.scalar_parameters.values()), draws]
    )


def compute_chain_error(posterior: Posterior, inputs: Inputs) -> float:
    """The median over rows of the between-chain error of the 90% gated interval, over its width.

    It is infinite for one chain, and NaN if a chain has diverged.
    """
    if posterior.n_chains < 2:
        return np.inf
    encoded, exposure = inputs
    summaries = [
        posterior.select_chain(index).summarize_rows(encoded, 0.9, posterior.gated_kind, exposure)
        for index in range(posterior.n_chains)
    ]
    bounds = np.array([(summary.lower, summary.upper) for summary in summaries])
    if bounds.ndim == 4:
        predicted = np.mean([summary.mean for summary in summaries], axis=0).argmax(axis=1)
        bounds = bounds[:, :, np.arange(len(encoded)), predicted]
    error = np.sqrt(bounds.var(axis=0, ddof=1).mean(axis=0) / len(summaries))
    return float(np.median(error / np.maximum((bounds[:, 1] - bounds[:, 0]).mean(axis=0), 1e-300)))


def _compute_interval_error(posterior: Posterior, inputs: Inputs) -> float:
    """It is infinite if a chain has diverged."""
    summary = posterior.summarize_rows(inputs[0], 0.9, "credible", inputs[1])
    if not np.isfinite(summary.mean).all():
        return np.inf
    error = np.hypot(summary.mean_error, summary.width_error / 2)
    return float(np.median(error / np.maximum(summary.upper - summary.lower, 1e-300)))


def format_advice(n_sweeps: int, error: float, can_resume: bool) -> str:
    """The message for chains that are neither converged nor steady."""
    if np.isnan(error):
        return "Not converged: a chain diverged, so predictions are NaN. Fit with another seed."
    if error > _UNBOUNDED_ERROR:
        return "Not converged: diagnostics need two chains and a few draws. Raise chains or draws."
    remedy = "Raise the budget, or resume() in Python" if can_resume else "Fit with more draws"
    return (
        f"Not converged after {n_sweeps:,} sweeps a chain. Monte Carlo error moves the ends of a "
        f"typical interval by {error:.0%} of its width. {remedy}: the chains need to be "
        f"at least {max((error / MAX_STEADY_ERROR) ** 2, 1.1):.1f} times as long to be steady."
    )


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics:
    """ArviZ's diagnostics of the family's parameters and of the predictions at up to 200 rows."""

    table: pd.DataFrame  # by quantity: r_hat, ess_bulk, ess_tail, mcse
    sweeps: int  # of each chain, warm-up included
    acceptance: dict[str, float]  # by kind of move
    mean_leaves: float  # of a soft tree
    max_leaves: int
    interval_error: float  # median Monte Carlo error of a 90% credible bound, over the width
    chain_error: float  # the same for the gated interval, between whole chains; NaN if unknown
    can_resume: bool

    @classmethod
    def from_posterior(
        cls,
        posterior: Posterior,
        inputs: Inputs,
        prediction_names: list[str],
        result: SamplingResult,
        can_resume: bool,
    ) -> Self:
        values = compute_arviz_diagnostics(collect_monitored_draws(posterior, inputs))
        names = pd.Index([*posterior.scalar_parameters, *prediction_names], name="quantity")
        splits = [np.bincount(draws.trees.find_roots()) for draws in posterior.mean_predictors]
        n_trees = posterior.n_draws * posterior.n_trees * len(splits)
        return cls(
            pd.DataFrame(values, names, ARVIZ_COLUMNS),
            result.n_sweeps,
            result.acceptance,
            float(1 + sum(counts.sum() for counts in splits) / n_trees),
            int(1 + max(counts.max(initial=0) for counts in splits)),
            _compute_interval_error(posterior, inputs),
            compute_chain_error(posterior, inputs),
            can_resume,
        )

    @property
    def parameters(self) -> list[str]:
        """The names of the family's parameters, such as sigma."""
        return [name for name in self.table.index if "[" not in name]

    @property
    def converged(self) -> bool:
        """Median R-hat <= 1.01, its 95th percentile and sigma's <= 1.05, median ESS >= 400."""
        r_hat, ess = self.table["r_hat"].to_numpy(), self.table["ess_bulk"].to_numpy()
        return estimate_length_ratio(r_hat, ess, len(self.parameters)) <= 1

    @property
    def steady(self) -> bool:
        """Whether a typical gated interval's Monte Carlo error is at most 5% of its width."""
        if np.isnan(self.chain_error):
            return self.converged
        return self.chain_error <= MAX_STEADY_ERROR

    @property
    def verdict(self) -> str:
        """The convergence status in a sentence (converged, steady or neither), with a remedy."""
        if self.converged:
            return f"Converged after {self.sweeps:,} sweeps a chain: the chains agree."
        if self.steady:
            return (
                f"Steady after {self.sweeps:,} sweeps a chain: the chains have not converged, but "
                f"that moves the ends of a typical interval by only {self.chain_error:.1%} of its "
                "width."
            )
        is_unmeasured = np.isnan(self.chain_error) and np.isfinite(self.interval_error)
        error = self.interval_error if is_unmeasured else self.chain_error
        return format_advice(self.sweeps, error, self.can_resume)

    def summary(self) -> dict[str, float]:
        """The main metrics, by name."""
        table = self.table
        metrics = {
            "r_hat_median": table["r_hat"].median(),
            "r_hat_95": table["r_hat"].quantile(0.95),
            **{f"r_hat_{name}": table.loc[name, "r_hat"] for name in self.parameters},
            "ess_bulk_median": table["ess_bulk"].median(),
            "ess_tail_median": table["ess_tail"].median(),
            "mcse_median": table["mcse"].median(),
            "interval_error": self.interval_error,
            "chain_error": self.chain_error,
            "sweeps": self.sweeps,
            "mean_leaves": self.mean_leaves,
            "max_leaves": self.max_leaves,
        } | {f"acceptance_{move}": rate for move, rate in self.acceptance.items()}
        return {name: float(value) for name, value in metrics.items()}

    def __repr__(self) -> str:
        lines = [self.verdict]
        for name, value in self.summary().items():
            lines.append(f"  {name:<20}{value:{'.4g' if value < 100 else '.0f'}}")
        return "\n".join(lines)
