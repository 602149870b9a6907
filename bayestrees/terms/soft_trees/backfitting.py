"""Bayesian backfitting of the trees, and updates of the hyperparameters that they share."""

import math

import numpy as np
from numpy.random import Generator

from bayestrees.kernels.compiler import FALSE, ZERO, Pointer, Record, inline, kernel, to_pointer
from bayestrees.kernels.dispatch import StepKernel
from bayestrees.kernels.variates import accept_metropolis, sample_precision
from bayestrees.terms.rows import (
    PRECISION,
    PRECISION_FACTOR,
    RESIDUAL,
    SQUARED_RESIDUAL,
    SQUARED_RESIDUAL_COUNT,
)
from bayestrees.terms.soft_trees.leaves import (
    compute_log_marginal_likelihood,
    compute_ridge,
    sample_gamma_leaves,
    sample_normal_leaves,
    set_effect,
    update_scores,
    whiten_values,
)
from bayestrees.terms.soft_trees.proposals import ColumnUrn, accept_tree, propose_tree, sample_move
from bayestrees.terms.soft_trees.row_passes import (
    RowArrays,
    accumulate_statistics,
    apply_effect,
    assign_vectors,
    compute_row_totals,
)
from bayestrees.terms.soft_trees.state import (
    ONES,
    PERTURB,
    UNIFORM_CONCENTRATION,
    TreeWorkspace,
    fill_node_values,
    get_leaf_mask,
)

# The leaves' sd is truncated at this multiple of its prior scale. Beyond it, a chain can imitate
# sharp features with ever larger smooth trees that cancel, until float32 loses their sum.
MAX_LEAF_SD_RATIO = 20.0


@StepKernel
@kernel
def apply_trees(rng: Generator, work: TreeWorkspace, context: Record, rows: np.ndarray) -> None:
    """Subtract the trees from RESIDUAL, or multiply PRECISION_FACTOR by variance trees."""
    statistics = work.statistics[0]
    vector = PRECISION_FACTOR if statistics.is_variance else RESIDUAL
    response = rows[vector : vector + 1]
    arrays = to_pointer(RowArrays(response, response, work.features, work.node_weights))
    for index in range(len(work.state.trees)):
        tree = work.state.trees[index]
        assign_vectors(tree, ZERO, statistics)
        set_effect(tree, 1.0, statistics)
        apply_effect(tree, FALSE, statistics, arrays)


@StepKernel
@kernel
def backfit_trees(rng: Generator, work: TreeWorkspace, context: Record, rows: np.ndarray) -> None:
    """Update each tree given the others. `is_reversed` mirrors the order of trees and of moves."""
    state, statistics = work.state, work.statistics[0]
    i = SQUARED_RESIDUAL if statistics.is_variance else RESIDUAL
    j = SQUARED_RESIDUAL_COUNT if statistics.is_variance else PRECISION
    response, weights = rows[i : i + 1], rows[j : j + 1]
    arrays = to_pointer(RowArrays(response, weights, work.features, work.node_weights))
    total_weight, squared_weights, statistics.score[ONES] = compute_row_totals(response, weights)
    statistics.gram[ONES, ONES] = total_weight
    statistics.ridge = compute_ridge(total_weight, squared_weights)
    urn = ColumnUrn(state.feature_info, state.columns, state.prior[0])
    start, stop = context.start_index, min(context.stop_index, len(state.trees))
    for index in range(start, stop):
        tree = state.trees[start + stop - 1 - index if context.is_reversed else index]
        _update_tree(rng, urn, tree, work.proposals, statistics, arrays, context.is_reversed)


@inline
def _update_tree(
    rng: Generator,
    urn: ColumnUrn,
    tree: Record,
    proposals: np.ndarray,
    statistics: Record,
    arrays: Pointer[RowArrays],
    is_reversed: bool,
) -> None:
    """Two structural moves, then new leaves."""
    prior, solved = urn.prior, tree
    assign_vectors(tree, ZERO, statistics)
    set_effect(tree, -1.0, statistics)
    log_likelihood, n_prepared = 0.0, ZERO
    for step in range(len(proposals)):
        if step == n_prepared:
            # Streaming saves a pass by speculating that the first proposal is rejected.
            n_prepared = len(proposals) if statistics.is_streaming else step + 1
            for index in range(step, n_prepared):
                proposal = proposals[index]
                proposal.move = PERTURB if index != is_reversed else sample_move(rng, tree)
                proposal.ratio = propose_tree(rng, urn, proposal.move, tree, proposal)
                if proposal.ratio > 0:
                    assign_vectors(proposal, index + 1, statistics)
            accumulate_statistics(tree, proposals, step, n_prepared, statistics, arrays)
        if step == 0:
            update_scores(tree, statistics)
            log_likelihood = compute_log_marginal_likelihood(tree, statistics, prior.leaf_precision)
            if not statistics.is_variance:
                whiten_values(tree, statistics)
        proposal = proposals[step]
        prior.move_counts[proposal.move, 1] += 1
        if proposal.ratio > 0:
            proposed = compute_log_marginal_likelihood(proposal, statistics, prior.leaf_precision)
            if accept_tree(rng, urn, proposed - log_likelihood, tree, proposal):
                prior.move_counts[proposal.move, 0] += 1
                log_likelihood, solved, n_prepared = proposed, proposal, step + 1

    if statistics.is_variance:
        sample_gamma_leaves(rng, tree, statistics, prior.leaf_precision)
    else:
        sample_normal_leaves(rng, tree, solved, statistics)
    set_effect(tree, 1.0, statistics)
    update_scores(tree, statistics)
    apply_effect(tree, not statistics.is_streaming, statistics, arrays)


@StepKernel
@inline
def update_prior(rng: Generator, work: TreeWorkspace, context: Record, rows: np.ndarray) -> None:
    prior = work.state.prior[0]
    if not prior.is_variance:
        _update_leaf_precision(rng, work.state.trees, prior)
    interval = prior.concentration_interval
    if interval and context.is_adaptive and context.sweep % interval == 0:
        _update_concentration(rng, work.state.columns, prior)


@kernel
def _compute_concentration_density(value: float, columns: np.ndarray, n_splits: int) -> float:
    """The log posterior of log(`value`), with value / (value + columns) ~ Beta(1/2, 1)."""
    per_column = value / len(columns)
    density = 0.5 * math.log(per_column) - 1.5 * math.log(1 + per_column)
    density += math.lgamma(value) - math.lgamma(value + n_splits)
    unused = math.lgamma(per_column)
    for index in range(len(columns)):
        if columns[index].n_splits:
            density += math.lgamma(per_column + columns[index].n_splits) - unused
    return density


@kernel
def _update_concentration(rng: Generator, columns: np.ndarray, prior: Record) -> None:
    if prior.concentration == UNIFORM_CONCENTRATION:
        prior.concentration = len(columns)
    proposal = prior.concentration * math.exp(rng.standard_normal())
    log_ratio = _compute_concentration_density(proposal, columns, prior.n_splits)
    log_ratio -= _compute_concentration_density(prior.concentration, columns, prior.n_splits)
    if accept_metropolis(rng, log_ratio):
        prior.concentration = proposal


@inline
def compute_max_scale(leaf_precision: float, prior: Record) -> float:
    """The factor by which the leaves' sd may still rise."""
    return MAX_LEAF_SD_RATIO * math.sqrt(leaf_precision * prior.leaf_prior_variance)


@kernel
def _update_leaf_precision(rng: Generator, trees: np.ndarray, prior: Record) -> None:
    """A collapsed Gibbs step, which also redistributes the intercept among the trees.

    The data identify only the sum of the trees' leaf means. Conditioned on, they would drift for
    thousands of sweeps and slow the precision too, so they are integrated out and then resampled.
    """
    count, squares, intercept, variance = 1, 0.0, 0.0, 0.0
    for index in range(len(trees)):
        tree = trees[index]
        fill_node_values(tree)
        leaves, total = get_leaf_mask(tree), 0.0
        for node in range(2 * tree.size - 1):
            if leaves >> node & 1:
                total += tree.node_values[node]
                squares += tree.node_values[node] * tree.node_values[node]
        tree.leaf_mean = total / tree.size
        count += tree.size - 1
        squares -= total * tree.leaf_mean
        intercept += tree.leaf_mean
        variance += 1 / tree.size
    if prior.leaf_dof:
        squares += intercept * intercept / variance + prior.leaf_dof * prior.leaf_prior_variance
        proposal = sample_precision(rng, prior.leaf_dof + count, squares)
        if compute_max_scale(proposal, prior) > 1:
            prior.leaf_precision = proposal
    for index in range(len(trees)):
        tree = trees[index]
        tree_variance = 1 / tree.size
        fraction = tree_variance / variance if index < len(trees) - 1 else 1.0
        sd = math.sqrt(tree_variance * (1 - fraction) / prior.leaf_precision)
        mean = intercept * fraction + sd * rng.standard_normal()
        tree.splits[0].value += mean - tree.leaf_mean
        intercept -= mean
        variance -= tree_variance
