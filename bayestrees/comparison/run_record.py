"""`run.json`: what reproduces a run, and the out-of-bag error that later runs test against.

The keys are a stored format, so they are literals and independent of field names.
"""

import json
import math
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bayestrees import __version__
from bayestrees.classic.diagnostics import ErrorJump, OutOfBagError
from bayestrees.classic.models import ExposureRegressor, Wrapped
from bayestrees.comparison.base import BaseComparison
from bayestrees.comparison.problem import Problem
from bayestrees.comparison.verdict import build_answers
from bayestrees.data.labels import normalize_label, quote_value
from bayestrees.errors import InputError

_LIBRARIES = ("numpy", "numba", "pandas", "scikit-learn", "arviz", "pymc", "pymc-bart")


def build_run_record(result: BaseComparison, note: str) -> dict[str, Any]:
    """Build the contents of `run.json`, which must contain no path of the user's machine."""
    problem = result.problem
    errors = {name: pooled.out_of_bag for name, pooled in result.outcomes.items()}
    return {
        "note": note,
        "seed": result.seed,
        "settings": {
            "models": {name: _serialize_model(model) for name, model in result.models.items()},
            "splits": problem.plan.description,
            **problem.split_options,
            "level": result.level,
            "max_error": result.max_error,
            "tolerance": _serialize_value(result.tolerance),
            "explain": result.explained is not None,
            "exposure": problem.exposure,
            "threads": result.threads,
        },
        "data": {
            "sha256": problem.compute_fingerprint(),
            "target": problem.target,
            "task": problem.task,
            "classes": [str(label) for label in problem.classes],
            "rows": len(problem.X),
            "scored_rows": len(problem.scored_indices),
            "columns": [str(name) for name in problem.X.columns],
        },
        "out_of_bag": {name: _serialize_error(error) for name, error in errors.items() if error},
        "baseline": result.baseline and _serialize_jump(result.baseline),
        "verdict": [str(answer) for answer in build_answers(result)],
        "family": result.family_note,
        "versions": {"bayestrees": __version__, "python": platform.python_version()}
        | {library: version(library) for library in _LIBRARIES},
    }


def read_baseline(directory: str | Path, problem: Problem) -> OutOfBagError:
    """Read the forest's out-of-bag error from an earlier run with the same target and task."""
    try:
        record = json.loads((Path(directory) / "run.json").read_bytes())
        target, task = str(record["data"]["target"]), record["data"]["task"]
        saved = record["out_of_bag"]["forest"]
        value, std_error = float(saved["value"]), float(saved["std_error"])
        n_rows, max_value = int(saved["n_rows"]), 1 if saved["metric"] == "error" else math.inf
        if not (0 <= value <= max_value and std_error >= 0 and n_rows > 0):
            raise ValueError
    except (OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        raise InputError(
            "Expected `baseline` to be the output directory of a comparison that included a "
            f"forest; got {str(directory)!r}."
        ) from error
    if (normalize_label(target), task) != (normalize_label(problem.target), problem.task):
        raise InputError(
            f"Expected `baseline` to be a {problem.task} of {quote_value(problem.target)}; got a "
            f"{task} of {quote_value(target)}. Their errors cannot be compared."
        )
    return OutOfBagError(saved["metric"], value, std_error, n_rows)


def _serialize_error(error: OutOfBagError) -> dict[str, Any]:
    values = error.metric, error.value, error.std_error, error.n_rows
    return dict(zip(("metric", "value", "std_error", "n_rows"), values, strict=True))


def _serialize_jump(jump: ErrorJump) -> dict[str, Any]:
    values = jump.change, jump.p_value, jump.jumped, jump.verdict
    return dict(zip(("change", "p_value", "jumped", "verdict"), values, strict=True))


def _serialize_model(model: Any) -> dict[str, Any]:
    while isinstance(model, Wrapped | ExposureRegressor):
        model = model.estimator
    parameters = {name: _serialize_value(value) for name, value in model.get_params().items()}
    return {"estimator": type(model).__name__, "parameters": parameters}


def _serialize_value(value: Any) -> Any:
    """Convert to strict JSON. Objects, and strings that may be paths, become their type name."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, tuple | list):
        return [_serialize_value(item) for item in value]
    is_safe_text = isinstance(value, str) and not {"/", "\\"} & set(value)
    return value if is_safe_text or isinstance(value, int | None) else f"<{type(value).__name__}>"
