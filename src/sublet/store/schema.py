"""The tables as they are now. `migrations/` leads here from every earlier form."""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, MetaData, Table, Text, text

REVISION = "0001"

metadata = MetaData()

leases = Table(
    "leases",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("owner", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("submitted_ms", BigInteger, nullable=False),
    Column("ended_ms", BigInteger),
    Column("document", Text, nullable=False),
    Index(
        "live_leases", "id", sqlite_where=text("ended_ms IS NULL"), postgresql_where=text("ended_ms IS NULL")
    ),
)
"""`document` is the whole lease as JSON. The other columns repeat what queries need."""

hosts = Table(
    "hosts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("document", Text, nullable=False),
)

receipts = Table(
    "receipts",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("fingerprint", Text, nullable=False),
    Column("lease_id", Integer, nullable=False),
    Column("step", Text),
    Column("issued_ms", BigInteger, nullable=False, index=True),
)

series = Table(
    "series",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("document", Text, nullable=False),
)
"""Only endless ones, and only until they are cancelled."""

usage = Table(
    "usage",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("amount", Double, nullable=False),
    Column("at_ms", BigInteger, nullable=False),
)
