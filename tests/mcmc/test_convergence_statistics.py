"""The R-hat, effective sample size and Monte Carlo error that the stopping rule uses."""

import numpy as np
import pytest

from bayestrees.mcmc.diagnostics import compute_r_hat_and_ess, estimate_mean_error


@pytest.fixture(scope="module")
def array_stats():
    from arviz_stats.base import array_stats  # lazily, as the import is slow

    return array_stats


@pytest.mark.parametrize("autocorrelation", [0.0, 0.9, 0.995])
def test_r_hat_and_ess_match_arviz(autocorrelation, array_stats):
    draws = np.random.default_rng(0).normal(size=(20, 4, 501))
    for step in range(1, draws.shape[2]):
        draws[..., step] += autocorrelation * draws[..., step - 1]
    draws[:5, 0] *= 1.5
    r_hat, ess = compute_r_hat_and_ess(draws)
    np.testing.assert_allclose(r_hat, array_stats.rhat(draws), atol=1e-4)
    assert np.median(ess / array_stats.ess(draws)) == pytest.approx(1, abs=0.02)


def test_r_hat_of_tied_draws_matches_arviz(array_stats):
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(20, 4, 500)) * (rng.random((20, 4, 500)) > 0.88)
    np.testing.assert_allclose(compute_r_hat_and_ess(draws)[0], array_stats.rhat(draws), rtol=1e-4)


def test_mean_error_of_constant_chains_is_the_standard_error_between_chains():
    chain_means = np.random.default_rng(0).normal(size=(4, 50))
    error = estimate_mean_error(chain_means.repeat(100, axis=0), 4, uses_whole_chains=True)
    np.testing.assert_allclose(error, chain_means.std(axis=0, ddof=1) / 2)
