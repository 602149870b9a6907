"""Reads the training and test tables, and prints how they were interpreted."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from bayestrees.cli.messages import print_message, print_note
from bayestrees.data.labels import locate_columns, normalize_label, quote_value, quote_values
from bayestrees.data.options import ReadOptions
from bayestrees.data.reading import read_table
from bayestrees.data.schema import Column, Schema
from bayestrees.data.target import Task, encode_class_target, infer_task, to_regression_target
from bayestrees.errors import InputError


class LabelledTable(NamedTuple):
    """Inputs and their target, both indexed by the file's 0-based data row."""

    X: pd.DataFrame
    y: pd.Series
    task: Task
    column_by_role: dict[str, Any]  # for `groups`, `time` and `exposure`, as spelled in `X`


def read_training_table(
    path: Path, drop: Sequence[str], read_options: ReadOptions, options: dict, positive: Any = None
) -> LabelledTable:
    """Pops `target`, `task` and the roles from a command's `options`.

    Also prints the task and, if `positive` is None, the positive class.
    """
    target, task = options.pop("target"), options.pop("task")
    names = {role: name for role in ("groups", "time", "exposure") if (name := options.pop(role))}
    if task is None and (options["family"] != "auto" or "exposure" in names):
        task = "regression"  # small counts would be inferred as class codes
    keywords = {"drop": drop, "keep_counters": list(names.values()), **vars(read_options)}
    table = read_table(path, target=target, notify=print_note, **keywords)
    X, y = _split_target(table, target, path)
    name = quote_value(y.name)
    if X.columns.empty:
        raise InputError(f"{path.name} has no column to predict {name} from.")
    if y.dtype.kind == "M":
        raise InputError(f"Expected numbers or labels in the target {name}; got dates.")
    hint = "" if task or y.dtype == "category" else " (--task overrides this)"
    task = task or infer_task(y)
    if task == "regression":
        y = pd.Series(to_regression_target(y), y.index, name=y.name)
        description = f"Regression of {name}{hint}"
    else:
        y = _normalize_class_labels(y)
        classes, _ = encode_class_target(y)
        description = f"Classification of {name} into {quote_values(classes)}{hint}"
        if len(classes) == 2 and positive is None:
            description += f"; the positive class is {quote_value(classes[1])}"
    print_message(f"Read {len(X):,} rows and {X.shape[1]:,} input columns. {description}.")
    columns = {role: _resolve_column_name(X, name, path) for role, name in names.items()}
    return LabelledTable(X, y, task, columns)


def read_test_table(
    path: Path, training: LabelledTable, read_options: ReadOptions
) -> tuple[pd.DataFrame, pd.Series]:
    """Read inputs and a target with the columns, types and label spellings of `training`."""
    name = str(training.y.name)
    is_numeric = training.y.dtype.kind in "iuf"
    target = Column.from_series(name, training.y if is_numeric else training.y.astype("category"))
    input_schema = Schema.learn(training.X)
    schema = replace(input_schema, columns=(*input_schema.columns, target))
    table = read_table(path, schema=schema, notify=print_note, **vars(read_options))
    X, y = _split_target(table[schema.names], name, path)
    return X, y if training.task == "regression" else _normalize_class_labels(y)


def _resolve_column_name(table: pd.DataFrame, name: str, path: Path) -> str:
    """The table's spelling of the column `name`."""
    return table.columns[locate_columns([name], list(table.columns), path.name)[0]]


def _split_target(table: pd.DataFrame, target: str, path: Path) -> tuple[pd.DataFrame, pd.Series]:
    name = _resolve_column_name(table, target, path)
    is_missing = table[name].isna()
    if is_missing.all():
        raise InputError(f"The target {quote_value(name)} is empty in every row of {path.name}.")
    if is_missing.any():
        print_note(
            f"{is_missing.sum():,} row(s) of {path.name} have no {quote_value(name)} and are left "
            f"out, first data row {is_missing.argmax() + 1}."
        )
        table = table[~is_missing]
    return table.drop(columns=name), table[name]


def _normalize_class_labels(y: pd.Series) -> pd.Series:
    """Labels as strings or integers, whose sort order does not depend on letter case."""
    if y.dtype.kind in "iuf":
        return y.astype(int) if (y == y.round()).all() else y
    y = y.astype("str")
    labels = sorted(y.unique())
    normalized = list(map(normalize_label, labels))
    # "Yes" sorts before "no", which would make "no" the positive class.
    if normalized != sorted(normalized) and len(set(normalized)) == len(labels) == 2:
        return y.str.lower()
    return y
