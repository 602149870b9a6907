import numpy as np
import pandas as pd
import pytest

from bayestrees import explain


def test_drivers_recover_true_effects(interaction_data, bart_models):
    row = interaction_data[0][:1].assign(a=0.0, b=0.0, slope=-0.9, colour="red")
    effects = explain.driver_effects(bart_models["regression"], row).iloc[0]
    assert effects[["slope", "colour"]].tolist() == pytest.approx([-1.8, 1.0], abs=0.3)
    assert effects.drop(["slope", "colour"]).abs().max() < 0.3
    assert explain.main_drivers(bart_models["regression"], row, top=2).item() == (
        f"slope = -0.9 lowers the prediction by {-effects['slope']:.2g}; "
        f"colour = red raises it by {effects['colour']:.2g}"
    )


def test_drivers_explain_positive_or_predicted_class(interaction_data, bart_models):
    rows = interaction_data[0][:2].assign(a=0.0, b=0.0, slope=[-0.95, 0.95], colour="blue")
    binary, multiclass = (
        explain.main_drivers(bart_models[name], rows).tolist() for name in ("binary", "multiclass")
    )
    assert binary[0].startswith("slope = -0.95 lowers P(yes)")
    assert multiclass[0].startswith("slope = -0.95 raises P(low)")
    assert multiclass[1].startswith("slope = 0.95 raises P(high)")


@pytest.mark.parametrize("target", ["regression", "multiclass"])
def test_drivers_are_independent_of_batch(interaction_data, bart_models, target, monkeypatch):
    X = interaction_data[0][:30]
    full_batch = explain.main_drivers(bart_models[target], X)
    assert full_batch.index.equals(X.index)
    monkeypatch.setattr("bayestrees.explain.drivers._BLOCK_CELLS", 2000)
    pd.testing.assert_series_equal(
        explain.main_drivers(bart_models[target], X[:6:-1]), full_batch[:6:-1]
    )


def test_drivers_accept_missing_values_unseen_levels_and_empty_input(interaction_data, bart_models):
    row = interaction_data[0][:1].assign(a=0.0, b=0.0, slope=np.nan, colour="mauve")
    text = explain.main_drivers(bart_models["regression"], row, top=9).item()
    assert "slope = missing" in text and "colour = a new level" in text
    assert explain.main_drivers(bart_models["regression"], row[:0]).empty


def test_drivers_explain_predicted_class_in_near_ties(interaction_data, bart_models, monkeypatch):
    monkeypatch.setattr("bayestrees.explain.drivers._N_DRAWS", 2)
    labels = explain.main_drivers(bart_models["multiclass"], interaction_data[0]).str.extract(
        r"P\((\w+)\)"
    )[0]
    assert labels.tolist() == bart_models["multiclass"].predict(interaction_data[0]).tolist()
