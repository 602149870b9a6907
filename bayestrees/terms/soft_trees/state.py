"""The sampler's records, which kernels reach through one pointer each, and tree traversal."""

from typing import NamedTuple

import numpy as np

from bayestrees.kernels.compiler import Record, inline, kernel, to_runtime_int
from bayestrees.terms.soft_trees.draws import SPLIT

# Slot 0 of a tree is its constant, and slot j its j-th split. The prior is truncated at this size.
N_SLOTS = 24
# Node weights are kept in three banks of vectors: the current tree's and two proposals'.
N_BANKS = 3
N_NODE_VECTORS = 2 * N_BANKS * N_SLOTS
ONES = to_runtime_int(0)  # node-weight vector 0 is all ones, and is never stored

MOVES = ("grow", "prune", "change", "swap", "nudge")  # as `Diagnostics.acceptance` names them
GROW, PRUNE, CHANGE, SWAP, PERTURB = range(len(MOVES))

UNIFORM_CONCENTRATION = 1e12  # makes every column equally likely

TREE = np.dtype(
    [
        ("size", np.int64),  # slots in use, which is also the number of leaves
        ("splits", SPLIT, (N_SLOTS,)),
        # The rest is valid only while the tree is being updated.
        ("move", np.int64),  # that made this proposal
        ("ratio", np.float64),  # that move's prior ratio times its Hastings ratio
        ("is_stale", np.uint8, (N_SLOTS,)),  # the slot's weights and statistics are out of date
        ("incoming", np.int32, (N_SLOTS,)),  # the vector of weights that arrive at the split
        ("right", np.int32, (N_SLOTS,)),  # the vector of weights that it sends right
        ("paths", np.int32, (N_SLOTS,)),  # by leaf, a bit mask of the slots whose values sum to it
        ("effect", np.float32, (N_SLOTS,)),  # coefficients of `right` in the change to the rows
        ("node_values", np.float64, (2 * N_SLOTS,)),
        ("solved_score", np.float64, (N_SLOTS,)),  # cholesky^-1 @ score
        ("cholesky", np.float64, (N_SLOTS, N_SLOTS)),  # of the values' posterior precision
        ("leaf_mean", np.float64),
    ],
    align=True,
)

# Sufficient statistics of the tree being updated and of its proposals, by node-weight vector.
STATISTICS = np.dtype(
    [
        ("is_streaming", np.bool_),  # node weights are kept for one block of rows at a time
        ("is_variance", np.bool_),  # the trees multiply the response, not subtract from it
        ("score", np.float64, (N_BANKS * N_SLOTS,)),  # sum of weight * vector * response
        ("gram", np.float64, (N_BANKS * N_SLOTS,) * 2),  # sum of weight * vector * earlier vector
        ("ridge", np.float64),  # normal leaves: see `compute_ridge`
        ("n_whitened", np.int64),
        ("whitened", np.float64, (N_SLOTS,)),  # normal leaves: the old values, whitened
        ("node_counts", np.float64, (2 * N_SLOTS,)),  # gamma leaves: observations in each node
        ("node_squares", np.float64, (2 * N_SLOTS,)),
    ],
    align=True,
)

FEATURE = np.dtype(
    [("column", np.int32), ("n_levels", np.int32), ("has_missing", np.bool_)], align=True
)
COLUMN = np.dtype(
    [("first_feature", np.int32), ("n_features", np.int32), ("n_splits", np.int64)], align=True
)

# What all trees of a term share.
PRIOR = np.dtype(
    [
        ("n_splits", np.int64),
        ("concentration", np.float64),  # of the Dirichlet prior on columns
        ("concentration_interval", np.int64),  # sweeps between its updates; 0 holds it fixed
        ("is_variance", np.bool_),
        ("bandwidth", np.float64),  # prior mean; 0 for hard splits
        ("leaf_precision", np.float64),  # normal leaves' precision, or gamma leaves' shape
        ("leaf_dof", np.float64),  # of the gamma prior on that precision; 0 holds it fixed
        ("leaf_prior_variance", np.float64),  # the scale of that prior
        ("move_counts", np.int64, (len(MOVES), 2)),  # accepted, proposed
    ],
    align=True,
)


class TreeState(NamedTuple):
    trees: np.ndarray  # (tree,) TREE
    feature_info: np.ndarray  # (feature,) FEATURE
    columns: np.ndarray  # (column with features,) COLUMN
    prior: np.ndarray  # (1,) PRIOR


class TreeWorkspace(NamedTuple):
    state: TreeState
    features: np.ndarray  # (feature, row)
    node_weights: np.ndarray  # (N_NODE_VECTORS, row), or BLOCK_ROWS rows when streaming
    proposals: np.ndarray  # (N_BANKS - 1,) TREE
    statistics: np.ndarray  # (1,) STATISTICS
    # The buffer of draws. Those of draw d are splits[split_starts[d] : split_starts[d + 1]].
    splits: np.ndarray
    split_starts: np.ndarray
    offsets: np.ndarray


@inline
def get_parent_slot(node: int) -> int:
    """The split that made the node; 0 for the root."""
    return (node + 1) >> 1


@inline
def is_left_child(node: int) -> bool:
    return node & 1 == 1


@inline
def get_depth(tree: Record, node: int) -> int:
    depth = 0
    while node:
        node = tree.splits[get_parent_slot(node)].node
        depth += 1
    return depth


@inline
def get_leaf_mask(tree: Record) -> int:
    """Bit n is set if node n is a leaf."""
    mask = (1 << (2 * tree.size - 1)) - 1
    for slot in range(1, tree.size):
        mask ^= 1 << tree.splits[slot].node
    return mask


@inline
def get_prunable_mask(tree: Record) -> int:
    """Bit j is set if both children of split j are leaves."""
    mask = (1 << tree.size) - 2
    for slot in range(1, tree.size):
        mask &= ~(1 << get_parent_slot(tree.splits[slot].node))
    return mask


@inline
def count_bits(mask: int) -> int:
    count = 0
    while mask:
        mask &= mask - 1
        count += 1
    return count


@inline
def find_nth_bit(mask: int, n: int) -> int:
    for _ in range(n):
        mask &= mask - 1
    return count_bits((mask & -mask) - 1)


@kernel
def copy_tree(source: Record, target: Record, pruned_slot: int) -> None:
    """Copy a tree and its vector indices, omitting `pruned_slot` if the tree has it."""
    target.size = source.size - (pruned_slot < source.size)
    for slot in range(target.size):
        source_slot = slot + (slot >= pruned_slot)
        target.splits[slot] = source.splits[source_slot]
        if source.splits[source_slot].node > 2 * pruned_slot:
            target.splits[slot].node -= 2
        target.is_stale[slot] = False
        target.incoming[slot] = source.incoming[source_slot]
        target.right[slot] = source.right[source_slot]


@kernel
def fill_node_values(tree: Record) -> None:
    values = tree.node_values
    values[0] = tree.splits[0].value
    for slot in range(1, tree.size):
        split = tree.splits[slot]
        values[2 * slot - 1] = values[split.node]
        values[2 * slot] = values[split.node] + split.value


@kernel
def set_effect_from_leaves(tree: Record) -> None:
    """Set `effect` from the leaves' entries of `node_values`."""
    values = tree.node_values
    for slot in range(tree.size - 1, 0, -1):
        values[tree.splits[slot].node] = values[2 * slot - 1]
        tree.effect[slot] = values[2 * slot] - values[2 * slot - 1]
    tree.effect[0] = values[0]
