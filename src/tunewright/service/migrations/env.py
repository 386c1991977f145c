"""Alembic runs this within the transaction that `db.upgrade_schema` has begun."""

from alembic import context

from tunewright.service.db import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
