"""Prometheus metrics: this server's counters, and gauges of the store that servers share."""

import collections
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bayestrees.gate.reasons import count_reason_codes
from bayestrees.review.database import CaseDatabase
from bayestrees.review.drift import compute_drift
from bayestrees.service.rendering import compute_age_seconds

_LATENCY_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10)


class ServiceMetrics(Collector):
    def __init__(self, store: CaseDatabase, gate_id: str) -> None:
        self._store, self._gate_id = store, gate_id
        # Drift is expensive and changes slowly, so it is cached for each minute.
        self._get_drift = lru_cache(1)(lambda minute: compute_drift(store.connections, gate_id))
        self.registry = CollectorRegistry()
        options: dict[str, Any] = {"namespace": "bayestrees", "registry": self.registry}
        self._rows = Counter("rows", "Rows predicted.", ["review"], **options)
        self._reasons = Counter("reasons", "Rows routed, by reason.", ["reason"], **options)
        options |= {"buckets": _LATENCY_BUCKETS, "labelnames": ["route", "status"]}
        self.latency = Histogram("request_seconds", "Request latency.", **options)
        self.registry.register(self)

    def count_decisions(self, decisions: list[dict[str, Any]]) -> None:
        row_counts = collections.Counter(decision["reason"] for decision in decisions)
        for reason_text, n_rows in row_counts.items():
            self._rows.labels("true" if reason_text else "false").inc(n_rows)
        for code, n_rows in count_reason_codes(row_counts).items():
            self._reasons.labels(code).inc(n_rows)

    def collect(self) -> Iterator[Metric]:
        n_waiting, n_answered, oldest = self._store.progress()
        yield _build_gauge("cases_waiting", "Cases without a verdict.", n_waiting)
        yield _build_gauge("cases_answered", "Cases with a verdict.", n_answered)
        yield _build_gauge("oldest_case_seconds", "The longest wait.", compute_age_seconds(oldest))
        has_alarm = self._store.has_alarm(self._gate_id)
        yield _build_gauge("alarm", "1 while the served gate has an alarm.", has_alarm)
        audit_gauges = [
            _build_gauge("audit_cases", "Audited cases with a verdict.", labels=["promise"]),
            _build_gauge("audit_errors", "Errors among the audited cases.", labels=["promise"]),
            _build_gauge("audit_warning", "1 while the audit has a warning.", labels=["promise"]),
        ]
        for audit in self._store.audits(self._gate_id):
            values = audit.reviewed_count, audit.error_count, audit.warning
            for gauge, value in zip(audit_gauges, values, strict=True):
                gauge.add_metric([audit.constraint.kind if audit.constraint else "none"], value)
        yield from audit_gauges
        if drift := self._get_drift(time.monotonic() // 60):
            rate = drift.latest.review_rate
            yield _build_gauge("routed_share", "The latest review rate, without audits.", rate)
            yield _build_gauge("columns_moved", "Columns with covariate shift.", len(drift.shifts))


class LatencyMiddleware:
    """Times each request, labelled by its route pattern so that case keys never become labels."""

    def __init__(self, app: ASGIApp, metrics: ServiceMetrics) -> None:
        self._app, self._latency = app, metrics.latency

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def send_with_timing(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")
                self._latency.labels(route, message["status"]).observe(time.perf_counter() - start)
            await send(message)

        await self._app(scope, receive, send_with_timing)


def _build_gauge(name: str, *args: Any, **kwargs: Any) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"bayestrees_{name}", *args, **kwargs)
