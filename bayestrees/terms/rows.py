"""The arguments `rows` and `context`, through which the steps of a sweep communicate.

Given the sum of the terms, a likelihood samples its parameters and latent variables, and leaves a
normal working response and a precision for each row. Terms see only those.
"""

import math

import numpy as np

from bayestrees.kernels.compiler import Record, inline, to_runtime_int
from bayestrees.kernels.memory import create_record

# The vectors of `rows`, a float32 (vector, padded row) matrix. Padding rows have weight 0.
N_ROW_VECTORS = 11
(
    TARGET,  # from the dataset, as are the next three
    UPPER_BOUND,
    LINK_OFFSET,
    WEIGHT,
    PRECISION_FACTOR,  # the product of the variance terms
    RESPONSE,
    RESIDUAL,  # RESPONSE minus the sum of the terms
    PRECISION,
    SQUARED_RESIDUAL,  # for variance terms: the mean of precision * residual²...
    SQUARED_RESIDUAL_COUNT,  # ...over this many observations
    SCRATCH,
) = map(to_runtime_int, range(N_ROW_VECTORS))

# A block of rows stays in the L1 cache, and its float32 sums stay short.
BLOCK_ROWS = 1024

CONTEXT = np.dtype(
    [
        ("n_rows", np.int64),
        ("sweep", np.int64),  # counted from 1
        ("draw_index", np.int64),  # the next free draw in the terms' buffers
        ("intercept", np.float64),  # prior mean of the sum of the terms
        ("max_latents", np.int64),  # latent variables for one row of large weight
        ("is_adaptive", np.bool_),  # sparse priors and variance terms are sampled
        ("updates_variance", np.bool_),  # the likelihood must fill both SQUARED_RESIDUAL vectors
        # For a likelihood that rescales all terms: their gamma priors on precisions, summed.
        ("scale_dof", np.float64),
        ("scale_rate", np.float64),  # each rate times the current precision
        ("max_scale", np.float64),
        ("scale", np.float64),  # set by the likelihood to the accepted factor
        # For a reversible update: the range of trees to visit, and in which direction.
        ("start_index", np.int64),
        ("stop_index", np.int64),
        ("is_reversed", np.bool_),
    ],
    align=True,
)


def create_context(n_rows: int, **fields: float) -> np.ndarray:
    return create_record(CONTEXT, n_rows=n_rows, stop_index=np.iinfo(np.int64).max, **fields)


@inline
def add_scale_prior(context: Record, dof: float, rate: float, max_scale: float) -> None:
    context.scale_dof += dof
    context.scale_rate += rate
    context.max_scale = min(context.max_scale, max_scale)


@inline
def compute_log_scale_ratio(scale: float, dof: float, rate: float) -> float:
    """The log prior ratio, with the Jacobian, of multiplying values and their sd by `scale`."""
    return rate * (1 - 1 / (scale * scale)) - dof * math.log(scale)
