import numpy as np
import pytest
from scipy.special import logit

from bayestrees.data.examples import simulate_rollbacks, simulate_survey

ROLLBACKS = simulate_rollbacks(20_000)


@pytest.mark.parametrize("simulate_table", [simulate_rollbacks, simulate_survey])
def test_seed_determines_table(simulate_table):
    assert simulate_table(50, seed=1).equals(simulate_table(50, seed=1))
    assert not simulate_table(50, seed=1).equals(simulate_table(50, seed=2))


def test_rollbacks_are_a_minority_drawn_from_true_probability():
    probability = ROLLBACKS["true_probability"]
    assert 0.1 < probability.mean() < 0.3
    excess_count = (ROLLBACKS["rollback"] == "yes").sum() - probability.sum()
    assert abs(excess_count) < 4 * np.sqrt((probability * (1 - probability)).sum())


def test_error_rate_has_largest_correlation_and_batch_has_none():
    correlations = ROLLBACKS.select_dtypes("number").corr("spearman")["true_probability"].abs()
    assert correlations.drop("true_probability").idxmax() == "canary_error_rate"
    assert correlations["batch"] < 4 / np.sqrt(len(ROLLBACKS))


def test_error_rate_slope_increases_with_dependency_count():
    def fit_slope(query):
        rows = ROLLBACKS.query(f"{query} and canary_error_rate < 0.06")
        return np.polyfit(rows["canary_error_rate"], logit(rows["true_probability"]), 1)[0]

    assert fit_slope("dependency_count >= 8") > 2 * fit_slope("dependency_count <= 2")


def test_mean_biomass_increases_with_biome_moisture():
    means = simulate_survey().groupby("biome")["biomass"].mean()
    assert means.sort_values().index.tolist() == ["desert", "grassland", "forest"]
