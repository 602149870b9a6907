"""Click decorators for the arguments and options that several commands share.

A command with `add_read_options` or `add_gate_options` receives that group as keyword arguments,
and converts them with `pop_dataclass`.
"""

import csv
import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import rich_click as click
from click.types import IntParamType

from bayestrees.data.options import ReadOptions
from bayestrees.gate.settings import GateSettings

type Decorator = Callable[[Any], Any]

PATH = click.Path(path_type=Path)


class Integer(IntParamType):
    """Also accepts an integer with a zero fractional part, such as 3.0."""

    name = "integer"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        value = re.sub(r"\.0+$", "", str(value))
        return super().convert(value, param, ctx)


class IntegerRange(Integer, click.IntRange):
    """An `Integer` with bounds."""


add_data_argument = click.argument("data", type=PATH, help="A CSV, TSV, Excel or Parquet file.")
add_model_argument = click.argument("model", type=PATH, help="A saved model or gate.")
add_scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address."
)
add_seed_option = click.option(
    "--seed",
    "random_state",
    type=IntegerRange(0, 2**31 - 1),
    default=0,
    metavar="N",
    help="The random seed.",
)


def compose_decorators(*decorators: Decorator) -> Decorator:
    """Equivalent to stacking `decorators` in the order listed."""

    def apply_decorators(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def define_command(name: str) -> Decorator:
    """`click.command`, with the general panels first in the help.

    rich-click's own setting for this, `default_panels_first`, omits those panels in 1.9.9.
    """
    panels = click.option_panel("Arguments"), click.option_panel("Options")
    return compose_decorators(click.command(name), *panels)


def pop_dataclass(cls: Any, options: dict[str, Any]) -> Any:
    """Remove the fields of the dataclass `cls` from `options`, and construct it from them."""
    return cls(**{field.name: options.pop(field.name) for field in fields(cls)})


def split_names(values: Iterable[str]) -> list[str]:
    """The names in the values of a repeatable option. Each value is a CSV record."""
    return [name.strip() for row in csv.reader(values) for name in row if name.strip()]


add_training_options = compose_decorators(
    add_data_argument,
    click.option("--target", required=True, metavar="COL", help="The column to predict."),
    click.option("--drop", multiple=True, metavar="COLS", help="Comma-separated columns to omit."),
    click.option(
        "--task",
        type=click.Choice(["regression", "classification"]),
        help="Override the task inferred from the target's values.",
    ),
    click.option(
        "--family",
        default="auto",
        metavar="NAME",
        help="BART's likelihood: auto, normal, student, positive, count or hurdle.",
    ),
    click.option("--exposure", metavar="COL", help="The time or size that each count is for."),
    click.option("--budget", default=1.0, metavar="X", help="Sample BART up to X times as long."),
)

_read_option = partial(click.option, panel="Reading files")
_columns_option = partial(
    _read_option, multiple=True, metavar="COLS", callback=lambda _, __, values: split_names(values)
)
add_read_options = compose_decorators(
    _read_option(
        "--delimiter", metavar="CHAR", help="The field delimiter: one character, 'tab' or 'space'."
    ),
    _read_option(
        "--decimal",
        type=click.Choice(["point", "comma"]),
        help="The decimal separator, for cells such as 1,234.",
    ),
    _read_option(
        "--date-order",
        type=click.Choice(["dmy", "mdy"]),
        help="Day or month first, for cells such as 01/02/2024.",
    ),
    _read_option(
        "--encoding",
        default=ReadOptions.encoding,
        metavar="NAME",
        help="A text file's encoding, such as cp1252 or utf-16.",
    ),
    _read_option("--sheet", metavar="NAME", help="The worksheet; by default the first that fits."),
    _read_option(
        "--header-row", type=Integer(), metavar="N", help="The 1-based header row; 0 for none."
    ),
    _read_option(
        "--missing",
        multiple=True,
        metavar="WORD",
        help="A word or number that marks a missing value; repeatable.",
    ),
    _columns_option("--categories", help="Columns to read as labels, exactly as written."),
    _columns_option("--numbers", help="Columns to read as numbers, even with cells such as 007."),
    _read_option("--rename-duplicates", is_flag=True, help="Read a second column 'x' as 'x_2'."),
)

# The metavar (None for a boolean) and help of each field. `GateSettings` has the defaults.
_GATE_HELP = {
    "max_width": ("W", "Route intervals wider than this."),
    "review_rate": ("R", "Route this fraction of rows."),
    "max_error": ("E", "Certify this error rate among automatic decisions."),
    "max_miss": ("E", "Certify that at most this fraction of positive rows is missed."),
    "max_false_alarm": ("E", "Certify this false alarm rate among the other rows."),
    "positive": ("CLASS", "The class to detect."),
    "confidence": ("C", "The confidence level of the certificate."),
    "tolerance": ("T", "In regression, the largest absolute residual that is not an error."),
    "relative": (None, "Take the width and tolerance as fractions, such as 0.25."),
    "threshold": ("P", "Predict the positive class above this probability."),
    "false_alarm_cost": ("COST", "With --miss-cost, sets the threshold."),
    "miss_cost": ("COST", "The cost of missing a positive row."),
    "audit_rate": ("R", "Also route this fraction of automatic decisions."),
    "conformal": (None, "Rescale regression intervals to their nominal coverage."),
    "level": ("L", "The nominal coverage of the intervals."),
}


def create_gate_option(name: str) -> Decorator:
    """The option for the field `name` of `GateSettings`."""
    metavar, help_text = _GATE_HELP[name]
    return click.option(
        f"--{name.replace('_', '-')}{'/--absolute' * (name == 'relative')}",
        type=bool if metavar is None else str if name == "positive" else float,
        is_flag=metavar is None,
        default=getattr(GateSettings, name),
        metavar=metavar,
        help=help_text,
        panel="The gate",
    )


add_gate_options = compose_decorators(*map(create_gate_option, _GATE_HELP))
