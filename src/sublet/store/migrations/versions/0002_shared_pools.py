"""People, tokens, events, the leader and the other servers, and lease ids of 64 bits."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    # SQLite's integers have 64 bits as they are.
    if op.get_context().dialect.name == "postgresql":
        for table, column in (("leases", "id"), ("series", "id"), ("receipts", "lease_id")):
            op.alter_column(table, column, type_=sa.BigInteger)
    ended = sa.text("ended_ms IS NOT NULL")
    op.create_index("ended_leases", "leases", ["ended_ms"], sqlite_where=ended, postgresql_where=ended)
    op.create_table(
        "users",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("document", sa.Text, nullable=False),
    )
    op.create_table(
        "tokens",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("document", sa.Text, nullable=False),
    )
    op.create_table(
        "events",
        sa.Column("id", _ID, primary_key=True, autoincrement=False),
        sa.Column("at_ms", sa.BigInteger, nullable=False, index=True),
        sa.Column("lease_id", _ID),
        sa.Column("host", sa.Text),
        sa.Column("document", sa.Text, nullable=False),
    )
    op.create_index("events_of_leases", "events", ["lease_id", "id"])
    op.create_index("events_of_hosts", "events", ["host", "id"])
    op.create_table(
        "constants",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
    )
    op.create_table(
        "marks",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("value", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "servers",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("address", sa.Text),
        sa.Column("seen_ms", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "leader",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("epoch", sa.BigInteger, nullable=False),
        sa.Column("holder", sa.Text),
    )
    op.execute("INSERT INTO leader (id, epoch) VALUES (1, 0)")
