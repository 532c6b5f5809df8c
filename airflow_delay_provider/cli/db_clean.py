"""``airflow delays db-clean``: Airflow's own clean-up, made to pass over the runs that have not ended.

``runtime.cleanup`` does the sparing. This runs Airflow's command inside it, and prints what was spared.
"""

from argparse import Namespace

from airflow.cli.commands.db_command import cleanup_tables

from airflow_delay_provider.cli.output import print_records
from airflow_delay_provider.ledger.model import iso
from airflow_delay_provider.runtime import cleanup


def db_clean(args: Namespace) -> None:
    with cleanup.sparing_unfinished_runs() as rows:
        cleanup_tables(args)
    if not rows.total():
        print("\nNothing had to be spared.")
        return
    print("\nThese rows are older than the cut-off, and were spared because their runs have not ended:\n")
    print_records([{"table": table, "rows": count} for table, count in sorted((+rows).items())], "table")
    print()
    records = [
        {"dag_id": dag_id, "unfinished_runs": runs, "oldest_start": iso(oldest)}
        for dag_id, runs, oldest in cleanup.unfinished_runs(args.clean_before_timestamp)
        if dag_id in (args.dag_ids or [dag_id]) and dag_id not in (args.exclude_dag_ids or [])
    ]
    print_records(records, "table")
