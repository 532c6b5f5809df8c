"""What the commands do."""

from argparse import Namespace

from airflow_delay_provider.hooks.connection import open_ledger
from airflow_delay_provider.ledger import migrations


def migrate(args: Namespace) -> None:
    print("Migrated the ledger." if migrations.migrate(open_ledger()) else "The ledger is up to date.")
