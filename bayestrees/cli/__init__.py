"""The `bayestrees` command. This package imports no numeric library until a subcommand runs."""

import io
import sys

import rich_click as click

from bayestrees import __version__
from bayestrees.cli.compare import compare_models, run_demo
from bayestrees.cli.fit import fit_model
from bayestrees.cli.messages import register_flags, report_errors
from bayestrees.cli.predict import predict_file, serve_gate
from bayestrees.cli.review import review_cases

_COMMANDS = [run_demo, compare_models, fit_model, predict_file, review_cases, serve_gate]
_CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "show_default": True}


@click.group("bayestrees", commands=_COMMANDS, context_settings=_CONTEXT_SETTINGS)
@click.command_panel("Commands", commands=[str(command.name) for command in _COMMANDS])
@click.version_option(__version__, message="bayestrees %(version)s")
@click.pass_context
def app(context: click.Context) -> None:
    """Bayesian additive regression trees that know which predictions need a person."""
    context.with_resource(report_errors())


register_flags(_COMMANDS)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack a label's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="bayestrees")
