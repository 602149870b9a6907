"""The service: latency, throughput, a store of a million cases, and alarm detection delay.

    python -m benchmarks.service [alarms | fill | store | http] [--postgres URL] [--directory DIR]

`fill` creates the gate and the store that `store` and `http` time. The server listens on loopback.
A PostgreSQL URL must name an empty database.
"""

import argparse
import asyncio
import json
import re
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
import sqlalchemy as sa

from bayestrees import load
from bayestrees.data.examples import simulate_rollbacks
from bayestrees.gate.reasons import Reason
from bayestrees.review.audit import compute_warning_statistics, find_alarm_index
from bayestrees.review.cases import decided_cases
from bayestrees.review.leases import lease_next_case
from bayestrees.review.stores import open_store
from bayestrees.review.tables import WAITING, decisions
from bayestrees.service.demo import make_demo
from benchmarks.measurement import print_header, print_row, round_significant, run_server, time_call

MAX_ERROR, CHANGE_POINT, N_SIMULATIONS = 0.05, 1634, 2000
N_CASES, BATCH_SIZE = 1_000_000, 20_000
LOAD_SECONDS = 5


def print_alarm_tables() -> None:
    """Simulate false alarm rates, then detection delays after a change point."""
    rng = np.random.default_rng(1)
    print_header("true error", "audits", "runs with an alarm", "runs with a warning")
    for rate, n_audits in ((0.05, 2000), (0.05, 20_000), (0.03, 2000), (0.03, 20_000)):
        runs = rng.random((N_SIMULATIONS, n_audits), np.float32) < rate
        alarm_rate = np.mean([find_alarm_index(run, MAX_ERROR) is not None for run in runs])
        maxima = np.array([compute_warning_statistics(run, MAX_ERROR).max() for run in runs])
        print_row(f"{rate:.0%}", n_audits, f"{alarm_rate:.1%}", f"{np.mean(maxima >= 1):.1%}")

    print_header("new error", "alarm: median", "within 150", "warning: median", "within 150")
    for rate in (0.1, 0.15, 0.25, 0.95):
        runs = rng.random((N_SIMULATIONS, 2 * CHANGE_POINT)) < np.repeat([0.03, rate], CHANGE_POINT)
        alarm_indices = np.array([find_alarm_index(run, MAX_ERROR) or np.inf for run in runs])
        statistics = np.array([compute_warning_statistics(run, MAX_ERROR) for run in runs])
        is_warning = statistics[:, CHANGE_POINT:] >= 1
        warning_delays = np.where(is_warning.any(axis=1), is_warning.argmax(axis=1) + 1, np.inf)
        cells = []
        for delays in (alarm_indices - CHANGE_POINT + 1, warning_delays):
            cells += [int(np.median(delays)), f"{np.mean(delays <= 150):.0%}"]
        print_row(f"{rate:.0%}", *cells)


def simulate_deployments(n_rows: int, seed: int) -> tuple[pd.DataFrame, pd.Series]:
    table = simulate_rollbacks(n_rows, seed)
    return table.drop(columns=["batch", "rollback", "true_probability"]), table["rollback"]


def fill_store(directory: Path, location: str) -> None:
    """Add `N_CASES` routed cases. About 2% are audits, and 90% of those have a verdict."""
    make_demo(directory)
    gate, store = load(directory / "gate.bart"), open_store(location)
    X, y = simulate_deployments(BATCH_SIZE, 1)
    predictions = gate.predict(X, doubt=True)
    for start in range(0, N_CASES, BATCH_SIZE):
        is_audit = ~predictions["review"] & (X.index % 50 == start // BATCH_SIZE)
        reasons = np.where(is_audit, Reason.AUDIT.to_text(), Reason.CLOSE_CALL.to_text())
        routed = predictions.assign(review=True, reason=reasons)
        cases = decided_cases(gate, X, routed, X.index.to_series(name="deploy") + start)
        store.add(cases)
        has_verdict = is_audit & (X.index // 50 % 10 > 0)
        store.attach(dict(zip(cases["case"][has_verdict], y[has_verdict], strict=True)))


def summarize_latency(seconds: list[float]) -> list[float]:
    """The median and the 99th percentile, in milliseconds."""
    return [round_significant(1000 * value) for value in np.quantile(seconds, [0.5, 0.99])]


def print_latency(label: str, calls: Iterable[Callable[[], object]]) -> None:
    seconds = [time_call(call)[0] for call in calls]
    print_row(label, len(seconds), *summarize_latency(seconds))


def time_store(location: str) -> None:
    store = open_store(location)

    def iter_verdicts(n_cases: int, *, is_audit: bool, agrees: bool = True) -> Iterator:
        query = sa.select(decisions.c.case, decisions.c.prediction).where(WAITING)
        query = query.where(decisions.c.tier == (2 if is_audit else 1)).limit(n_cases)
        with store.connections.transaction() as connection:
            cases = connection.execute(query).all()
        for key, prediction in cases:
            verdict = prediction if agrees else {"yes": "no", "no": "yes"}[prediction]
            yield partial(store.correct_verdict, key, verdict)

    def get_next_case() -> object:
        return store.get_case(lease_next_case(store.connections, secrets.token_hex()))

    print_header(f"store of {sum(store.progress()[:2]):,} cases", "calls", "median ms", "99% ms")
    print_latency("a verdict", iter_verdicts(200, is_audit=False))
    print_latency("a verdict that confirms an audit", iter_verdicts(200, is_audit=True))
    print_latency("a verdict that finds an error", iter_verdicts(5, is_audit=True, agrees=False))
    print_latency("leasing the next case", [get_next_case] * 50)
    print_latency("the summary", [lambda: (store.progress(), store.audits(), store.drifts())] * 2)
    store.connections.close()


def build_requests(n_requests: int, n_rows: int = 1) -> list[bytes]:
    """Raw HTTP requests, whose rows have ids that are new to the store."""
    rows = simulate_deployments(n_requests * n_rows, 2)[0].to_dict("records")
    rows = [row | {"deploy": secrets.token_hex(8)} for row in rows]
    headers = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    bodies = (json.dumps(batch).encode() for batch in batched(rows, n_rows, strict=True))
    return [headers + b"Content-Length: %d\r\n\r\n" % len(body) + body for body in bodies]


async def send_requests(port: int, requests: list, n_clients: int, rate: float | None) -> list:
    """With `rate`, arrivals are a Poisson process, and latency counts from the scheduled time."""
    intervals = np.random.default_rng(0).exponential(1 / (rate or np.inf), len(requests))
    start = time.perf_counter()
    schedule, seconds, errors = zip(requests, start + intervals.cumsum(), strict=True), [], []

    async def run_client() -> None:  # an HTTP library would take more CPU time from the server
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request, scheduled_time in schedule:
            if rate:
                await asyncio.sleep(scheduled_time - time.perf_counter())
            send_time = scheduled_time if rate else time.perf_counter()
            writer.write(request)
            headers = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", headers)[1]))
            seconds.append(time.perf_counter() - send_time)
            errors.append(not headers.startswith(b"HTTP/1.1 200"))
        writer.close()

    await asyncio.wait_for(asyncio.gather(*(run_client() for _ in range(n_clients))), 60)
    throughput = round_significant(len(seconds) / (time.perf_counter() - start))
    return [len(seconds), throughput, *summarize_latency(seconds), sum(errors)]


def time_http(directory: Path, location: str) -> None:
    with run_server(directory / "gate.bart", "--id", "deploy", "--queue", location) as port:
        asyncio.run(send_requests(port, build_requests(20), 1, None))  # warm-up
        print_header("POST /predict", "requests", "per second", "median ms", "99% ms", "errors")
        for label, *load_profile in (
            ("one row at a time", build_requests(400), 1, None),
            ("200 per second, Poisson arrivals", build_requests(200 * LOAD_SECONDS), 32, 200),
            ("32 clients, closed loop", build_requests(3000), 32, None),
            ("1,000 rows per request", build_requests(5, 1000), 1, None),
        ):
            print_row(label, *asyncio.run(send_requests(port, *load_profile)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["alarms", "fill", "store", "http"])
    parser.add_argument("--postgres", metavar="URL")
    parser.add_argument("--directory", type=Path, help="keeps the gate and the store between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        location = options.postgres or str(directory / "large.db")
        parts = {
            "alarms": print_alarm_tables,
            "fill": partial(fill_store, directory, location),
            "store": partial(time_store, location),
            "http": partial(time_http, directory, location),
        }
        for part in options.parts:
            parts[part]()


if __name__ == "__main__":
    main()
