"""What Alembic runs for a command. The caller gives the connection."""

from alembic import context

context.configure(**context.config.attributes)
context.run_migrations()
