import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.svm import SVC

from bayestrees import BARTClassifier, BARTRegressor, InputError, compare, gated_predict
from bayestrees.classic.ensembles import Forest
from bayestrees.comparison.run_record import build_run_record
from bayestrees.data.examples import simulate_rollbacks, simulate_survey

FAST_PARAMS = {"warmup": 60, "draws": 60, "n_trees": 15, "chains": 2}
SURVEY = simulate_survey(150)
X, BIOMASS, BIOME = SURVEY[["rainfall", "temperature"]], SURVEY["biomass"], SURVEY["biome"]


def build_models(bart_type):
    return {"forest": Forest(n_trees=30), "bart": bart_type(**FAST_PARAMS)}


@pytest.fixture(scope="module")
def regression():
    return compare(X, BIOMASS, build_models(BARTRegressor), folds=3)


@pytest.fixture(scope="module")
def binary():
    table = simulate_rollbacks(300).set_axis([f"d{row}" for row in range(300)])
    y, truth = table.pop("rollback"), table.pop("true_probability")
    return compare(table, y, build_models(BARTClassifier), folds=3, true_probability=truth)


def get_predictions(result, model):
    return result.predictions[result.predictions["model"] == model]


@pytest.mark.parametrize("model", ["forest", "bart"])
def test_regression_metrics_match_predictions(regression, model):
    rows = get_predictions(regression, model)
    arguments = rows["observed"], rows["prediction"]
    expected = {
        "rmse": metrics.root_mean_squared_error(*arguments),
        "mae": metrics.mean_absolute_error(*arguments),
        "r2": metrics.r2_score(*arguments),
        "coverage": rows["observed"].between(rows["lower"], rows["upper"]).mean(),
        "above": (rows["observed"] > rows["upper"]).mean(),
        "below": (rows["observed"] < rows["lower"]).mean(),
        "bias": (rows["prediction"] - rows["observed"]).mean(),
        "width": (rows["upper"] - rows["lower"]).mean(),
    }
    assert {name: regression.value(model, name) for name in expected} == pytest.approx(expected)
    assert abs(expected["coverage"] - 0.9) < 4 * np.sqrt(0.9 * 0.1 / len(rows))
    assert regression.metrics["std_error"].gt(0).all()


def test_classification_metrics_match_predictions(binary):
    rows = get_predictions(binary, "bart")
    is_positive, probability = rows["observed"] == "yes", rows["probability"]
    is_error, review = rows["observed"] != rows["prediction"], rows["review"].astype(bool)
    truth = simulate_rollbacks(300)["true_probability"].to_numpy()
    expected = {
        "error": is_error.mean(),
        "bias": probability.mean() - is_positive.mean(),
        "majority_accuracy": 1 - is_positive.mean(),
        "auc": metrics.roc_auc_score(is_positive, probability),
        "log_loss": metrics.log_loss(is_positive, probability.clip(0.001, 0.999)),
        "brier": metrics.brier_score_loss(is_positive, probability),
        "true_rmse": metrics.root_mean_squared_error(truth, probability),
        "true_coverage": ((rows["lower"] <= truth) & (truth <= rows["upper"])).mean(),
        "review_rate": review.mean(),
        "kept_error": is_error[~review].mean(),
        "routed_error": is_error[review].mean(),
    }
    assert {name: binary.value("bart", name) for name in expected} == pytest.approx(expected)


def test_metrics_match_known_confusion_matrix():
    class Identity(ClassifierMixin, BaseEstimator):
        def fit(self, X, y):
            self.classes_ = np.unique(y)
            return self

        def predict(self, X):
            return X[:, 0].astype(int)

    counts = [16, 4, 18, 162]
    predicted, observed = np.repeat([1, 0, 1, 0], counts), np.repeat([1, 1, 0, 0], counts)
    result = compare(predicted[:, None], observed, [Identity()])
    names = ("precision", "recall", "f1", "accuracy", "majority_accuracy")
    values = [round(result.value("Identity", name), 2) for name in names]
    assert values == [0.47, 0.8, 0.59, 0.89, 0.9]
    assert result.confusion("Identity").to_numpy().tolist() == [[162, 18], [4, 16]]


def test_models_share_splits_and_retain_row_labels(binary):
    forest, bart = (get_predictions(binary, name)[["row", "fold"]] for name in ("forest", "bart"))
    assert forest.to_numpy().tolist() == bart.to_numpy().tolist()
    assert bart["row"].tolist() == [f"d{row}" for row in range(300)]


def test_review_queue_contains_exactly_routed_rows(binary):
    rows, queue = get_predictions(binary, "bart"), binary.review_queue
    assert sorted(queue["row"]) == sorted(rows.loc[rows["review"], "row"])
    assert queue["drivers"].str.contains("raises|lowers").all()
    assert (queue["verdict"] == "").all()


def test_fold_matches_fit_on_its_training_rows(regression):
    rows = get_predictions(regression, "bart").set_index("row")
    is_test = (rows["fold"] == 0).to_numpy()
    expected = gated_predict(
        clone(regression.models["bart"]).fit(X[~is_test], BIOMASS[~is_test]), X[is_test]
    )
    for column in ("prediction", "lower", "upper", "review"):
        assert rows.loc[is_test, column].tolist() == expected[column].tolist()


def test_predictions_match_cross_val_predict():
    result = compare(pl.from_pandas(X), BIOMASS.to_numpy(), [LinearRegression()], random_state=3)
    folds = KFold(5, shuffle=True, random_state=3)
    expected = cross_val_predict(LinearRegression(), X, BIOMASS, cv=folds)
    assert result.predictions["prediction"].to_numpy() == pytest.approx(expected)


def test_random_state_seeds_estimator_without_mutating_it():
    estimator = ExtraTreesRegressor(5)
    first, repeated, reseeded = (
        compare(X, BIOMASS, [estimator], test=(X + 1, BIOMASS), random_state=seed).predictions
        for seed in (0, 0, 1)
    )
    assert first.equals(repeated) and not first.equals(reseeded)
    assert estimator.random_state is None and not hasattr(estimator, "estimators_")


def test_lead_metric_is_error_without_probabilities():
    result = compare(X, BIOME, [SVC(), "linear"])
    assert result.lead_metric == "error"
    assert get_predictions(result, "SVC")["probability"].isna().all()
    with pytest.raises(InputError, match="probabilities; 'SVC' has none"):
        result.roc("SVC")


@pytest.mark.slow
def test_verdict_distinguishes_significant_difference_from_tie():
    identical = compare(X, BIOMASS, {"a": "linear", "b": "linear"})
    assert identical.differences["within_noise"].all()
    assert identical.answers[0].headline.startswith("No clear winner")
    different = compare(X, BIOMASS, [DummyRegressor(), "linear"])
    assert different.answers[0].headline.startswith("linear, with")
    difference = different.gap("DummyRegressor", "linear", "rmse")
    assert 0 < difference.lower < difference.difference < difference.upper


def test_verdict_reports_unconverged_chains(regression):
    assert regression.answers[1].headline != "Yes: converged"
    assert "aim 400" in regression.answers[1].detail
    assert regression.diagnostics["converged"].tolist() == [False] * 3


@pytest.mark.parametrize(
    ("overrides", "headline", "expected_detail"),
    [
        ({"converged": True}, "Yes: converged", "converged in all 3 fits"),
        ({"steady": True, "r_hat_95": 1.2}, "Yes, near enough: steady", "R-hat 1.200, aim 1.05"),
        ({"steady": False, "r_hat_sigma": 1.3}, "No: neither", "R-hat 1.300, aim 1.05"),
    ],
)
def test_verdict_reports_unmet_convergence_criterion(
    regression, overrides, headline, expected_detail
):
    passing = dict.fromkeys(regression.diagnostics.filter(like="r_hat"), 1.0)
    result = replace(regression)
    vars(result)["diagnostics"] = regression.diagnostics.assign(
        **passing | {"ess_bulk_median": 900} | overrides
    )
    answer = result.answers[1]
    assert answer.headline.startswith(headline) and expected_detail in answer.detail
    assert "ESS" not in answer.detail and (answer.tone == "warn") == headline.startswith("No")


@pytest.mark.slow
def test_verdict_reports_family_and_outlier_row_label():
    labeled = X.set_axis([f"plot {row}" for row in range(150)])
    y = BIOMASS.mask(X.index == 149, 9_999_999)
    result = compare(labeled, y, [BARTRegressor(**FAST_PARAMS)], folds=2, family="student")
    assert result.diagnostics["family"].tolist() == ["student"] * 2
    assert "student, as requested" in result.verdict and "in row plot 149." in result.verdict


def test_family_note_prefers_reason_with_outliers_to_longer_reason(regression):
    pooled, reasons = regression.outcomes["bart"], ["A longer reason.", "Outliers.", "Short."]
    fits = [
        replace(fit, diagnostics={"family": "normal", "family_reason": reason})
        for fit, reason in zip(pooled.fits, reasons, strict=True)
    ]
    fits[1].has_outliers = True
    result = replace(regression, outcomes={"bart": replace(pooled, fits=fits)})
    assert result.family_note == "Outliers."


@pytest.mark.parametrize(
    ("level", "percent", "tail"), [(0.8, "80%", "10%"), (0.995, "99.5%", "0.25%")]
)
def test_interval_definition_states_exact_level(level, percent, tail):
    result = compare(X, BIOMASS, "linear", holdout=0.3, level=level)
    assert result.answers[2].definitions == (
        f"The {percent} interval should hold {percent} of outcomes, "
        f"and miss at most {tail} on each side."
    )


@pytest.mark.slow
def test_verdict_reports_undercoverage():
    bart = BARTRegressor(**FAST_PARAMS)
    result = compare(X, BIOMASS, [bart], test=(X, BIOMASS + 60))
    assert result.answers[2].headline == "No: bart's are biased, lopsided and too narrow"


@pytest.mark.slow
def test_groups_prevent_leakage_and_cluster_standard_errors():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.random(40).repeat(9), "patient": np.arange(40).repeat(9)})
    y, nearest = rng.normal(size=40).repeat(9), {"nearest": KNeighborsRegressor(1)}
    singleton_groups = np.arange(360)
    assert compare(table[["x"]], y, nearest, groups=singleton_groups).value("nearest", "rmse") == 0
    grouped = compare(table, y, nearest, groups="patient")
    assert list(grouped.problem.X) == ["x"]
    absolute_errors = (grouped.predictions["prediction"] - y).abs()[::9]
    assert grouped.std_error("nearest", "mae") == pytest.approx(absolute_errors.sem())


def test_duplicate_rows_stay_in_one_fold():
    y = np.random.default_rng(0).normal(size=150).repeat(4)
    result = compare(X.loc[X.index.repeat(4)], y, [KNeighborsRegressor(1)], holdout=0.3)
    assert result.value("KNeighborsRegressor", "r2") < 0
    assert "repeated rows" in result.problem.plan.description


def test_automation_uses_requested_max_error():
    y = np.where(X["rainfall"] > 1200, "wet", "dry")
    result = compare(X, y, ["linear", DummyClassifier()], max_error=0.1)
    table = result.automation.set_index("model")
    assert table["max_error"].tolist() == [0.1, 0.1]
    assert table["certified"].tolist() == [True, False]
    rates = f"linear {table.at['linear', 'automated']:.0%} and DummyClassifier 0%"
    assert "at most 10% of automated rows" in result.verdict and rates in result.verdict


def test_time_split_scores_only_later_rows():
    result = compare(X.assign(day=np.arange(150)[::-1]), BIOMASS, "linear", time="day", folds=2)
    assert result.predictions["row"].tolist() == list(range(100))
    assert result.predictions["fold"].tolist() == [1] * 50 + [0] * 50


@pytest.mark.slow
def test_class_absent_from_training_fold_counts_as_error():
    y = np.where(X["rainfall"] > 1200, "wet", "dry").astype(object)
    y[0] = "alpine"
    result = compare(X, y, build_models(BARTClassifier), folds=3)
    assert result.confusion("bart").loc["alpine"].tolist() in ([0, 1, 0], [0, 0, 1])
    rows = get_predictions(result, "bart")
    predicted = np.searchsorted(["alpine", "dry", "wet"], rows["prediction"])
    assert (result.outcomes["bart"].probabilities.argmax(axis=1) == predicted).all()
    assert (rows["upper"] >= 0.5).all(), "intervals are for the predicted class"
    assert np.isfinite(result.metrics["value"]).all()


def test_separate_test_table_accepts_reordered_columns_and_unseen_class():
    y_test = BIOME[100:].mask(BIOME.index[100:] == 149, "tundra")
    result = compare(X[:100], BIOME[:100], "linear", test=(X[100:][list(X)[::-1]], y_test))
    assert result.predictions["observed"].tolist() == y_test.tolist()
    assert result.predictions["prediction"].tolist() == list(
        result.models["linear"].predict(X[100:])
    )


@pytest.mark.parametrize("labels", [("no", "yes"), (False, True), (0, 1), (1, 2)])
def test_probability_refers_to_second_class(labels):
    y = np.array(labels)[(X["rainfall"] > 1200).astype(int)]
    rows = compare(X, y, "linear").predictions
    assert ((rows["probability"] > 0.5) == (rows["prediction"] == labels[1])).all()
    assert (rows["prediction"] == y).mean() > 0.9


def test_routing_curves_match_predictions(binary):
    curves = binary.routing.set_index(["model", "rule", "automated"])["error"]
    rows = get_predictions(binary, "bart")
    most_confident = (rows["probability"] - 0.5).abs().nlargest(210).index
    is_error = rows["observed"] != rows["prediction"]
    assert curves["bart", "class confidence", 0.7] == pytest.approx(is_error[most_confident].mean())
    assert curves["bart", "interval width", 1.0] == pytest.approx(is_error.mean())
    assert curves["bart", "random", 0.3] == pytest.approx(is_error.mean())
    assert curves["forest", "class confidence", 0.5] < binary.value("forest", "error")


def test_calibration_bins_partition_rows(binary):
    bins = binary.calibration("bart")
    positive_count = (get_predictions(binary, "bart")["observed"] == "yes").sum()
    assert bins["rows"].sum() == 300
    assert bins["rows"] @ bins["observed"] == pytest.approx(positive_count)
    assert bins["observed"].between(bins["observed_lower"], bins["observed_upper"]).all()


@pytest.mark.slow
def test_baseline_flags_only_significant_increase(regression, tmp_path):
    (tmp_path / "run.json").write_text(
        json.dumps(build_run_record(regression, ""), allow_nan=False)
    )
    options = {"models": {"forest": Forest(n_trees=30)}, "folds": 3, "baseline": tmp_path}
    assert not compare(X, BIOMASS, random_state=1, **options).baseline.jumped
    shuffled = compare(X.sample(frac=1, random_state=0), BIOMASS, **options)
    assert shuffled.baseline.jumped and "a jump beyond noise" in shuffled.verdict
    with pytest.raises(InputError, match="cannot be compared"):
        compare(X, BIOME, **options)


def test_baseline_loads_first_release_record():
    directory = Path(__file__).parent / "formats/0.1.0"
    options = {"models": {"forest": Forest(n_trees=30)}, "holdout": 0.2, "baseline": directory}
    result = compare(X, BIOMASS, **options)
    expected = json.loads((directory / "run.json").read_text())["out_of_bag"]["forest"]
    assert vars(result.earlier) == expected and not result.baseline.jumped


def test_fingerprint_depends_on_data():
    def compute_fingerprint(table, y):
        return compare(table, y, [DummyRegressor()], holdout=0.2).problem.compute_fingerprint()

    original = compute_fingerprint(X, BIOMASS)
    assert original == compute_fingerprint(X.copy(), BIOMASS.copy())
    modified = compute_fingerprint(X + 1e-6, BIOMASS), compute_fingerprint(X, BIOMASS + 1)
    assert len({original, *modified}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": ["forrest"]}, "no model called 'forrest'.*pymc-bart"),
        ({"models": []}, "at least one model"),
        ({"models": ["tree", "tree"]}, "unique `models`; got 'tree' twice"),
        ({"models": [DummyClassifier()]}, "support regression; got DummyClassifier"),
        ({"models": [LinearRegression]}, "scikit-learn estimator in `models`"),
        ({"X": X[:0], "y": BIOMASS[:0]}, "empty"),
        ({"X": X.assign(rainfall=np.inf)}, "rainfall"),
        ({"y": BIOMASS[:10]}, "150 rows"),
        ({"y": ["a"] * 150}, "one class"),
        ({"y": ["a"] * 149 + ["b"]}, "at least 2 target values.*got only 'a'"),
        ({"test": (X[["rainfall"]], BIOMASS)}, "temperature"),
        ({"test": (X, BIOMASS), "holdout": 0.2}, "no `holdout` with `test`"),
        ({"y": BIOME, "test": (X, BIOME.str.upper())}, "label of the test table.*found none"),
        ({"test": X}, "`test` to be a pair.*DataFrame"),
        ({"random_state": -1}, "`random_state`.*got -1"),
        ({"holdout": 0.001}, "1 test row in each split; got 150 and 0"),
        ({"groups": "site"}, "'site'"),
        ({"groups": [1, 2]}, "one value for each"),
        ({"exposure": np.arange(150)}, "target 0 where `exposure` is 0; row 0"),
        ({"exposure": -np.ones(150)}, "`exposure` to be finite, >= 0; got -1 at position 0"),
        ({"exposure": np.ones(150)}, "nonnegative integers for the count family"),
        ({"family": "gamma", "models": ["tree"]}, "`family` to be one of.*got 'gamma'"),
        ({"family": "positive", "y": BIOMASS.mask(X.index == 140, -1)}, "140"),
        ({"exposure": "years"}, "'years'"),
        ({"exposure": np.ones(150), "test": (X, BIOMASS)}, "a column of both tables"),
        ({"y": BIOME, "task": "classification", "family": "count"}, "for regression"),
        ({"max_error": 5}, "max_error"),
        ({"y": BIOME, "tolerance": 1}, "only to regression"),
        ({"level": 90}, "level"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"true_probability": np.zeros(150)}, "two classes"),
        ({"baseline": "nowhere"}, "output directory of a comparison.*'nowhere'"),
        ({"baseline": "nowhere", "models": ["tree"]}, "Add 'forest'"),
    ],
)
def test_compare_rejects_invalid_input(options, message):
    with pytest.raises(InputError, match=message):
        compare(**{"X": X, "y": BIOMASS} | options)


def test_compare_rejects_nan_predictions():
    class Diverged(DummyRegressor):
        def predict(self, X):
            return np.full(len(X), np.nan)

    with pytest.raises(InputError, match="'Diverged'; got NaN for 75 rows of fold 0"):
        compare(X, BIOMASS, ["linear", Diverged()], folds=2)


@pytest.mark.parametrize("time", [None, "day"])
def test_verdict_warns_when_splits_ignore_dates(time):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=80), "x": rng.random(80)})
    result = compare(X, X["x"] > rng.random(80), ["linear"], holdout=0.3, time=time)
    assert ("the splits ignore the dates in 'day'" in result.verdict) == (time is None)


@pytest.mark.slow
def test_verdict_reports_miss_rate_of_rare_first_class():
    rng = np.random.default_rng(0)
    y = np.where(rng.random(400) < 0.08, "bad", "good")
    bart = BARTClassifier(n_trees=10, warmup=100, draws=100, deep=False)
    result = compare(rng.random((400, 2)), y, {"bart": bart}, holdout=0.5)
    rare_rows = result.predictions.query("observed == 'bad'")
    miss_rate = (~rare_rows["review"].astype(bool) & (rare_rows["prediction"] == "good")).mean()
    assert miss_rate > 0.5
    assert (
        f"It misses {miss_rate:.0%} of the 'bad' rows and 0% of the 'good' rows" in result.verdict
    )
