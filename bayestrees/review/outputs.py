"""Checks that an output path overwrites nothing but an earlier output of the same kind."""

from collections.abc import Callable, Mapping
from pathlib import Path

from bayestrees.errors import InputError


def require_csv(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".txt", ""):
        raise InputError(f"Expected a file name ending in .csv for CSV output; got {path.name}.")


def require_distinct(output: Path, paths_by_role: Mapping[str, Path | None]) -> None:
    """Reject an `output` that is one of the other files, including through a link."""
    for role, path in paths_by_role.items():
        is_linked = path and output.exists() and path.exists() and output.samefile(path)
        if is_linked or (path and output.resolve() == path.resolve()):
            raise InputError(f"{output} is also {role}. Write to another file.")


def require_replaceable(output: Path, is_expected_kind: Callable[[Path], bool], kind: str) -> None:
    """Reject an existing `output` unless it is an empty file or `is_expected_kind` accepts it."""
    is_replaceable = output.is_file() and (not output.stat().st_size or is_expected_kind(output))
    if output.exists() and not is_replaceable:
        raise InputError(
            f"{output} exists and is not {kind} written by bayestrees, so it is not overwritten. "
            "Choose another name, or remove it."
        )
