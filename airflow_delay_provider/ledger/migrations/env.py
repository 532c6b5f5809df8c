"""What Alembic runs for a command. The caller says where to: a connection, or a dialect and a buffer."""

from alembic import context

context.configure(**context.config.attributes)
context.run_migrations()
