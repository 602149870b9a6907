"""The prior on a tree's structure and rules, and Metropolis-Hastings proposals for them.

The Dirichlet prior on columns is integrated out, which leaves a Polya urn: a column's probability
is proportional to the splits that already use it, plus its part of the concentration.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from bayestrees.data.design import OTHER_CODE
from bayestrees.kernels.compiler import Record, inline, kernel
from bayestrees.kernels.variates import sample_index
from bayestrees.terms.soft_trees.draws import HARD_SLOPE
from bayestrees.terms.soft_trees.state import (
    CHANGE,
    GROW,
    N_SLOTS,
    PERTURB,
    PRUNE,
    SWAP,
    copy_tree,
    count_bits,
    find_nth_bit,
    get_depth,
    get_leaf_mask,
    get_parent_slot,
    get_prunable_mask,
)

SPLIT_PROBABILITY = 0.95  # of the root; at depth d it is divided by (1 + d)²
# The largest step sizes of a perturbation; the smallest are exp(-LOG_STEP_RANGE) times these.
CUT_STEP, BANDWIDTH_STEP, LOG_STEP_RANGE = 0.3, 1.5, 3.0


class ColumnUrn(NamedTuple):
    """The fields of `TreeState` that proposals need. Each further array would slow every call."""

    feature_info: np.ndarray
    columns: np.ndarray
    prior: Record


@inline
def update_split_count(urn: ColumnUrn, split: Record, change: int) -> None:
    urn.columns[urn.feature_info[split.feature].column].n_splits += change
    urn.prior.n_splits += change


@inline
def _get_proposal_concentration(prior: Record) -> float:
    # A sparse urn would almost never propose an unused column, however much it explains.
    return max(prior.concentration, prior.n_splits / 4)


@inline
def _compute_rule_ratio(urn: ColumnUrn, split: Record) -> float:
    """The prior over the proposal density of `_sample_rule`, for a split not in the urn."""
    prior, proposal_concentration = urn.prior, _get_proposal_concentration(urn.prior)
    count = urn.columns[urn.feature_info[split.feature].column].n_splits * len(urn.columns)
    return ((count + prior.concentration) * (prior.n_splits + proposal_concentration)) / (
        (count + proposal_concentration) * (prior.n_splits + prior.concentration)
    )


@kernel
def sample_subset(rng: Generator, n_levels: int) -> int:
    """A uniform size, then a uniform subset of that size. Other levels take either side."""
    all_levels, mask = (1 << n_levels) - 1, 0
    for n_selected in range(1 + sample_index(rng, n_levels - 1)):
        mask |= 1 << find_nth_bit(all_levels & ~mask, sample_index(rng, n_levels - n_selected))
    if n_levels > 1 and rng.random() < 0.5:
        mask |= 1 << OTHER_CODE
    return mask


@kernel
def _sample_rule(rng: Generator, urn: ColumnUrn, split: Record) -> None:
    """A column from the proposal's urn, and the rest of the rule from its prior."""
    columns, prior = urn.columns, urn.prior
    position = rng.random() * (prior.n_splits + _get_proposal_concentration(prior))
    if position < prior.n_splits:
        index, cumulative = 0, columns[0].n_splits
        while cumulative <= position:
            index += 1
            cumulative += columns[index].n_splits
    else:
        index = sample_index(rng, len(columns))
    split.feature = columns[index].first_feature + sample_index(rng, columns[index].n_features)
    n_levels = urn.feature_info[split.feature].n_levels
    if n_levels:
        split.cut, split.slope, split.mask = 0.0, 0.0, sample_subset(rng, n_levels)
        return
    slope = HARD_SLOPE
    if prior.bandwidth:  # gamma with shape 2
        slope = 2 / (prior.bandwidth * (rng.standard_exponential() + rng.standard_exponential()))
    split.cut, split.slope, split.mask = rng.random(), slope if rng.random() < 0.5 else -slope, 0


@inline
def _toggle_level(rng: Generator, split: Record, n_levels: int) -> float:
    level = sample_index(rng, n_levels + 1)
    if level == n_levels:
        split.mask ^= 1 << OTHER_CODE
        return 1.0 if n_levels > 1 else 0.0
    size = count_bits(int(split.mask) & ((1 << n_levels) - 1))
    split.mask ^= 1 << level
    # A subset's prior is 1 / (n_levels choose size), and neither side may be empty.
    new_side_size = size if split.mask >> level & 1 else n_levels - size
    is_valid = new_side_size + 1 < n_levels and n_levels > 1
    return (new_side_size + 1) / (n_levels - new_side_size) if is_valid else 0.0


@kernel
def _perturb_rule(rng: Generator, split: Record, feature: Record, prior: Record) -> float:
    """Toggle one level, or take a random-walk step of the cut or the bandwidth."""
    if feature.n_levels:
        return _toggle_level(rng, split, feature.n_levels)
    # The step size varies, as a rule's posterior is narrow or wide by how much it explains.
    step = rng.standard_normal() * math.exp(-LOG_STEP_RANGE * rng.random())
    if prior.bandwidth == 0 or rng.random() < 0.5:
        split.cut += CUT_STEP * step
        return 1.0 if 0 <= split.cut <= 1 else 0.0
    factor, bandwidth = math.exp(BANDWIDTH_STEP * step), 1 / abs(split.slope)
    split.slope /= factor
    return factor * factor * math.exp(2 * bandwidth * (1 - factor) / prior.bandwidth)


@inline
def _compute_split_odds(depth: int) -> float:
    """The prior odds of a split with two leaves against a leaf."""
    parent = SPLIT_PROBABILITY / ((1 + depth) * (1 + depth))
    child = SPLIT_PROBABILITY / ((2 + depth) * (2 + depth))
    return parent * (1 - child) * (1 - child) / (1 - parent)


@kernel
def _compute_grow_ratio(urn: ColumnUrn, grown: Record, slot: int) -> float:
    """GROW selects a leaf of the smaller tree, and PRUNE a prunable node of the grown one."""
    split = grown.splits[slot]
    selection_ratio = (grown.size - 1) / count_bits(get_prunable_mask(grown))
    rule_ratio = _compute_rule_ratio(urn, split)
    return _compute_split_odds(get_depth(grown, int(split.node))) * selection_ratio * rule_ratio


@kernel
def _exchange_subtrees(tree: Record, slot: int) -> None:
    for later_slot in range(slot + 1, tree.size):
        split = tree.splits[later_slot]
        if get_parent_slot(split.node) == slot:
            split.node = 4 * slot - 1 - split.node


@inline
def _swap_rules(first: Record, second: Record) -> None:
    first.feature, second.feature = second.feature, first.feature
    first.cut, second.cut = second.cut, first.cut
    first.slope, second.slope = second.slope, first.slope
    first.mask, second.mask = second.mask, first.mask


@inline
def sample_move(rng: Generator, tree: Record) -> int:
    """GROW and PRUNE are equally likely at every size, so neither probability enters a ratio."""
    u = rng.random()
    if u < 0.7:
        return GROW if u < 0.35 else PRUNE
    return SWAP if tree.size > 2 and u > 0.9 else CHANGE


@kernel
def propose_tree(
    rng: Generator, urn: ColumnUrn, move: int, tree: Record, proposal: Record
) -> float:
    """Fill `proposal`, and return the prior ratio times the Hastings ratio; 0 if impossible."""
    if tree.size == (N_SLOTS if move == GROW else 1):
        return 0.0
    if move == PRUNE:
        prunable = get_prunable_mask(tree)
        slot = find_nth_bit(prunable, sample_index(rng, count_bits(prunable)))
        copy_tree(tree, proposal, slot)
        update_split_count(urn, tree.splits[slot], -1)
        ratio = 1 / _compute_grow_ratio(urn, tree, slot)
        update_split_count(urn, tree.splits[slot], 1)
        return ratio

    copy_tree(tree, proposal, tree.size)
    if move == GROW:
        slot = tree.size
        proposal.size += 1
        proposal.is_stale[slot] = True
        proposal.splits[slot].node = find_nth_bit(get_leaf_mask(tree), sample_index(rng, tree.size))
        _sample_rule(rng, urn, proposal.splits[slot])
        return _compute_grow_ratio(urn, proposal, slot)

    if move == SWAP:
        # With the side resampled, the move is its own reverse.
        slot = 2 + sample_index(rng, tree.size - 2)
        parent_slot = get_parent_slot(tree.splits[slot].node)
        proposal.is_stale[parent_slot] = True
        _swap_rules(proposal.splits[parent_slot], proposal.splits[slot])
        if rng.random() < 0.5:
            _exchange_subtrees(proposal, parent_slot)
        return 1.0

    slot = 1 + sample_index(rng, tree.size - 1)
    proposal.is_stale[slot] = True
    old, new = tree.splits[slot], proposal.splits[slot]
    if move == PERTURB:
        feature = urn.feature_info[old.feature]
        if feature.has_missing and rng.random() < 0.2:
            # Mirroring a split and its subtrees moves only the rows with a missing value.
            new.slope *= -1
            _exchange_subtrees(proposal, slot)
            return 1.0
        return _perturb_rule(rng, new, feature, urn.prior)

    update_split_count(urn, old, -1)
    _sample_rule(rng, urn, new)
    ratio = _compute_rule_ratio(urn, new) / _compute_rule_ratio(urn, old)
    update_split_count(urn, old, 1)
    return ratio


@kernel
def accept_tree(
    rng: Generator, urn: ColumnUrn, log_likelihood_ratio: float, tree: Record, proposal: Record
) -> bool:
    """If accepted, `proposal` replaces `tree`. The ratio may be 0, so it is not taken in logs."""
    if not rng.random() < proposal.ratio * math.exp(log_likelihood_ratio):
        return False
    for slot in range(1, tree.size):
        update_split_count(urn, tree.splits[slot], -1)
    copy_tree(proposal, tree, proposal.size)
    for slot in range(1, tree.size):
        update_split_count(urn, tree.splits[slot], 1)
    return True
