"""Random effects for categories with many levels."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from bayestrees import BARTRegressor, load
from bayestrees.data.design import Design, build_level_features
from bayestrees.families.classification import ProbitLikelihood
from bayestrees.terms.random_effects import MAX_SD, PRIOR_DOF, PRIOR_SD, LevelIndexer, RandomEffects
from tests.problems import (
    assert_mean_close,
    build_dataset,
    build_hard_tree,
    build_normal_likelihood,
    create_chain,
    sample_trace,
)

LOG_SD_GRID = np.linspace(np.log(1e-3), np.log(MAX_SD), 400)
LOG_PRIOR = -PRIOR_DOF * (LOG_SD_GRID + PRIOR_SD**2 / np.exp(2 * LOG_SD_GRID) / 2)


def build_category_design(n_levels):
    return Design(1, tuple(build_level_features(0, np.arange(n_levels, dtype=float))))


@given(st.integers(32, 300), st.lists(st.integers(-1, 299), min_size=1, max_size=20))
def test_each_level_has_its_own_index_and_unseen_levels_have_the_last(n_levels, codes):
    design, codes = build_category_design(n_levels), np.array(codes, float)
    indices = LevelIndexer(design).find_indices(design.build_matrix(codes[:, None]))
    expected = np.where((codes < 0) | (codes >= n_levels), n_levels, codes)
    np.testing.assert_array_equal(indices[0, : len(codes)], expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_binary", [False, True])
def test_effects_and_their_variance_match_quadrature(is_binary):
    """Three levels have rows. The probit also rescales the effects with its latents."""
    design, codes = build_category_design(32), np.array([0, 0, 1, 1, 31])
    y = np.array([1, 1, 0, 1, 0] if is_binary else [1.1, 0.6, -0.9, 0.1, 0.4])
    dataset = build_dataset(codes[:, None], y, [8, 6, 9, 1, 3], design)
    likelihood = ProbitLikelihood(dataset) if is_binary else build_normal_likelihood(dataset, 1.0)
    terms = [build_hard_tree(1e-5, leaf_dof=4.0), RandomEffects(LevelIndexer(design))]
    trace = sample_trace(create_chain(likelihood, terms), 100_000)
    sampled = trace.mean.terms[1].effects.astype(float)

    z = np.linspace(-7, 7, 2001)
    effects = np.exp(LOG_SD_GRID)[:, None] * z
    masses = {}  # by observed level, (sd, z)
    for level in np.unique(codes):
        fit, target = effects[..., None], y[codes == level]
        log_density = (
            special.log_ndtr((2 * target - 1) * fit) if is_binary else -((target - fit) ** 2) / 2
        )
        masses[level] = np.exp(log_density @ dataset.weights[codes == level]) * stats.norm.pdf(z)
    log_likelihood = sum(np.log(mass.sum(axis=1)) for mass in masses.values())
    sd_posterior = special.softmax(LOG_PRIOR + log_likelihood)
    for level, mass in masses.items():
        expected = sd_posterior @ ((mass * np.tanh(effects)).sum(axis=1) / mass.sum(axis=1))
        assert_mean_close(np.tanh(sampled[:, level]), expected, 1e-3)
    # The 30 effects with no rows are sd * z, and E[log|z|] = -(Euler's constant + log 2) / 2.
    log_magnitudes = np.log(abs(np.delete(sampled, [*masses], axis=1)) + 1e-7).mean(axis=1)
    expected = sd_posterior @ LOG_SD_GRID - (np.euler_gamma + np.log(2)) / 2
    assert_mean_close(log_magnitudes, expected, 1e-3)


@pytest.mark.slow
def test_estimator_partially_pools_hundreds_of_levels(tmp_path):
    rng = np.random.default_rng(0)
    shop, effects = np.arange(2000) % 500, rng.normal(size=500)
    X = pd.DataFrame({"shop": shop, "till": rng.integers(300, size=2000)}).astype("category")
    y = effects[shop] + rng.normal(size=2000)
    model = BARTRegressor(n_trees=10, chains=2, warmup=200, draws=100, random_state=0).fit(X, y)
    exact_posterior_mean = 4 / 5 * y.reshape(4, 500).mean(axis=0)
    assert np.std(model.predict(X[:500]) - exact_posterior_mean) < np.sqrt(1 / 5) / 3
    assert model.inclusion_["share"].idxmax() == "shop"
    assert model.predict_draws(X[:1].assign(shop="unseen")).std() == pytest.approx(1, abs=0.25)
    model.save(tmp_path / "model.bart")
    np.testing.assert_array_equal(load(tmp_path / "model.bart").predict(X), model.predict(X))
