import errno
import warnings

import pytest

from bayestrees.cli.messages import print_message, report_errors
from bayestrees.errors import InputError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Give `max_error` or `n_trees`.", "Give --max-error or --trees."),
        ("The file's `decimal='comma'`, `id_column`", "The file's --decimal comma, --id"),
        ("`missing=['-9', 'no data']`", "--missing -9 --missing 'no data'"),
        ("`rename_duplicates=True`, `header_row=N`", "--rename-duplicates, --header-row N"),
        ("`random_state=1`, `relative=True`", "--seed 1, --relative"),
        ("`no_such_flag` in the cell 'a `drop`'", "`no_such_flag` in the cell 'a `drop`'"),
    ],
)
def test_python_options_are_printed_as_flags(capsys, text, expected):
    print_message(text)
    assert capsys.readouterr().out == expected + "\n"


def test_control_characters_are_escaped(capsys):
    print_message("a\x1b]0;title\x07")
    assert capsys.readouterr().out == "a\\x1b]0;title\\x07\n"


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (InputError("[bold]no[/bold]"), 2, "Error: [bold]no[/bold]\n"),
        (OSError(errno.ENOSPC, "Disk full", "a.csv"), 1, "Error: Disk full: a.csv\n"),
        (KeyboardInterrupt(), 130, "Interrupted.\n"),
    ],
)
def test_exception_becomes_one_line_and_exit_code(capsys, error, exit_code, message):
    with pytest.raises(SystemExit) as exit_info, report_errors():
        raise error
    assert (exit_info.value.code, capsys.readouterr().err) == (exit_code, message)


def test_warning_is_printed_as_one_line(capsys):
    with report_errors():
        warnings.warn("not converged", stacklevel=1)
    assert capsys.readouterr().err == "Warning: not converged\n"
