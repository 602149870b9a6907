"""The shell command and the Python code that build a gate like the compared one."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bayestrees.bart.estimators import BART
from bayestrees.comparison.base import BaseComparison
from bayestrees.comparison.formatting import format_conjunction
from bayestrees.comparison.problem import Problem
from bayestrees.data.target import infer_task
from bayestrees.gate.settings import GateSettings

_FLAG_NAMES = {"n_trees": "trees", "random_state": "seed"}
_CLI_PARAMETERS = ("engine", "family", "n_trees", "warmup", "draws", "budget", "random_state")
_IGNORED_PARAMETERS = ("n_jobs", "progress")  # they do not affect results


@dataclass(frozen=True)
class TableFile:
    """The compared file's base name, and the options with which it was read."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class GateSnippet:
    """Equivalent ways to build a gate. `caveat` states the command's prerequisites and limits."""

    command: str
    python: str
    caveat: str


def format_flags(options: Mapping[str, Any]) -> str:
    """Format `options` as shell arguments, each after a space. None and False are omitted."""
    tokens = []
    for name, values in options.items():
        flag = f"--{_FLAG_NAMES.get(name, name).replace('_', '-')}"
        for value in values if isinstance(values, list | tuple) else [values]:
            if value is not None and value is not False:
                tokens += [flag] if value is True else [flag, str(value)]
    return "".join(f" {shlex.quote(token)}" for token in tokens)


def format_arguments(options: Mapping[str, Any]) -> str:
    """Format `options` as keyword arguments, each after a comma. None is omitted."""
    return "".join(
        f', {name}=float("inf")' if value == math.inf else f", {name}={value!r}"
        for name, value in options.items()
        if value is not None
    )


def build_default_snippet(
    result: BaseComparison, model_name: str, table_file: TableFile | None
) -> GateSnippet:
    """Code that fits a compared BART model on all rows, with its default gate.

    The page appends options to the command, and inserts them before Python's last parenthesis.
    """
    problem, model, options = result.problem, result.models[model_name], _get_level_option(result)
    exposure = format_arguments({"exposure": problem.exposure})
    python = (
        _format_preamble(problem, model, "ReviewGate")
        + f"model = {_format_constructor(model)}.fit(X, y{exposure})\n"
        + f"gate = ReviewGate(model{format_arguments(options)})"
    )
    return _build_snippet(problem, model, table_file, options, python)


def build_certified_snippet(
    result: BaseComparison, model_name: str, table_file: TableFile | None, risk: Mapping[str, float]
) -> GateSnippet:
    """Code that fits the model and certifies `risk`, splitting the rows as the comparison did."""
    problem, model = result.problem, result.models[model_name]
    options, split_columns = {**_get_level_option(result), **risk}, _get_split_columns(problem)
    arguments = "".join(f", {role}={role}" for role in split_columns) + format_arguments(
        {"exposure": problem.exposure, **options, "random_state": model.random_state}
    )
    python = (
        _format_preamble(problem, model, "fit_gate")
        + "".join(f"# {role} holds each row's {name!r}.\n" for role, name in split_columns.items())
        + f"gate = fit_gate({_format_constructor(model)}, X, y{arguments})"
    )
    return _build_snippet(problem, model, table_file, split_columns | options, python)


def _get_level_option(result: BaseComparison) -> dict[str, float]:
    return {} if result.level == GateSettings.level else {"level": result.level}


def _get_changed_parameters(model: BART) -> dict[str, Any]:
    defaults = type(model)().get_params()
    return {
        name: value
        for name, value in model.get_params().items()
        if name not in _IGNORED_PARAMETERS and value != defaults[name]
    }


def _get_split_columns(problem: Problem) -> dict[str, Any]:
    options = problem.split_options
    return {role: options[role] for role in ("groups", "time") if role in options}


def _get_excluded_columns(problem: Problem) -> list[str]:
    return [name for name in _get_split_columns(problem).values() if name not in problem.X]


def _format_constructor(model: BART) -> str:
    arguments = format_arguments(_get_changed_parameters(model)).removeprefix(", ")
    return f"{type(model).__name__}({arguments})"


def _format_preamble(problem: Problem, model: BART, gate_factory: str) -> str:
    lines = [f"from bayestrees import {type(model).__name__}, {gate_factory}\n"]
    lines += [f"# X is without the column {name!r}.\n" for name in _get_excluded_columns(problem)]
    if problem.exposure:
        lines.append(f"# X has the exposure as the column {problem.exposure!r}.\n")
    return "".join(lines)


def _build_snippet(
    problem: Problem, model: BART, table_file: TableFile | None, gate_options: dict, python: str
) -> GateSnippet:
    """Pair `python` with the equivalent `bayestrees fit` command and its caveats."""
    caveats, excluded = [], _get_excluded_columns(problem)
    if table_file is None:
        table_file = TableFile("table.csv")
        columns = format_conjunction(["the compared columns", *map(repr, excluded), "the target"])
        caveats.append(f"First save {columns} as {table_file.name}.")
    parameters = _get_changed_parameters(model)
    if names := [name for name in parameters if name not in _CLI_PARAMETERS]:
        caveats.append(f"Only Python can set {format_conjunction(names)}, as this comparison did.")
    options: dict[str, Any] = {"target": problem.target, "out": "model.bart", **table_file.options}
    if infer_task(problem.decode_target(problem.y)) != problem.task:
        options["task"] = problem.task
    options["drop"] = [*options.get("drop", []), *map(_quote_csv_field, excluded)]
    options["exposure"] = problem.exposure
    options |= {name: value for name, value in parameters.items() if name in _CLI_PARAMETERS}
    command = f"bayestrees fit {shlex.quote(table_file.name)}{format_flags(options | gate_options)}"
    return GateSnippet(command, python, " ".join(caveats))


def _quote_csv_field(text: str) -> str:
    """`--drop` parses its value as a line of CSV."""
    return '"' + text.replace('"', '""') + '"' if {",", '"'} & set(text) else text
