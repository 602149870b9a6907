"""Compiled tree traversals for a row that takes some of its features from a donor row.

A permuted feature matters only at splits on the row's path where the donor takes the other branch.
Following just those splits costs a few steps per row, regardless of the number of columns.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from bayestrees.kernels.compiler import entry_point, inline


class NodeArrays(NamedTuple):
    """One scikit-learn tree, as arrays indexed by node."""

    left: np.ndarray  # negative at a leaf
    right: np.ndarray
    feature: np.ndarray  # matrix column
    threshold: np.ndarray
    missing_left: np.ndarray
    group: np.ndarray  # features of one group are permuted jointly
    outputs: np.ndarray  # (node, output)

    @classmethod
    def from_tree(cls, tree: Any, feature_groups: np.ndarray, outputs: np.ndarray) -> Self:
        nodes = tree.tree_
        splits = nodes.children_left, nodes.children_right, nodes.feature, nodes.threshold
        groups = feature_groups[np.maximum(nodes.feature, 0)]
        return cls(*map(np.array, (*splits, nodes.missing_go_to_left, groups, outputs)))


def allocate_scratch(tree: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Allocate `stack`, `fixed` and `permuted` for `add_joint_terms`."""
    depth = tree.get_depth() + 1
    return np.zeros((depth, 4), np.int64), np.zeros(depth, np.int64), np.zeros(3, np.int64)


@inline
def _find_child(nodes: NodeArrays, node: int, matrix: np.ndarray, row: int) -> int:
    value = matrix[row, nodes.feature[node]]
    if value <= nodes.threshold[node] or (np.isnan(value) and nodes.missing_left[node]):
        return nodes.left[node]
    return nodes.right[node]


@entry_point
def add_output_changes(
    nodes: NodeArrays,
    matrix: np.ndarray,
    rows: np.ndarray,
    donors: np.ndarray,
    last_visit: np.ndarray,
    changes: np.ndarray,
) -> None:
    """Add to `changes` (repeat, row, group, output) the change in the tree's output when one group
    comes from `donors` (repeat, row). `last_visit` is scratch space: a zero for each group."""
    visit, outputs = 0, nodes.outputs
    for row in rows:
        row_leaf = 0
        while nodes.left[row_leaf] >= 0:
            row_leaf = _find_child(nodes, row_leaf, matrix, row)
        for repeat in range(len(donors)):
            donor, node = donors[repeat, row], 0
            visit += 1
            while node != row_leaf:
                group, row_child = nodes.group[node], _find_child(nodes, node, matrix, row)
                leaf = _find_child(nodes, node, matrix, donor)
                # Only a group's first divergence counts: the permuted row then leaves this path.
                if leaf != row_child and last_visit[group] != visit:
                    last_visit[group] = visit
                    while nodes.left[leaf] >= 0:
                        source = donor if nodes.group[leaf] == group else row
                        leaf = _find_child(nodes, leaf, matrix, source)
                    for k in range(outputs.shape[1]):
                        changes[repeat, row, group, k] += outputs[leaf, k] - outputs[row_leaf, k]
                node = row_child


@inline
def _add_term(terms: tuple, a: int, b: int, c: int, value: float) -> None:
    """Add `value` to the term of the set {a, b, c}, where -1 marks an absent member."""
    low, high = min(a, b, c), max(a, b, c)
    middle = a + b + c - low - high
    if low >= 0:
        terms[2][high * (high - 1) * (high - 2) // 6 + middle * (middle - 1) // 2 + low] += value
    elif middle >= 0:
        terms[1][high * (high - 1) // 2 + middle] += value
    else:
        terms[0][high] += value


@entry_point
def add_joint_terms(
    nodes: NodeArrays,
    matrix: np.ndarray,
    targets: np.ndarray,
    rows: np.ndarray,
    donors: np.ndarray,
    size: int,
    scratch: tuple,
    terms: tuple,
) -> None:
    """Add the tree's increase in MSE to `terms`: singles, pairs and triples, each in
    colexicographic order. A set's increase is the sum of the terms of its subsets.

    A row reaches a leaf if all groups in `permuted` come from the donor and none in `fixed` do.
    Inclusion-exclusion over `fixed` gives each term its sign.
    """
    stack, fixed, permuted = scratch  # a frame is (node, n_permuted, n_fixed, last permuted group)
    for index in range(len(rows)):
        row, donor = rows[index], donors[index]
        baseline_loss, n_frames = 0.0, 1
        stack[0, 0] = stack[0, 1] = stack[0, 2] = 0
        while n_frames:
            n_frames -= 1
            node, n_permuted, n_fixed = stack[n_frames, 0], stack[n_frames, 1], stack[n_frames, 2]
            for i in range(max(n_permuted - 1, 0), 3):
                permuted[i] = stack[n_frames, 3] if i < n_permuted else -1
            while nodes.left[node] >= 0:
                donor_child = _find_child(nodes, node, matrix, donor)
                group, node = nodes.group[node], _find_child(nodes, node, matrix, row)
                if group == permuted[0] or group == permuted[1] or group == permuted[2]:
                    node = donor_child
                elif node != donor_child and n_permuted < size:
                    is_new = True
                    for i in range(n_fixed):
                        is_new &= fixed[i] != group
                    if is_new:
                        stack[n_frames, 0], stack[n_frames, 1] = donor_child, n_permuted + 1
                        stack[n_frames, 2], stack[n_frames, 3] = n_fixed, group
                        fixed[n_fixed] = group
                        n_frames, n_fixed = n_frames + 1, n_fixed + 1
            loss = 0.0
            for k in range(targets.shape[1]):
                loss += (nodes.outputs[node, k] - targets[row, k]) ** 2 / len(rows)
            if n_permuted == 0:
                baseline_loss = loss  # the unpermuted traversal always finishes first
            elif loss != baseline_loss:
                increase, n_free = loss - baseline_loss, size - n_permuted
                _add_term(terms, permuted[0], permuted[1], permuted[2], increase)
                for i in range(n_fixed if n_free >= 1 else 0):
                    _add_term(terms, permuted[0], permuted[1], fixed[i], -increase)
                    for j in range(i if n_free == 2 else 0):
                        _add_term(terms, permuted[0], fixed[i], fixed[j], increase)
