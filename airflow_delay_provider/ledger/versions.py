"""Which revision of the tables a database holds. Kept apart from Alembic, which is slow to import."""

import sqlalchemy as sa

from airflow_delay_provider.ledger.schema import VERSION_TABLE


def revision_of(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(
        sa.select(sa.column("version_num", sa.String)).select_from(sa.table(VERSION_TABLE))
    )
