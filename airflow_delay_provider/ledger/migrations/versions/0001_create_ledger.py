"""Create the tables."""

import sqlalchemy as sa
from alembic import op

from airflow_delay_provider.ledger.schema import metadata

revision = "0001"
down_revision = None


def upgrade() -> None:
    # Before `schema` changes, write these tables out here as they are: see docs/development.md.
    is_live = not op.get_context().as_sql
    for table in metadata.sorted_tables:
        # MySQL cannot roll DDL back, so a run that was cut short leaves parts for the next to skip.
        if not (is_live and sa.inspect(op.get_bind()).has_table(table.name)):
            op.execute(sa.schema.CreateTable(table))
        for index in sorted(table.indexes, key=lambda index: str(index.name)):
            index.create(op.get_bind(), checkfirst=is_live)
