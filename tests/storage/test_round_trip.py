"""Saving and loading models and gates in the current format."""

import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from bayestrees import BARTClassifier, InputError, ReviewGate, load
from bayestrees.storage import archive

PREDICTION_SCRIPT = """
import sys, pandas as pd, bayestrees
X = pd.read_pickle("X.pkl")
gates = [bayestrees.load(name) for name in sys.argv[1:]]
pd.to_pickle([(g.predict(X), g.model.predict_draws(X), str(g)) for g in gates], "results.pkl")
"""


@pytest.mark.slow
def test_loaded_model_equals_the_saved_model(tmp_path, models, make_orders, outcome):
    model, X = models[outcome], make_orders(30, 1)[0]
    model.save(tmp_path / "a.bart")
    loaded = load(tmp_path / "a.bart")
    assert type(loaded) is type(model) and loaded.get_params() == model.get_params()
    np.testing.assert_equal(
        dataclasses.asdict(loaded.posterior_), dataclasses.asdict(model.posterior_)
    )
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X), strict=True)
    assert_frame_equal(loaded.inclusion_, model.inclusion_)
    assert_frame_equal(loaded.diagnostics_.table, model.diagnostics_.table)
    assert loaded.diagnostics_.summary() == model.diagnostics_.summary()
    pickle.loads(pickle.dumps(loaded)).save(tmp_path / "b.bart")
    assert (tmp_path / "a.bart").read_bytes() == (tmp_path / "b.bart").read_bytes()


@pytest.mark.slow
def test_saved_gates_give_identical_results_in_a_new_process(tmp_path, models, make_orders):
    X, y = make_orders(400, 1)
    gates = [
        ReviewGate(models["amount"], max_error=0.1, tolerance=2, conformal=True, level=0.8),
        ReviewGate(
            models["late"], review_rate=0.2, false_alarm_cost=1, miss_cost=3, audit_rate=0.2
        ),
        ReviewGate(models["grade"], max_error=0.001),
    ]
    for gate, name in zip(gates, y, strict=True):
        gate.calibrate(X, y[name]).save(tmp_path / name)
    X.to_pickle(tmp_path / "X.pkl")
    subprocess.run([sys.executable, "-c", PREDICTION_SCRIPT, *y], cwd=tmp_path, check=True)
    results = pd.read_pickle(tmp_path / "results.pkl")
    for gate, (decisions, draws, summary) in zip(gates, results, strict=True):
        assert_frame_equal(decisions, gate.predict(X), check_exact=True)
        np.testing.assert_array_equal(draws, gate.model.predict_draws(X))
        assert summary == str(gate)


@pytest.mark.parametrize("labels", [[True, False], [2, 1], [1.0, 0.0], ["é", "No"]])
def test_degenerate_fit_is_saved_with_its_class_dtype(tmp_path, labels):
    X = np.column_stack([np.ones(10), np.full(10, np.nan)])
    options = {"n_trees": np.int64(2), "chains": 1, "warmup": 2, "draws": 1}
    model = BARTClassifier(**options, random_state=np.random.RandomState(0))
    model.fit(X, np.array(labels * 5)).save(tmp_path / "m.bart")
    loaded = load(tmp_path / "m.bart")
    np.testing.assert_array_equal(loaded.classes_, model.classes_, strict=True)
    assert ReviewGate(loaded).predict(X)["review"].all()


@pytest.mark.slow
def test_file_contains_no_training_rows(tmp_path, models, make_orders):
    X, y = make_orders(600, 0)
    models["amount"].save(tmp_path / "m.bart")
    data = (tmp_path / "m.bart").read_bytes()
    assert 0 < sum(value.tobytes() in data for value in X["size"].to_numpy()) < 40  # quantiles
    assert not any(value.tobytes() in data for value in y["amount"].to_numpy())


@pytest.mark.slow
def test_failed_save_leaves_the_existing_file_unchanged(tmp_path, models, monkeypatch):
    models["late"].save(tmp_path / "m.bart")
    original_bytes = (tmp_path / "m.bart").read_bytes()
    diverged = load(tmp_path / "m.bart")
    diverged.posterior_.mean_predictors[0].trees.offsets[0] = np.nan
    with pytest.raises(InputError, match="diverged"):
        diverged.save(tmp_path / "m.bart")
    monkeypatch.setattr(archive, "MAX_MODEL_BYTES", 1000)
    with pytest.raises(InputError, match="too large"):
        models["amount"].save(tmp_path / "m.bart")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original_bytes]
