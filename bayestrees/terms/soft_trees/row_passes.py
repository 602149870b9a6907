"""The passes over the rows, where the sampler spends its time."""

from typing import NamedTuple

import numpy as np

from bayestrees.kernels.compiler import FALSE, TRUE, Pointer, Record, inline, kernel, row_kernel
from bayestrees.kernels.simd import (
    FLOAT_LANES,
    Float32x16,
    broadcast_scalar,
    load_vector,
    reduce_sum,
    store_vector,
)
from bayestrees.terms.rows import BLOCK_ROWS
from bayestrees.terms.soft_trees.draws import (
    HARD,
    SOFT,
    SUBSET,
    compute_right_weight,
    get_split_kind,
)
from bayestrees.terms.soft_trees.state import (
    N_BANKS,
    N_SLOTS,
    ONES,
    get_parent_slot,
    is_left_child,
)

# A block's start and stop rows, and the shift from a row's index to that of its node weights.
type _Block = tuple[int, int, int]


class RowArrays(NamedTuple):
    response: np.ndarray  # (1, row), which trees change in place
    weights: np.ndarray  # (1, row)
    features: np.ndarray
    node_weights: np.ndarray


@inline
def _load_node_weights(node_weights: np.ndarray, vector: int, i: int) -> Float32x16:
    return broadcast_scalar(1.0) if vector == ONES else load_vector(node_weights, vector, i)


@inline
def _get_block(start: int, n_rows: int, is_streaming: bool) -> _Block:
    return start, min(start + BLOCK_ROWS, n_rows), start if is_streaming else 0


@row_kernel
def compute_row_totals(response: np.ndarray, weights: np.ndarray) -> tuple[float, float, float]:
    """The sums of the weights, of their squares, and of the weighted response."""
    total_weight = total_square = total_score = 0.0
    for start in range(0, weights.shape[1], BLOCK_ROWS):
        mass = square = score = broadcast_scalar(0.0)
        for i in range(start, min(start + BLOCK_ROWS, weights.shape[1]), FLOAT_LANES):
            weight = load_vector(weights, 0, i)
            mass += weight
            square += weight * weight
            score += weight * load_vector(response, 0, i)
        total_weight += reduce_sum(mass)
        total_square += reduce_sum(square)
        total_score += reduce_sum(score)
    return total_weight, total_square, total_score


@kernel
def assign_vectors(tree: Record, bank: int, statistics: Record) -> None:
    """Give each stale split and its descendants vectors from `bank`, and zero their statistics.

    Bank 0 is for a tree at the start of its update, when all its splits are stale.
    """
    for slot in range(1, tree.size):
        node = tree.splits[slot].node
        parent = get_parent_slot(node)
        if bank == 0 or tree.is_stale[slot] or tree.is_stale[parent]:
            vector = N_BANKS * slot + bank
            tree.is_stale[slot], tree.right[slot], statistics.score[vector] = True, vector, 0.0
            left_vector = N_BANKS * N_SLOTS + vector
            tree.incoming[slot] = left_vector if is_left_child(node) else tree.right[parent]
        for other in range(slot + 1):
            if tree.is_stale[slot] or tree.is_stale[other]:
                statistics.gram[tree.right[slot], tree.right[other]] = 0.0


@inline
def _route_split(
    kind: int, tree: Record, slot: int, arrays: RowArrays, block: _Block
) -> tuple[Float32x16, Float32x16, Float32x16]:
    """Route a block through one split, accumulating the sums that involve no other split."""
    start, stop, shift = block
    response, weights, features, node_weights = arrays
    split, incoming, target = tree.splits[slot], tree.incoming[slot], tree.right[slot]
    feature, cut, slope, mask = split.feature, split.cut, split.slope, split.mask
    mass = square = score = broadcast_scalar(0.0)
    for i in range(start, stop, FLOAT_LANES):
        right = compute_right_weight(kind, load_vector(features, feature, i), cut, slope, mask)
        if incoming != ONES:
            right *= load_vector(node_weights, incoming, i - shift)
        store_vector(node_weights, target, i - shift, right)
        weighted = right * load_vector(weights, 0, i)
        mass += weighted
        square += weighted * right
        score += weighted * load_vector(response, 0, i)
    return mass, square, score


@row_kernel
def _route_block(
    tree: Record, accumulates: bool, statistics: Record, pointer: Pointer[RowArrays], block: _Block
) -> None:
    """Compute a block's weights at every split; or at stale ones, adding to their statistics."""
    (start, stop, shift), arrays, node_weights = block, pointer[0], pointer[0].node_weights
    for slot in range(1, tree.size):
        split, vector = tree.splits[slot], tree.right[slot]
        if tree.is_stale[slot] or not accumulates:
            if is_left_child(split.node):
                parent = get_parent_slot(split.node)
                left, total, right = tree.incoming[slot], tree.incoming[parent], tree.right[parent]
                for i in range(start - shift, stop - shift, FLOAT_LANES):
                    weight = _load_node_weights(node_weights, total, i)
                    store_vector(
                        node_weights, left, i, weight - load_vector(node_weights, right, i)
                    )
            # With a constant kind, each call compiles to its own loop with no branch inside.
            kind = get_split_kind(split.slope, split.mask)
            if kind == SOFT:
                mass, square, score = _route_split(SOFT, tree, slot, arrays, block)
            elif kind == HARD:
                mass, square, score = _route_split(HARD, tree, slot, arrays, block)
            else:
                mass, square, score = _route_split(SUBSET, tree, slot, arrays, block)
            if accumulates:
                statistics.gram[vector, ONES] += reduce_sum(mass)
                statistics.gram[vector, vector] += reduce_sum(square)
                statistics.score[vector] += reduce_sum(score)
        for other in range(1, slot if accumulates else 0):
            if tree.is_stale[slot] or tree.is_stale[other]:
                other_vector, product = tree.right[other], broadcast_scalar(0.0)
                for i in range(start, stop, FLOAT_LANES):
                    weighted = load_vector(arrays.weights, 0, i)
                    weighted *= load_vector(node_weights, vector, i - shift)
                    product += weighted * load_vector(node_weights, other_vector, i - shift)
                statistics.gram[vector, other_vector] += reduce_sum(product)


@row_kernel
def _apply_to_block(
    tree: Record, statistics: Record, arrays: Pointer[RowArrays], block: _Block
) -> None:
    """Multiply the response by the effect, or else add the effect, two splits in each pass."""
    (start, stop, shift), constant = block, tree.effect[0]
    response, node_weights = arrays[0].response, arrays[0].node_weights
    if statistics.is_variance:
        for i in range(start, stop, FLOAT_LANES):
            factor = broadcast_scalar(constant)
            for slot in range(1, tree.size):
                factor += tree.effect[slot] * load_vector(node_weights, tree.right[slot], i - shift)
            store_vector(response, 0, i, load_vector(response, 0, i) * factor)
        return
    for slot in range(1, max(tree.size, 2), 2):
        n_splits = min(tree.size - slot, 2)
        last_slot = slot + n_splits - 1
        first, first_value = tree.right[slot], tree.effect[slot]
        second, second_value = tree.right[last_slot], tree.effect[last_slot]
        for i in range(start, stop, FLOAT_LANES):
            values = load_vector(response, 0, i) + constant
            if n_splits > 0:
                values += first_value * load_vector(node_weights, first, i - shift)
            if n_splits > 1:
                values += second_value * load_vector(node_weights, second, i - shift)
            store_vector(response, 0, i, values)
        constant = np.float32(0)


@inline
def accumulate_statistics(
    tree: Record,
    proposals: np.ndarray,
    first: int,
    stop: int,
    statistics: Record,
    arrays: Pointer[RowArrays],
) -> None:
    """One pass for proposals[first:stop]. The first pass also covers `tree`, and its effect."""
    n_rows = arrays[0].response.shape[1]
    for start in range(0, n_rows, BLOCK_ROWS):
        block = _get_block(start, n_rows, statistics.is_streaming)
        if first == 0 or statistics.is_streaming:
            _route_block(tree, first == 0, statistics, arrays, block)
        if first == 0:
            _apply_to_block(tree, statistics, arrays, block)
        for index in range(first, stop):
            if proposals[index].ratio > 0:
                _route_block(proposals[index], TRUE, statistics, arrays, block)


@inline
def apply_effect(
    tree: Record, is_routed: bool, statistics: Record, arrays: Pointer[RowArrays]
) -> None:
    """`is_routed` says that `node_weights` still holds the tree's weights for every row."""
    n_rows = arrays[0].response.shape[1]
    for start in range(0, n_rows, BLOCK_ROWS):
        block = _get_block(start, n_rows, not is_routed)
        if not is_routed:
            _route_block(tree, FALSE, statistics, arrays, block)
        _apply_to_block(tree, statistics, arrays, block)
