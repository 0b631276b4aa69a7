"""Carrying all of a pool from one database to another, while it is in use, a few rows at a time."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import sqlalchemy as sa

from sublet.model.errors import NotFound, Refused, Unavailable
from sublet.model.events import Event, Topic
from sublet.model.units import counted
from sublet.store import schema
from sublet.store.database import Database
from sublet.store.election import next_epoch
from sublet.store.last_ids import NUMBERED, keep_last_id, last_id
from sublet.store.store import event_row
from sublet.store.upgrades import revision_of, upgrade

_ROWS_AT_ONCE = 200

# Who is running, and who leads, is a fact about the target and no part of the pool.
_RESTORED = [each for each in schema.metadata.sorted_tables if each not in (schema.leader, schema.servers)]


class Contents(NamedTuple):
    leases: int
    live_leases: int
    hosts: int


def no_pool_in(place: object) -> NotFound:
    return NotFound(f"There is no pool in {place}. Check SUBLET_HOME, or give --database.")


def copy_as_it_is(source: Database, empty: Database) -> Contents:
    """The source is not upgraded, since the release before this one may still be serving it."""
    with source.reading() as connection:
        revision = revision_of(connection, source)
    if revision is None:
        raise no_pool_in(source)
    upgrade(empty, revision)
    with empty.writing(is_long=True) as connection:
        found = sa.MetaData()
        found.reflect(connection)
        for table in found.sorted_tables:
            connection.execute(sa.delete(table))
        with closing(_batches(source, found.sorted_tables)) as batches:
            for table, rows in batches:
                connection.execute(sa.insert(table), rows)
        if revision_of(connection, source) != revision:
            raise Unavailable(f"{source} was upgraded just now. Try again.")
        return _contents(connection)


def replace_pool(source: Database, target: Database, author: str, *, force: bool) -> Contents:
    """In one transaction, whose new epoch makes a running leader load the pool afresh."""
    with source.reading() as connection:
        source_epoch = connection.execute(sa.select(schema.leader.c.epoch)).scalar_one()
    with target.writing(is_long=True) as connection:
        epoch = connection.execute(sa.select(schema.leader.c.epoch).with_for_update()).scalar_one()
        if not force and (present := _contents(connection).leases):
            raise Refused(
                f"{target} already has {counted(present, 'lease')}. --force replaces all that is there.",
                code="not_empty",
            )
        epoch = next_epoch(target, connection, max(epoch, source_epoch))
        connection.execute(sa.update(schema.leader).values(epoch=epoch))
        # Hosts and people may still know the ids that were given after the backup.
        last_ids = {table: last_id(connection, table) for table in NUMBERED}
        for table in _RESTORED:
            # Running servers go on using a certificate that the backup has no other for.
            if table is not schema.constants:
                connection.execute(sa.delete(table))
        with closing(_batches(source, _RESTORED)) as batches:
            for table, rows in batches:
                connection.execute(target.upsert(table), rows)
        for table, last in last_ids.items():
            keep_last_id(target, connection, table, at_least=last)
        now_ms = connection.execute(sa.select(target.clock_ms)).scalar_one()
        text = f"The pool was restored from {source}."
        event = Event(last_id(connection, schema.events) + 1, now_ms, author, Topic.SERVER, text)
        connection.execute(sa.insert(schema.events), event_row(event))
        return _contents(connection)


def _batches(
    source: Database, tables: Sequence[sa.Table]
) -> Generator[tuple[sa.Table, list[dict[str, Any]]], None, None]:
    with source.reading(is_long=True) as connection:
        for table in tables:
            with connection.execute(sa.select(table).execution_options(yield_per=_ROWS_AT_ONCE)) as result:
                for rows in result.mappings().partitions():
                    yield table, [dict(row) for row in rows]


def _contents(connection: sa.Connection) -> Contents:
    def count(table: sa.Table, *conditions: sa.ColumnElement[bool]) -> int:
        return connection.execute(
            sa.select(sa.func.count()).select_from(table).where(*conditions)
        ).scalar_one()

    is_live = schema.leases.c.ended_ms.is_(None)
    return Contents(count(schema.leases), count(schema.leases, is_live), count(schema.hosts))
