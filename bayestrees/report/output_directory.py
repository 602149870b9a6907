"""Atomic replacement of an output directory that holds only a comparison's unmodified files."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from bayestrees.data.labels import quote_values
from bayestrees.data.writing import open_atomic_text
from bayestrees.errors import InputError

_MANIFEST_NAME = "run.json"
_BACKUP_NAME = "earlier"  # a later run, of any version, restores the backup by this name
_FILE_MANAGER_CACHES = (".DS_Store", "Thumbs.db")


def validate_output_directory(directory: str | Path) -> None:
    """Raise before any fitting the errors that `replace_output_directory` would raise after it."""
    with _lock_directory(directory):
        pass


@contextmanager
def replace_output_directory(directory: str | Path, run: dict[str, Any]) -> Iterator[Path]:
    """Yield an empty staging directory that replaces `directory` if the block succeeds.

    `run` is written as the manifest, with each file's SHA-256 so that later runs detect edits.
    """
    with _lock_directory(directory) as (target, scratch), TemporaryDirectory(dir=scratch) as parent:
        staging, backup = Path(parent, "staging"), scratch / _BACKUP_NAME
        staging.mkdir()
        if target.exists():
            shutil.copymode(target, staging)
        yield staging
        paths = sorted(filter(Path.is_file, staging.rglob("*")))
        hashes = {path.relative_to(staging).as_posix(): _hash_file(path) for path in paths}
        with open_atomic_text(staging / _MANIFEST_NAME) as file:
            file.write(json.dumps(run | {"files": hashes}, indent=2) + "\n")
        _validate_contents(target, directory)  # files may have been added during the block
        if target.exists():
            target.rename(backup)
        staging.rename(target)
        with suppress(FileNotFoundError):  # move first, so a partly deleted backup is not restored
            backup.rename(staging)


@contextmanager
def _lock_directory(directory: str | Path) -> Iterator[tuple[Path, Path]]:
    """Exclude other runs, and yield the resolved directory and a sibling scratch directory."""
    target = Path(directory).resolve()
    if target.exists() and not target.is_dir():
        raise InputError(f"Expected a directory for the comparison; {directory} is a file.")
    if target == Path.cwd().resolve() or os.path.ismount(target):
        raise InputError(
            f"Expected a replaceable output directory; {directory} is the working directory or a "
            f"mount point. Use a subdirectory, such as {Path(directory, 'comparison')}."
        )
    scratch = target.with_name(f".{target.name}.bayestrees")
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(scratch / "lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another comparison is writing to {directory}.") from error
    try:
        _recover_interrupted_swap(target, scratch / _BACKUP_NAME)
        _validate_contents(target, directory)
        yield target, scratch
    finally:
        with lock:
            _recover_interrupted_swap(target, scratch / _BACKUP_NAME)
        shutil.rmtree(scratch, ignore_errors=True)


def _recover_interrupted_swap(target: Path, backup: Path) -> None:
    """No portable system call swaps directories, so a run can be killed between two renames."""
    if backup.exists() and not target.exists():
        backup.rename(target)
    shutil.rmtree(backup, ignore_errors=True)


def _validate_contents(target: Path, display_path: str | Path) -> None:
    hashes = _read_manifest_hashes(target)
    expected = {*hashes, *(str(Path(name).parent) for name in hashes)}
    if hashes:
        expected.add(_MANIFEST_NAME)
    # Iterate lazily: a mistyped --out can name a directory with millions of files.
    for path in target.rglob("*"):
        name = path.relative_to(target).as_posix()
        if path.name in _FILE_MANAGER_CACHES:
            continue
        if name not in expected or path.is_symlink():
            cause = "which no comparison wrote"
        elif name in hashes and not (path.is_file() and _hash_file(path) == hashes[name]):
            cause = "which has been edited since the last comparison wrote it"
        else:
            continue
        raise InputError(
            f"The output directory {display_path} contains {quote_values([name])}, {cause}. "
            "Move it, or choose another directory."
        )


def _read_manifest_hashes(directory: Path) -> dict[str, str]:
    """File hashes by relative path; empty if `directory` has no valid manifest."""
    try:
        run = json.loads((directory / _MANIFEST_NAME).read_bytes())
        return dict(run["files"].items()) if "bayestrees" in run["versions"] else {}
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        return {}


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
