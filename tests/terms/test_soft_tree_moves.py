"""Each move of the soft trees, in isolation and with no data, must preserve the prior.

In a full sweep a wrong acceptance ratio can go undetected, because the other moves resample the
rules that it biases.
"""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from bayestrees.kernels.compiler import entry_point
from bayestrees.kernels.dispatch import StepTable, run_steps
from bayestrees.kernels.memory import allocate_matrix
from bayestrees.terms.rows import N_ROW_VECTORS, create_context
from bayestrees.terms.soft_trees.proposals import (
    ColumnUrn,
    accept_tree,
    propose_tree,
    update_split_count,
)
from bayestrees.terms.soft_trees.state import CHANGE, GROW, PERTURB, PRUNE, SWAP
from tests.terms.soft_tree_prior import (
    DATASET,
    SOFT_TREES,
    compute_structure_statistics,
    simulate_prior,
)

pytestmark = pytest.mark.slow

TREE = replace(SOFT_TREES, n_trees=1, sparse=False)


@entry_point
def apply_move_to_draws(rng, move, splits, sizes, workspace, record_steps, contexts, rows):
    """Propose `move` 200 times to each draw, and record it. Returns the number accepted."""
    state, proposal, context = workspace.state, workspace.proposals[0], contexts[0]
    tree, urn = state.trees[0], ColumnUrn(state.feature_info, state.columns, state.prior[0])
    position = n_accepted = 0
    for draw in range(len(sizes)):
        tree.size = sizes[draw] + 1
        for slot in range(1, tree.size):
            tree.splits[slot] = splits[position]
            update_split_count(urn, splits[position], 1)
            position += 1
        for _ in range(200):
            proposed_move = PRUNE if move == GROW and rng.random() < 0.5 else move
            if proposed_move != SWAP or tree.size > 2:
                proposal.ratio = propose_tree(rng, urn, proposed_move, tree, proposal)
                n_accepted += accept_tree(rng, urn, 0.0, tree, proposal)
        context.draw_index = draw
        run_steps(rng, record_steps, context, rows)
        for slot in range(1, tree.size):
            update_split_count(urn, tree.splits[slot], -1)
    return n_accepted


@pytest.mark.parametrize(
    "move", [GROW, CHANGE, SWAP, PERTURB], ids=["grow", "change", "swap", "perturb"]
)
def test_move_preserves_the_prior(move):
    """GROW alternates at random with PRUNE, its reverse."""
    (initial,) = simulate_prior((TREE,))
    n_draws, rng = len(initial.sizes), np.random.default_rng(0)
    workspace = TREE.create_workspace(TREE.initialize_state(DATASET), DATASET, n_draws)
    context, rows = create_context(DATASET.n_rows), allocate_matrix(N_ROW_VECTORS, DATASET.n_rows)
    record_steps = StepTable([(TREE.record_draw, workspace)], context)
    n_accepted = apply_move_to_draws(
        rng, move, initial.splits, initial.sizes, workspace, record_steps.addresses, context, rows
    )
    assert n_accepted > n_draws
    final = compute_structure_statistics(TREE.read_draws(workspace, n_draws, DATASET.design))
    for name, values in compute_structure_statistics(initial).items():
        change = final[name].astype(float) - values
        assert abs(change.mean()) <= 4.5 * stats.sem(change) + 1e-9, name
