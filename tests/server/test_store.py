import sqlite3
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from sublet.model.errors import Unavailable
from sublet.model.records import Changes, Key, Receipt
from sublet.store import schema
from sublet.store.store import RECEIPTS_KEPT_MS, Store


@pytest.fixture
def path(tmp_path):
    Store(tmp_path / "100% a?b.db").close()
    return tmp_path / "100% a?b.db"


def test_the_migrations_lead_to_the_schema(path):
    with sa.create_engine(
        sa.URL.create("sqlite", database=str(path)), poolclass=sa.NullPool
    ).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_a_store_from_a_newer_version_is_refused_and_left_alone(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")

    with pytest.raises(Unavailable, match="newer Sublet"):
        Store(path)


def test_a_file_that_is_no_store_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes").write_text("precious " * 100)

    with pytest.raises(Unavailable, match="not a database"):
        Store(tmp_path / "notes")

    assert (tmp_path / "notes").read_text() == "precious " * 100


def test_receipts_are_kept_for_a_week(path):
    old, recent, new = (Receipt(Key("lab1", str(at), ""), 1, None, at) for at in (0, 1, RECEIPTS_KEPT_MS + 1))
    with closing(Store(path)) as store:
        store.commit(Changes(receipts=(old, recent)))
        store.commit(Changes(receipts=(new,)))

        assert store.receipts([old.key, recent.key, new.key]) == [recent, new]
