"""Alembic runs this within the transaction that `db.upgrade_schema` has begun."""

from alembic import context

from tunewright.service.db import VERSION_TABLE, metadata

connection = context.config.attributes["connection"]
context.configure(connection, version_table=VERSION_TABLE, target_metadata=metadata)  # which names the primary keys
context.run_migrations()
