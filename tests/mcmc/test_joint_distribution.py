"""Geweke's test: alternately resampling the data and sweeping must preserve the prior."""

from dataclasses import replace

import numpy as np
import pytest

from bayestrees.families.classification import ProbitLikelihood
from bayestrees.families.normal import NOISE_PRECISION
from bayestrees.mcmc.chain import Trace
from bayestrees.terms.rows import PRECISION_FACTOR
from bayestrees.terms.variance_trees import VarianceTrees
from tests.problems import (
    assert_mean_close,
    assert_same_means,
    build_normal_likelihood,
    create_chain,
    resample_response,
)
from tests.terms.soft_tree_prior import (
    DATASET,
    SOFT_TREES,
    compute_leaf_statistics,
    compute_structure_statistics,
    simulate_prior,
)

pytestmark = pytest.mark.slow

BURN_IN, N_STEPS, SWEEPS_PER_STEP = 500, 30_000, 8
NOISE_VARIANCE, NOISE_DOF, GAMMA_SHAPE = 0.6, 10.0, 5.0
NORMAL = build_normal_likelihood(DATASET, NOISE_VARIANCE, NOISE_DOF)
VARIANCE_TREES = VarianceTrees(2, bandwidth=0.0, sparse=True, leaf_sd=GAMMA_SHAPE**-0.5)
MODELS = {
    "heteroscedastic": (NORMAL, (SOFT_TREES, VARIANCE_TREES)),
    "probit": (ProbitLikelihood(DATASET, intercept=0.3), (SOFT_TREES,)),
    "classic": (NORMAL, (replace(SOFT_TREES, bandwidth=0, sparse=False, leaf_dof=0),)),
}


def sample_joint_distribution(chain, tree_state):
    """The trace, and the leaf precision of `tree_state` in each draw."""
    workspace, is_kept = (
        chain.create_workspace(1),
        np.arange(SWEEPS_PER_STEP) == SWEEPS_PER_STEP - 1,
    )
    rows, parts, leaf_precisions = chain.rows[:, : DATASET.n_rows], [], []
    for _ in range(BURN_IN + N_STEPS):
        parts += chain.run_block(is_kept, workspace)
        leaf_precisions.append(tree_state.prior["leaf_precision"][0])
        precision = chain.parameters[NOISE_PRECISION] if chain.likelihood.has_noise else 1
        resample_response(chain.rng, rows, precision * rows[PRECISION_FACTOR])
    return Trace.concatenate(parts[BURN_IN:]), np.array(leaf_precisions[BURN_IN:])


@pytest.mark.parametrize(
    ("model", "is_streaming"), [*((model, False) for model in MODELS), ("heteroscedastic", True)]
)
def test_sweeps_preserve_the_joint_distribution(model, is_streaming, monkeypatch):
    if is_streaming:
        monkeypatch.setattr("bayestrees.terms.soft_trees.term.MAX_CACHED_ROWS", 0)
    likelihood, terms = MODELS[model]
    chain = create_chain(likelihood, terms, seed=2)
    trees, tree_state = terms[0], chain.states[terms[0]]
    trace, leaf_precisions = sample_joint_distribution(chain, tree_state)
    assert min(n_accepted for n_accepted, _ in trees.count_moves(tree_state).values()) > 1000
    assert_mean_close(leaf_precisions * trees.leaf_sd**2, 1, 1e-9)
    if likelihood.has_noise:
        assert_mean_close(NOISE_VARIANCE / trace.parameters["sds"] ** 2, 1, 0)
    prior_draws = simulate_prior(terms, likelihood.intercept)
    for sampled, expected in zip(trace.mean.terms + trace.noise.terms, prior_draws, strict=True):
        for compute_statistics in (compute_structure_statistics, compute_leaf_statistics):
            assert_same_means(compute_statistics(sampled), compute_statistics(expected))
