import errno
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from joblib import parallel_config
from pandas.testing import assert_frame_equal

from bayestrees import ReviewGate, load
from bayestrees.bart.estimators import BART
from bayestrees.cli import app
from bayestrees.review import queue as queue_module
from bayestrees.review import scoring
from bayestrees.review.queue import ReviewQueue

pytestmark = pytest.mark.slow

FIT = "fit train.csv --target late --trees 20 --warmup 100 --draws 100"
PREDICT = "predict model.bart new.csv --out out.csv --queue queue.csv"


def run_command(command, exit_code=0, stdin=None):
    result = CliRunner().invoke(app, command.split(), input=stdin, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def read_strings(name):
    return pd.read_csv(name, dtype=str, keep_default_na=False)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix != ".lock"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, models, make_orders):
    monkeypatch.chdir(tmp_path)
    X, y = make_orders(900, 3)
    X.assign(late=y["late"]).to_csv("train.csv", index=False)
    X = make_orders(120, 1)[0]
    X.assign(ticket=[f"{row:04}" for row in range(120)]).to_csv("new.csv", index=False)
    ReviewGate(models["late"], audit_rate=0.2).save("model.bart")
    return tmp_path


def test_fit_predict_review_and_refit(make_orders):
    output = run_command(f"{FIT} --max-error 0.1 --audit-rate 0.2 --out model.bart")
    assert "positive class is 'yes'" in output and "Certified at most 10%" in output
    run_command(f"{PREDICT} --id ticket --fail-on-review", exit_code=3)
    predictions, queue = read_strings("out.csv"), read_strings("queue.csv")
    assert predictions["ticket"].tolist() == read_strings("new.csv")["ticket"].tolist()
    assert set(queue["ticket"]) == set(predictions.query("review == 'True'")["ticket"])
    assert queue["drivers"].str.contains("size = ").any()

    y_true = make_orders(120, 1)[1]["late"][queue["ticket"].astype(int)].tolist()
    output = run_command(
        "review queue.csv", stdin=f"perhaps\n{y_true[0].upper()}\n\n{y_true[2]}\nq\n"
    )
    assert "'perhaps' is not one of" in output
    run_command(f"{PREDICT} --id ticket")
    assert read_strings("queue.csv")["verdict"][:4].tolist() == [y_true[0], "", y_true[2], ""]
    output = run_command("review queue.csv", stdin="\n".join([y_true[1], *y_true[3:]]) + "\n")
    assert read_strings("queue.csv")["verdict"].tolist() == y_true
    assert "Audit: " in output and "the certified 10%" in output

    output = run_command(f"{FIT} --max-error 0.1 --verdicts queue.csv --out model.bart")
    assert f"Added {len(y_true)} verdict(s)" in output
    assert load("model.bart").certificate_.rows == 270


@pytest.mark.parametrize("kind", ["csv", "postgresql"])
def test_alarm_routes_every_row_until_cleared(models, make_orders, make_store_location, kind):
    X, y = make_orders(600, 5)
    gate = ReviewGate(models["late"], max_error=0.1, audit_rate=0.3).calibrate(X, y["late"])
    gate.save("model.bart")
    store = make_store_location(kind)
    predict = f"predict model.bart new.csv --out out.csv --queue {store} --id ticket"
    run_command(predict)
    before = read_strings("out.csv")
    case_outputs = run_command(f"review {store} --by Ann", stdin="yes\n" + "\n" * 200).split(
        "\nCase "
    )
    assert {"prediction" in case for case in case_outputs[1:] if "random check" in case} == {False}
    assert "prediction" in case_outputs[1]
    assert "Added 1 verdict(s)" in run_command(f"{FIT} --verdicts {store} --out refit.bart")

    wrong_labels = before["prediction"].map({"yes": "No", "no": "Yes"})
    before[["ticket"]].assign(Late=wrong_labels).to_csv("outcomes.csv", index=False, sep=";")
    assert "Saved " in run_command(
        f"review {store} --outcomes outcomes.csv --id ticket --target late"
    )
    assert run_command(f"review {store} --summary", exit_code=4).startswith(
        f"ALARM: Gate {gate.fingerprint}"
    )
    assert "promise_broken: 120" in run_command(f"{predict} --fail-on-review", exit_code=3)
    assert "promise_broken" not in run_command(predict.replace("model.bart", "refit.bart"))
    assert "Cleared" in run_command(f"review {store} --clear-alarm")
    run_command(predict)
    assert_frame_equal(read_strings("out.csv"), before)
    assert "Copied" in run_command(f"review {store} --copy-to copy.db")
    assert "ALARM" not in run_command("review copy.db --summary")


def test_predict_output_matches_gate(models, make_orders, outcome):
    models[outcome].save("model.bart")
    run_command(PREDICT)
    expected = ReviewGate(models[outcome]).predict(make_orders(120, 1)[0])
    actual = pd.read_csv("out.csv", index_col="row", keep_default_na=False)
    assert_frame_equal(actual, expected, check_names=False, check_dtype=False)


def test_fit_without_gate_options_reserves_no_calibration_rows():
    assert "aside" not in run_command(f"{FIT} --out model.bart")
    run_command(PREDICT)
    assert len(read_strings("out.csv")) == 120


def test_no_routed_rows_exits_zero_with_empty_queue(models):
    ReviewGate(models["amount"], max_width=100).save("model.bart")
    for _ in range(2):
        run_command(f"{PREDICT} --fail-on-review")
    assert "0 of 0 cases" in run_command("review queue.csv")


def test_too_few_calibration_rows_route_every_row():
    output = run_command(f"{FIT} --max-error 0.05 --calibration-share 0.01 --out model.bart")
    assert "Cannot certify" in output and "59" in output
    assert "uncertified: 120" in run_command(PREDICT)


def test_verdicts_on_calibration_rows_are_excluded_from_training(models, monkeypatch):
    ReviewGate(models["late"], audit_rate=1).save("model.bart")
    run_command("predict model.bart train.csv --out out.csv --queue queue.csv")
    read_strings("queue.csv").assign(verdict="yes").to_csv("queue.csv", index=False)
    calibration_inputs = []
    calibrate = ReviewGate.calibrate

    def record_calibrate(gate, X, *args, **options):
        calibration_inputs.append(X)
        return calibrate(gate, X, *args, **options)

    monkeypatch.setattr(ReviewGate, "calibrate", record_calibrate)
    output = run_command(f"{FIT} --max-error 0.1 --verdicts queue.csv --out model.bart")
    assert "270 verdict(s) are left out" in output and "Added 630" in output
    assert len(calibration_inputs[0]) == 270 and isinstance(load("model.bart").model, BART)


def test_keys_without_ids_match_across_files_only_for_distinctive_rows(models, make_orders):
    ReviewGate(models["late"], audit_rate=1).save("model.bart")
    X = make_orders(2, 1)[0]
    X.loc[0] = [0.5, 0.5, "north", 1]
    X.to_csv("new.csv", index=False)
    X[::-1].to_csv("later.csv", index=False)
    run_command(PREDICT)
    run_command("review queue.csv", stdin="yes\nyes\n")
    for _ in range(2):
        run_command(PREDICT.replace("new.csv", "later.csv"))
    cases = read_strings("queue.csv")[["batch", "source", "verdict"]]
    assert sorted(cases.to_numpy().tolist()) == [
        ["1", "later.csv", ""],
        ["1", "new.csv", "yes"],
        ["10001", "new.csv", "yes"],
    ]


def test_non_case_row_is_preserved_and_ignored(tmp_path):
    before = run_command(PREDICT).splitlines()[-1], run_command("review queue.csv --summary")
    header, body = (tmp_path / "queue.csv").read_text().split("\n", 1)
    (tmp_path / "queue.csv").write_text(f"{header}\nChecked on 3 May\n{body}")
    assert run_command(PREDICT).splitlines()[-1] == before[0]
    assert "Checked on 3 May" in read_strings("queue.csv")["case"].tolist()
    output = run_command("review queue.csv", stdin="q\n")
    assert "are not cases" in output and before[1] in output and "3 May" not in output


@pytest.mark.parametrize(
    "command",
    [
        *(
            f"predict model.bart new.csv --out {name}"
            for name in ("new.csv", "link.csv", "model.bart", "queue.csv", "train.csv", ".")
        ),
        "predict model.bart new.csv --out answered.csv",
        "predict model.bart new.csv --out out.xlsx",
        "predict model.bart new.csv --out both.csv --queue both.csv",
        *(
            f"predict model.bart new.csv --out out.csv --queue {name}"
            for name in ("new.csv", "model.bart", "train.csv", "answered.csv")
        ),
        "predict new.csv new.csv --out out.csv",
        "predict model.bart answered.csv --out out.csv --queue new.db",
        "review queue.csv --copy-to train.csv",
        "review queue.csv --outcomes new.csv --id ticket --target depot",
        "predict model.bart answered.csv --out out.csv --queue queue.csv",
        *(f"{FIT} --out {name}" for name in ("train.csv", "queue.csv", "new.csv")),
        f"{FIT} --max-width 1 --review-rate 0.2 --out model.bart",
    ],
)
def test_rejected_command_modifies_no_file(tmp_path, command):
    run_command(PREDICT)
    read_strings("queue.csv").assign(verdict="no").to_csv("queue.csv", index=False)
    read_strings("out.csv").assign(verdict="no").to_csv("answered.csv", index=False)
    (tmp_path / "link.csv").symlink_to("new.csv")
    before = read_directory(tmp_path)
    assert run_command(command, exit_code=2).startswith("Error: ")
    assert read_directory(tmp_path) == before


@pytest.mark.parametrize("writer", [scoring, queue_module])
def test_full_disk_leaves_both_outputs_unchanged(tmp_path, monkeypatch, writer):
    run_command(PREDICT)
    run_command("review queue.csv", stdin="yes\n")
    before = read_directory(tmp_path)

    def raise_disk_full(frame, file, header=True):
        file.write("partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, "write_csv", raise_disk_full)
    assert "No space left" in run_command(f"{PREDICT} --id ticket", exit_code=1)
    assert read_directory(tmp_path) == before


KILL_DURING_WRITE_SCRIPT = """
import os, signal
from bayestrees.cli import main
from bayestrees.review import queue

def kill_process(frame, file):
    file.write("partial")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)

queue.write_csv = kill_process
main()
"""


def test_sigkill_during_write_preserves_queue_and_releases_lock(tmp_path):
    run_command(PREDICT)
    run_command("review queue.csv", stdin="yes\n")
    before = read_directory(tmp_path)
    process = subprocess.run([sys.executable, "-c", KILL_DURING_WRITE_SCRIPT, *PREDICT.split()])
    assert process.returncode == -signal.SIGKILL
    assert read_directory(tmp_path).items() >= before.items()
    run_command(PREDICT)
    assert read_directory(tmp_path).items() >= before.items()


def test_output_is_independent_of_block_size_and_workers(tmp_path, make_orders):
    gate, X = load("model.bart"), make_orders(100, 1)[0].iloc[[*range(100), *range(20)]]

    def score_and_read(name, block_size):
        blocks = (X[start : start + block_size] for start in range(0, len(X), block_size))
        scoring.score_to_files(gate, blocks, tmp_path / "out.csv", ReviewQueue(name))
        cases = read_strings(name).drop(columns="decided_at")
        return (tmp_path / "out.csv").read_text(), cases.to_csv()

    single_block = score_and_read("single.csv", 1000)
    with parallel_config("threading", n_jobs=2):
        assert score_and_read("blocks.csv", 17) == single_block


def test_memory_is_independent_of_block_count(tmp_path, make_orders, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # with threads, peak memory is nondeterministic
    gate, X = load("model.bart"), make_orders(1000, 1)[0]

    def measure_peak_memory(n_blocks):
        tracemalloc.start()
        scoring.score_to_files(gate, (X.copy() for _ in range(n_blocks)), tmp_path / "out.csv")
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(1)
    assert measure_peak_memory(30) < 1.3 * measure_peak_memory(3)
    assert np.array_equal(read_strings("out.csv")["row"].astype(int), np.arange(3000))
