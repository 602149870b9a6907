import json

import pandas as pd
import pytest
from click.testing import CliRunner

from bayestrees.cli import app
from bayestrees.comparison import run
from bayestrees.data.examples import simulate_survey


@pytest.fixture(autouse=True)
def survey_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = simulate_survey(90).assign(Site=lambda rows: rows.index // 10)
    table.to_csv("survey.csv", index=False)
    table[:20].to_csv("later.csv", index=False)
    table.assign(biome="desert").to_csv("desert.csv", index=False)


def run_command(command):
    return CliRunner().invoke(app, command.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "description", "n_rows"),
    [
        ("--groups site --folds 3", "over 9 whole groups", 90),
        ("--time site --holdout 0.33", "the latest 33%", 30),
        ("--test later.csv", "a separate test table", 20),
    ],
)
def test_split_options_select_the_scored_rows(option, description, n_rows):
    result = run_command(f"compare survey.csv --target biomass --models linear --out out {option}")
    assert result.exit_code == 0, result.output
    assert description in result.output and "RMSE" in result.output
    assert len(pd.read_csv("out/predictions.csv")) == n_rows


@pytest.mark.slow
def test_exposure_implies_regression_for_small_counts(tmp_path):
    table = simulate_survey(90).assign(storms=lambda rows: rows.index % 3, Years=2.0)
    table.to_csv("t.csv", index=False)
    command = (
        "compare t.csv --target storms --models linear --holdout 0.3 --exposure years --out out"
    )
    result = run_command(command)
    assert result.exit_code == 0 and "CRPS" in result.output, result.output
    assert json.loads((tmp_path / "out/run.json").read_text())["settings"]["exposure"] == "Years"


@pytest.mark.slow
def test_baseline_can_be_the_output_directory(tmp_path):
    command = "compare survey.csv --target biome --models forest --holdout 0.3 --out out"
    assert run_command(command).exit_code == 0
    assert "no rise beyond noise" in run_command(f"{command} --baseline out").output
    assert json.loads((tmp_path / "out/run.json").read_text())["baseline"]["jumped"] is False


def test_directory_with_user_files_is_rejected_before_fitting(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "compare", lambda *_, **__: pytest.fail("fitted"))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/report.html").write_text("mine")
    for command in ("compare survey.csv --target biome --out mine", "demo --out mine"):
        result = run_command(command)
        assert result.exit_code == 2 and "'report.html', which no comparison wrote" in result.output
    assert (tmp_path / "mine/report.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("survey.csv --target height", "no column 'height'"),
        ("desert.csv --target biome", "only one class"),
        ("survey.csv --target biome --models oak", "no model called 'oak'"),
        ("survey.csv --target biomass --family count", "nonnegative integers"),
        ("survey.csv --target biome --groups plot", "no column 'plot'"),
    ],
)
def test_invalid_arguments_report_error_and_create_no_directory(arguments, message, tmp_path):
    result = run_command(f"compare {arguments} --out out")
    assert result.exit_code == 2 and message in result.output
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.slow
def test_demo_is_labelled_and_scored_against_true_probability(tmp_path):
    result = run_command("demo --models linear,tree --out demo")
    assert result.exit_code == 0 and "Simulated data" in result.output
    assert "Simulated data" in (tmp_path / "demo/report.html").read_text()
    assert "true_rmse" in pd.read_csv("demo/metrics.csv")["metric"].tolist()
    assert "true_probability" not in (tmp_path / "demo/run.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "is_input", "has_note"),
    [("", False, True), ("--numbers id", True, False), ("--time ID", False, False)],
)
def test_row_counter_is_an_input_only_on_request(tmp_path, option, is_input, has_note):
    simulate_survey(90).sort_values("biomass").assign(id=range(90)).to_csv("t.csv", index=False)
    result = run_command(f"compare t.csv --target biomass --models linear --out out {option}")
    assert result.exit_code == 0, result.output
    columns = json.loads((tmp_path / "out/run.json").read_text())["data"]["columns"]
    assert ("id" in columns) == is_input
    assert ("counts the rows and is left out" in result.output) == has_note
