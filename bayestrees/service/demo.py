"""Writes a gate and two weeks of simulated decisions: python -m bayestrees.service.demo DIR"""

import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

from bayestrees.bart.estimators import BARTClassifier
from bayestrees.data.examples import simulate_rollbacks
from bayestrees.gate.gate import ReviewGate
from bayestrees.review import records
from bayestrees.review.cases import decided_cases
from bayestrees.review.cells import format_timestamp
from bayestrees.review.database import CaseDatabase

_N_DAYS, _DAILY_ROWS, _HISTORY_ROWS = 14, 150, 3000


def make_demo(output_directory: Path, model: BARTClassifier | None = None) -> None:
    """Write gate.bart and review.db, unless `output_directory` already has review.db."""
    if (output_directory / "review.db").exists():
        return
    table = simulate_rollbacks(_HISTORY_ROWS + _N_DAYS * _DAILY_ROWS)
    X, y = table.drop(columns=["batch", "rollback", "true_probability"]), table["rollback"]
    n_train = _HISTORY_ROWS // 2
    model = (model or BARTClassifier(random_state=0)).fit(X[:n_train], y[:n_train])
    gate = ReviewGate(model, max_error=0.08, audit_rate=0.15)
    gate.calibrate(X[n_train:_HISTORY_ROWS], y[n_train:_HISTORY_ROWS])
    gate.save(output_directory / "gate.bart")

    store = CaseDatabase(str(output_directory / "review.db"))
    for day in range(_N_DAYS):
        rows = X[_HISTORY_ROWS + day * _DAILY_ROWS :][:_DAILY_ROWS]
        if day >= _N_DAYS - 3:  # a covariate shift, for the monitor page to detect
            rows = rows.assign(payload_kb=(rows["payload_kb"] * 1.8).round(1))
        ids = rows.index.to_series(name="deploy").map("d-{}".format)
        time = format_timestamp(datetime.now(UTC) - timedelta(days=_N_DAYS - 1 - day, hours=1))
        cases = decided_cases(gate, rows, gate.predict(rows, ids), ids).assign(decided_at=time)
        store.add(cases)
        if day < _N_DAYS - 1:  # simulated outcomes become verdicts, except for today's cases
            routed = cases[cases["reason"] != ""]
            outcomes = dict(zip(routed["case"], y[routed["row"].astype(int)], strict=True))
            with store.connections.transaction(write=True) as connection:
                records.save_verdicts(connection, outcomes, "simulation", time)
    store.connections.close()


if __name__ == "__main__":
    make_demo(Path(sys.argv[1]))
