"""The softmax's coupled chains against importance sampling, and its scale move by quadrature."""

import numpy as np
import pytest
from scipy import special, stats

from bayestrees.families.classification import Softmax, SoftmaxLikelihood
from bayestrees.kernels.dispatch import StepTable, run_step_table
from bayestrees.mcmc.chain import Chain, Trace, run_chain_group
from bayestrees.terms import rows as layout
from tests.problems import assert_mean_close, build_dataset, build_hard_tree

pytestmark = pytest.mark.slow


def compute_statistics(logits):
    """(statistic, draw), from (class, draw, row) logits at one row of each group."""
    logits = logits[:, :, [0, 3]]
    probabilities = special.softmax(logits, axis=0)
    return np.vstack([values.T for values in (*probabilities, *probabilities**2, *abs(logits))])


def test_coupled_chains_match_importance_sampling():
    """With weights, intercepts, and a leaf variance for each class."""
    rng, n_prior_draws = np.random.default_rng(0), 400_000
    groups, y = np.array([0, 0, 0, 1, 1]), np.array([0, 1, 2, 0, 2])
    dataset = build_dataset(groups[:, None], y, [4, 1.5, 0.5, 1, 3])
    likelihoods, tree = Softmax(3).build_likelihoods(dataset), build_hard_tree(0.9, leaf_dof=6.0)
    chains = [Chain(likelihood, [tree], 0, rng) for likelihood in likelihoods]
    sweeps, parts_by_class = np.arange(41_000), [[], [], []]
    for _, traces in run_chain_group(chains, (sweeps >= 1000) & (sweeps % 8 == 7), 8):
        for parts, class_traces in zip(parts_by_class, traces, strict=True):
            parts.extend(class_traces)
    logits = [Trace.concatenate(parts).mean.evaluate(dataset.features) for parts in parts_by_class]
    batch_means = compute_statistics(np.array(logits)).reshape(18, 50, -1).mean(axis=2)

    leaf_sds = 0.9 * np.sqrt(6 / rng.chisquare(6, (3, n_prior_draws, 1)))
    leaves = leaf_sds * rng.normal(size=(3, n_prior_draws, 2))
    is_split = rng.random((3, n_prior_draws, 1)) < 0.95
    prior_logits = np.where(is_split, leaves, leaves[..., :1])[..., groups]
    prior_logits += np.array([likelihood.intercept for likelihood in likelihoods])[:, None, None]
    log_density = special.log_softmax(prior_logits, axis=0)[y, :, np.arange(5)]
    importance_weights = special.softmax(dataset.weights @ log_density)
    prior = compute_statistics(prior_logits)
    expected = prior @ importance_weights
    importance_error = np.linalg.norm(importance_weights * (prior - expected[:, None]), axis=1)
    error = np.hypot(stats.sem(batch_means, axis=1), importance_error)
    assert (abs(batch_means.mean(axis=1) - expected) < 4.5 * error).all()


def test_scale_move_in_isolation_matches_quadrature():
    y, weights = np.array([1, 0, 1]), np.array([2, 1.5, 1])
    tree_fit, link_offset = np.array([1.0, -0.5, -0.3]), np.array([0.2, -0.4, 0.1])
    intercept, dof, rate = 0.3, 6.0, 3.0
    rows = np.zeros((layout.N_ROW_VECTORS, 3), np.float32)
    rows[layout.TARGET], rows[layout.WEIGHT] = y, weights
    rows[layout.RESPONSE], rows[layout.LINK_OFFSET] = intercept + tree_fit, link_offset
    context = layout.create_context(3, intercept=intercept, scale_dof=dof, max_scale=np.inf)
    steps = StepTable([(SoftmaxLikelihood.update, np.zeros(0))], context)
    rng, log_scales = np.random.default_rng(0), [0.0]
    for _ in range(50_000):
        context["scale_rate"], context["scale"] = rate * np.exp(-2 * log_scales[-1]), 1
        run_step_table(rng, steps.addresses, context, rows)
        log_scales.append(log_scales[-1] + np.log(context["scale"][0]))

    grid = np.linspace(-3, 4, 2000)
    log_odds = intercept + link_offset + np.exp(grid)[:, None] * tree_fit
    log_likelihood = special.log_expit((2 * y - 1) * log_odds) @ weights
    mass = special.softmax(log_likelihood - dof * grid - rate * np.exp(-2 * grid))
    assert_mean_close(log_scales[1:], mass @ grid)
    assert_mean_close(np.square(log_scales[1:]), mass @ grid**2)
