import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from bayestrees.comparison.formatting import format_number, format_with_std_error
from bayestrees.comparison.metrics import (
    estimate_auc,
    estimate_mean,
    estimate_precision_recall_f1,
    estimate_ratio,
)

seeds = st.integers(0, 2**32 - 1)


def test_error_rate_has_binomial_standard_error():
    error = estimate_mean(np.arange(60) < 14)
    assert (round(error.value, 3), round(error.compute_std_error(), 3)) == (0.233, 0.055)


@given(seeds, st.integers(2, 5), st.integers(20, 80))
def test_metrics_match_scikit_learn(seed, n_classes, n_rows):
    rng = np.random.default_rng(seed)
    observed, predicted = rng.integers(n_classes, size=(2, n_rows))
    observed[:2] = predicted[:2] = 0, 1
    average = "binary" if n_classes == 2 else "macro"
    expected = metrics.precision_recall_fscore_support(
        observed, predicted, average=average, zero_division=0
    )
    actual = estimate_precision_recall_f1(observed, predicted, n_classes)
    assert [estimate.value for estimate in actual.values()] == pytest.approx(expected[:3])
    tied_scores = rng.integers(5, size=n_rows).astype(float)
    assert estimate_auc(observed == 1, tied_scores).value == pytest.approx(
        metrics.roc_auc_score(observed == 1, tied_scores)
    )


STATISTICS = {
    "rmse": lambda y, x: estimate_mean(x**2).compute_sqrt(),
    "r2": lambda y, x: estimate_ratio((x - y) ** 2, (x - x.mean()) ** 2).compute_complement(),
    "auc": lambda y, x: estimate_auc(y, x),
    "precision": lambda y, x: estimate_precision_recall_f1(y, x > 0.5, 2)["precision"],
    "f1": lambda y, x: estimate_precision_recall_f1(y, x > 0.5, 2)["f1"],
    "macro f1": lambda y, x: estimate_precision_recall_f1(
        y * (1 + (x > 1)), np.digitize(x, [0, 1.5]), 3
    )["f1"],
    "paired auc": lambda y, x: estimate_auc(y, x) - estimate_auc(y, np.sin(x)),
}


@pytest.mark.slow
@pytest.mark.parametrize("cluster_size", [1, 4])
@pytest.mark.parametrize("name", STATISTICS)
def test_standard_errors_match_sampling_deviation(name, cluster_size):
    rng, n_samples = np.random.default_rng(0), 400
    clusters = np.arange(300).repeat(cluster_size) if cluster_size > 1 else None
    estimates = []
    for _ in range(n_samples):
        y = rng.random(300) < 0.3
        x = y + rng.normal(size=300)
        estimates.append(STATISTICS[name](y.repeat(cluster_size), x.repeat(cluster_size)))
    sampling_deviation = np.std([estimate.value for estimate in estimates])
    mean_std_error = np.mean([estimate.compute_std_error(clusters) for estimate in estimates])
    assert mean_std_error == pytest.approx(sampling_deviation, rel=4 / np.sqrt(2 * n_samples))


@pytest.mark.parametrize(("wins", "losses"), [(2, 0), (4, 0), (5, 0), (8, 0), (9, 3), (30, 10)])
def test_margin_agrees_with_exact_sign_test(wins, losses):
    difference = estimate_mean(np.repeat([1.0, -1.0, 0.0], [wins, losses, 500]))
    assert (difference.value > difference.compute_margin(None)) == (
        stats.binomtest(wins, wins + losses).pvalue < 0.05
    )


def test_auc_standard_error_matches_delong():
    scores, is_positive = np.random.default_rng(0).integers(9, size=60) * 1.0, np.arange(60) < 5
    pairs = (np.sign(scores[is_positive, None] - scores[~is_positive]) + 1) / 2
    variance = pairs.mean(axis=1).var(ddof=1) / 5 + pairs.mean(axis=0).var(ddof=1) / 55
    assert estimate_auc(is_positive, scores).compute_std_error() == pytest.approx(np.sqrt(variance))


def test_undefined_estimates_are_nan():
    assert np.isnan(estimate_mean(np.ones(5), mask=np.zeros(5)).compute_std_error())
    assert np.isnan(estimate_auc(np.ones(5, dtype=bool), np.arange(5.0)).value)
    assert np.isnan(estimate_mean(np.arange(5.0)).compute_margin(np.zeros(5, dtype=int)))


@given(st.floats(-1e300, 1e300, allow_subnormal=False))
def test_format_number_retains_three_significant_digits(value):
    assert float(format_number(value).replace(",", "")) == pytest.approx(value, rel=0.0051, abs=0)


def test_standard_error_has_same_decimals_as_value():
    assert format_with_std_error("auc", 0.9281, 0.0086) == "0.928 ± 0.009"
    assert format_with_std_error("error", 14 / 60, 0.0546) == "23.3% ± 5.5%"
    assert format_with_std_error("rmse", 12345.6, np.nan) == "12,346"
