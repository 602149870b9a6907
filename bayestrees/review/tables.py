"""The database schema, its version, and connections to SQLite and PostgreSQL."""

import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from bayestrees.errors import InputError

type Condition = sa.ColumnElement[bool]

SCHEMA_VERSION = 1  # changing a table or a column name requires a new version
BATCH_SIZE = 5000  # rows per query or commit, so that a long job does not block other writers
_ADVISORY_LOCK_KEY = 0x6261796573
_SQLITE_TIMEOUT_SECONDS = 30
_FULL_SYNC = "PRAGMA synchronous = FULL"  # a commit survives a power failure

schema = sa.MetaData()
_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def _build_text_columns(*names: str) -> list[sa.Column]:
    """Columns that default to "", as in a CSV queue. Times are ISO 8601 in UTC, so they sort."""
    return [sa.Column(name, sa.Text, nullable=False, server_default="") for name in names]


version = sa.Table("bayestrees_version", schema, sa.Column("version", sa.Integer, nullable=False))

gates = sa.Table(
    "bayestrees_gates",
    schema,
    sa.Column("gate_id", sa.Text, primary_key=True),
    sa.Column("terms", sa.JSON, nullable=False),  # `GateMetadata.to_cells`
    *_build_text_columns("cleared_at", "cleared_by"),
    # A cache for scoring: `alarm` is valid at revision `judged`. Verdicts increment `revision`.
    sa.Column("alarm", sa.Boolean, nullable=False, default=False),
    sa.Column("revision", sa.Integer, nullable=False, default=1),
    sa.Column("judged", sa.Integer, nullable=False, default=0),
)

# One row per case and gate, including automatic decisions.
decisions = sa.Table(
    "bayestrees_decisions",
    schema,
    sa.Column("number", _SERIAL, primary_key=True),
    *_build_text_columns("case", "gate_id", "decided_at", "prediction", "lower", "upper", "reason"),
    sa.Column("cells", sa.JSON, nullable=False),  # the inputs and the queue's other columns
    sa.Column("id_digest", sa.Text),
    sa.Column("queued", sa.Boolean, nullable=False),  # the decision that reviewers see
    sa.Column("sampled", sa.Boolean, nullable=False),  # in the audit's unbiased sample
    sa.Column("tier", sa.Integer, nullable=False),  # with `place`, the result of `compute_priority`
    sa.Column("place", sa.Double, nullable=False),
    # The case's latest verdict, and the time of its first.
    *_build_text_columns("verdict", "verdict_by", "verdict_at", "known_at"),
    sa.UniqueConstraint("case", "gate_id"),
)

# Append-only. An empty verdict withdraws the previous one.
verdicts = sa.Table(
    "bayestrees_verdicts",
    schema,
    sa.Column("number", _SERIAL, primary_key=True),
    *_build_text_columns("case", "verdict", "verdict_by", "verdict_at"),
    sa.Index("bayestrees_verdicts_by_case", "case"),
)

# Each reviewer's current case and skipped cases.
leases = sa.Table(
    "bayestrees_holds",
    schema,
    sa.Column("holder", sa.Text, primary_key=True),
    sa.Column("case", sa.Text, primary_key=True),
    sa.Column("skipped", sa.Boolean, nullable=False),
    *_build_text_columns("until"),
)

# Literals, not bound parameters, so that the query planner matches the partial indexes.
_EMPTY: sa.ColumnElement[str] = sa.literal_column("''")
QUEUED = decisions.c.queued == sa.true()
WAITING = QUEUED & (decisions.c.verdict == _EMPTY)
ANSWERED = QUEUED & (decisions.c.verdict != _EMPTY)
SAMPLED = decisions.c.sampled == sa.true()
REVIEW_ORDER = decisions.c.tier, decisions.c.place, decisions.c.number


def _add_index(name: str, *columns: str, where: Condition | None = None) -> None:
    sa.Index(
        f"bayestrees_{name}", *decisions.c[columns], sqlite_where=where, postgresql_where=where
    )


_add_index("waiting", "tier", "place", "number", "decided_at", where=WAITING)
_add_index("answered", "verdict_at", where=ANSWERED)
_add_index("sampled", "gate_id", where=SAMPLED)
_add_index("by_id", "id_digest", where=decisions.c.id_digest.is_not(None))
_add_index("by_time", "gate_id", "decided_at", "reason")


class StoreUnavailableError(OSError):
    """The database is temporarily unreachable or not writable."""


class Connections:
    """Transactions on one database. Writes are serialized across servers; reads never block."""

    def __init__(self, location: str | Path) -> None:
        url = _parse_url(location)
        is_sqlite = url.get_backend_name() == "sqlite"
        self.path = Path(url.database or "") if is_sqlite else None
        self.name = str(self.path or url.set(query={}).render_as_string(hide_password=True))
        timeout = {"timeout": _SQLITE_TIMEOUT_SECONDS} if is_sqlite else {"connect_timeout": 10}
        try:
            self._engine = sa.create_engine(
                url, connect_args=timeout, pool_pre_ping=not is_sqlite, hide_parameters=True
            )
        except ImportError as error:
            raise InputError(
                "PostgreSQL needs the extra 'postgres': pip install 'bayestrees[postgres]'."
            ) from error
        if is_sqlite:
            sa.event.listen(self._engine, "connect", lambda raw, _: raw.execute(_FULL_SYNC))
        # Closing checkpoints SQLite's write-ahead log, so that a copy of the file is complete.
        weakref.finalize(self, self._engine.dispose)
        self._write_lock = threading.Lock()  # threads would otherwise poll for SQLite's lock
        self._is_validated = False

    def has_tables(self) -> bool:
        """Whether the tables exist. Raises for another program's file or another version."""
        if not self._is_validated and (self.path is None or self.path.exists()):
            with self._open_transaction() as connection:
                self._is_validated = self._validate_schema(connection)
        return self._is_validated

    def create_tables(self) -> None:
        if self.has_tables():
            return
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()  # SQLite would ignore a umask that permits group writes
            self._enable_write_ahead_log()
        with self._open_transaction(write=True) as connection:
            if not self._validate_schema(connection):
                schema.create_all(connection)
                connection.execute(version.insert().values(version=SCHEMA_VERSION))

    def transaction(self, write: bool = False) -> AbstractContextManager[sa.Connection]:
        """A connection to existing tables. Writes are durable once the block exits."""
        if not self.has_tables():
            cause = "does not exist" if self.path and not self.path.exists() else "has no cases"
            raise InputError(f"{self.name} {cause}.")
        return self._open_transaction(write)

    def fetch_rows(self, query: sa.Executable, **parameters: Any) -> Sequence[sa.Row]:
        with self.transaction() as connection:
            return connection.execute(query, parameters).all()

    def fetch_values(self, query: sa.Executable) -> list:
        return [row[0] for row in self.fetch_rows(query)]

    def execute_write(self, statement: sa.Executable) -> None:
        with self.transaction(write=True) as connection:
            connection.execute(statement)

    def close(self) -> None:
        """Close the pooled connections. Later calls open new ones."""
        self._engine.dispose()

    @contextmanager
    def _open_transaction(self, write: bool = False) -> Iterator[sa.Connection]:
        try:
            if not write:
                with self._engine.connect() as connection:
                    yield connection
                return
            with self._write_lock, self._engine.begin() as connection:
                advisory_lock = f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_KEY})"
                connection.exec_driver_sql("BEGIN IMMEDIATE" if self.path else advisory_lock)
                yield connection
        except sa.exc.DatabaseError as error:
            cause = str(error.orig).partition("\n")[0].rstrip(".")
            if type(error) is sa.exc.DatabaseError:  # SQLite's "not a database" and "malformed"
                raise InputError(f"{self.name} cannot be read as a case store: {cause}.") from error
            raise StoreUnavailableError(f"{self.name} is unavailable: {cause}.") from error

    def _enable_write_ahead_log(self) -> None:
        for remaining_attempts in reversed(range(20)):
            try:
                with self._open_transaction() as connection:  # lets reads run during a write
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                return
            except StoreUnavailableError:  # SQLite's timeout does not cover a concurrent switch
                if not remaining_attempts:
                    raise
                time.sleep(0.05)

    def _validate_schema(self, connection: sa.Connection) -> bool:
        names = sa.inspect(connection).get_table_names()
        if version.name not in names:
            if names and self.path:
                raise InputError(f"{self.name} is another program's database, and is not modified.")
            return False
        if (stored_version := connection.scalar(version.select())) != SCHEMA_VERSION:
            raise InputError(
                f"{self.name} has version {stored_version} of the case store; expected version "
                f"{SCHEMA_VERSION}. Upgrade bayestrees."
            )
        return True


def _parse_url(location: str | Path) -> sa.URL:
    if "://" not in str(location):
        return sa.URL.create("sqlite", database=str(location))
    try:
        url = sa.make_url(str(location))
    except sa.exc.ArgumentError, ValueError:
        url = sa.URL.create("")
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    # The message omits `location`, which may contain a password.
    raise InputError("Expected a .db file or a database URL such as postgresql://user@host/name.")
