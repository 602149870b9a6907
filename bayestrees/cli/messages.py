"""Terminal output and exit codes. User-supplied text is never interpreted as markup."""

import ast
import re
import shlex
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import rich_click as click

from bayestrees.errors import InputError

EXIT_SYSTEM_ERROR = 1  # a full disk, a denied permission, no memory
EXIT_INVALID_INPUT = 2  # Click uses the same code for a usage error
EXIT_NEEDS_REVIEW = 3
EXIT_ALARM = 4
EXIT_INTERRUPTED = 130

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Single-quoted text comes from the user. The first alternative matches it only to skip it.
_PYTHON_OPTION = re.compile(r"(?<!\w)'[^'\n]*'|`(\w+)(?:=([^`]+))?`")
_flag_by_name: dict[str, str] = {}


def register_flags(commands: Iterable[click.Command]) -> None:
    """Index each option's flag by its parameter name and by its own snake_case spelling."""
    for command in commands:
        for parameter in command.params:
            if (flag := parameter.opts[0]).startswith("--"):
                _flag_by_name[str(parameter.name)] = flag
                _flag_by_name[flag[2:].replace("-", "_")] = flag


def _format_as_flag(match: re.Match[str]) -> str:
    name, value_text = match.groups()
    if not (flag := _flag_by_name.get(name)):
        return match[0]
    try:
        value = ast.literal_eval(value_text or "True")
    except ValueError, SyntaxError:  # a placeholder, such as N
        value = value_text
    items = [] if value is True else value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {shlex.quote(str(item))}" for item in items) or flag


def print_message(text: str = "", stderr: bool = False) -> None:
    """Print with control characters escaped, and options such as `max_error=0.1` as flags."""
    text = _PYTHON_OPTION.sub(_format_as_flag, text)
    click.echo(_CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text), err=stderr)


def print_note(text: str) -> None:
    print_message(f"Note: {text}", stderr=True)


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print_message(f"Warning: {message}", stderr=True)


@contextmanager
def report_errors() -> Iterator[None]:
    """Print each warning or expected exception as one line, and exit with the exception's code."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            yield
        return
    except InputError as error:
        message, exit_code = f"Error: {error}", EXIT_INVALID_INPUT
    except BrokenPipeError:
        raise  # Click exits silently when a reader such as `head` closes the pipe
    except OSError as error:
        suffix = f": {error.filename}" if error.filename else ""
        message, exit_code = f"Error: {error.strerror or error}{suffix}", EXIT_SYSTEM_ERROR
    except MemoryError:
        message, exit_code = "Error: out of memory. Use fewer rows or columns.", EXIT_SYSTEM_ERROR
    except KeyboardInterrupt:
        message, exit_code = "Interrupted.", EXIT_INTERRUPTED
    print_message(message, stderr=True)
    sys.exit(exit_code)
