import numpy as np
import pytest

from bayestrees import explain, gated_predict
from bayestrees.classic import Forest
from bayestrees.errors import InputError


@pytest.mark.parametrize("target", ["regression", "binary", "multiclass"])
@pytest.mark.parametrize("columns", [["slope"], ["colour"], ["slope", "colour"], ["day"]])
def test_partial_dependence_matches_brute_force(interaction_data, bart_models, columns, target):
    X, model = interaction_data[0][:40], bart_models[target]
    result = explain.partial_dependence(model, X, columns, n_points=3, n_curves=2, level=0.8)
    for point, average in result.average.groupby(level=columns):
        draws = model.predict_draws(X.assign(**dict(zip(columns, point, strict=True))))
        draws = draws.reshape(200, len(X), -1)
        individual = result.individual.loc[[average.index[0]]]
        row = individual["row"].iloc[-1]
        for table, curve in (
            (average, draws.mean(axis=1)),
            (individual[individual["row"] == row], draws[:, X.index.get_loc(row)]),
        ):
            expected = np.column_stack(
                [curve.mean(axis=0), *np.quantile(curve, [0.1, 0.9], axis=0)]
            )
            np.testing.assert_allclose(table[["mean", "lower", "upper"]], expected, atol=1e-4)


def test_forest_partial_dependence_has_no_intervals(interaction_data, targets):
    X = interaction_data[0]
    forest = Forest(n_trees=10, random_state=0).fit(X, targets["binary"])
    average = explain.partial_dependence(forest, X, "colour", n_rows=400).average
    expected = {
        level: forest.predict_proba(X.assign(colour=level))[:, 1].mean()
        for level in set(X["colour"])
    }
    assert average["mean"].to_dict() == pytest.approx(expected)
    assert set(average["output"]) == {"P(yes)"} and average["lower"].isna().all()


@pytest.mark.parametrize(
    ("columns", "message"), [("absent", "absent"), (["a", "a"], "different"), ([], "one column")]
)
def test_partial_dependence_rejects_invalid_columns(
    interaction_data, bart_models, columns, message
):
    with pytest.raises(InputError, match=message):
        explain.partial_dependence(bart_models["regression"], interaction_data[0], columns)


@pytest.mark.slow
def test_all_models_recover_boundary_and_review_region_surrounds_it(
    interaction_data, short_run_settings
):
    X = interaction_data[0]
    y = np.where(X["a"] + np.random.default_rng(0).normal(0, 0.1, len(X)) > 0.3, "high", "low")
    result = explain.decision_boundaries(X, y, ["a", "colour"], gated_predict, **short_run_settings)
    x_axis = result.axes[0]
    is_far = np.abs(x_axis - 0.3) > 0.4
    assert list(result.predictions) == ["tree", "forest", "linear", "bart"]
    for predicted in result.predictions.values():
        assert predicted.shape == (3, 80)
        assert (predicted[:, is_far] == np.where(x_axis[is_far] > 0.3, "high", "low")).all()
    assert result.review[:, ~is_far].any(axis=1).all() and not result.review[:, is_far].any()


def test_true_interaction_ranks_first_with_expected_strength(interaction_data, bart_models):
    pairs = explain.interacting_pairs(bart_models["regression"], interaction_data[0])
    assert pairs.loc[0, ["first", "second"]].tolist() == ["a", "b"]
    # 3ab has a standard deviation of 1, here estimated from 300 rows.
    assert pairs.loc[0, "strength"] == pytest.approx(1, abs=0.2)
    assert (pairs["strength"][1:] < 0.2).all()
