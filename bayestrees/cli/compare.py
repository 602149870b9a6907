"""The `compare` and `demo` commands."""

import textwrap
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich_click as click

from bayestrees.cli import options as shared
from bayestrees.cli.cluster import use_cluster
from bayestrees.cli.messages import print_message
from bayestrees.data.options import ReadOptions

if TYPE_CHECKING:
    from bayestrees.comparison.result import Comparison
    from bayestrees.report.snippets import TableFile

_DEMO_NOTE = (
    "Simulated data: canary deployments made up for this demo, so each one's true probability of "
    "a rollback is known."
)
_split_option = partial(click.option, panel="Splitting rows")


def _create_report_options(default_models: str, **output_settings: Any) -> shared.Decorator:
    return shared.compose_decorators(
        click.option(
            "--out",
            "output_directory",
            type=shared.PATH,
            metavar="DIR",
            help="The directory for the report and tables.",
            **output_settings,
        ),
        click.option(
            "--models",
            default=default_models,
            callback=lambda _, __, value: shared.split_names([value.lower()]),
            metavar="NAMES",
            help="Any of forest, bart, pymc-bart, tree, bagging, boosting and linear.",
        ),
        click.option(
            "--explain",
            is_flag=True,
            help="Add the slow analyses: dependence, interactions, selection and trees.",
        ),
        shared.add_seed_option,
    )


@shared.define_command("compare")
@shared.add_training_options
@_create_report_options("forest,bart", required=True)
@shared.compose_decorators(*map(shared.create_gate_option, ["level", "max_error", "tolerance"]))
@click.option(
    "--baseline",
    type=shared.PATH,
    metavar="DIR",
    help="Test the out-of-bag error against this earlier run.",
)
@shared.add_scheduler_option
@_split_option(
    "--folds", type=shared.Integer(), default=5, metavar="N", help="The number of folds."
)
@_split_option(
    "--holdout", type=float, metavar="SHARE", help="Hold out this fraction once, such as 0.2."
)
@_split_option("--test", type=shared.PATH, metavar="FILE", help="Score on this file instead.")
@_split_option("--groups", metavar="COL", help="Keep rows that share this column's value together.")
@_split_option("--time", metavar="COL", help="Train on earlier rows only, by this column.")
@shared.add_read_options
def compare_models(
    data: Path,
    drop: tuple[str, ...],
    output_directory: Path,
    test: Path | None,
    scheduler: str | None,
    **options: Any,
) -> None:
    """Compare a random forest, BART and other models on the same splits of a table."""
    from bayestrees.cli.inputs import read_test_table, read_training_table
    from bayestrees.comparison import run
    from bayestrees.report.output_directory import validate_output_directory
    from bayestrees.report.snippets import TableFile

    read_options = shared.pop_dataclass(ReadOptions, options)
    validate_output_directory(output_directory)
    table = read_training_table(data, shared.split_names(drop), read_options, options)
    test_data = None if test is None else read_test_table(test, table, read_options)
    options |= table.column_by_role
    with use_cluster(scheduler):
        result = run.compare(table.X, table.y, task=table.task, test=test_data, **options)
    defaults = vars(ReadOptions())
    overrides = {key: value for key, value in vars(read_options).items() if value != defaults[key]}
    table_file = TableFile(data.name, {"drop": list(drop), **overrides})
    _print_and_save(result, output_directory, table_file=table_file)


@shared.define_command("demo")
@_create_report_options("forest,bart,pymc-bart", default="out/demo")
def run_demo(output_directory: Path, **options: Any) -> None:
    """Compare the models on simulated deployments: should this one roll back?"""
    from bayestrees.comparison import run
    from bayestrees.data.examples import simulate_rollbacks
    from bayestrees.report.output_directory import validate_output_directory

    validate_output_directory(output_directory)
    print_message(_DEMO_NOTE)
    X = simulate_rollbacks(seed=options["random_state"])
    y, true_probability = X.pop("rollback"), X.pop("true_probability")
    result = run.compare(X, y, true_probability=true_probability, folds=3, **options)
    _print_and_save(result, output_directory, _DEMO_NOTE)


def _print_and_save(
    result: Comparison, output_directory: Path, note: str = "", table_file: TableFile | None = None
) -> None:
    from bayestrees.report.saving import save_comparison

    n_scored, plan = len(result.problem.scored_indices), result.problem.plan
    print_message(f"\nScored on {n_scored:,} held-out rows: {plan.description}.\n")
    print_message(result.table(brief=True).to_string())
    for answer in result.answers:
        detail = textwrap.fill(f"{answer.detail} {answer.definitions}", 96, break_on_hyphens=False)
        print_message(f"\n{answer.question} {answer.headline}.")
        print_message(textwrap.indent(detail, "  "))
    if result.family_note:
        print_message(f"\n{textwrap.fill(result.family_note, 98)}")
    if result.baseline:
        print_message(f"\n{'Warning: ' * result.baseline.jumped}{result.baseline.verdict}")
    print_message(f"\nThe report is {save_comparison(result, output_directory, note, table_file)}")
