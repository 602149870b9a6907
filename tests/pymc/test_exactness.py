"""The step against reference posteriors, and against simulation from the prior."""

import itertools

import numpy as np
import pymc as pm
import pytest
from pymc.step_methods import CompoundStep
from scipy import special, stats

from bayestrees import BARTRegressor
from bayestrees.pymc import BART, BARTStep
from bayestrees.pymc.chain import TermChain
from bayestrees.pymc.packing import LocationScale
from bayestrees.pymc.term import TermFunction, TermSettings, TermTable
from bayestrees.terms.rows import PRECISION
from bayestrees.terms.soft_trees.state import PERTURB
from tests.problems import assert_mean_close

X = np.array([[0.0], [0.3], [0.6], [1.0]])
TABLE = TermTable.learn(X)


def create_chain(rng, **settings):
    return TermChain(TermFunction(TABLE, TermSettings(**settings)), X, LocationScale(0, 1), rng)


def sample_prior(n_draws, **settings):
    """The fit at `X` and the number of splits, for independent draws."""
    rng, fits, split_counts = np.random.default_rng(1), [], []
    for _ in range(n_draws):
        chain = create_chain(rng, **settings)
        chain.sample_prior()
        chain.record_draw()
        fits.append(chain.fit)
        split_counts.append(len(chain.draw.trees.splits))
    return np.array(fits), np.array(split_counts)


def compute_statistics(fits, split_counts):
    return [*fits.T, np.abs(fits[:, 0]), np.abs(fits[:, 3] - fits[:, 0]), split_counts]


@pytest.fixture(scope="module")
def prior_draws():
    return sample_prior(3000, n_trees=3)


@pytest.mark.slow
def test_prior_has_the_expected_split_count_and_student_t_marginal():
    fits, split_counts = sample_prior(1000, n_trees=3, soft=False)
    expected_per_tree = 0.0
    for depth in range(20, -1, -1):
        expected_per_tree = 0.95 / (1 + depth) ** 2 * (1 + 2 * expected_per_tree)
    assert_mean_close(split_counts, 3 * expected_per_tree)
    assert stats.kstest(fits[:, 1], stats.t(3).cdf).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("run_length", [1, 3, 12])
def test_surrogate_transitions_match_importance_sampling(prior_draws, run_length):
    """The surrogate is centered far from the posterior, so this tests the Metropolis correction."""
    y = np.array([0, 0, 1, 3])

    def compute_logp(fit):
        return (y * fit - np.exp(fit)).sum(axis=-1)

    chain = create_chain(np.random.default_rng(0), n_trees=3)
    chain.run_length, chain.surrogate.center = run_length, np.array([-0.2, -1.0, 0.5, -0.5])
    fits, split_counts, n_sweeps = [], [], max(run_length, 3)
    for _ in range(3000):
        chain.update_state(compute_logp, lambda fit: y - np.exp(fit), n_sweeps, adaptation_rate=0.0)
        fits.append(chain.fit)
        split_counts.append(chain.tree_state.prior["n_splits"][0])
    weights = special.softmax(compute_logp(prior_draws[0]))
    statistics = compute_statistics(np.array(fits), np.array(split_counts))
    for sampled, prior in zip(statistics, compute_statistics(*prior_draws), strict=True):
        expected = weights @ prior
        standard_error = np.sqrt(weights**2 @ (prior - expected) ** 2)
        assert_mean_close(sampled, expected, 3 * standard_error)


def test_surrogate_is_independent_of_the_trees_after_tuning():
    """Otherwise the ratio would lack a term, which is too small for importance sampling to show."""
    chain, gradient_inputs = create_chain(np.random.default_rng(0), n_trees=3), []

    def compute_gradient(fit):
        gradient_inputs[-1].append(fit)
        return -2 * fit

    for _ in range(3):
        gradient_inputs.append([])
        chain.update_state(lambda fit: -fit @ fit, compute_gradient, 3, adaptation_rate=0.0)
    assert chain.fit.any()
    np.testing.assert_array_equal(gradient_inputs[0], gradient_inputs[2])


@pytest.mark.slow
def test_run_of_updates_is_reversible():
    """Consecutive states must be exchangeable. With a fixed update order they are not, because
    the second tree is conditioned on the first tree's latest update."""
    chain = create_chain(np.random.default_rng(0), n_trees=2, sparse=False)
    chain.rows[PRECISION, :4] = 3.0
    (_, workspace), trees = chain.workspaces[0], chain.tree_state.trees
    states, is_perturb_first = [], []
    for _ in range(10_001):
        chain.propose_run(0, 2, 1)
        roots = trees["splits"][:, 1]
        states.append(roots["value"] * np.sign(roots["slope"]) * (trees["size"] > 1))
        is_perturb_first.append(workspace.proposals["move"][0] == PERTURB)
    first, second = np.tanh(states).T
    assert_mean_close(first[:-1] * second[1:] - first[1:] * second[:-1], 0.0)
    assert_mean_close(is_perturb_first[1:], 0.5)


def test_intercept_shift_ratio_matches_the_leaf_prior_density():
    chain = create_chain(np.random.default_rng(0), n_trees=5)
    chain.prior = LocationScale(7.0, 3.0)
    chain.sample_prior()
    chain.record_draw()

    def compute_log_prior():
        sum_of_squares = 0.0
        for tree in chain.tree_state.trees:
            leaves = {0: float(tree["splits"]["value"][0])}
            for slot, split in enumerate(tree["splits"][1 : tree["size"]], start=1):
                left = leaves.pop(split["node"])
                leaves |= {2 * slot - 1: left, 2 * slot: left + float(split["value"])}
            sum_of_squares += np.square(list(leaves.values())).sum()
        return -chain.tree_state.prior["leaf_precision"][0] * sum_of_squares / 2

    initial_log_prior, initial_values = compute_log_prior(), chain.values
    log_ratio = chain.compute_shift_ratio(2.0)
    chain.shift_values(2.0)
    assert compute_log_prior() - initial_log_prior == pytest.approx(log_ratio, rel=1e-4)
    chain.record_draw()
    np.testing.assert_allclose(chain.values, initial_values + 2.0, rtol=1e-5)


class CountModel:
    """Counts with an intercept and non-centered group effects. The observations are replaceable."""

    names = ("intercept", "sd_log__", "z", "f")

    def __init__(self):
        rows, self.group = np.random.default_rng(0).random((12, 2)), np.arange(12) % 3
        with pm.Model() as self.model:
            f = BART("f", rows, n_trees=4, mean=0.5, scale=0.3)
            intercept, sd = pm.Normal("intercept", 0, 0.4), pm.LogNormal("sd", -1, 0.5)
            z = pm.Normal("z", shape=3)
            # Bounded, since the prior's tails are too heavy to exponentiate.
            rate = 30 * pm.math.sigmoid(f + intercept + sd * z[self.group] - 3)
            pm.Poisson("y", rate, observed=pm.Data("counts", np.ones(12, int)))
            self.tree_step = BARTStep(sweeps=4)
            self.step = CompoundStep([self.tree_step, pm.NUTS([intercept, sd, z])])
        self.initial_state, self.initial_point = (
            self.step.sampling_state,
            self.model.initial_point(),
        )
        by_variable = pm.draw([intercept, sd, z, f], 2000, random_seed=0)
        by_variable[1] = np.log(by_variable[1])
        self.prior_draws = [
            dict(zip(self.names, values, strict=True)) for values in zip(*by_variable, strict=True)
        ]

    def compute_predictor(self, draw):
        return draw["f"] + draw["intercept"] + np.exp(draw["sd_log__"]) * draw["z"][self.group]

    def resample_observations(self, draw, rng):
        rate = 30 * special.expit(self.compute_predictor(draw) - 3)
        self.model.set_data("counts", rng.poisson(rate))

    def compute_statistics(self, draw):
        f, predictor = draw["f"], self.compute_predictor(draw)
        parameters = draw["intercept"], draw["sd_log__"], draw["z"].mean()
        return np.array([*parameters, f.mean() - 0.5, f[0] - f[1], predictor[0], predictor[5]])

    def generate_draws(self, rng, tune):
        """An infinite iterator over one chain's draws after tuning."""
        self.step.sampling_state, point = self.initial_state, self.initial_point
        self.step.setup_chain(rng, tune, 0)
        for index in itertools.count():
            if index == tune:
                self.step.stop_tuning()
            point, _ = self.step.step(point)
            if index >= tune:
                yield point | {"f": self.tree_step.chains["f_trees"].values}


@pytest.fixture(scope="module")
def count_model():
    return CountModel()


@pytest.mark.slow
def test_simulation_based_calibration(count_model):
    """The true value's rank among the draws of a chain, tuned from the start, is uniform."""
    rng, ranks = np.random.default_rng(0), []
    for truth in count_model.prior_draws[:40]:
        count_model.resample_observations(truth, rng)
        draws = itertools.islice(count_model.generate_draws(rng, tune=25), 0, 38, 2)
        statistics = np.array([count_model.compute_statistics(draw) for draw in draws])
        ranks.append(np.sum(statistics < count_model.compute_statistics(truth), axis=0))
    quantiles = (np.array(ranks) + rng.random(np.shape(ranks))) / 20
    for values in (quantiles, np.abs(2 * quantiles - 1)):  # bias, then dispersion
        assert stats.kstest(values, "uniform").pvalue.min() > 0.01 / 14


@pytest.mark.slow
def test_successive_conditional_simulation_preserves_the_prior(count_model):
    """Geweke's test, which detects far smaller errors, including those of the ridge moves."""
    rng, sampled = np.random.default_rng(1), []
    count_model.resample_observations(count_model.prior_draws[0], rng)
    for draw in itertools.islice(count_model.generate_draws(rng, tune=100), 4000):
        sampled.append(count_model.compute_statistics(draw))
        count_model.resample_observations(draw, rng)
    ridge_variables = [list(ridge.directions) for ridge in count_model.tree_step.ridges]
    assert ridge_variables == [["intercept"], ["z"]]
    expected = np.array([count_model.compute_statistics(draw) for draw in count_model.prior_draws])
    for transform in (np.tanh, lambda x: np.tanh(np.abs(x))):
        for values, prior in zip(transform(sampled).T, transform(expected).T, strict=True):
            assert_mean_close(values, prior.mean(), 2 * stats.sem(prior))


@pytest.mark.slow
def test_normal_model_matches_the_regressor_posterior():
    rng = np.random.default_rng(0)
    rows = rng.random((80, 2))
    y = 500 + 40 * np.sin(4 * rows[:, 0]) + rng.normal(0, 10, 80)
    options = {"family": "normal", "n_trees": 10, "varying_noise": False, "deep": False}
    regressor = BARTRegressor(chains=2, draws=10_000, random_state=0, **options).fit(rows, y)
    _, dof, prior_variance = regressor.training_statistics_.likelihoods[0].parameters
    with pm.Model():
        f = BART("f", rows, n_trees=10)
        variance = pm.InverseGamma("variance", dof / 2, dof * prior_variance * y.var() / 2)
        pm.Normal("y", f, variance**0.5, observed=y)
        data = pm.sample(500, tune=150, chains=1, random_seed=0, quiet=True)
    assert data.sample_stats["bart_acceptance"].mean() > 0.995  # the surrogate is the likelihood
    draws = data.posterior["f"].to_numpy()[0]
    expected = regressor.predict_draws(rows).reshape(-1, 80)
    sigma = data.posterior["variance"].to_numpy() ** 0.5
    pairs = [(sigma, regressor.posterior_.parameters["sigma"])]
    for row in range(0, 80, 10):
        center = expected[:, row].mean()
        pairs += [(draws[:, row], expected[:, row])]
        pairs += [(np.abs(draws[:, row] - center), np.abs(expected[:, row] - center))]
    for values, reference in pairs:
        standard_error = stats.sem(reference.reshape(50, -1).mean(axis=1))
        assert_mean_close(values, reference.mean(), 2 * standard_error)
