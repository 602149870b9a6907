"""The `fit` command."""

import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich_click as click

from bayestrees.cli import options as shared
from bayestrees.cli.messages import print_message, print_note
from bayestrees.data.labels import normalize_column_name
from bayestrees.data.options import ReadOptions
from bayestrees.gate.settings import DEFAULT_CALIBRATION_SHARE, GateSettings
from bayestrees.review.outputs import require_distinct, require_replaceable

if TYPE_CHECKING:
    import pandas as pd

    from bayestrees.cli.inputs import LabelledTable
    from bayestrees.review.store import CaseStore

_split_option = partial(click.option, panel="Calibration rows")
_sampler_option = partial(click.option, panel="The sampler")
_count_option = partial(_sampler_option, type=shared.IntegerRange(1), metavar="N")


@shared.define_command("fit")
@shared.add_training_options
@click.option(
    "--out", type=shared.PATH, required=True, metavar="MODEL", help="The model file to write."
)
@shared.add_seed_option
@click.option("--verdicts", metavar="STORE", help="Also train on this case store's verdicts.")
@shared.add_gate_options
@_split_option(
    "--calibration-share",
    default=DEFAULT_CALIBRATION_SHARE,
    metavar="S",
    help="The fraction of rows to hold out, if the gate needs calibration.",
)
@_split_option("--groups", metavar="COL", help="Rows that share this column's value count as one.")
@_split_option(
    "--time", metavar="COL", help="Calibrate on the latest rows; by default, by a date column."
)
@_split_option("--shuffle", is_flag=True, help="Calibrate on random rows, even if there is a date.")
@_sampler_option(
    "--engine",
    type=click.Choice(["gibbs", "pymc"]),
    default="gibbs",
    help="The built-in sampler, or pymc-bart.",
)
@_count_option("--trees", "n_trees", help="The number of trees.")
@_count_option("--warmup", type=shared.IntegerRange(0), help="Warm-up sweeps per chain.")
@_count_option("--draws", help="Draws per chain; by default, a stopping rule decides.")
@shared.add_read_options
def fit_model(
    data: Path,
    drop: tuple[str, ...],
    out: Path,
    verdicts: str | None,
    calibration_share: float,
    shuffle: bool,
    **options: Any,
) -> None:
    """Fit BART and its review gate, and save both in one file."""
    from sklearn.exceptions import ConvergenceWarning

    from bayestrees.bart.estimators import create_bart
    from bayestrees.gate.fitting import fit_gate
    from bayestrees.review.stores import open_store
    from bayestrees.storage.archive import is_model_file

    read_options = shared.pop_dataclass(ReadOptions, options)
    settings = shared.pop_dataclass(GateSettings, options)
    store = None if verdicts is None else open_store(verdicts)
    require_distinct(out, {"the data": data, "the queue": store.path if store else None})
    require_replaceable(out, is_model_file, "a model")
    table = _read_table(data, drop, read_options, options, settings.positive)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the diagnostics are printed below
        gate = fit_gate(
            create_bart(table.task, **options),  # only BART's parameters remain in `options`
            table.X,
            table.y,
            shuffle=shuffle,
            calibration_share=calibration_share,
            extra=None if store is None else _read_verdict_rows(table, store, read_options),
            random_state=options["random_state"],
            notify=print_message,
            **table.column_by_role,
            **vars(settings),
        )
    gate.save(out)
    if table.task == "regression":
        print_message(gate.model.family_reason_)
    print_message(gate.model.diagnostics_.verdict)
    print_message(str(gate))
    print_message(f"Saved {out}.")


def _read_table(
    path: Path, drop: tuple[str, ...], read_options: ReadOptions, options: dict, positive: Any
) -> LabelledTable:
    """A `groups` column only splits rows, and so does a `time` column that is in `drop`."""
    from bayestrees.cli.inputs import read_training_table

    dropped = {normalize_column_name(name): name for name in shared.split_names(drop)}
    split_roles = filter(options.get, ("groups", "time"))
    key_by_role = {role: normalize_column_name(options[role]) for role in split_roles}
    unread = [name for key, name in dropped.items() if key not in key_by_role.values()]
    table = read_training_table(path, unread, read_options, options, positive)
    columns = table.column_by_role
    if key_by_role.get("time") in dropped:
        columns["time"] = table.X.pop(columns["time"])
    if "groups" in columns:
        columns["groups"] = table.X.pop(columns["groups"])
    return table


def _read_verdict_rows(
    table: LabelledTable, store: CaseStore, read_options: ReadOptions
) -> tuple[pd.DataFrame, pd.Series] | None:
    from bayestrees.review.verdicts import build_training_rows

    has_classes, date_order = table.task == "classification", read_options.date_order
    X, y = build_training_rows(store.answered(), table.X, table.y, has_classes, date_order)
    if y.empty:
        print_note(f"{store.name} has no verdicts yet.")
    return None if y.empty else (X, y)
