import re

import click
import pytest
from click.testing import CliRunner

from bayestrees import __version__
from bayestrees.cli import app
from bayestrees.cli.options import pop_dataclass, split_names
from bayestrees.data.options import ReadOptions
from bayestrees.gate.settings import GateSettings


def parse_fit_options(*flags):
    arguments = ["t.csv", "--target", "y", "--out", "model.bart", *flags]
    return app.commands["fit"].make_context("fit", arguments).params


def test_version_flag_prints_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"bayestrees {__version__}\n"


@pytest.mark.parametrize("name", app.commands)
def test_help_lists_every_flag(name):
    output = CliRunner().invoke(app, [name, "--help"]).output
    parameters = app.commands[name].params
    flags = {flag for parameter in parameters for flag in parameter.opts if flag.startswith("--")}
    assert flags and flags <= set(re.findall(r"--[a-z-]+", output))


def test_integer_options_accept_only_a_zero_fractional_part():
    options = parse_fit_options("--trees", "10.0", "--header-row", "2.00")
    assert (options["n_trees"], options["header_row"]) == (10, 2)
    with pytest.raises(click.BadParameter, match="not a valid integer"):
        parse_fit_options("--trees", "10.5")


def test_split_names_parses_each_value_as_csv():
    assert split_names(["a, b", '"c, d",e']) == ["a", "b", "c, d", "e"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", GateSettings()),
        ("--relative --conformal", GateSettings(relative=True, conformal=True)),
        ("--absolute --max-width 2", GateSettings(relative=False, max_width=2.0)),
        ("--positive 1 --max-miss 0.1", GateSettings(positive="1", max_miss=0.1)),
    ],
)
def test_gate_flags_build_gate_settings(flags, expected):
    assert pop_dataclass(GateSettings, parse_fit_options(*flags.split())) == expected


def test_repeated_read_flags_accumulate_and_only_column_lists_are_split():
    options = parse_fit_options("--missing", "-9", "--missing=1,5", "--numbers=a,b", "--numbers=c")
    read_options = pop_dataclass(ReadOptions, options)
    assert list(read_options.missing) == ["-9", "1,5"]
    assert list(read_options.numbers) == ["a", "b", "c"]
