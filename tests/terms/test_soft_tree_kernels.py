"""The soft trees' kernels against dense NumPy implementations, and against each other."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayestrees.data.dataset import Dataset
from bayestrees.data.design import Design, Feature
from bayestrees.families.classification import ProbitLikelihood
from bayestrees.families.normal import NormalLikelihood
from bayestrees.kernels.compiler import ZERO, entry_point, to_pointer
from bayestrees.mcmc.chain import Chain
from bayestrees.mcmc.settings import BartSettings, specify_model
from bayestrees.terms.oblivious_trees.draws import ObliviousDraws
from bayestrees.terms.registry import PredictorDraws, configure_terms
from bayestrees.terms.rows import PRECISION
from bayestrees.terms.soft_trees.draws import HARD_SLOPE, SPLIT, TreeDraws
from bayestrees.terms.soft_trees.leaves import compute_log_marginal_likelihood, set_effect
from bayestrees.terms.soft_trees.row_passes import RowArrays, accumulate_statistics, assign_vectors
from bayestrees.terms.soft_trees.term import SoftTrees
from tests.problems import build_unit_design

DESIGN = Design(3, (*build_unit_design(2).features, Feature(2, np.arange(5.0), np.empty(0))))
SEEDS = st.integers(0, 2**32 - 1)
MAX_CACHED_ROWS_PATH = "bayestrees.terms.soft_trees.term.MAX_CACHED_ROWS"


def simulate_features(rng, n_rows):
    encoded = np.column_stack([rng.random((n_rows, 2)), rng.integers(-1, 5, n_rows)])
    encoded[rng.random(n_rows) < 0.2, 1] = np.nan
    return DESIGN.build_matrix(encoded)


def simulate_tree(rng, n_splits):
    """The splits, and the nodes that are leaves."""
    splits, leaves = np.zeros(n_splits, SPLIT), [0]
    for j in range(n_splits):
        feature = rng.integers(3)
        slope = rng.choice([-1, 1]) * rng.choice([HARD_SLOPE, 1 / rng.exponential(0.3)])
        mask = rng.integers(1, 2**32) if feature == 2 else 0
        node = leaves.pop(rng.integers(len(leaves)))
        splits[j] = node, feature, rng.random(), slope, mask, rng.normal()
        leaves += [2 * j + 1, 2 * j + 2]
    return splits, leaves


def compute_node_weights(splits, features):
    """(node, row)."""
    weights = [np.ones(features.shape[1])]
    for split in splits:
        values = features[split["feature"]].astype(float)
        if split["mask"]:
            right_weight = int(split["mask"]) >> values.astype(int) & 1
        else:
            u = np.clip((values - split["cut"]) * split["slope"], -1, 1)
            right_weight = np.nan_to_num(0.5 + u * (0.75 - u**2 / 4), nan=0)
        incoming = weights[split["node"]]
        weights += [incoming * (1 - right_weight), incoming * right_weight]
    return np.array(weights)


@given(SEEDS, st.integers(1, 70), st.lists(st.integers(0, 8), max_size=5))
def test_stored_trees_evaluate_to_the_sum_of_their_splits(seed, n_rows, sizes):
    rng = np.random.default_rng(seed)
    features = simulate_features(rng, n_rows)
    trees = [simulate_tree(rng, size)[0] for size in sizes]
    splits = np.concatenate([np.zeros(0, SPLIT), *trees, *trees])
    draws = TreeDraws(splits, np.array([sum(sizes), 0, sum(sizes)]), np.float32([1, 2, 3]))
    tree_fits = (tree["value"] @ compute_node_weights(tree, features)[2::2] for tree in trees)
    fit = sum(tree_fits, 0 * features[0])
    actual = PredictorDraws(3, (draws,)).evaluate(features)
    np.testing.assert_allclose(actual, [fit + 1, 0 * fit + 2, fit + 3], atol=1e-5)


@entry_point
def start_tree_update(workspace, response, weights, leaf_precision):
    """Accumulate the statistics of tree 0, and add its fit back to `response`.

    Returns its log marginal likelihood for the original `response`.
    """
    tree, statistics = workspace.state.trees[0], workspace.statistics[0]
    arrays = to_pointer(RowArrays(response, weights, workspace.features, workspace.node_weights))
    assign_vectors(tree, ZERO, statistics)
    set_effect(tree, -1.0, statistics)
    accumulate_statistics(tree, workspace.proposals, ZERO, ZERO, statistics, arrays)
    return compute_log_marginal_likelihood(tree, statistics, leaf_precision)


@pytest.mark.slow
@settings(max_examples=50)
@given(SEEDS, st.sampled_from([5, 100, 2500]), st.integers(0, 7), st.booleans())
def test_statistics_residual_and_marginal_likelihood_match_dense_algebra(
    seed, n_rows, n_splits, is_streaming
):
    rng, term = np.random.default_rng(seed), SoftTrees(1, bandwidth=0.4, sparse=False, leaf_sd=1.0)
    features, (splits, leaves) = simulate_features(rng, n_rows), simulate_tree(rng, n_splits)
    dataset = Dataset(DESIGN, features, np.zeros(n_rows), np.ones(n_rows))
    with mock.patch(MAX_CACHED_ROWS_PATH, 0 if is_streaming else 10**6):
        workspace = term.create_workspace(term.initialize_state(dataset), dataset, 0)
    tree, size, statistics = workspace.state.trees[0], n_splits + 1, workspace.statistics[0]
    shape = 1, features.shape[1]
    response, precisions = np.float32(rng.normal(size=shape)), np.float32(rng.random(shape))
    residual, weights = response[0].astype(float), precisions[0].astype(float)
    tree["size"], tree["splits"][1:size], tree["splits"]["value"][0] = size, splits, 0.7
    statistics["gram"][0, 0], statistics["score"][0] = weights.sum(), weights @ residual

    log_likelihood = start_tree_update(workspace, response, precisions, 3.0)

    node_weights = compute_node_weights(splits, features)
    basis, leaf_weights, vectors = node_weights[::2], node_weights[leaves], tree["right"][:size]
    gram = np.tril(statistics["gram"][np.ix_(vectors, vectors)])
    np.testing.assert_allclose(gram, np.tril(basis * weights @ basis.T), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(statistics["score"][vectors], basis * weights @ residual, atol=1e-3)
    fit = tree["splits"]["value"][:size] @ basis
    np.testing.assert_allclose(response[0], residual + fit, atol=1e-5)
    precision = leaf_weights * weights @ leaf_weights.T + 3 * np.eye(size)
    score = leaf_weights * weights @ residual
    expected = score @ np.linalg.solve(precision, score) - np.linalg.slogdet(precision / 3)[1]
    assert log_likelihood == pytest.approx(expected / 2, abs=0.01)


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize(("soft", "is_streaming"), [(False, False), (True, False), (True, True)])
def test_recorded_draw_reproduces_the_chain_state(is_binary, soft, is_streaming, monkeypatch):
    if is_streaming:
        monkeypatch.setattr(MAX_CACHED_ROWS_PATH, 0)
    rng, n_rows = np.random.default_rng(0), 1500
    features = simulate_features(rng, n_rows)
    signal = (np.sin(6 * features[0]) + np.isnan(features[1]) + (features[2] == 3))[:n_rows]
    y = signal + rng.normal(size=n_rows) * features[0, :n_rows]
    weights = rng.integers(1, 4, n_rows).astype(float)
    likelihood_type, target = (ProbitLikelihood, y > 0) if is_binary else (NormalLikelihood, y)
    likelihood = likelihood_type.from_target(Dataset(DESIGN, features, y, weights), target)
    likelihood, options = specify_model(likelihood, BartSettings(soft=soft))
    chain = Chain(likelihood, configure_terms(options), 200, rng)
    # Sweep 256 is the last before the residual is recomputed, so it has the most rounding error.
    (trace,) = (part for _, parts in chain.run(np.arange(256) == 255, 100) for part in parts)
    # Each leaf of an oblivious tree is quantized, with an error sd of 0.3 units.
    quantization_error = sum(
        1.5 * draws.units[0] * draws.rules.shape[1] ** 0.5
        for draws in trace.mean.terms
        if isinstance(draws, ObliviousDraws)
    )
    fit = trace.mean.evaluate(features)[0, :n_rows]
    np.testing.assert_allclose(fit, chain.fit[:n_rows], atol=1e-4 + quantization_error)
    noise_precision = 1 if is_binary else trace.parameters["sds"][0] ** -2
    precisions = noise_precision * np.exp(trace.noise.evaluate(features)[0, :n_rows])
    np.testing.assert_allclose(precisions, chain.rows[PRECISION, :n_rows] / weights, rtol=1e-3)
    if not is_binary:
        sigma = np.average(1 / precisions, weights=weights) ** 0.5
        assert trace.parameters["sigma"][0] == pytest.approx(sigma, rel=1e-3)
