"""Conjugate leaves, which are integrated out for a tree's moves and then sampled.

Trees in the sum have normal leaves. Variance trees have gamma leaves with mean 1, stored as
logarithms. A tree's `effect` is what applies it to the rows (`power` 1) or removes it (-1).
"""

import math

from numpy.random import Generator

from bayestrees.kernels.compiler import Record, inline, kernel
from bayestrees.terms.soft_trees.state import (
    ONES,
    fill_node_values,
    get_leaf_mask,
    get_parent_slot,
    is_left_child,
    set_effect_from_leaves,
)

OVERRELAXATION = 0.95  # minus the correlation of successive values; 0 is a plain Gibbs draw
# A larger whitened value means that the chain is far from equilibrium. Carried to a new leaf with
# few rows it would inflate the leaf variance, in a positive feedback loop.
MAX_WHITENED_VALUE = 5.0
# Only very many rows can take a gamma leaf's logarithm this far, where the prior has almost no
# mass. Further apart, two leaves could not be stored as one value and a float32 difference.
MAX_LOG_LEAF = 3.0


@inline
def compute_ridge(total_weight: float, squared_weights: float) -> float:
    """The fraction added to a split's precision, for each leaf of its tree.

    It outweighs the rounding error of float32 sums, which on noise-free data would otherwise
    determine the values. That error averages out only over the rows that have weight. The constant
    gets no ridge: its prior alone also moves it, and overrelaxation would amplify the mismatch.
    """
    return min(max(2e-5 * math.sqrt(squared_weights) / total_weight, 5e-7), 2e-5)


@inline
def _update_normal_scores(tree: Record, statistics: Record) -> None:
    for slot in range(tree.size):
        vector = tree.right[slot]
        for other in range(slot):
            product = statistics.gram[vector, tree.right[other]]
            statistics.score[vector] += product * tree.effect[other]
            statistics.score[tree.right[other]] += product * tree.effect[slot]
        statistics.score[vector] += statistics.gram[vector, vector] * tree.effect[slot]


@inline
def _fill_paths(tree: Record) -> None:
    """Bit j of `paths[slot]` is set if value j is part of the leftmost leaf right of that split."""
    tree.paths[0] = 1
    for slot in range(1, tree.size):
        node = tree.splits[slot].node
        parent = get_parent_slot(node)
        tree.paths[slot] = tree.paths[parent] ^ (is_left_child(node) << parent) | 1 << slot


@inline
def _integrate_normal_leaves(tree: Record, statistics: Record, leaf_precision: float) -> float:
    """Also fills `cholesky`, with its diagonal inverted, and `solved_score`."""
    _fill_paths(tree)
    cholesky, explained, determinant_ratio = tree.cholesky, 0.0, 1.0
    for slot in range(tree.size):
        # The prior precision of two values is proportional to the leaves that both are part of.
        vector, path, prior_precision = tree.right[slot], tree.paths[slot], 0.0
        for leaf in range(slot, tree.size):
            prior_precision += leaf_precision * (tree.paths[leaf] >> slot & 1)
        pivot = statistics.gram[vector, vector] + prior_precision
        solved = statistics.score[vector]
        ridge = statistics.ridge * tree.size * pivot if slot else 0.0
        for other in range(slot):
            entry = statistics.gram[vector, tree.right[other]]
            entry += prior_precision * (path >> other & 1)
            for k in range(other):
                entry -= cholesky[slot, k] * cholesky[other, k]
            entry *= cholesky[other, other]
            cholesky[slot, other] = entry
            pivot -= entry * entry
            solved -= entry * tree.solved_score[other]
        pivot = max(pivot, 0.0) + ridge
        inverse = 1 / pivot
        cholesky[slot, slot] = math.sqrt(pivot) * inverse
        tree.solved_score[slot] = solved * cholesky[slot, slot]
        explained += solved * solved * inverse
        determinant_ratio *= leaf_precision * inverse
    return 0.5 * (explained + math.log(determinant_ratio))


@inline
def _count_ordered_slots(tree: Record) -> int:
    """The slots whose order the tree's shape determines; the rest depend on its history."""
    return tree.size if tree.size <= 3 else 2


@inline
def whiten_values(tree: Record, statistics: Record) -> None:
    """Express normal leaves' values as standard normals under their conditional posterior."""
    statistics.n_whitened = _count_ordered_slots(tree)
    for slot in range(statistics.n_whitened):
        whitened = tree.splits[slot].value / tree.cholesky[slot, slot] - tree.solved_score[slot]
        for later in range(slot + 1, tree.size):
            whitened += tree.cholesky[later, slot] * tree.splits[later].value
        statistics.whitened[slot] = whitened


@inline
def sample_normal_leaves(rng: Generator, tree: Record, solved: Record, statistics: Record) -> None:
    """Overrelaxation (Adler, 1981), with the Cholesky factor that `solved` holds.

    The whitened values are standard normal under any structure, so they survive its moves.
    """
    noise_sd = math.sqrt(1 - OVERRELAXATION * OVERRELAXATION)
    n_whitened = min(statistics.n_whitened, _count_ordered_slots(tree))
    for slot in range(tree.size - 1, -1, -1):
        value = rng.standard_normal()
        if slot < n_whitened and abs(statistics.whitened[slot]) < MAX_WHITENED_VALUE:
            value = noise_sd * value - OVERRELAXATION * statistics.whitened[slot]
        value += solved.solved_score[slot]
        for later in range(slot + 1, tree.size):
            value -= solved.cholesky[later, slot] * tree.splits[later].value
        tree.splits[slot].value = value * solved.cholesky[slot, slot]


@kernel
def _set_gamma_effect(tree: Record, power: float) -> None:
    fill_node_values(tree)
    for node in range(2 * tree.size - 1):
        tree.node_values[node] = math.exp(power * tree.node_values[node])
    set_effect_from_leaves(tree)


@kernel
def _fill_node_sums(tree: Record, statistics: Record) -> None:
    counts, squares = statistics.node_counts, statistics.node_squares
    counts[0], squares[0] = statistics.gram[ONES, ONES], statistics.score[ONES]
    for slot in range(1, tree.size):
        node, right = tree.splits[slot].node, tree.right[slot]
        counts[2 * slot], squares[2 * slot] = statistics.gram[right, ONES], statistics.score[right]
        counts[2 * slot - 1] = max(counts[node] - counts[2 * slot], 0.0)
        squares[2 * slot - 1] = max(squares[node] - squares[2 * slot], 0.0)


@inline
def _update_gamma_scores(tree: Record, statistics: Record) -> None:
    """The effect's leaves are still in `node_values`."""
    _fill_node_sums(tree, statistics)
    squares = statistics.node_squares
    for node in range(2 * tree.size - 1):
        squares[node] *= tree.node_values[node]
    for slot in range(tree.size - 1, 0, -1):
        squares[tree.splits[slot].node] = squares[2 * slot - 1] + squares[2 * slot]
        statistics.score[tree.right[slot]] = squares[2 * slot]
    statistics.score[ONES] = squares[0]


@inline
def _integrate_gamma_leaves(tree: Record, statistics: Record, shape: float) -> float:
    _fill_node_sums(tree, statistics)
    leaves = get_leaf_mask(tree)
    log_likelihood = tree.size * (shape * math.log(shape) - math.lgamma(shape))
    for node in range(2 * tree.size - 1):
        if leaves >> node & 1:
            posterior_shape = shape + statistics.node_counts[node] / 2
            rate = shape + statistics.node_squares[node] / 2
            log_likelihood += math.lgamma(posterior_shape) - posterior_shape * math.log(rate)
    return log_likelihood


@inline
def sample_gamma_leaves(rng: Generator, tree: Record, statistics: Record, shape: float) -> None:
    _fill_node_sums(tree, statistics)
    leaves = get_leaf_mask(tree)
    for node in range(2 * tree.size - 1):
        if leaves >> node & 1:
            gamma = rng.standard_gamma(shape + statistics.node_counts[node] / 2)
            rate = shape + statistics.node_squares[node] / 2
            tree.node_values[node] = min(max(math.log(gamma / rate), -MAX_LOG_LEAF), MAX_LOG_LEAF)
    set_effect_from_leaves(tree)
    for slot in range(tree.size):
        tree.splits[slot].value = tree.effect[slot]


@inline
def set_effect(tree: Record, power: float, statistics: Record) -> None:
    if statistics.is_variance:
        _set_gamma_effect(tree, power)
    else:
        for slot in range(tree.size):
            tree.effect[slot] = -power * tree.splits[slot].value


@kernel
def update_scores(tree: Record, statistics: Record) -> None:
    """Change the scores as the effect changes the rows, without a pass over them."""
    if statistics.is_variance:
        _update_gamma_scores(tree, statistics)
    else:
        _update_normal_scores(tree, statistics)


@kernel
def compute_log_marginal_likelihood(tree: Record, statistics: Record, precision: float) -> float:
    """With the leaves integrated out, up to a constant."""
    if statistics.is_variance:
        return _integrate_gamma_leaves(tree, statistics, precision)
    return _integrate_normal_leaves(tree, statistics, precision)
