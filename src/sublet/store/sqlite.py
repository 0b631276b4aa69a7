"""A SQLite file."""

import sqlite3
import time
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from sublet.store.database import Database

_LOCK_PATIENCE_S = 5


class Sqlite(Database):
    is_shared = False
    clock_ms = sa.literal_column("CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)", sa.BigInteger)

    def __init__(self, path: Path, *, stands_for: Path | None = None) -> None:
        """With `stands_for` it is a scratch copy of that file, by whose name it goes. It is not durable."""
        engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(path)),
            # Left to itself, the driver begins no transaction for a read or for a change of schema.
            connect_args={"isolation_level": None, "timeout": _LOCK_PATIENCE_S},
            hide_parameters=True,
        )
        sa.event.listen(engine, "connect", _make_scratch if stands_for else _make_durable)
        super().__init__(str(stands_for or path), engine)

    def insert(self, table: sa.Table) -> sqlite.Insert:
        return sqlite.insert(table)

    def lock_schema(self, connection: sa.Connection) -> None:
        """A writer has the whole file to itself already."""

    def evict(self, connection: sa.Connection, epoch: int) -> None:
        """No transaction outlives the call that began it."""

    def _begin(self, *, writes: bool, is_long: bool) -> sa.Connection:
        return self._connect("BEGIN IMMEDIATE" if writes else "BEGIN")

    def _is_full(self, error: BaseException | None) -> bool:
        return getattr(error, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")


def _make_scratch(connection: sqlite3.Connection, _record: object) -> None:
    connection.execute("PRAGMA journal_mode=OFF")
    connection.execute("PRAGMA synchronous=OFF")


def _make_durable(connection: sqlite3.Connection, _record: object) -> None:
    _use_write_ahead_log(connection)
    connection.execute("PRAGMA synchronous=FULL")
    # This overwrites the environment that a lease's last version leaves out.
    connection.execute("PRAGMA secure_delete=ON")


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    """When two processes ask this of a new file, SQLite refuses one of them without waiting."""
    deadline = time.monotonic() + _LOCK_PATIENCE_S
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
        time.sleep(0.01)
