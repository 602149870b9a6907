import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from bayestrees.gate import risks
from bayestrees.gate.risks import RiskSample, certify_cutoff, select_pilot_rows


def compute_cutoff(doubt, is_error, limit, delta=0.05, groups=None):
    pilot = select_pilot_rows(np.arange(len(doubt)) if groups is None else groups, limit, delta)
    samples = [RiskSample(limit, is_error[~pilot])]
    groups = None if groups is None else groups[~pilot]
    return certify_cutoff(doubt[~pilot], samples, delta, doubt[pilot], groups)


def test_minimum_sample_size_for_5_percent_is_59():
    doubt, no_errors = np.linspace(0, 0.4, 59), np.zeros(59, dtype=bool)
    assert compute_cutoff(doubt, no_errors, 0.05) >= 0.4
    assert compute_cutoff(doubt[:58], no_errors[:58], 0.05) is None
    assert compute_cutoff(doubt, np.arange(59) == 58, 0.05) is None


def test_early_losses_do_not_stop_search():
    doubt = np.arange(1000, dtype=float)
    assert compute_cutoff(doubt, doubt < 10, 0.05) >= 995


def test_cutoff_does_not_split_tied_rows():
    assert compute_cutoff(np.ones(1000), np.arange(1000) >= 900, 0.05) is None


def test_sequence_starts_are_independent_of_tested_rows(monkeypatch):
    """Learn-then-Test's guarantee requires this."""
    recorded, choose_starts = [], risks._choose_starts

    def record_starts(*arguments):
        recorded.append(choose_starts(*arguments))
        return recorded[-1]

    monkeypatch.setattr(risks, "_choose_starts", record_starts)
    rng, pilot = np.random.default_rng(0), select_pilot_rows(np.arange(900), 0.1, 0.05)
    first = rng.random(900)
    for doubt in (first, np.where(pilot, first, np.where(first < 0.5, np.inf, 3 * first))):
        compute_cutoff(doubt, rng.random(900) < 0.05, 0.1)
    assert recorded[0] == recorded[1] and len(recorded[0]) == 2 and pilot.sum() == 45


# The error probability as a function of doubt, which is uniform on [0, 1].
ERROR_CURVES = {
    "constant above limit": lambda doubt: np.full_like(doubt, 0.101),
    "linear": lambda doubt: 0.4 * doubt,
    "step": lambda doubt: np.where(doubt < 0.3, 0.095, 0.115),
    "cosine": lambda doubt: 0.1 + 0.09 * np.cos(20 * doubt),
}


@pytest.mark.slow
@pytest.mark.parametrize("curve", ERROR_CURVES.values(), ids=ERROR_CURVES)
@pytest.mark.parametrize("n_rows", [60, 600])
def test_violation_rate_is_at_most_delta(curve, n_rows):
    rng = np.random.default_rng(0)
    grid = (np.arange(2000) + 0.5) / 2000
    n_repeats, n_violations = 600, 0
    for _ in range(n_repeats):
        doubt = rng.random(n_rows)
        cutoff = compute_cutoff(doubt, rng.random(n_rows) < curve(doubt), 0.1, 0.1)
        n_violations += cutoff is not None and curve(grid[grid <= cutoff]).mean() > 0.1
    assert n_violations <= binom.ppf(0.999, n_repeats, 0.1)


def test_miss_violation_rate_matches_order_statistic():
    rng, n_repeats, positives = np.random.default_rng(0), 1000, np.arange(300) < 100
    samples, no_pilot = [RiskSample(0.1, positives, positives)], np.empty(0)
    # Doubt is uniform, so a cutoff is also the fraction of positive rows that it automates.
    cutoffs = np.array(
        [certify_cutoff(rng.random(300), samples, 0.1, no_pilot) for _ in range(n_repeats)]
    )
    violation_probability = binom.cdf(binom.ppf(0.1, 100, 0.1) - 1, 100, 0.1)
    low, high = binom.interval(0.999, n_repeats, violation_probability)
    assert low <= (cutoffs > 0.1).sum() <= high


@pytest.mark.slow
@pytest.mark.parametrize("errors_in_large_groups", [False, True])
def test_grouped_test_controls_risk_where_row_test_fails(errors_in_large_groups):
    rng, n_repeats, n_violations = np.random.default_rng(0), 120, np.zeros(2)
    for _ in range(n_repeats):
        if errors_in_large_groups:  # 3% of groups, and 21% of rows
            sizes = np.where(rng.random(150) < 0.1, 30, 1)
            is_bad_group = (sizes > 1) & (rng.random(150) < 0.27)
        else:
            sizes, is_bad_group = np.full(150, 8), rng.random(150) < 0.105
        groups = np.repeat(np.arange(150), sizes)
        doubt, is_error = rng.random(150)[groups], is_bad_group[groups]
        n_violations += [
            compute_cutoff(doubt, is_error, 0.1, 0.1, grouping) is not None
            for grouping in (groups, None)
        ]
    assert n_violations[0] <= binom.ppf(0.999, n_repeats, 0.1) < n_violations[1]


@pytest.mark.slow
@given(st.integers(1, 80), st.integers(1, 30), st.integers(0, 2**32 - 1))
def test_grouped_p_values_match_brute_force(n_rows, n_groups, seed):
    rng = np.random.default_rng(seed)
    doubt, groups = rng.integers(9, size=n_rows) / 1.0, rng.integers(n_groups, size=n_rows)
    is_error, cutoffs = rng.random(n_rows) < 0.2, np.arange(-1.0, 9)
    p_values = risks._compute_p_values(
        cutoffs, doubt, np.where(is_error, doubt, np.inf), groups, 0.3
    )
    order = np.random.default_rng(0).permutation(n_rows)
    for cutoff, p_value in zip(cutoffs, p_values, strict=True):
        rows = order[doubt[order] <= cutoff]
        _, first, sizes = np.unique(groups[rows], return_index=True, return_counts=True)
        weight = len(rows) / max(np.square(sizes).sum(), 1)
        by_rows = risks.compute_binomial_p_value(
            weight * is_error[rows].sum(), weight * len(rows), 0.3
        )
        by_groups = binom.cdf(is_error[rows[first]].sum(), len(first), 0.3)
        assert p_value == pytest.approx(max(by_rows, by_groups))


@given(st.integers(1, 400), st.integers(1, 50), st.floats(0, 0.4), st.integers(0, 2**32 - 1))
def test_accepted_rows_pass_binomial_test(n_rows, n_values, rate, seed):
    rng = np.random.default_rng(seed)
    doubt = rng.integers(n_values, size=n_rows) / n_values
    is_error = rng.random(n_rows) < rate * doubt
    cutoff = compute_cutoff(doubt, is_error, 0.1)
    if cutoff is not None:
        accepted = is_error[(doubt <= cutoff) & ~select_pilot_rows(np.arange(n_rows), 0.1, 0.05)]
        assert binom.cdf(accepted.sum(), len(accepted), 0.1) <= 0.05 + 1e-12
