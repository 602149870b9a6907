"""Interval checks, CRPS and the predictive check, on predictions with known defects."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bayestrees.comparison.coverage_checks import (
    Finding,
    Severity,
    check_intervals,
    compute_coverage_bands,
)
from bayestrees.comparison.fitting import PooledFits
from bayestrees.comparison.predictive import (
    CRPS_LEVELS,
    Simulation,
    compute_crps,
    compute_predictive_check,
)
from bayestrees.comparison.problem import Problem
from bayestrees.comparison.verdict import format_checks
from bayestrees.validation.splits import Split, SplitPlan

N_ROWS = 2000
SCALE = np.linspace(1, 5, N_ROWS)


class ZeroInflatedExponential:
    """An exponential value with `probability`, else zero; a subset of SciPy's interface."""

    def __init__(self, probability):
        self.probability = probability

    def rvs(self, random_state):
        return (random_state.random(N_ROWS) < self.probability) * random_state.exponential(SCALE)

    def mean(self):
        return self.probability * SCALE

    def ppf(self, q):
        return -SCALE * np.log(min((1 - q) / self.probability, 1))


DISTRIBUTIONS = {
    "normal": stats.norm(SCALE, SCALE),
    "skewed": stats.expon(scale=SCALE),
    "counts": stats.poisson(SCALE / 3),
    "zero-inflated": ZeroInflatedExponential(0.3),
    "sparse": ZeroInflatedExponential(0.04),
}


def build_inputs(y, prediction, lower, upper):
    rows, X = np.arange(len(y)), pd.DataFrame({"x": y})
    problem = Problem("y", np.empty(0), X, y, X, y, SplitPlan([Split(rows, rows)], ""))
    table = pd.DataFrame({"prediction": prediction, "lower": lower, "upper": upper}, rows)
    return problem, PooledFits(table, None, [])


def run_checks(y, *predictions):
    return check_intervals(*build_inputs(y, *predictions), 0.9)


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_true_distribution_rarely_fails_checks(name):
    distribution, rng, n_samples = DISTRIBUTIONS[name], np.random.default_rng(0), 60
    predictions = distribution.mean(), distribution.ppf(0.05), distribution.ppf(0.95)
    results = [
        run_checks(distribution.rvs(random_state=rng), *predictions) for _ in range(n_samples)
    ]
    failure_count = sum(
        any(check.severity == Severity.FAILED for check in checks) for checks in results
    )
    assert failure_count <= stats.binom.isf(0.001, n_samples, 4 * 0.01), "four checks at 1% each"
    assert sum(not checks for checks in results) > n_samples / 2


@pytest.mark.parametrize(
    ("name", "mean_factor", "levels", "expected"),
    [
        ("normal", 0.7, (0.05, 0.95), "biased"),
        ("zero-inflated", 0.3, (0.05, 0.95), "biased"),
        ("sparse", 0.05, (0.05, 0.95), "biased"),
        ("skewed", 1, (1e-9, 0.9), "lopsided"),
        ("zero-inflated", 1, (0.05, 0.88), "lopsided and too narrow"),
        ("normal", 1, (0.1, 0.9), "too narrow"),
        ("normal", 1, (0.01, 0.99), "cautious"),
    ],
)
def test_checks_identify_each_defect(name, mean_factor, levels, expected):
    distribution = DISTRIBUTIONS[name]
    y = distribution.rvs(random_state=np.random.default_rng(0))
    checks = run_checks(y, mean_factor * distribution.mean(), *map(distribution.ppf, levels))
    assert format_checks(checks) == expected


def test_negative_lower_bound_is_asymmetric_for_zero_inflated_target():
    distribution = DISTRIBUTIONS["zero-inflated"]
    y = distribution.rvs(random_state=np.random.default_rng(0))
    negative_bound, zero_bound = (
        {
            check.finding
            for check in run_checks(y, distribution.mean(), lower, distribution.ppf(0.95))
        }
        for lower in (-1, 0)
    )
    assert Finding.ASYMMETRY in negative_bound and Finding.ASYMMETRY not in zero_bound


def test_constant_width_fails_band_check_despite_marginal_coverage():
    y = DISTRIBUTIONS["normal"].rvs(random_state=np.random.default_rng(0))
    half_width = np.quantile(abs(y - SCALE), 0.9)
    checks = run_checks(y, SCALE, SCALE - half_width, SCALE + half_width)
    assert format_checks(checks) == "uneven"
    bands = compute_coverage_bands(*build_inputs(y, SCALE, SCALE - half_width, SCALE + half_width))
    assert checks[0].worst_band == bands.iloc[-1].to_dict()
    assert bands["rows"].tolist() == [400] * 5
    assert bands["coverage"].iloc[-1] == pytest.approx((abs(y - SCALE) <= half_width)[-400:].mean())


def test_large_insignificant_bias_is_inconclusive():
    y = np.append(np.zeros(497), [100.0, 200, 900])
    assert format_checks(run_checks(y, y.mean() / 4, 0, 0)) == "perhaps biased"


def test_small_sample_is_inconclusive():
    y = np.linspace(-1, 1, 20)
    assert format_checks(run_checks(y, 0, -0.95, 0.95)) == "too few rows to tell"


def test_crps_matches_normal_closed_form_and_is_proper():
    y = stats.norm.ppf((np.arange(N_ROWS) + 0.5) / N_ROWS)

    def compute_mean_crps(mean, std):
        return compute_crps(np.tile(stats.norm.ppf(CRPS_LEVELS, mean, std), (N_ROWS, 1)), y).mean()

    assert compute_mean_crps(0, 1) == pytest.approx(1 / np.sqrt(np.pi), rel=0.01)
    assert compute_mean_crps(0, 1) < min(
        compute_mean_crps(0.1, 1), compute_mean_crps(0, 0.9), compute_mean_crps(0, 1.1)
    )


@pytest.mark.parametrize("name", ["counts", "zero-inflated"])
def test_predictive_check_isolates_zeros_and_shows_out_of_support_values(name):
    rng = np.random.default_rng(0)
    y = DISTRIBUTIONS[name].rvs(random_state=rng).astype(float)

    def run_check(replicates):
        return compute_predictive_check([Simulation(y, replicates)], 0.9)

    well_specified = run_check(
        np.array([DISTRIBUTIONS[name].rvs(random_state=rng) for _ in range(50)], dtype=float)
    )
    assert well_specified.loc[0, ["start", "observed"]].tolist() == [0, (y == 0).mean()]
    assert well_specified[["observed", "simulated"]].sum().tolist() == pytest.approx([1, 1])
    deviations = (well_specified["observed"] - well_specified["simulated"]).abs()
    assert deviations.max() < 4 * np.sqrt(0.25 / N_ROWS)
    misspecified = run_check(rng.normal(y.mean(), y.std(), (50, N_ROWS)))
    lowest_bin = misspecified.loc[0]
    assert lowest_bin["end"] == lowest_bin["observed"] == 0 < lowest_bin["lower"]
