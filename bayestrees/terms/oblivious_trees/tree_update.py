"""The Gibbs update of one oblivious tree, in one pass over the rows.

The tree's rules are pooled with a few candidates from the prior, and the rows are summed by the
cells of the whole pool. For each candidate in turn, one rule of the tree or the candidate is
dropped, with probability proportional to the marginal likelihood of the rest. The urn is
exchangeable and levels commute, so all choices have equal prior probability.

A table's index has one bit for each rule. A table of sums holds precision * residual for every
cell, and then precision for every cell.
"""

import math

import numpy as np
from numpy.random import Generator

from bayestrees.kernels import simd
from bayestrees.kernels.compiler import ZERO, Pointer, Record, inline, row_kernel, to_pointer
from bayestrees.kernels.simd import (
    FLOAT_LANES,
    Float32x16,
    broadcast_scalar,
    load_vector,
    reduce_sum,
    select_greater,
    store_vector,
)
from bayestrees.kernels.variates import accept_metropolis, sample_index
from bayestrees.terms.oblivious_trees.draws import find_cells
from bayestrees.terms.oblivious_trees.state import (
    CHANGES,
    HISTOGRAM,
    SUMS,
    TEMPORARY,
    ObliviousWorkspace,
    sample_candidate_rules,
)
from bayestrees.terms.rows import PRECISION, RESIDUAL
from bayestrees.terms.soft_trees.state import find_nth_bit

_BLOCK_ROWS = 2048  # rows whose cells stay in the L1 cache
_NEGLIGIBLE_LOG_RATIO = 20.0
_SCALE_CORRELATION = 0.8  # of a tree's log scale with its proposal


@inline
def _load_merged(tables: np.ndarray, table: int, stride: int, i: int) -> Float32x16:
    """Entries from `i` of the table summed over the bit whose value is `stride`; 0 for none."""
    if not stride:
        return load_vector(tables, table, i)
    if stride >= FLOAT_LANES:
        low = i + (i & -stride)
        return load_vector(tables, table, low) + load_vector(tables, table, low + stride)
    a, b = load_vector(tables, table, 2 * i), load_vector(tables, table, 2 * i + FLOAT_LANES)
    if stride <= 2:
        a, b = simd.unzip_1(a, b) if stride == 1 else simd.unzip_2(a, b)
    else:
        a, b = simd.unzip_4(a, b) if stride == 4 else simd.unzip_8(a, b)
    return a + b


@row_kernel
def _sum_over_bit(tables: np.ndarray, source: int, n_bits: int, bit: int, target: int) -> None:
    """Merge the cells that differ only in `bit`. The higher bits move down by one."""
    for i in range(0, 1 << n_bits, FLOAT_LANES):
        store_vector(tables, target, i, _load_merged(tables, source, 1 << bit, i))


@row_kernel
def _insert_bit(tables: np.ndarray, table: int, n_bits: int, bit: int) -> None:
    """Give a table of values one more bit, on which they do not depend."""
    stride = 1 << bit
    for i in range((1 << n_bits) - FLOAT_LANES, -1, -FLOAT_LANES):
        a = b = load_vector(tables, table, i)
        if stride <= 2:
            a, b = simd.zip_1(a, a) if stride == 1 else simd.zip_2(a, a)
        elif stride <= 8:
            a, b = simd.zip_4(a, a) if stride == 4 else simd.zip_8(a, a)
        low = i + (i & -stride)
        store_vector(tables, table, low, a)
        store_vector(tables, table, low + max(stride, FLOAT_LANES), b)


@row_kernel
def _compute_log_marginal_likelihood(
    tables: np.ndarray, table: int, depth: int, stride: int, variance: float
) -> float:
    """Relative to leaves at 0, and without the rule that `stride` stands for."""
    # One logarithm serves for all cells: that of a product whose exponent is kept separately.
    explained = exponents = broadcast_scalar(0.0)
    product, n_cells = broadcast_scalar(1.0), 1 << depth
    for i in range(0, n_cells, FLOAT_LANES):
        score = _load_merged(tables, table, stride, i)
        inflation = 1.0 + _load_merged(tables, table, stride, n_cells + i) * variance
        explained += score / inflation * (score * variance)
        mantissa, exponent = simd.split_exponent(inflation)
        product *= mantissa
        exponents += exponent
    return reduce_sum(explained - simd.compute_log(product) - exponents * math.log(2)) / 2


@row_kernel
def _build_histogram(
    pointer: Pointer[ObliviousWorkspace], tree: int, pending: int, rows: np.ndarray
) -> None:
    """Apply the previous tree's changes to the residual, and sum it by the cells of the pool."""
    work = pointer[0]
    tables, changes, mask = work.tables, work.tables[CHANGES], np.uint64(pending)
    cells, previous_cells = work.cells[tree & 1], work.cells[~tree & 1]
    residual, precision, n_rows = rows[RESIDUAL], rows[PRECISION], work.state.prior[0].n_rows
    for start in range(0, n_rows, _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, n_rows)
        find_cells(work.pool, work.space.bins, start, stop, work.cells, tree & 1)
        for i in range(np.uint64(start), np.uint64(stop)):
            value, weight = residual[i] - changes[np.uint16(previous_cells[i]) & mask], precision[i]
            residual[i] = value
            simd.add_pair(tables, np.uint16(cells[i]), value * weight, weight)


@inline
def _compute_partial_sums(work: ObliviousWorkspace, tree: int) -> None:
    """Move HISTOGRAM to SUMS, as sums of the partial residual that omits this tree."""
    tables, size, mask = work.tables, 1 << len(work.pool), (1 << work.state.prior[0].depth) - 1
    for i in range(0, size, FLOAT_LANES):
        low, high = 2 * i, 2 * i + FLOAT_LANES
        pairs = load_vector(tables, HISTOGRAM, low), load_vector(tables, HISTOGRAM, high)
        score, weight = simd.unzip_1(pairs[0], pairs[1])
        leaf = load_vector(work.state.leaves, tree, i & mask)
        store_vector(tables, SUMS, i, score + weight * leaf)
        store_vector(tables, SUMS, size + i, weight)
        store_vector(tables, HISTOGRAM, low, broadcast_scalar(0.0))
        store_vector(tables, HISTOGRAM, high, broadcast_scalar(0.0))


@inline
def _sample_dropped_rule(
    rng: Generator, work: ObliviousWorkspace, n_bits: int, variance: float, log_likelihood: float
) -> tuple[int, float]:
    """Among the levels and the first candidate. Also returns the others' log likelihood."""
    tables, depth, table = work.tables, work.state.prior[0].depth, SUMS
    for bits in range(n_bits, depth + 1, -1):
        _sum_over_bit(tables, table, bits, bits - 1, TEMPORARY)
        table = TEMPORARY
    if n_bits == len(work.pool):
        log_likelihood = _compute_log_marginal_likelihood(
            tables, table, depth, 1 << depth, variance
        )
    # Reservoir sampling, with weights relative to the best so far.
    dropped_index, best, total_weight = depth, log_likelihood, 1.0
    for level in range(depth):
        alternative = _compute_log_marginal_likelihood(tables, table, depth, 1 << level, variance)
        if alternative > best - _NEGLIGIBLE_LOG_RATIO:
            weight = math.exp(-abs(alternative - best))
            if alternative > best:
                best, total_weight, weight = alternative, total_weight * weight, 1.0
            total_weight += weight
            if rng.random() * total_weight < weight:
                dropped_index, log_likelihood = level, alternative
    return dropped_index, log_likelihood


@inline
def _get_leaf_variance(prior: Record, scale: float) -> float:
    return prior.variance * scale / prior.n_trees


@inline
def _update_tree_scale(
    rng: Generator, work: ObliviousWorkspace, tree: int, log_likelihood: float
) -> None:
    """The Crank-Nicolson proposal preserves the prior, so only the likelihood is in the ratio."""
    prior, scales = work.state.prior[0], work.state.scales
    step = math.sqrt(1 - _SCALE_CORRELATION**2) * prior.log_scale_sd * rng.standard_normal()
    proposal = math.exp(_SCALE_CORRELATION * math.log(scales[tree]) + step)
    variance = _get_leaf_variance(prior, proposal)
    proposed = _compute_log_marginal_likelihood(work.tables, SUMS, prior.depth, ZERO, variance)
    if accept_metropolis(rng, proposed - log_likelihood):
        scales[tree] = proposal


@inline
def _sample_leaves(seed: int, work: ObliviousWorkspace, tree: int) -> None:
    """The old leaves are copied to TEMPORARY, and the new ones to CHANGES."""
    prior, leaves, tables = work.state.prior[0], work.state.leaves, work.tables
    variance, size = _get_leaf_variance(prior, work.state.scales[tree]), 1 << prior.depth
    count = squares = signal = expected_signal = broadcast_scalar(0.0)
    for i in range(0, size, FLOAT_LANES):
        weight = load_vector(tables, SUMS, size + i)
        posterior_variance = variance / (1.0 + weight * variance)
        mean = load_vector(tables, SUMS, i) * posterior_variance
        leaf = mean + simd.compute_sqrt(posterior_variance) * simd.sample_normals(seed, i)
        store_vector(tables, TEMPORARY, i, load_vector(leaves, tree, i))
        store_vector(tables, CHANGES, i, leaf)
        store_vector(leaves, tree, i, leaf)
        count += select_greater(weight, 0.0, 1.0, 0.0)
        squares += select_greater(weight, 0.0, leaf * leaf, 0.0)
        signal += mean * mean
        expected_signal += weight * posterior_variance
    prior.n_occupied += reduce_sum(count)
    prior.leaf_squares += reduce_sum(squares) / variance
    prior.signal += reduce_sum(signal) / variance
    prior.expected_signal += reduce_sum(expected_signal)


@row_kernel
def _tabulate_changes(tables: np.ndarray, depth: int, kept_mask: int) -> int:
    """New leaf minus old, by cell of the pool. Returns a mask of the bits that it depends on."""
    bit, n_bits = ZERO, depth
    while kept_mask >> bit:
        if not kept_mask >> bit & 1:
            _insert_bit(tables, CHANGES, n_bits, bit)
            n_bits += 1
        bit += 1
    for i in range(0, 1 << n_bits, FLOAT_LANES):
        old_leaf = load_vector(tables, TEMPORARY, i & (1 << depth) - 1)
        store_vector(tables, CHANGES, i, load_vector(tables, CHANGES, i) - old_leaf)
    return (1 << n_bits) - 1


@inline
def update_tree(
    rng: Generator, work: ObliviousWorkspace, tree: int, pending: int, rows: np.ndarray
) -> int:
    """The residual lags one tree behind: `pending` is the result for the previous tree."""
    prior, pool, rules = work.state.prior[0], work.pool, work.state.rules[tree]
    for level in range(prior.depth):
        pool[level] = rules[level]
    sample_candidate_rules(rng, work)
    _build_histogram(to_pointer(work), tree, pending, rows)
    _compute_partial_sums(work, tree)
    variance = _get_leaf_variance(prior, work.state.scales[tree])
    kept_mask, log_likelihood = (1 << len(pool)) - 1, 0.0
    for n_bits in range(len(pool), prior.depth, -1):
        dropped, log_likelihood = _sample_dropped_rule(rng, work, n_bits, variance, log_likelihood)
        _sum_over_bit(work.tables, SUMS, n_bits, dropped, SUMS)
        kept_mask ^= 1 << find_nth_bit(kept_mask, dropped)
    for level in range(prior.depth):
        rules[level] = pool[find_nth_bit(kept_mask, level)]
    _update_tree_scale(rng, work, tree, log_likelihood)
    _sample_leaves(sample_index(rng, 1 << 53), work, tree)
    return _tabulate_changes(work.tables, prior.depth, kept_mask)
