"""A saved comparison's files, and its page in headless Chromium."""

import json
import re
import shlex
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn import metrics
from sklearn.svm import SVC

from bayestrees import BARTClassifier, BARTRegressor, ReviewGate, compare, load
from bayestrees.classic import Forest, Tree
from bayestrees.cli import app
from bayestrees.comparison import analyses
from bayestrees.data.examples import simulate_survey
from bayestrees.report.gate_section import build_slider_data

pytestmark = pytest.mark.slow

FAST_OPTIONS = {"warmup": 60, "draws": 60, "n_trees": 15, "chains": 2}
MARKUP = "</script><b id=injected>$x_^$ {{7*7}}"
SURVEY = simulate_survey(240)
X = SURVEY[["rainfall", "temperature"]].rename(columns={"rainfall": MARKUP})
X.loc[0, MARKUP] = 9000  # out of range, so it goes to review at any setting
TARGETS = {
    "regression": SURVEY["biomass"].rename(MARKUP),
    "binary": (SURVEY["biome"] == "grassland").map({True: MARKUP, False: "=1+1"}),
    "multiclass": SURVEY["biome"].replace("forest", MARKUP),
}


@pytest.fixture(scope="module")
def save_report(tmp_path_factory):
    @cache
    def compare_and_save(task):
        bart = (BARTRegressor if task == "regression" else BARTClassifier)(**FAST_OPTIONS)
        result = compare(X, TARGETS[task], {"forest": Forest(n_trees=30), "bart": bart}, folds=2)
        return result, result.save(tmp_path_factory.mktemp(task), note=MARKUP)

    return compare_and_save


@pytest.fixture
def page(browser, save_report, task):
    page = browser.new_page(viewport={"width": 1280, "height": 720}, offline=True)
    errors = []

    def record_remote_request(request):
        if not request.url.startswith(("file:", "data:")):
            errors.append(request.url)

    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", record_remote_request)
    page.goto(save_report(task)[1].as_uri())
    yield page
    page.close()
    assert not errors


@pytest.mark.parametrize("task", TARGETS)
def test_four_answers_fit_first_viewport(page, save_report, task):
    cards = page.locator(".answer").all()
    assert len(cards) == 4
    for card, answer in zip(cards, save_report(task)[0].answers, strict=True):
        assert answer.headline in card.inner_text() and answer.definitions in card.inner_text()
        box = card.bounding_box()
        assert box["y"] + box["height"] <= 720
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("#injected").count() == 0
    assert page.inner_text("#note") == MARKUP


def run_python_snippet(page, X, y, selector="#python", **variables):
    """Execute the page's Python snippet on `X` and `y`, and return its gate."""
    namespace = {"X": X, "y": y} | variables
    exec(page.inner_text(selector), namespace)
    return namespace["gate"]


@pytest.mark.parametrize("task", TARGETS)
def test_slider_metrics_match_python_snippet(page, save_report, task):
    (result, _), y = save_report(task), TARGETS[task]
    initial_texts = page.inner_text("#metric-automated"), page.inner_text("#command")
    assert initial_texts[0] == f"{(~result.predictions['review']).mean():.1%}"
    assert page.locator("#threshold").count() == (task == "binary"), "only binary gates have one"
    max_index = int(page.get_attribute("#limit", "max"))
    for limit, threshold in [(max_index // 2, 10), (max_index, 35)]:
        page.fill("#limit", str(limit))
        if task == "binary":
            page.fill("#threshold", str(threshold))
        rows = pd.concat(
            run_python_snippet(page, X.iloc[train], y.iloc[train]).predict(X.iloc[test])
            for train, test in result.problem.plan.splits
        ).sort_index()
        automated = ~rows["review"]
        y_true, y_pred = y[automated], rows.loc[automated, "prediction"]
        assert page.inner_text("#metric-automated") == f"{automated.mean():.1%}"
        if task == "regression":
            displayed = float(page.inner_text("#metric-rmse"))
            assert displayed == pytest.approx(
                metrics.root_mean_squared_error(y_true, y_pred), rel=0.005
            )
            continue
        classes = result.problem.classes
        assert page.inner_text("#metric-error") == f"{(y_true != y_pred).mean():.1%}"
        cells = np.array(page.locator("#confusion td").all_inner_texts(), dtype=int)
        routed = [(y[~automated] == label).sum() for label in classes]
        expected = np.column_stack(
            [metrics.confusion_matrix(y_true, y_pred, labels=classes), routed]
        )
        assert cells.tolist() == expected.ravel().tolist()
        assert page.locator("#metric-recall").count() == (task == "binary")
        if task == "binary":
            recall = metrics.recall_score(y_true, y_pred, pos_label=classes[1])
            assert page.inner_text("#metric-recall") == f"{recall:.1%}"
            assert page.inner_text("#metric-missed") == f"{expected[1, 0] / expected[1].sum():.1%}"
    page.click("text=Back to the defaults")
    assert (page.inner_text("#metric-automated"), page.inner_text("#command")) == initial_texts


def test_slider_limits_are_relative_when_default_limit_is_relative():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.random((500, 2)), columns=["area", "age"])
    price = np.exp(4 * rows["area"] + rng.normal(0, 0.3, 500))
    result = compare(rows, price, [BARTRegressor(**FAST_OPTIONS)], holdout=0.3)
    data, (_, test) = build_slider_data(result, "bart"), result.problem.plan.splits[0]
    assert data["limits"][8]["flags"].endswith(" --relative")
    options = eval(f"dict({data['limits'][8]['arguments'].removeprefix(', ')})")
    review = ReviewGate(result.models["bart"], **options).predict(rows.iloc[test])["review"]
    assert data["metrics"][0]["automated"][0][8] == f"{(~review).mean():.1%}"


@pytest.mark.parametrize("task", TARGETS)
def test_automation_rate_increases_strictly_with_limit(save_report, task):
    data = build_slider_data(save_report(task)[0], "bart")
    percentages = data["metrics"][0]["automated"][data["defaults"]["threshold"]]
    assert len(percentages) > 15
    assert (
        np.diff([float(percentage.removesuffix("%")) for percentage in percentages[:-1]]) > 0
    ).all()


@pytest.mark.parametrize("task", TARGETS)
def test_mobile_and_print_layouts_do_not_overflow(page, task):
    count_overflowing = """[...document.querySelectorAll('td, th, img, pre')]
        .filter(element => element.getBoundingClientRect().right > innerWidth).length"""
    page.set_viewport_size({"width": 390, "height": 800})
    # A function, since the Content Security Policy blocks polling an expression with eval.
    page.wait_for_function("() => [...document.images].every(image => image.naturalWidth < 600)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate(count_overflowing) == 0
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 700, "height": 1000})  # A4 within its margins
    assert page.evaluate(count_overflowing) == 0


def test_command_and_python_snippet_build_equal_gates(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = simulate_survey(200).assign(site=lambda rows: rows.index // 2)
    table["is wet"] = np.where(table.pop("biome") == "grassland", "no", "yes")
    table.to_csv("my survey.csv", sep="|", index=False)
    command = "compare 'my survey.csv' --target 'is wet' --models bart --out out --delimiter '|' "
    command += "--drop biomass --groups site --holdout 0.3 --level 0.8 --budget 0.1 --seed 3 "
    command += "--max-error 0.3"
    assert CliRunner().invoke(app, shlex.split(command)).exit_code == 0
    page = browser.new_page()
    page.goto((tmp_path / "out/report.html").as_uri())
    page.fill("#limit", "5")
    page.fill("#threshold", "12")
    program, *arguments = shlex.split(page.inner_text("#command"))
    assert program == "bayestrees" and CliRunner().invoke(app, arguments).exit_code == 0
    inputs = pd.read_csv("my survey.csv", sep="|")[["rainfall", "temperature"]]
    actual, expected = load("model.bart"), run_python_snippet(page, inputs, table["is wet"])
    assert actual.settings == expected.settings and actual.settings.level == 0.8
    assert f"{actual.settings.threshold:g}" == page.inner_text("#threshold-value")
    assert actual.settings.max_width == float(page.inner_text("#limit-value").split()[0])
    pd.testing.assert_frame_equal(actual.predict(inputs), expected.predict(inputs))
    arguments = shlex.split(page.inner_text("#certified-command"))[1:]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    actual = load("model.bart")
    expected = run_python_snippet(
        page, inputs, table["is wet"], "#certified-python", groups=table["site"]
    )
    assert actual.settings.max_error == 0.3 and actual.certificate_ == expected.certificate_
    text = page.inner_text("main").lower()
    assert "not certified" in text and not re.search(r"fold|last split|averaged over", text)
    page.close()


@pytest.mark.parametrize("task", TARGETS)
def test_output_directory_contains_all_tables_and_plots(save_report, task):
    result, report_path = save_report(task)
    directory = report_path.parent
    text = (directory / "run.json").read_text()
    assert str(directory) not in text
    files = set(json.loads(text)["files"])
    tables = ["metrics", "predictions", "inclusion", "diagnostics", "review_queue", "automation"]
    plots = ["trace", "rank", "convergence", "inclusion", "predictions", "routing", "importance"]
    plots += (
        ["agreement", "bands", "predictive_check"]
        if task == "regression"
        else ["confusion", "curves"]
    )
    assert files >= {f"{name}.csv" for name in tables} | {f"plots/{name}.png" for name in plots}
    pd.testing.assert_frame_equal(pd.read_csv(directory / "metrics.csv"), result.metrics)
    assert not pd.read_csv(directory / "predictions.csv", dtype=str)["observed"].eq("=1+1").any()
    assert report_path.stat().st_size < 1_500_000


def test_slider_data_size_is_bounded_with_many_classes():
    x = np.random.default_rng(0).random((2_000, 1))
    y, bart = (x[:, 0] * 13).astype(int), BARTClassifier(warmup=4, draws=4, n_trees=2, chains=2)
    result = compare(x[:300], y[:300], [bart], task="classification", test=(x, y))
    data = build_slider_data(result, "bart")
    assert len(data["classes"]) == 13 and len(data["columns"]) == 2
    assert sum(data["observed"]) == 2_000
    assert len(json.dumps(data)) < 1_000_000


def test_report_renders_without_bart_or_probabilities(tmp_path):
    text = compare(X, TARGETS["multiclass"], [SVC()]).save(tmp_path).read_text()
    assert "Only SVC was fitted" in text and 'id="gate"' not in text


def test_single_chain_and_single_test_row_are_reported_as_insufficient(tmp_path):
    y, bart = TARGETS["regression"], BARTRegressor(**FAST_OPTIONS | {"chains": 1})
    text = compare(X, y, [bart, "linear"], test=(X[:1], y[:1])).save(tmp_path).read_text()
    assert "Too little to tell" in text and "takes two chains" in text


def test_explain_renders_every_analysis_without_fitting(tmp_path, monkeypatch):
    for name in ("select_columns", "decision_boundaries"):
        monkeypatch.setattr(analyses, name, partial(getattr(analyses, name), **FAST_OPTIONS))
    models = [Forest(n_trees=30), BARTRegressor(**FAST_OPTIONS)]
    result = compare(X, TARGETS["regression"], models, holdout=0.3, explain=True)
    for model_class in (Forest, Tree, BARTRegressor):
        monkeypatch.setattr(
            model_class, "fit", lambda *_, **__: pytest.fail("the report fitted a model")
        )
    text = result.save(tmp_path).read_text()
    assert list(result.analyses.skipped) == ["joint_triples"], "there are only two columns"
    assert len(result.analyses.found) == 14
    for name in [*result.analyses.found, *result.analyses.skipped]:
        assert f'id="panel-{name}"' in text
    assert "<b id=injected>" not in text
