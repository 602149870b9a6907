"""Predictive distributions in regression: quantiles, CRPS and the posterior predictive check."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone

from bayestrees.bart.estimators import BART
from bayestrees.classic.ensembles import ResidualQuantileModel
from bayestrees.classic.models import build_fit_params
from bayestrees.classic.residuals import generate_inner_splits
from bayestrees.validation.splits import select_evenly_spaced

# The quadrature is denser in the tails, which hold all the variance of a zero-inflated target.
_QUADRATURE_EDGES = (1 - np.cos(np.linspace(0, np.pi, 17))) / 2
CRPS_LEVELS = (_QUADRATURE_EDGES[1:] + _QUADRATURE_EDGES[:-1]) / 2
_MIN_RESIDUAL_ROWS = 20
_REPLICATE_COUNT = 200
_BIN_COUNT = 8
_TAIL_LEVELS = (0.95, 0.99)
_MIN_POINT_MASS = 0.1  # a value with at least this relative frequency gets its own bin


class Simulation(NamedTuple):
    """Held-out targets, and posterior predictive draws for them with shape (replicate, row)."""

    observed: np.ndarray
    replicates: np.ndarray


def compute_crps(quantiles: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Compute each row's continuous ranked probability score from its `CRPS_LEVELS` quantiles.

    CRPS is twice the pinball loss integrated over levels. The quadrature is also a proper score.
    """
    residuals = observed[:, None] - quantiles
    return 2 * (residuals * (CRPS_LEVELS - (residuals < 0))) @ np.diff(_QUADRATURE_EDGES)


def fit_residual_quantiles(
    model: Any, X: pd.DataFrame, y: np.ndarray, groups: np.ndarray | None, seed: int
) -> ResidualQuantileModel | None:
    """Fit quantiles to the out-of-sample residuals of a `model` that has no intervals."""
    if len(y) < _MIN_RESIDUAL_ROWS:
        return None
    predictions = getattr(model, "unseen_", None)
    if predictions is None:
        predictions = np.full(len(y), np.nan)
        for train, test in generate_inner_splits(len(y), groups, seed):
            fit_params = build_fit_params(model, groups=None if groups is None else groups[train])
            try:
                inner_model = clone(model).fit(X.iloc[train], y[train], **fit_params)
                predictions[test] = np.ravel(inner_model.predict(X.iloc[test]))
            except ValueError as error:  # for example, an encoder rejects an unseen category
                message = f"{type(model).__name__} gets no intervals; an inner fit failed: {error}"
                warnings.warn(message, stacklevel=1)
                return None
    return ResidualQuantileModel(X, y, predictions, seed)


def simulate_targets(model: BART, X: pd.DataFrame, y: np.ndarray, max_rows: int) -> Simulation:
    """Draw from the posterior predictive distribution at up to `max_rows` evenly spaced rows."""
    rows = select_evenly_spaced(np.arange(len(y)), max_rows)
    draws = model.predict_draws(X.iloc[rows], kind="predictive").reshape(-1, len(rows))
    return Simulation(y[rows], draws[select_evenly_spaced(np.arange(len(draws)), _REPLICATE_COUNT)])


def compute_predictive_check(simulations: list[Simulation], level: float) -> pd.DataFrame:
    """Tabulate the observed and simulated relative frequency of each bin [`start`, `end`).

    `lower` and `upper` bound the central `level` of the replicates.
    """
    observed = np.concatenate([simulation.observed for simulation in simulations])
    n_replicates = min(len(simulation.replicates) for simulation in simulations)
    replicates = np.hstack([simulation.replicates[:n_replicates] for simulation in simulations])
    replicates = replicates.clip(max=np.finfo(replicates.dtype).max)
    edges = _compute_bin_edges(observed)

    def compute_frequencies(values: np.ndarray) -> np.ndarray:
        bin_indices = edges.searchsorted(values, side="right") - 1
        return np.bincount(bin_indices, minlength=len(edges) - 1) / len(values)

    simulated = np.array([compute_frequencies(replicate) for replicate in replicates])
    table = pd.DataFrame({"start": edges[:-1], "end": edges[1:]})
    table["observed"], table["simulated"] = compute_frequencies(observed), simulated.mean(axis=0)
    table["lower"], table["upper"] = np.quantile(simulated, [(1 - level) / 2, (1 + level) / 2], 0)
    return table[(table["observed"] > 0) | (table["simulated"] > 0)].reset_index(drop=True)


def _compute_bin_edges(observed: np.ndarray) -> np.ndarray:
    """Compute rounded equal-frequency edges, plus edges in the upper tail and at point masses."""
    values, counts = np.unique(observed, return_counts=True)
    point_masses = values[counts >= max(_MIN_POINT_MASS * len(observed), 2)]
    remainder = observed[~np.isin(observed, point_masses)]
    quantiles = []
    if len(remainder):
        n_bins = max(round(_BIN_COUNT * len(remainder) / len(observed)), 3)
        quantiles = [*np.quantile(remainder, np.arange(1, n_bins) / n_bins, method="nearest")]
        quantiles += [*np.quantile(observed, _TAIL_LEVELS, method="nearest")]
    step = 10 ** np.floor(np.log10(np.subtract(*np.quantile(values, [0.75, 0.25])) / 20 or 1))
    # The lowest edge reveals simulated values below the support of the target.
    lowest_edge = 0.0 if 0 <= values[0] < 10 * step else np.floor(values[0] / step) * step
    edges = np.append(np.round(np.array(quantiles) / step) * step, lowest_edge)
    if (values == values.round()).all():
        edges, successors = edges.round(), point_masses + 1
    else:
        successors = np.nextafter(point_masses, np.inf)
    return np.unique([-np.inf, *edges, *point_masses, *successors, np.inf])
