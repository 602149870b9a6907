import numpy as np
import pytest
from sklearn.base import clone

from bayestrees.classic import Forest, OutOfBagError, error_jump, forest_curve, out_of_bag_error
from bayestrees.classic.base import compute_error
from bayestrees.errors import InputError


def test_error_rate_and_standard_error():
    is_error = np.arange(60) < 14
    assert compute_error(is_error, "classification") == pytest.approx((0.233, 0.055), abs=5e-4)


def test_out_of_bag_fraction_is_about_37_percent():
    x = np.arange(2000.0)[:, None]
    mask = Forest(n_trees=50, random_state=0).fit(x, x[:, 0] > 9).out_of_bag_
    assert mask.mean() == pytest.approx(0.368, abs=3 * np.sqrt(0.25 / mask.size))


def test_out_of_bag_error_matches_scikit_learn(mixed_data):
    X, y = mixed_data[0], mixed_data[1]["regression"]
    forest = Forest(n_trees=40, random_state=0).fit(X, y)
    reference = clone(forest.estimator_).set_params(oob_score=True)
    reference.fit(forest.matrix_, (y - forest.target_offset_) / forest.target_scale_)
    assert 1 - forest.oob_error_**2 / np.var(y) == pytest.approx(reference.oob_score_)


@pytest.mark.parametrize("target", ["regression", "multiclass"])
def test_forest_curve_matches_refitting_each_size(mixed_data, target):
    X, y = mixed_data[0], mixed_data[1][target]
    train, test = (X[:160], y[:160]), (X[160:], y[160:])
    table = forest_curve(Forest(n_trees=20, random_state=0).fit(*train), *test).table
    for size in (1, 7, 20):
        forest = Forest(n_trees=size, random_state=0).fit(*train)
        score = forest.score(*test)
        error = np.sqrt((1 - score) * np.var(test[1])) if target == "regression" else 1 - score
        assert table.loc[size, ["out_of_bag", "test"]].tolist() == pytest.approx(
            [forest.oob_error_, error]
        )


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_error_jump_controls_false_positive_rate(task):
    rng = np.random.default_rng(0)

    def simulate_error(n_rows):
        losses = rng.normal(size=n_rows) ** 2 if task == "regression" else rng.random(n_rows) < 0.1
        metric = "rmse" if task == "regression" else "error"
        return OutOfBagError(metric, *compute_error(losses, task), n_rows)

    false_positive_rate = np.mean(
        [error_jump(simulate_error(300), simulate_error(500), 0.9).jumped for _ in range(500)]
    )
    assert 0.03 < false_positive_rate < 0.1 + 3 * np.sqrt(0.09 / 500)


def test_error_jump_is_one_sided_and_requires_same_metric(mixed_data):
    X, y = mixed_data[0], mixed_data[1]["binary"]
    baseline, degraded = (
        out_of_bag_error(Forest(n_trees=30, random_state=0).fit(X, target))
        for target in (y, y[::-1])
    )
    result = error_jump(baseline, degraded)
    assert result.jumped and "a jump" in result.verdict
    assert not error_jump(degraded, baseline).jumped
    with pytest.raises(InputError, match="rmse"):
        error_jump(OutOfBagError("rmse", 1.0, 0.1, 50), baseline)


def test_error_jump_ignores_few_errors_after_small_perfect_baseline():
    perfect, later = OutOfBagError("error", 0, 0, 20), OutOfBagError("error", 0.02, 0.0044, 1000)
    assert not error_jump(perfect, later).jumped
