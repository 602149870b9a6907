"""The keys of `run.json` and the columns of the saved tables are frozen."""

import json
from pathlib import Path

import pytest

from bayestrees import BARTClassifier, compare
from bayestrees.classic import Forest
from bayestrees.comparison.run_record import build_run_record
from bayestrees.data.examples import simulate_rollbacks

RELEASED_DIRECTORY = Path(__file__).parent / "formats/0.1.0-demo"
RELEASED_RECORD = json.loads((RELEASED_DIRECTORY / "run.json").read_text())
EXPECTED_COLUMNS = {
    "metrics": "model,metric,value,std_error",
    "differences": "model,other,metric,difference,std_error,lower,upper,within_noise",
    "predictions": "row,fold,model,observed,prediction,probability,lower,upper,review,reason",
    "automation": "model,max_error,tolerance,automated,error,certified",
    "inclusion": "model,column,rate,share,lower,upper",
    "diagnostics": "model,fold,converged,steady,r_hat_median,r_hat_95,ess_bulk_median,"
    "ess_tail_median,mcse_median,interval_error,chain_error,sweeps,mean_leaves,max_leaves,"
    "acceptance_grow,acceptance_prune,acceptance_change,acceptance_swap,acceptance_nudge,verdict",
    "review_queue": "case,row,verdict,prediction,probability,lower,upper,reason,explanation,"
    "drivers,batch,payload_kb,canary_error_rate,hour,dependency_count,strategy,choices,tolerance,"
    "certified_error,doubt,gate_id",
}


@pytest.fixture(scope="module")
def result():
    X = simulate_rollbacks(200).drop(columns="true_probability")
    y = X.pop("rollback")
    bart = BARTClassifier(warmup=40, draws=40, n_trees=10, chains=2)
    models = {"forest": Forest(n_trees=20), "bart": bart}
    return compare(X, y, models, folds=2, baseline=RELEASED_DIRECTORY)


@pytest.mark.parametrize("table_name", EXPECTED_COLUMNS)
def test_table_has_released_columns(result, table_name):
    assert ",".join(getattr(result, table_name).columns) == EXPECTED_COLUMNS[table_name]


def test_run_record_has_released_keys(result):
    record = build_run_record(result, "")
    assert [*record, "files"] == list(RELEASED_RECORD)
    for section in ("settings", "data", "versions"):
        assert list(record[section]) == list(RELEASED_RECORD[section])
    assert list(record["out_of_bag"]["forest"]) == list(RELEASED_RECORD["out_of_bag"]["forest"])
    assert list(record["baseline"]) == ["change", "p_value", "jumped", "verdict"]


def test_released_record_loads_as_baseline(result):
    error = result.earlier
    expected = RELEASED_RECORD["out_of_bag"]["forest"].values()
    assert [error.metric, error.value, error.std_error, error.n_rows] == list(expected)
