"""The store on SQLite. One thread writes, and any thread may read."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import sqlalchemy as sa

from sublet.model.documents import Codec
from sublet.model.errors import Unavailable
from sublet.model.lease import Lease
from sublet.model.policy import Scope, Used
from sublet.model.records import Changes, HostRecord, Key, Receipt, Series, Snapshot
from sublet.model.units import DAY
from sublet.store import schema
from sublet.store.database import Database, upsert

RECEIPTS_KEPT_MS = 7 * DAY

_LEASE, _HOST, _SERIES = Codec(Lease), Codec(HostRecord), Codec(Series)
_ID_MAX = 2**63 - 1
_UPSERTS = {table: upsert(table) for table in schema.metadata.sorted_tables}
_FIND_RECEIPT = sa.select(schema.receipts).filter_by(owner=sa.bindparam("owner"), key=sa.bindparam("key"))
_EXPIRE_RECEIPTS = sa.delete(schema.receipts).where(schema.receipts.c.issued_ms < sa.bindparam("before_ms"))


class Store:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = Database(path)
        with self._database.transaction("open") as connection:
            self._upgrade(connection)

    def close(self) -> None:
        self._database.close()

    def snapshot(self) -> Snapshot:
        leases = schema.leases.c
        with self._database.transaction("read") as connection:
            live = connection.scalars(
                sa.select(leases.document).where(leases.ended_ms.is_(None)).order_by("id")
            )
            hosts = connection.scalars(sa.select(schema.hosts.c.document).order_by(schema.hosts.c.name))
            last_id = connection.scalar(sa.select(sa.func.max(leases.id)))
            series = connection.scalars(sa.select(schema.series.c.document).order_by(schema.series.c.id))
            usage = connection.execute(sa.select(schema.usage))
            return Snapshot(
                tuple(map(_LEASE.load, live)),
                tuple(map(_HOST.load, hosts)),
                last_id or 0,
                tuple(map(_SERIES.load, series)),
                tuple(Used(Scope(row.kind, row.name), row.amount, row.at_ms) for row in usage),
            )

    def commit(self, changes: Changes) -> None:
        """All of the changes are on disk when this returns. If it raises, none are."""
        rows: dict[sa.Table, Sequence[Mapping[str, object]]] = {
            schema.leases: [_lease_row(lease) for lease in changes.leases],
            schema.hosts: [{"name": each.host.name, "document": _HOST.dump(each)} for each in changes.hosts],
            schema.receipts: [_receipt_row(receipt) for receipt in changes.receipts],
            schema.series: [
                {"id": series, "document": _SERIES.dump(each)} for series, each in changes.series if each
            ],
            schema.usage: [
                {**each.scope._asdict(), "amount": each.amount, "at_ms": each.at_ms} for each in changes.usage
            ],
        }
        with self._database.transaction("write to") as connection:
            for table, values in rows.items():
                if values:
                    connection.execute(_UPSERTS[table], values)
            if ended := [series for series, each in changes.series if each is None]:
                connection.execute(sa.delete(schema.series).where(schema.series.c.id.in_(ended)))
            if changes.receipts:
                connection.execute(
                    _EXPIRE_RECEIPTS, {"before_ms": changes.receipts[0].issued_ms - RECEIPTS_KEPT_MS}
                )

    def lease(self, lease_id: int) -> Lease | None:
        if not 0 < lease_id <= _ID_MAX:
            return None
        with self._database.transaction("read") as connection:
            document = connection.scalar(sa.select(schema.leases.c.document).filter_by(id=lease_id))
        return None if document is None else _LEASE.load(document)

    def leases(self, after_id: int, count: int) -> list[Lease]:
        """A page of all leases, live or not, by id."""
        leases = schema.leases.c
        page = sa.select(leases.document).where(leases.id > after_id).order_by(leases.id).limit(count)
        with self._database.transaction("read") as connection:
            return [_LEASE.load(document) for document in connection.scalars(page)]

    def receipts(self, keys: Sequence[Key]) -> list[Receipt]:
        """Those that exist for these keys, whatever request they were issued for."""
        with self._database.transaction("read") as connection:
            rows = [
                connection.execute(_FIND_RECEIPT, {"owner": k.owner, "key": k.text}).first() for k in keys
            ]
        return [
            Receipt(Key(row.owner, row.key, row.fingerprint), row.lease_id, row.step, row.issued_ms)
            for row in rows
            if row is not None
        ]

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


def _lease_row(lease: Lease) -> dict[str, object]:
    return {
        "id": lease.id,
        "owner": lease.request.owner,
        "state": lease.state.value,
        "submitted_ms": lease.request.arrival_ms,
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
