"""The Gibbs sweep, over a likelihood and any list of terms."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from bayestrees.kernels.compiler import Record, entry_point, inline, row_kernel
from bayestrees.kernels.dispatch import StepKernel, StepTable, run_steps
from bayestrees.kernels.simd import (
    FLOAT_LANES,
    broadcast_scalar,
    load_vector,
    reduce_sum,
    store_vector,
)
from bayestrees.terms.base import Term
from bayestrees.terms.rows import PRECISION, PRECISION_FACTOR, RESIDUAL, RESPONSE, WEIGHT

REFRESH_INTERVAL = 64  # sweeps between recomputations of the residual, which drop its rounding
VARIANCE_INTERVAL = 4  # sweeps between updates of the variance terms


class SweepSteps[T](NamedTuple):
    """The steps of each phase: a `StepTable` in Python, and its addresses in the kernel."""

    apply: T
    update_variance: T
    report_scale_prior: T
    update_likelihood: T
    rescale: T
    update: T
    record: T


def bind_steps(
    likelihood_step: tuple[StepKernel, np.ndarray],
    terms: Sequence[tuple[Term, Any]],
    context: np.ndarray,
) -> SweepSteps[StepTable]:
    """`terms` pairs each term with its workspace."""

    def list_updates(is_variance: bool) -> list[tuple[StepKernel | None, Any]]:
        return [
            (kernel, workspace)
            for term, workspace in sorted(terms, key=lambda pair: not pair[0].updates_first)
            if term.is_variance == is_variance
            for kernel in term.list_update_kernels()
        ]

    # With no prior reported, a likelihood omits its move that rescales all additive terms.
    can_rescale = all(t.is_variance or (t.report_scale_prior and t.rescale_state) for t, _ in terms)
    phases = SweepSteps[Sequence[Any]](
        apply=[(term.apply_state, workspace) for term, workspace in terms],
        update_variance=list_updates(is_variance=True),
        report_scale_prior=[(term.report_scale_prior, work) for term, work in terms if can_rescale],
        update_likelihood=[likelihood_step],
        rescale=[(term.rescale_state, workspace) for term, workspace in terms],
        update=list_updates(is_variance=False),
        record=[(term.record_draw, workspace) for term, workspace in terms],
    )
    return SweepSteps._make(StepTable(steps, context) for steps in phases)


@row_kernel
def _reset_rows(intercept: float, rows: np.ndarray) -> None:
    for i in range(0, rows.shape[1], FLOAT_LANES):
        store_vector(rows, RESIDUAL, i, load_vector(rows, RESPONSE, i) - intercept)
        store_vector(rows, PRECISION_FACTOR, i, broadcast_scalar(1.0))


@inline
def _compute_variance_factor(rows: np.ndarray) -> float:
    weights = variances = broadcast_scalar(0.0)
    for i in range(0, rows.shape[1], FLOAT_LANES):
        weights += load_vector(rows, WEIGHT, i)
        variances += load_vector(rows, WEIGHT, i) / load_vector(rows, PRECISION_FACTOR, i)
    return reduce_sum(variances) / reduce_sum(weights)


@inline
def _run_sweep(
    rng: Generator, steps: SweepSteps, context: Record, rows: np.ndarray, dither: np.ndarray
) -> None:
    if context.sweep % REFRESH_INTERVAL == 0:
        _reset_rows(context.intercept, rows)
        run_steps(rng, steps.apply, context, rows)
    context.sweep += 1
    if (
        len(steps.update_variance)
        and context.is_adaptive
        and context.sweep % VARIANCE_INTERVAL == 0
    ):
        context.updates_variance = True
        run_steps(rng, steps.update_likelihood, context, rows)
        run_steps(rng, steps.update_variance, context, rows)
        context.updates_variance = False
    context.scale_dof, context.scale_rate = 0.0, 0.0
    context.max_scale, context.scale = math.inf, 1.0
    run_steps(rng, steps.report_scale_prior, context, rows)
    run_steps(rng, steps.update_likelihood, context, rows)
    if context.scale != 1:
        run_steps(rng, steps.rescale, context, rows)
    for i in range(0, rows.shape[1], FLOAT_LANES):
        store_vector(
            rows, PRECISION, i, load_vector(rows, PRECISION, i) * load_vector(dither, 0, i)
        )
    run_steps(rng, steps.update, context, rows)


@entry_point
def run_sweeps(
    rng: Generator,
    steps: SweepSteps,
    contexts: np.ndarray,
    rows: np.ndarray,
    dither: np.ndarray,
    is_kept: np.ndarray,
    parameters: np.ndarray,
    parameter_draws: np.ndarray,
) -> None:
    """One sweep for each entry of `is_kept`, recording a draw where it is true.

    A row of `parameter_draws` holds the parameters, then the mean of 1 / PRECISION_FACTOR.
    """
    context = contexts[0]
    context.draw_index = 0
    for sweep in range(len(is_kept)):
        _run_sweep(rng, steps, context, rows, dither)
        if is_kept[sweep]:
            run_steps(rng, steps.record, context, rows)
            for i in range(len(parameters)):
                parameter_draws[context.draw_index, i] = parameters[i]
            parameter_draws[context.draw_index, len(parameters)] = _compute_variance_factor(rows)
            context.draw_index += 1
