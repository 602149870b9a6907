"""`BARTStep`: default priors, ridge detection, unsupported models and pickling."""

import gc
import pickle
import subprocess
import sys

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from joblib import wrap_non_picklable_objects
from pytensor import wrap_py

from bayestrees import InputError
from bayestrees.pymc import BART, BARTStep
from bayestrees.pymc.density import infer_priors
from bayestrees.pymc.ridges import find_ridges

RNG = np.random.default_rng(0)
X, NOISE = RNG.random((24, 2)), RNG.standard_normal(24)
GROUP, TREATED = np.arange(24) % 3, np.arange(24) % 2
COUNTS = RNG.poisson(1, 24)


def build_step(add_likelihood):
    with pm.Model() as model:
        add_likelihood(BART("f", X, n_trees=2))
        return model, BARTStep(compile_kwargs={"mode": "FAST_COMPILE"})


@pytest.mark.parametrize("y", [5e6 + 3e4 * NOISE, 1e-5 * NOISE, np.maximum(100 * NOISE - 90, 0)])
def test_default_prior_of_a_location_follows_the_outcome(y):
    _, step = build_step(lambda f: pm.StudentT("y", nu=4, mu=f, sigma=y.std() / 9, observed=y))
    mean, scale = step.priors["f_trees"]
    assert (mean - y.mean()) / y.std() == pytest.approx(0, abs=0.01)
    assert scale == pytest.approx(1.5 * y.std(), rel=0.01)


def test_default_prior_on_a_link_scale_is_centered_on_the_overall_rate():
    _, step = build_step(lambda f: pm.Poisson("y", 1000 * pt.exp(f), observed=COUNTS))
    assert step.priors["f_trees"] == pytest.approx((np.log(COUNTS.mean() / 1000), 1.5), abs=1e-3)


def test_default_prior_is_inferred_through_a_latent_variable():
    y = 5000 + 100 * NOISE
    _, step = build_step(lambda f: pm.Normal("y", pm.Normal("true", f, 10), 5, observed=y))
    assert step.priors["f_trees"] == pytest.approx((y.mean(), 1.5 * y.std()), rel=0.001)


def test_baseline_term_takes_the_intercept_even_if_the_effect_is_defined_first():
    y = 1000 + NOISE
    _, step = build_step(lambda f: pm.Normal("y", BART("base", X) + f * TREATED, observed=y))
    assert abs(step.priors["f_trees"].mean) < 1
    assert step.priors["base_trees"].mean == pytest.approx(1000, abs=1)


ORDERED = {"transform": pm.distributions.transforms.ordered}
RIDGE_CASES = {
    "none": (lambda f: f * pm.Normal("b", 1) + pm.ZeroSumNormal("z", shape=3)[GROUP], []),
    "scaled": (lambda f: f + 0.25 * pm.Normal("z", shape=3)[GROUP], [("z", 4, 1)]),
    "column of ones": (
        lambda f: f + np.column_stack([NOISE, np.ones(24)]) @ pm.Normal("b", shape=2),
        [("b", 1, [0, 1])],
    ),
    "cut points": (
        lambda f: f - pm.Normal("c", [-1, 0, 1], **ORDERED)[GROUP],
        [("c_ordered__", -1, [1, 0, 0])],
    ),
}


@pytest.mark.parametrize(("build_predictor", "expected"), RIDGE_CASES.values(), ids=RIDGE_CASES)
def test_find_ridges_returns_each_variable_rate_and_direction(build_predictor, expected):
    model, step = build_step(lambda f: pm.Normal("y", build_predictor(f), observed=NOISE))
    _, values = infer_priors(model, step.density, step.sites)
    actual = [
        (name, round(ridge.rate, 6), direction.tolist())
        for ridge in find_ridges(step.density, values | {"f_trees": NOISE / 2}, {"f_trees": 1.0})
        for name, direction in ridge.directions.items()
    ]
    assert actual == expected


def add_nondifferentiable_likelihood(f):
    copy_vector = wrap_py([pt.dvector], [pt.dvector])(np.copy)
    pm.Normal("y", copy_vector(f), observed=NOISE)


@pytest.mark.parametrize(
    ("add_likelihood", "message"),
    [
        (lambda f: pm.MvNormal("y", f, np.eye(24) + 0.5, observed=NOISE), "coupled rows"),
        (lambda f: pm.Normal("y", f + pm.Normal("b") * f.mean(), observed=NOISE), "coupled rows"),
        (lambda f: pm.Normal("y", f[:12] - f[12:], observed=NOISE[:12]), "coupled rows"),
        (lambda f: pm.Normal("y", pm.Minibatch(NOISE, batch_size=24), observed=NOISE), "random"),
        (lambda f: BART("g", pm.Normal("latent", shape=(24, 2))), "Expected `X` to be data"),
        (lambda f: pm.set_data({"f_X": X + 5}), "Build the model again"),
        (lambda f: BART("g", X, scale=0), "`scale`.* greater than 0"),
        (add_nondifferentiable_likelihood, "derivative"),
    ],
)
def test_unsupported_model_is_rejected(add_likelihood, message):
    with pytest.raises(InputError, match=message):
        build_step(add_likelihood)


def test_row_may_enter_several_likelihood_terms():
    def add_likelihood(f):
        pm.Normal("y", f[GROUP], observed=NOISE)
        pm.Poisson("n", pt.exp(f), observed=COUNTS)

    _, step = build_step(add_likelihood)
    assert step.sites[0].name == "f_trees"


def sample_packed_draws(step, point):
    return np.array([step.step(point)[0]["f_trees"] for _ in range(5)])


def pickle_used_step():
    """A step that has sampled, pickled with its point, and the original's next draws."""
    model, step = build_step(lambda f: pm.Poisson("y", pt.exp(f), observed=COUNTS))
    point = model.initial_point()
    step.setup_chain(np.random.default_rng(0), 10, 0)
    sample_packed_draws(step, point)
    # A PyMC model needs cloudpickle, which this wrapper applies.
    pickled = pickle.dumps(wrap_non_picklable_objects((step, point), keep_wrapper=False))
    return pickled, sample_packed_draws(step, point)


def test_unpickled_step_continues_its_chain():
    """A chain holds native addresses of its arrays, and a copy must not reuse them."""
    pickled, expected = pickle_used_step()
    gc.collect()
    np.testing.assert_array_equal(sample_packed_draws(*pickle.loads(pickled)), expected)
    assert len(np.unique(expected[:, 0])) > 1


@pytest.mark.slow
def test_unpickled_step_continues_its_chain_in_another_process(tmp_path):
    """There the addresses of the kernels differ too."""
    pickled, expected = pickle_used_step()
    script = """
import pickle, sys, numpy as np
step, point = pickle.load(sys.stdin.buffer)
np.save("draws.npy", [step.step(point)[0]["f_trees"] for _ in range(5)])
"""
    subprocess.run([sys.executable, "-c", script], input=pickled, cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "draws.npy"), expected)
