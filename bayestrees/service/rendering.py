"""Renders the page templates, and computes their charts' coordinates as fractions of an axis."""

import math
import secrets
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator
from starlette.responses import HTMLResponse, Response

from bayestrees.gate.reasons import describe_code
from bayestrees.report.templating import create_template_environment
from bayestrees.review.audit import Audit
from bayestrees.review.cells import Case, GateMetadata, parse_number
from bayestrees.validation.bounds import compute_binomial_interval

type Ticks = list[tuple[float, str]]
type Period = tuple[int, int, str, bool]  # event count, row count, `title` and `has_alarm`

_MAX_AUDIT_BINS, _MIN_AUDIT_BIN_SIZE = 16, 25
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'nonce-{0}'; script-src 'nonce-{0}'; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


def render_page(template: str, status: int = 200, **context: Any) -> Response:
    """A self-contained page. Values are escaped, and only its own style and script may run."""
    nonce = secrets.token_urlsafe(12)
    headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY.format(nonce)}
    html = _TEMPLATES.get_template(template).render(nonce=nonce, **context)
    return HTMLResponse(html, status, headers)


def compute_age_seconds(timestamp: str) -> float:
    """The seconds since `timestamp`, or 0 if it is missing or invalid."""
    try:
        return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()
    except ValueError, TypeError:  # a cell from a CSV queue can contain any text
        return 0.0


def _format_age(timestamp: str) -> str:
    seconds = compute_age_seconds(timestamp)
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds // unit_seconds:.0f} {unit}"
    return "a minute"


_TEMPLATES = create_template_environment("bayestrees.service")
_TEMPLATES.filters.update(
    describe_code=describe_code,
    format_age=_format_age,
    format_count="{:,}".format,
    format_percent="{:.1%}".format,
    format_coordinate="{:.2%}".format,
    format_time=lambda timestamp: timestamp[:16].replace("T", " "),
)


class IntervalChart(NamedTuple):
    """One case's estimate and interval. The estimate may lie outside the interval."""

    title: str
    ticks: Ticks
    coordinates: list[float]  # of the estimate, the lower bound and the upper bound
    labels: list[str]  # the same three values, as text
    threshold: float | None


class RatePoint(NamedTuple):
    """One period's rate and its confidence interval."""

    rate: float
    lower: float
    upper: float
    title: str
    has_alarm: bool


class RateChart(NamedTuple):
    points: list[RatePoint]
    ticks: Ticks
    date_range: tuple[str, str]
    limit: float | None


def build_interval_chart(
    case: Case, metadata: GateMetadata, threshold: float | None
) -> IntervalChart | None:
    """None if the estimate or a bound is not a finite number."""
    classes = metadata.choices
    estimate_column = "probability" if classes else "prediction"
    values = [parse_number(case.get(name, "")) for name in (estimate_column, "lower", "upper")]
    if not all(map(math.isfinite, values)):
        return None
    if classes:
        class_label = (metadata.positive or classes[1]) if len(classes) == 2 else case["prediction"]
        ticks = [(tick, f"{tick:.0%}") for tick in (0, 0.25, 0.5, 0.75, 1)]
        labels = [f"{value:.0%}" if 0.01 < value < 0.99 else f"{value:.1%}" for value in values]
        return IntervalChart(f"Chance of {class_label}", ticks, values, labels, threshold)
    tick_values = MaxNLocator(4).tick_values(min(values), max(values))
    start, length = tick_values[0], tick_values[-1] - tick_values[0]
    ticks = [((tick - start) / length, f"{tick:,.10g}") for tick in tick_values]
    scale = max(values) - min(values) or abs(values[0]) or 1
    decimals = max(0, 2 - math.floor(math.log10(scale)))
    labels = [f"{value:,.{decimals}f}" for value in values]
    coordinates = [(value - start) / length for value in values]
    return IntervalChart("Predicted value", ticks, coordinates, labels, None)


def build_audit_chart(audit: Audit) -> RateChart:
    """The error rate in consecutive bins of audited cases."""
    cases = audit.cases.reset_index(drop=True)
    cases = cases[~cases["waiting"]]
    n_bins = min(_MAX_AUDIT_BINS, max(1, len(cases) // _MIN_AUDIT_BIN_SIZE))
    periods = []
    for _, group in cases.groupby(np.arange(len(cases)) * n_bins // len(cases)):
        n_errors = int(group["error"].sum())
        title = f"{n_errors:,} of {len(group):,}, up to {group['known_at'].iloc[-1][:10]}"
        has_alarm = audit.alarm_index is not None and group.index[-1] >= audit.alarm_index
        periods.append((n_errors, len(group), title, has_alarm))
    return _build_rate_chart(periods, cases["known_at"], audit.certified_error)


def build_routing_chart(daily_counts: pd.DataFrame) -> RateChart | None:
    """The review rate on each day of `count_routed_by_day`, or None before the second day."""
    if len(daily_counts) < 2:
        return None
    periods = [
        (n_routed, n_rows, f"{day}: {n_routed:,} of {n_rows:,}", False)
        for day, n_rows, n_routed in daily_counts.itertuples(index=False)
    ]
    return _build_rate_chart(periods, daily_counts["day"], None)


def _build_rate_chart(periods: list[Period], times: pd.Series, limit: float | None) -> RateChart:
    rates = np.array([(k / n, *compute_binomial_interval(k, n)) for k, n, _, _ in periods])
    max_rate = min(1, max(rates[:, 2].max(), 1.2 * (limit or 0)))
    tick_values = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, max_rate)
    y_max = tick_values[-1]
    points = [
        RatePoint._make([*coordinates, title, has_alarm])
        for coordinates, (_, _, title, has_alarm) in zip(rates / y_max, periods, strict=True)
    ]
    ticks = [(tick / y_max, f"{tick * 100:g}%") for tick in tick_values]
    date_range = times.iloc[0][:10], times.iloc[-1][:10]
    return RateChart(points, ticks, date_range, limit and limit / y_max)
