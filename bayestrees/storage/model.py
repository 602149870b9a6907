"""Model files: a fitted estimator, its schema and its gate, without pickle or training rows."""

from typing import Annotated, Any, TypedDict

import numpy as np
import pandas as pd
from annotated_types import Len

from bayestrees import __version__
from bayestrees.bart.diagnostics import Diagnostics
from bayestrees.bart.fitting import TrainingStatistics
from bayestrees.bart.inclusion import ColumnEffects
from bayestrees.data.checks import deserialize_value
from bayestrees.data.limits import MAX_CLASSES
from bayestrees.data.schema import Schema
from bayestrees.errors import InputError
from bayestrees.gate.novelty import NoveltyDetector, compute_column_weights
from bayestrees.gate.risks import Count
from bayestrees.gate.width_limits import LEVELS, RelativeLimit
from bayestrees.mcmc.diagnostics import ARVIZ_COLUMNS
from bayestrees.mcmc.settings import BartSettings
from bayestrees.selection.plan import FamilyReason
from bayestrees.storage.archive import (
    ArrayStore,
    FilePath,
    read_archive,
    reject_corruption,
    require,
    write_archive,
)
from bayestrees.storage.migrations import migrate_contents
from bayestrees.storage.novelty import deserialize_novelty_detector, serialize_novelty_detector
from bayestrees.storage.posterior import deserialize_posterior, serialize_posterior
from bayestrees.validation.intervals import INTERVAL_KINDS

_LABEL_TYPES = (str, bool, int, float)
_Labels = Annotated[list[str | bool | int | float], Len(2, MAX_CLASSES)]


class _DiagnosticsRecord(TypedDict):
    quantities: Annotated[list[str], Len(1)]
    moves: list[str]
    sweeps: Count
    max_leaves: Count


def write_model(path: FilePath, model: Any, gate: dict[str, Any] | None = None) -> None:
    """Write a fitted model atomically. `gate` is the JSON state of a gate around it."""
    statistics, diagnostics = model.training_statistics_, model.diagnostics_
    posterior, arrays = serialize_posterior(model.posterior_)
    novelty, novelty_arrays = serialize_novelty_detector(statistics.novelty_detector)
    metrics = [diagnostics.mean_leaves, diagnostics.interval_error, diagnostics.chain_error]
    # A metric that may be NaN is in an array, as JSON has no such number.
    measured = {
        "diagnostics/table": diagnostics.table[ARVIZ_COLUMNS].to_numpy(),
        "diagnostics/figures": [*metrics, *diagnostics.acceptance.values()],
        "width_limits": statistics.width_limits,
        "effects": statistics.effects,
        "relative_limit": statistics.relative_limit,
    }
    manifest = {
        "written_by": __version__,
        "parameters": {name: _to_builtin(value) for name, value in model.get_params().items()},
        "schema": model.schema_.to_dict(),
        "classes": _serialize_classes(model.classes_) if hasattr(model, "classes_") else None,
        "posterior": posterior,
        "family_reason": statistics.family_reason.format(),
        "diagnostics": _DiagnosticsRecord(
            quantities=diagnostics.table.index.tolist(),
            moves=list(diagnostics.acceptance),
            sweeps=int(diagnostics.sweeps),
            max_leaves=int(diagnostics.max_leaves),
        ),
        "familiarity": novelty,
        "gate": gate,
    }
    arrays |= {name: np.asarray(values, np.float64) for name, values in measured.items()}
    write_archive(path, manifest, arrays | novelty_arrays)


def read_model(path: FilePath, create_model: Any) -> tuple[Any, dict[str, Any] | None]:
    """A validated model, and the state of its gate, which the caller must validate.

    `create_model(task, **parameters)` creates the estimator to fill.
    """
    manifest, arrays = read_archive(path)
    with reject_corruption(path):
        migrate_contents(manifest, arrays)
        schema = Schema.from_dict(manifest["schema"])
        classes = None if manifest["classes"] is None else _read_classes(**manifest["classes"])
        n_classes = 0 if classes is None else len(classes)
        task = "classification" if n_classes else "regression"
        model = create_model(task, **manifest["parameters"])
        parameters = model.get_params()
        del parameters["random_state"]
        n_jobs = BartSettings(**parameters).n_jobs
        posterior = deserialize_posterior(manifest["posterior"], arrays, schema, n_classes, n_jobs)
        statistics = _read_statistics(manifest, arrays, schema, n_classes)
        return model.set_fitted_state(schema, posterior, classes, statistics), manifest["gate"]


def _to_builtin(value: Any) -> Any:
    if isinstance(value, np.random.RandomState):
        return None
    return value.item() if isinstance(value, np.generic) else value


def _serialize_classes(classes: np.ndarray) -> dict[str, Any]:
    labels, kind = list(map(_to_builtin, classes.tolist())), classes.dtype.kind
    if kind not in "biufUO" or not all(type(label) in _LABEL_TYPES for label in labels):
        raise InputError(
            f"To be saved, classes must be text, numbers or booleans; got {classes!r:.80}."
        )
    return {"labels": labels, "dtype": "str" if kind == "U" else classes.dtype.name}


def _read_classes(labels: list[Any], dtype: str) -> np.ndarray:
    labels = deserialize_value(_Labels, labels, "list of classes")
    require(dtype == "str" or np.dtype(dtype).kind in "biufO", f"classes cannot be of type {dtype}")
    classes = np.array(labels, np.dtype(dtype))
    require(classes.tolist() == labels == sorted(set(labels)), "expected sorted, distinct classes")
    return classes


def _read_statistics(
    manifest: dict[str, Any], arrays: ArrayStore, schema: Schema, n_classes: int
) -> TrainingStatistics:
    def read_nonnegative(name: str, *shape: int) -> np.ndarray:
        values = arrays.read_array(name, np.float64, *shape)
        require(((values >= 0) & (values < np.inf)).all(), f"expected finite {name} >= 0")
        return values

    effects = ColumnEffects(*read_nonnegative("effects", 2, len(schema.columns)))
    weights = compute_column_weights(schema, *effects)
    fraction, is_default = read_nonnegative("relative_limit", 2).tolist()
    if manifest["format"] == 1:  # it has only the schema's ranges
        detector = NoveltyDetector.from_schema_ranges(schema, weights)
    else:
        detector = deserialize_novelty_detector(manifest["familiarity"], arrays, schema, weights)
    return TrainingStatistics(
        _read_diagnostics(manifest["diagnostics"], arrays),
        read_nonnegative("width_limits", 1 if n_classes else len(INTERVAL_KINDS), len(LEVELS)),
        effects,
        detector,
        RelativeLimit(fraction, bool(is_default and fraction)),
        FamilyReason(str(manifest["family_reason"])),
    )


def _read_diagnostics(saved: Any, arrays: ArrayStore) -> Diagnostics:
    record = deserialize_value(_DiagnosticsRecord, saved, "record of diagnostics")
    quantities, moves = record["quantities"], record["moves"]
    require(len(quantities) == len(set(quantities)), "expected distinct quantities in diagnostics")
    table = arrays.read_array("diagnostics/table", np.float64, len(quantities), len(ARVIZ_COLUMNS))
    metrics = arrays.read_array("diagnostics/figures", np.float64, 3 + len(moves))
    mean_leaves, interval_error, chain_error, *rates = metrics.tolist()
    return Diagnostics(
        table=pd.DataFrame(table, pd.Index(quantities, name="quantity"), ARVIZ_COLUMNS),
        sweeps=record["sweeps"],
        acceptance=dict(zip(moves, rates, strict=True)),
        mean_leaves=mean_leaves,
        max_leaves=record["max_leaves"],
        interval_error=interval_error,
        chain_error=chain_error,
        can_resume=False,
    )
