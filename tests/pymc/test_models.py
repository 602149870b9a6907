"""A BART term through the public API: sampling, predicting, saving, explaining and gating."""

import gc
import multiprocessing
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy.special import expit

from bayestrees import InputError, ReviewGate
from bayestrees.explain import partial_dependence
from bayestrees.pymc import BART, fitted_outcome, fitted_term, set_data
from bayestrees.pymc.term import find_sites

pytestmark = pytest.mark.slow

COLUMNS = ["age", "region", "noise"]
INPUTS = {"years": "years", "clinic": "clinic"}
QUIET = {"quiet": True, "compute_convergence_checks": False}


def simulate_visits(n_rows, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": np.where(rng.random(n_rows) < 0.15, np.nan, rng.uniform(20, 80, n_rows)),
            "region": rng.choice(["north", "south", "east"], n_rows),
            "noise": rng.random(n_rows),
            "years": rng.uniform(0.5, 3, n_rows),
            "clinic": rng.integers(6, size=n_rows),
        }
    )
    effect = ((table["age"] - 50) / 30).fillna(-1) + 0.8 * (table["region"] == "south")
    table["mean"] = table["years"] * np.exp(1 + effect + 0.3 * (table["clinic"] - 2.5))
    return table.assign(visits=rng.poisson(table["mean"]))


def build_visits_model(table, **options):
    with pm.Model() as model:
        f = BART("f", table[COLUMNS], n_trees=10, dims="row", **options)
        years, clinic = (pm.Data(name, table[name].to_numpy(), dims="row") for name in INPUTS)
        effect = pm.Normal("effect", pm.Normal("intercept", 0, 2), 0.5, shape=6)
        mean = pm.Deterministic("mean", years * pm.math.exp(f + effect[clinic]), dims="row")
        pm.Poisson("visits", mean, observed=table["visits"].to_numpy(), dims="row")
    return model


@pytest.fixture(scope="module")
def fit():
    table = simulate_visits(300, 0)
    with build_visits_model(table) as model:
        data = pm.sample(200, tune=200, chains=2, cores=1, random_seed=0, **QUIET)
    return SimpleNamespace(model=model, data=data, table=table)


def sample_predictions(data, rows):
    set_data({"f_X": rows, **{name: rows[name].to_numpy() for name in INPUTS}})
    result = pm.sample_posterior_predictive(
        data, var_names=["mean", "visits"], predictions=True, progressbar=False, random_seed=0
    )
    return result.predictions


def test_term_mixes_with_the_intercept_and_group_effects(fit):
    posterior = fit.data.posterior.to_dataset()
    assert posterior["intercept"].std() > 0.5  # it is weakly identified
    assert az.ess(posterior[["intercept", "effect", "f"]]).min().to_dataarray().min() > 60


def test_predictions_pair_trees_with_the_parameters_of_the_same_draw(fit):
    indices, thinned = [5, 3, 200], fit.data.isel(draw=slice(None, None, -7))
    with build_visits_model(fit.table):
        actual = sample_predictions(thinned, fit.table.iloc[indices, ::-1])["mean"]
        np.testing.assert_allclose(actual, thinned.posterior["mean"][..., indices], rtol=1e-12)
        new_rows = simulate_visits(400, 1)
        draws = sample_predictions(thinned, new_rows)
    assert np.log(draws["mean"].mean(("chain", "draw")).to_numpy() / new_rows["mean"]).std() < 0.15
    assert draws["visits"].shape == (2, 29, 400)


def test_trees_load_from_netcdf_in_another_process(fit, tmp_path):
    fit.data.to_netcdf(tmp_path / "fit.nc")
    script = """
import arviz as az, numpy as np, pandas as pd
from bayestrees.pymc import fitted_term
term = fitted_term(az.from_netcdf("fit.nc"), "f")
np.save("draws.npy", term.predict_draws(pd.read_parquet("rows.parquet")))
"""
    rows = fit.table[:9]
    rows.to_parquet(tmp_path / "rows.parquet")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "draws.npy"), fit.data.posterior["f"][..., :9])
    loaded = az.from_netcdf(tmp_path / "fit.nc")
    with build_visits_model(rows, like=loaded):
        actual = sample_predictions(loaded, rows)["mean"]
    np.testing.assert_allclose(actual, fit.data.posterior["mean"][..., :9], rtol=1e-12)


def test_mismatched_table_corrupt_trees_and_invalid_data_are_rejected(fit):
    trees = fit.data.posterior["f_trees"].to_numpy()[0]

    def evaluate_term(model, packed):
        return model["f"].eval({model["f_trees"]: packed}, mode="FAST_COMPILE")

    with pytest.raises(InputError, match="another table"):
        evaluate_term(build_visits_model(simulate_visits(300, 1)), trees[0])
    with pytest.raises(InputError, match="damaged"):
        evaluate_term(fit.model, trees[0].astype(float).astype(np.int64))
    with build_visits_model(fit.table) as model, pytest.raises(InputError, match="set_data"):
        pm.set_data({"f_X": np.ones((300, 3))})
        evaluate_term(model, trees[0])
    with pytest.raises(InputError, match=r"keys of `new_data` among .*; got 'X'"):
        set_data({"X": fit.table}, model)


def test_fitted_term_has_inclusion_partial_dependence_and_diagnostics(fit):
    term = fitted_term(fit.data, "f", centred=True)
    assert (term.inclusion_["rate"][["age", "region"]] == 1).all()
    assert term.inclusion_["share"].idxmin() == "noise"
    by_region = partial_dependence(term, fit.table, "region").average
    assert by_region["mean"]["south"] - by_region["mean"]["north"] == pytest.approx(0.8, abs=0.15)
    assert (by_region["upper"] - by_region["lower"]).max() < 0.2
    assert term.diagnostics_.parameters == ["intercept", "f_level"]
    assert term.diagnostics_.summary()["r_hat_median"] < 1.05
    assert not fitted_term(fit.data.isel(draw=slice(8)), "f").diagnostics_.converged
    with pytest.raises(InputError, match="no BART term named 'g'"):
        fitted_term(fit.data, "g")


def test_fitted_outcome_predicts_from_a_frame_and_validates_inputs(fit):
    outcome = fitted_outcome(fit.data, "visits", inputs=INPUTS, model=fit.model)
    expected = fit.data.posterior["mean"].mean(("chain", "draw"))
    np.testing.assert_allclose(outcome.predict(fit.table[:20]), expected[:20])
    new_rows = simulate_visits(600, 2)
    lower, upper = outcome.predict_interval(new_rows, 0.9, "predictive").T
    assert 0.88 < new_rows["visits"].between(lower, upper).mean() < 0.98  # integer bounds overcover
    assert (outcome.predict_interval(new_rows, 0.9, "predictive")[:, 1] == upper).all()
    messages = {0.5: "integers for 'clinic'", 6: "group that", -1: "'clinic' >= 0"}
    for clinic, message in messages.items():
        with pytest.raises(InputError, match=message):
            outcome.predict(new_rows.assign(clinic=clinic))
    with pytest.raises(InputError, match="'years', which has a value for each training row"):
        fitted_outcome(fit.data, "visits", inputs={"clinic": "clinic"}, model=fit.model)


def test_gate_controls_the_error_rate_of_a_fitted_outcome(fit):
    outcome = fitted_outcome(fit.data, "visits", inputs=INPUTS, model=fit.model)
    rows, columns = simulate_visits(2000, 3), [*COLUMNS, *INPUTS]
    gate = ReviewGate(outcome, max_error=0.1, tolerance=3)
    gate.calibrate(rows[columns][:1000], rows["visits"][:1000])
    decisions = gate.predict(rows[columns][1000:])
    is_error = (decisions["prediction"] - rows["visits"][1000:]).abs() > 3
    assert 0.2 < decisions["review"].mean() < 0.8
    assert is_error[~decisions["review"]].mean() < 0.1 < is_error.mean()


def build_binary_model():
    rng = np.random.default_rng(0)
    X = rng.random((150, 2))
    with pm.Model() as model:
        f = BART("f", pm.Data("X", X), n_trees=5)
        pm.Bernoulli("y", logit_p=f, observed=rng.random(150) < expit(8 * X[:, 0] - 4))
    return model


@pytest.fixture(scope="module")
def serial_data():
    with build_binary_model():
        return pm.sample(30, tune=30, chains=2, cores=1, random_seed=1, **QUIET)


@pytest.mark.parametrize("start_method", ["fork", "forkserver", "spawn"])
def test_parallel_chains_are_distinct_and_match_serial_chains(serial_data, start_method):
    if start_method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this platform has no {start_method}")
    initial_children = set(multiprocessing.active_children())  # joblib keeps other tests' workers
    with build_binary_model():
        options = {"cores": 2, "mp_ctx": start_method}
        data = pm.sample(30, tune=30, chains=2, random_seed=1, **options, **QUIET)
    f = data.posterior["f"].to_numpy()
    assert (f == serial_data.posterior["f"]).all()
    assert (f[0] != f[1]).all()
    assert set(multiprocessing.active_children()) <= initial_children


def test_first_documented_example_runs_as_a_script_on_two_cores(tmp_path):
    """Unless they are forked, the workers import the script, so it needs a `__main__` guard."""
    page = (Path(__file__).parents[2] / "docs" / "pymc.md").read_text(encoding="utf-8")
    example = page.partition("```python\n")[2].partition("```")[0]
    assert "cores=2" in example
    (tmp_path / "example.py").write_text(example, encoding="utf-8")
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True)


def test_standard_pymc_functions_work_and_the_model_is_garbage_collected(serial_data):
    rows = [[0.05, 0.5], [0.95, 0.5]]
    with build_binary_model() as model:
        scores = pm.compute_log_likelihood(serial_data.copy(), progressbar=False).log_likelihood
        prior = pm.sample_prior_predictive(40, random_seed=0).prior["f"].to_numpy()[0]
        outcome = fitted_outcome(serial_data, "y", classes=["no", "yes"])
        pm.set_data({"X": rows})
        result = pm.sample_posterior_predictive(serial_data, var_names=["f"], progressbar=False)
    assert -0.6 < scores["y"].mean() < -0.2
    assert 0.7 < np.median(np.abs(prior)) < 2 and len(np.unique(prior[:, 0])) == 40
    probability = expit(result.posterior_predictive["f"]).mean(("chain", "draw"))
    np.testing.assert_allclose(outcome.predict_proba(rows)[:, 1], probability)
    assert outcome.predict(rows).tolist() == ["no", "yes"]
    function, model_reference = find_sites(model)[0].function, weakref.ref(model)
    assert function._cache is not None
    del model, outcome
    gc.collect()
    assert model_reference() is None
    assert function._cache is None
