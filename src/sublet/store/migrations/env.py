"""Alembic runs this inside the transaction that `Store` opens, so an upgrade is whole or not at all."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
