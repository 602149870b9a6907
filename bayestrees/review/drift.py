"""Covariate shift between a gate's first and latest decisions, which needs no verdicts."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import sqlalchemy as sa

from bayestrees.data.labels import quote_value
from bayestrees.gate.reasons import count_reason_codes
from bayestrees.review.cases import ALARM_CODE, AUDIT_CODE, AUTOMATIC_CODES
from bayestrees.review.cells import RESERVED_COLUMNS, find_id_column, unescape_column_name
from bayestrees.review.tables import Condition, Connections, decisions

_WINDOW_ROWS, _MIN_WINDOW_ROWS = 500, 30  # a window grows to include all rows of a scoring run
_MAX_SAMPLED_ROWS = 2000  # per window, for comparing inputs
_FAMILY_WISE_ALPHA = 0.01  # over all columns, for one comparison
_MIN_DISTANCE = 0.1
_MAX_LEVELS = 20
_UNROUTED_CODES = (*AUTOMATIC_CODES, ALARM_CODE)  # the gate itself would have automated these


class Shift(NamedTuple):
    """A change in one column's distribution."""

    column: str
    distance: float  # total variation, between the binned distributions
    description: str


class Window(NamedTuple):
    """The decisions of one period. Its counts exclude routing by an audit or an alarm."""

    start: str
    end: str
    row_count: int
    routed_count: int
    reason_counts: Counter[str]

    @property
    def review_rate(self) -> float:
        return self.routed_count / self.row_count


@dataclass(frozen=True)
class Drift:
    """The change in one gate's rows. `str` gives a summary."""

    first: Window
    latest: Window
    shifts: list[Shift]

    @property
    def reason_rates(self) -> list[tuple[str, float, float]]:
        """Each reason code, with its rate in the first and in the latest window."""
        first, latest = self.first.reason_counts, self.latest.reason_counts
        return [
            (code, first[code] / self.first.row_count, latest[code] / self.latest.row_count)
            for code, _ in (first + latest).most_common()
        ]

    def __str__(self) -> str:
        first, latest = self.first, self.latest
        lines = [
            f"Drift: {latest.review_rate:.1%} of the latest {latest.row_count:,} rows were routed, "
            f"against {first.review_rate:.1%} of the first {first.row_count:,}.",
            *(f"  {code}: {new:.1%}, was {old:.1%}" for code, old, new in self.reason_rates),
            *(f"Column {quote_value(name)} has moved: {text}." for name, _, text in self.shifts),
        ]
        return "\n".join(lines if self.shifts else [*lines, "No column has moved."])


def compute_drift(connections: Connections, gate_id: str) -> Drift | None:
    """None until the gate has enough decisions from two different times."""
    time = decisions.c.decided_at
    is_eligible = (decisions.c.gate_id == gate_id) & (time != "")
    times = sa.select(time).where(is_eligible)
    earliest = connections.fetch_values(times.order_by(time).limit(2 * _WINDOW_ROWS))
    size = min(_WINDOW_ROWS, len(earliest) // 2)
    if size < _MIN_WINDOW_ROWS:
        return None
    latest = connections.fetch_values(times.order_by(time.desc()).limit(size))
    if earliest[size - 1] < latest[-1]:
        periods = [time <= earliest[size - 1], time >= latest[-1]]
    elif latest[-1] < latest[0]:  # one scoring run overlaps both windows
        periods = [time <= latest[-1], time > latest[-1]]
    else:
        periods = [time < latest[-1], time >= latest[-1]]
    windows = [_summarize_window(connections, is_eligible & period) for period in periods]
    if min(window.row_count for window in windows) < _MIN_WINDOW_ROWS:
        return None
    inputs = [_sample_inputs(connections, is_eligible & period) for period in periods]
    return Drift(windows[0], windows[1], find_shifts(*inputs))


def count_routed_by_day(connections: Connections, gate_id: str, since: str) -> pd.DataFrame:
    """The counts of the gate's `rows` and `routed` rows for each `day` (UTC) from `since`."""
    day = sa.func.substr(decisions.c.decided_at, 1, 10).label("day")
    is_routed = sa.case((decisions.c.reason.in_(_UNROUTED_CODES), 0), else_=1)
    query = sa.select(day, sa.func.count(), sa.func.sum(is_routed)).group_by("day").order_by("day")
    query = query.where(decisions.c.gate_id == gate_id, decisions.c.decided_at >= since)
    return pd.DataFrame(connections.fetch_rows(query), columns=["day", "rows", "routed"])


def find_shifts(first: pd.DataFrame, latest: pd.DataFrame) -> list[Shift]:
    """The significant shifts between two tables of strings, largest first."""
    names = first.columns.intersection(latest.columns)
    tests = [_test_shift(unescape_column_name(name), first[name], latest[name]) for name in names]
    significant = (shift for shift, p_value in tests if p_value * len(names) < _FAMILY_WISE_ALPHA)
    shifts = [shift for shift in significant if shift.distance >= _MIN_DISTANCE]
    return sorted(shifts, key=lambda shift: -shift.distance)


def _test_shift(name: str, first: pd.Series, latest: pd.Series) -> tuple[Shift, float]:
    """The shift between two samples, and the p-value of a chi-squared test on their bins."""
    from scipy.stats import chi2_contingency

    cells = pd.concat([first, latest], ignore_index=True)
    is_latest = cells.index >= len(first)
    numbers = pd.to_numeric(cells, errors="coerce")
    is_numeric = numbers.notna().sum() == (cells != "").sum() and numbers.nunique() > 2
    if is_numeric:
        edges = numbers.quantile(np.linspace(0.1, 0.9, 9), interpolation="lower").unique()
        bins = pd.Series(np.searchsorted(edges, numbers)).astype("str").where(cells != "", "")
    else:
        counts = cells.value_counts()
        bins = cells.where(cells.isin(counts[counts >= 10].index[:_MAX_LEVELS]), "\0")
    table = pd.crosstab(bins, is_latest)
    if len(table) < 2:
        return Shift(name, 0.0, ""), 1.0
    old, new = (table[window] / table[window].sum() for window in (False, True))
    changes = new - old
    level = changes.abs().idxmax() if is_numeric else changes.idxmax()
    if is_numeric and level != "":
        old_range, new_range = (
            "{:.4g} to {:.4g}".format(*numbers[mask].quantile([0.1, 0.9]))
            for mask in (~is_latest, is_latest)
        )
        text = f"most values are now {new_range}, and at first were {old_range}"
    else:
        subjects = {"": "empty cells are", "\0": "rare values are"}
        subject = subjects.get(level, f"{quote_value(level)} is")
        text = f"{subject} now {new[level]:.0%} of rows, against {old[level]:.0%} at first"
    return Shift(name, float(changes.abs().sum() / 2), text), float(chi2_contingency(table).pvalue)


def _summarize_window(connections: Connections, condition: Condition) -> Window:
    time, reason = decisions.c.decided_at, decisions.c.reason
    query = sa.select(reason, sa.func.count(), sa.func.min(time), sa.func.max(time))
    groups = connections.fetch_rows(query.where(condition).group_by(reason))
    row_counts = {text: count for text, count, _, _ in groups}
    routed_count = sum(count for text, count in row_counts.items() if text not in _UNROUTED_CODES)
    reason_counts = count_reason_codes(row_counts)
    del reason_counts[AUDIT_CODE], reason_counts[ALARM_CODE]
    start = min((group[2] for group in groups), default="")
    end = max((group[3] for group in groups), default="")
    return Window(start, end, sum(row_counts.values()), routed_count, reason_counts)


def _sample_inputs(connections: Connections, condition: Condition) -> pd.DataFrame:
    row_id = decisions.c.number
    row_ids = sorted(connections.fetch_values(sa.select(row_id).where(condition)))
    sampled_ids = np.random.default_rng(0).permutation(row_ids)[:_MAX_SAMPLED_ROWS].tolist()
    rows = connections.fetch_values(sa.select(decisions.c.cells).where(row_id.in_(sampled_ids)))
    id_columns = {find_id_column(["case", *header]) for header in set(map(tuple, rows))}
    table = pd.DataFrame(rows, dtype="str").fillna("")
    return table.drop(columns=[*RESERVED_COLUMNS, *id_columns], errors="ignore")
