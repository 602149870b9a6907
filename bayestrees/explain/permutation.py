"""Permutation importance of a forest's columns: singly, in groups, in pairs and in triples."""

from collections.abc import Iterator
from math import ceil, comb
from typing import Any

import numpy as np
import pandas as pd
from joblib import effective_n_jobs

from bayestrees.classic.base import validate_minimum
from bayestrees.classic.ensembles import Forest
from bayestrees.errors import InputError
from bayestrees.kernels.threads import map_threads

_MAX_ROWS = 5000
_BLOCK_CELLS = 8_000_000
_MAX_COLUMN_SETS = 100_000_000


def permutation_importance(
    forest: Forest,
    X: Any = None,
    y: Any = None,
    *,
    groups: pd.Series | None = None,
    repeats: int = 5,
    random_state: int | None = 0,
) -> pd.DataFrame:
    """Compute the increase in MSE or Brier score, `importance`, when each column is permuted.

    Parameters
    ----------
    forest : a fitted `Forest`.
    X, y : held-out table and target. By default the training rows are scored out of bag, and the
        `std_error` over rows is conservative. At most 5,000 rows are used.
    groups : a label per column. Equal labels are permuted jointly, and the result is by label.
    repeats, random_state : number of permutations, and seed.
    """
    validate_minimum(1, repeats=repeats)
    rng = np.random.default_rng(random_state)
    matrix, target, mask = forest.matrix_, forest.target_, forest.out_of_bag_
    if X is not None:
        matrix = forest.build_matrix(X)
        target = forest.encode_target(y, len(matrix))
        mask = np.broadcast_to(True, (len(mask), len(matrix)))
    names = pd.Index(forest.schema_.names, name="column")
    codes, labels = pd.factorize(names if groups is None else groups[names])
    rows = rng.permutation(np.flatnonzero(mask.any(axis=0)))[:_MAX_ROWS]
    n_blocks = ceil(repeats * len(rows) * len(labels) * forest.n_outputs / _BLOCK_CELLS)
    feature_groups, blocks = codes[forest.column_indices_], []
    for block in np.array_split(rows, min(n_blocks, len(rows))):
        donors = np.array([rng.permutation(len(block)) for _ in range(repeats)])
        data = matrix[block], _encode_as_outputs(forest, target[block]), mask[:, block]
        blocks.append(compute_loss_increases(forest, *data, donors, feature_groups))
    increases = np.vstack(blocks)
    # Out of bag, neighboring rows predict each other, so a chance match can count twice.
    effective_size = len(increases) / 2 if X is None else len(increases)
    std_error = increases.std(axis=0) / np.sqrt(effective_size)
    table = {"importance": increases.mean(axis=0), "std_error": std_error}
    return pd.DataFrame(table, index=labels.rename("column" if groups is None else "group"))


def compute_loss_increases(
    forest: Forest,
    matrix: np.ndarray,
    targets: np.ndarray,
    mask: np.ndarray,
    donors: np.ndarray,
    feature_groups: np.ndarray,
) -> np.ndarray:
    """Return the increase in squared error (row, group), averaged over `donors` (repeat, row)."""
    from bayestrees.explain.permutation_kernels import NodeArrays, add_output_changes

    changes = np.zeros((*donors.shape, feature_groups.max() + 1, forest.n_outputs))

    def process_rows(rows: np.ndarray) -> None:
        for tree, tree_mask in zip(forest.estimator_.estimators_, mask, strict=True):
            nodes = NodeArrays.from_tree(tree, feature_groups, forest.compute_node_outputs(tree))
            last_visit = np.zeros(changes.shape[2], np.int64)
            add_output_changes(nodes, matrix, rows[tree_mask[rows]], donors, last_visit, changes)

    # Threads write to disjoint rows, so their number never changes a result.
    n_threads = effective_n_jobs(forest.n_jobs)
    map_threads(process_rows, np.array_split(np.arange(len(matrix)), n_threads), n_threads)
    changes /= mask.sum(axis=0)[:, None, None]
    errors = (forest.compute_mean_and_std(matrix, mask)[0] - targets)[:, None]
    return (changes * (changes + 2 * errors)).sum(axis=-1).mean(axis=0) * _get_brier_factor(forest)


def joint_importance(
    forest: Forest, size: int = 3, top: int = 10, random_state: int | None = 0
) -> pd.DataFrame:
    """Find the column sets (`first`, `second`, `third`) whose joint permutation matters most.

    Every set is scored exactly. `importance` is the mean increase in a single tree's out-of-bag MSE
    or Brier score, and `separately` is the sum of that increase for each column alone.

    Parameters
    ----------
    forest : a fitted `Forest`.
    size : columns per set: 1, 2 or 3. Triples of hundreds of columns take seconds, and the limit is
        100,000,000 sets (triples of about 840 columns).
    top, random_state : number of sets to return, and seed.
    """
    from bayestrees.explain.permutation_kernels import NodeArrays, add_joint_terms, allocate_scratch

    names = np.array(forest.schema_.names, dtype=object)
    validate_minimum(1, top=top)
    if size not in (1, 2, 3):
        raise InputError(f"Expected `size` to be 1, 2 or 3; got {size}.")
    if size > len(names):
        raise InputError(f"Expected at least {size} columns for sets of {size}; got {len(names)}.")
    if (n_sets := comb(len(names), size)) > _MAX_COLUMN_SETS:
        raise InputError(
            f"Expected at most {_MAX_COLUMN_SETS:,} sets of {size} columns; got {n_sets:,}. "
            "Fit the forest on fewer columns."
        )
    terms = tuple(np.zeros(comb(len(names), n) if n <= size else 0) for n in (1, 2, 3))
    matrix, targets = forest.matrix_, _encode_as_outputs(forest, forest.target_)
    for tree, rows, donors in permute_out_of_bag_rows(forest, random_state):
        outputs = forest.compute_node_outputs(tree)
        nodes = NodeArrays.from_tree(tree, forest.column_indices_, outputs)
        add_joint_terms(nodes, matrix, targets, rows, donors, size, allocate_scratch(tree), terms)
    sets, scores = _select_top_sets(terms, size, top)
    table = pd.DataFrame(names[sets], columns=["first", "second", "third"][:size])
    factor = _get_brier_factor(forest) / forest.out_of_bag_.any(axis=1).sum()
    return table.assign(importance=scores * factor, separately=terms[0][sets].sum(axis=1) * factor)


def permute_out_of_bag_rows(forest: Forest, random_state: int | None) -> Iterator[tuple]:
    """Yield each tree that has out-of-bag rows, their indices, and a permutation of those."""
    rng = np.random.default_rng(random_state)
    for tree, tree_mask in zip(forest.estimator_.estimators_, forest.out_of_bag_, strict=True):
        if len(rows := np.flatnonzero(tree_mask)):
            yield tree, rows, rng.permutation(rows)


def _select_top_sets(terms: tuple, size: int, top: int) -> tuple[np.ndarray, np.ndarray]:
    """Sum each set's terms, for one last column at a time, and keep the largest sums."""
    singles, pairs, triples = terms
    if size == 1:
        best = np.argsort(-singles, kind="stable")[:top]
        return best[:, None], singles[best]
    # Sets of `size - 1` columns in colexicographic order, so those below a column come first.
    if size == 2:
        prefixes, prefix_scores = np.arange(len(singles))[:, None], singles
    else:
        prefixes = np.column_stack(np.tril_indices(len(singles), -1)[::-1])
        prefix_scores = pairs + singles[prefixes].sum(axis=1)
    sets, scores = [], []
    for last in range(size - 1, len(singles)):
        count = comb(last, size - 1)
        pair_terms = pairs[comb(last, 2) : comb(last + 1, 2)]
        sums = prefix_scores[:count] + singles[last] + sum(pair_terms[prefixes[:count].T])
        if size == 3:
            sums += triples[comb(last, 3) : comb(last + 1, 3)]
        best = np.argpartition(-sums, min(top, count) - 1)[:top]
        sets.append(np.column_stack([prefixes[best], np.full(len(best), last)]))
        scores.append(sums[best])
    best = np.argsort(-np.concatenate(scores), kind="stable")[:top]
    return np.vstack(sets)[best], np.concatenate(scores)[best]


def _encode_as_outputs(forest: Forest, target: np.ndarray) -> np.ndarray:
    """Return `target` with shape (row, output), one-hot in classification."""
    if forest.task_ == "regression":
        return target[:, None].copy()
    return (target[:, None] == np.arange(forest.n_outputs)).astype(float)


def _get_brier_factor(forest: Forest) -> float:
    return 0.5 if forest.n_outputs == 2 else 1.0  # the binary Brier score counts one class only
