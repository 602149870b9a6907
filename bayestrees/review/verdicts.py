"""Audited error rates and new training rows from the verdicts in a table of cases."""

import numpy as np
import pandas as pd

from bayestrees.data.cells import days_to_datetimes, parse_floats
from bayestrees.data.conversion import match_labels
from bayestrees.data.labels import locate_columns, to_label
from bayestrees.data.schema import UNSEEN, Column, Schema
from bayestrees.review import cells
from bayestrees.review.audit import SAMPLE_COLUMNS, Audit, evaluate_sample, is_in_sample
from bayestrees.review.cases import drop_duplicate_cases


def audits(queue: pd.DataFrame, skip_unreadable: bool = False) -> list[Audit]:
    """Compute the audited error rate for each gate and each of its risk constraints.

    Parameters
    ----------
    queue : cases as strings, such as the result of `ReviewQueue.read`.
    skip_unreadable : treat a verdict or prediction that cannot be parsed as missing.
    """
    return [
        audit
        for metadata, cases in cells.group_by_gate(queue[queue["reason"] != ""])
        for audit in evaluate_sample(metadata, _select_sample(metadata, cases), skip_unreadable)
    ]


def build_training_rows(
    queue: pd.DataFrame,
    X: pd.DataFrame,
    y: pd.Series,
    classify: bool,
    date_order: str | None = None,
) -> tuple[pd.DataFrame, pd.Series]:
    """Convert the answered cases to additional rows of the training data `X` and `y`.

    The gate selected them, so they are a biased sample: valid for training, not for calibration.
    """
    answered = drop_duplicate_cases(queue[queue["verdict"] != ""])
    if answered.empty:
        return X.iloc[:0], y.iloc[:0]
    schema = Schema.learn(X)
    names = list(map(cells.escape_column_name, schema.names))
    indices = locate_columns(names, list(queue.columns), "The queue")
    inputs = {
        column.name: _parse_input(answered.iloc[:, index], column, date_order)
        for column, index in zip(schema.columns, indices, strict=True)
    }
    labels = {to_label(label): label for label in y.unique()} if classify else {}
    outcomes = cells.parse_label_column(answered["verdict"], tuple(labels))
    return pd.DataFrame(inputs, answered.index), outcomes.map(labels) if classify else outcomes


def _select_sample(metadata: cells.GateMetadata, cases: pd.DataFrame) -> pd.DataFrame:
    names = [*SAMPLE_COLUMNS, "verdict_at", "earlier_verdicts", "cleared_at", "source"]
    cases = cases.reindex(columns=names, fill_value="")
    pairs = cases[["case", "reason"]].to_numpy(object).tolist()
    is_sampled = np.array([is_in_sample(metadata, *pair) for pair in pairs], dtype=bool)
    if cleared_at := cases["cleared_at"].max():
        is_sampled &= (cases["decided_at"] > cleared_at).to_numpy()
    cases = drop_duplicate_cases(cases[is_sampled])
    pairs = cases[["earlier_verdicts", "verdict_at"]].to_numpy(object).tolist()
    times = [cells.get_first_verdict_time(*pair) for pair in pairs]
    return cases.assign(known_at=pd.array(times, dtype="str"))


def _parse_input(text: pd.Series, column: Column, date_order: str | None) -> pd.Series | np.ndarray:
    if column.kind == "number":
        return parse_floats(text, "number")
    if column.kind == "date":
        return days_to_datetimes(parse_floats(text, "date", date_order))

    def resolve_label(label: str) -> object:
        number = cells.parse_number(label)  # a spreadsheet converts the level 007 to 7
        lost_zeros = column.encode_label(label) == UNSEEN and column.encode_label(number) >= 0
        return number if lost_zeros else label

    return match_labels(text.astype(object).map(resolve_label), column, ())
