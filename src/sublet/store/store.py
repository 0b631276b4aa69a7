"""The store on SQLite. One thread writes, and any thread may read."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.dialects.sqlite import insert

from sublet.model.errors import Unavailable
from sublet.model.lease import Lease
from sublet.model.records import Changes, HostRecord, Key, Receipt, Snapshot
from sublet.model.units import DAY
from sublet.store import schema
from sublet.store.documents import Codec

RECEIPTS_KEPT_MS = 7 * DAY

_LEASE, _HOST = Codec(Lease), Codec(HostRecord)
_ID_MAX = 2**63 - 1
# `secure_delete` overwrites the environment that a lease's last version leaves out.
_PRAGMAS = ("journal_mode=WAL", "synchronous=FULL", "secure_delete=ON", "busy_timeout=5000")


def _upsert(table: sa.Table) -> sa.Executable:
    statement = insert(table)
    others = {column.name: statement.excluded[column.name] for column in table.c if not column.primary_key}
    return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=others)


_UPSERTS = {table: _upsert(table) for table in schema.metadata.sorted_tables}
_FIND_RECEIPT = sa.select(schema.receipts).filter_by(owner=sa.bindparam("owner"), key=sa.bindparam("key"))
_EXPIRE_RECEIPTS = sa.delete(schema.receipts).where(schema.receipts.c.issued_ms < sa.bindparam("before_ms"))


class Store:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)), hide_parameters=True)
        sa.event.listen(self._engine, "connect", _configure)
        sa.event.listen(self._engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        with self._transaction("open") as connection:
            self._upgrade(connection)

    def close(self) -> None:
        self._engine.dispose()

    def snapshot(self) -> Snapshot:
        leases = schema.leases.c
        with self._transaction("read") as connection:
            live = connection.scalars(
                sa.select(leases.document).where(leases.ended_ms.is_(None)).order_by("id")
            )
            hosts = connection.scalars(sa.select(schema.hosts.c.document).order_by(schema.hosts.c.name))
            last_id = connection.scalar(sa.select(sa.func.max(leases.id)))
            return Snapshot(tuple(map(_LEASE.load, live)), tuple(map(_HOST.load, hosts)), last_id or 0)

    def commit(self, changes: Changes) -> None:
        """All of the changes are on disk when this returns. If it raises, none are."""
        rows: dict[sa.Table, Sequence[Mapping[str, object]]] = {
            schema.leases: [_lease_row(lease) for lease in changes.leases],
            schema.hosts: [{"name": each.host.name, "document": _HOST.dump(each)} for each in changes.hosts],
            schema.receipts: [_receipt_row(receipt) for receipt in changes.receipts],
        }
        with self._transaction("write to") as connection:
            for table, values in rows.items():
                if values:
                    connection.execute(_UPSERTS[table], values)
            if changes.receipts:
                connection.execute(
                    _EXPIRE_RECEIPTS, {"before_ms": changes.receipts[0].issued_ms - RECEIPTS_KEPT_MS}
                )

    def lease(self, lease_id: int) -> Lease | None:
        if not 0 < lease_id <= _ID_MAX:
            return None
        with self._transaction("read") as connection:
            document = connection.scalar(sa.select(schema.leases.c.document).filter_by(id=lease_id))
        return None if document is None else _LEASE.load(document)

    def leases(self, after_id: int, count: int) -> list[Lease]:
        """A page of all leases, live or not, by id."""
        leases = schema.leases.c
        page = sa.select(leases.document).where(leases.id > after_id).order_by(leases.id).limit(count)
        with self._transaction("read") as connection:
            return [_LEASE.load(document) for document in connection.scalars(page)]

    def receipts(self, keys: Sequence[Key]) -> list[Receipt]:
        """Those that exist for these keys, whatever request they were issued for."""
        with self._transaction("read") as connection:
            rows = [
                connection.execute(_FIND_RECEIPT, {"owner": k.owner, "key": k.text}).first() for k in keys
            ]
        return [
            Receipt(Key(row.owner, row.key, row.fingerprint), row.lease_id, row.step, row.issued_ms)
            for row in rows
            if row is not None
        ]

    @contextmanager
    def _transaction(self, verb: str) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            is_full = getattr(error.orig, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")
            cause = "the disk is full. Free some space there and try again" if is_full else error.orig
            raise Unavailable(
                f"Cannot {verb} {self._path}: {cause}. Nothing was changed.",
                code="disk_full" if is_full else "store_failed",
            ) from error

    def _upgrade(self, connection: sa.Connection) -> None:
        found = None
        if sa.inspect(connection).has_table("alembic_version"):
            found = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
        if found == schema.REVISION:
            return
        if found is not None and found > schema.REVISION:
            raise Unavailable(f"{self._path} was written by a newer Sublet. Upgrade Sublet to open it.")
        # Alembic takes a third of a second to import, and most starts have no use for it.
        from alembic import command, config

        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option(
            "script_location", str(Path(__file__).parent / "migrations").replace("%", "%%")
        )
        command.upgrade(settings, schema.REVISION)


def _configure(connection: sqlite3.Connection, _record: object) -> None:
    # Left to itself, the driver begins no transaction for a read or for a change of schema.
    connection.isolation_level = None
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


def _lease_row(lease: Lease) -> dict[str, object]:
    return {
        "id": lease.id,
        "owner": lease.request.owner,
        "state": lease.state.value,
        "submitted_ms": lease.submitted_ms,
        "ended_ms": lease.ended_ms,
        "document": _LEASE.dump(lease),
    }


def _receipt_row(receipt: Receipt) -> dict[str, object]:
    return {
        "owner": receipt.key.owner,
        "key": receipt.key.text,
        "fingerprint": receipt.key.fingerprint,
        "lease_id": receipt.lease,
        "step": receipt.step,
        "issued_ms": receipt.issued_ms,
    }
