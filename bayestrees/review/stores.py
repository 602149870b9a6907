"""Opening a case store by its location, and copying one into another."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from bayestrees.data.options import ReadOptions
from bayestrees.errors import InputError
from bayestrees.review.queue import ReviewQueue
from bayestrees.review.store import CaseStore

if TYPE_CHECKING:
    from bayestrees.review.database import CaseDatabase


def open_store(location: str | os.PathLike[str], options: ReadOptions | None = None) -> CaseStore:
    """Open a case store. Nothing is created until the first write.

    Parameters
    ----------
    location : a SQLite file (.db, .sqlite or .sqlite3), a `postgresql://` URL, or a CSV queue.
    options : how to parse a CSV queue.
    """
    return open_database(location) if _is_database(location) else ReviewQueue(location, options)


def open_database(location: str | os.PathLike[str]) -> CaseDatabase:
    """Like `open_store`, but rejects a CSV queue."""
    from bayestrees.review.database import CaseDatabase  # SQLAlchemy is slow to import

    if not _is_database(location):
        raise InputError(
            f"Expected a .db file or a PostgreSQL URL; got {location}. "
            "`bayestrees review QUEUE --copy-to review.db` converts a CSV queue."
        )
    return CaseDatabase(os.fspath(location))


def copy_store(source: CaseStore, target: CaseStore, id_column: str = "case") -> None:
    """Copy cases, verdicts and corrections and, between databases, automatic decisions.

    `id_column` names a CSV queue's ids if they no longer directly follow the key.
    """
    target.check_writable()
    if not target.is_empty():
        raise InputError(f"{target.name} is not empty, and is not modified. Choose another name.")
    target.copy_from(source, id_column)


def _is_database(location: str | os.PathLike[str]) -> bool:
    return "://" in str(location) or Path(location).suffix.lower() in (".db", ".sqlite", ".sqlite3")
