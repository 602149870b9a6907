"""A posterior as the DataTree that ArviZ reads."""

from typing import TYPE_CHECKING, Any

import numpy as np

from bayestrees.bart.posterior import Posterior
from bayestrees.data.training import TrainingTable
from bayestrees.errors import InputError
from bayestrees.mcmc.diagnostics import MONITORED_ROWS

if TYPE_CHECKING:
    from xarray import DataTree

MAX_LOG_LIKELIHOOD_CELLS = 200_000_000


def to_data_tree(
    posterior: Posterior, table: TrainingTable | None, classes: Any, log_likelihood: bool
) -> DataTree:
    from arviz_base import from_dict

    n_splits = posterior.count_splits().sum(axis=2)
    groups = {"posterior": {"n_splits": n_splits, **posterior.scalar_parameters}}
    coords: dict[str, Any] = {}
    dims = {"prediction": ["row"], "y": ["observation"]}
    if table is not None:
        coords["row"] = np.sort(table.select_spaced_indices(MONITORED_ROWS))
        prediction = posterior.predict_draws(*table.get_inputs(coords["row"]))
        groups["posterior"]["prediction"] = prediction
        if prediction.ndim == 4:
            dims["prediction"].append("class")
            coords["class"] = [str(label) for label in classes]
        if log_likelihood:
            groups |= _build_observation_groups(posterior, table)
    return from_dict(groups, coords=coords, dims=dims, sample_dims=["chain", "draw"])


def _build_observation_groups(posterior: Posterior, table: TrainingTable) -> dict[str, Any]:
    if len(table.target) > (max_rows := MAX_LOG_LIKELIHOOD_CELLS // posterior.n_draws):
        raise InputError(
            f"Expected at most {max_rows:,} rows for the log likelihood of every draw; got "
            f"{len(table.target):,}. Pass a sample as to_arviz(X, y), or `log_likelihood=False`."
        )
    log_likelihood = posterior.compute_log_likelihood(table.encoded, table.target, table.exposure)
    log_likelihood *= table.weights
    # ArviZ treats integers as a discrete outcome, whose checks allow for ties.
    dtype = np.int64 if posterior.family.is_discrete else np.float64
    outcomes = posterior.sample_outcomes(table.encoded, table.exposure).astype(dtype, copy=False)
    return {
        "log_likelihood": {"y": log_likelihood},
        "posterior_predictive": {"y": outcomes},
        "observed_data": {"y": table.target.astype(dtype)},
    }
