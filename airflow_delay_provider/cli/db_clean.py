"""``airflow delays db-clean``: Airflow's own clean-up, made to pass over the runs that have not ended.

``clean_up`` does the sparing. This runs Airflow's command inside it, and prints what was spared.
"""

from argparse import Namespace

from airflow_delay_provider.airflow_internals.metadata import clean_up
from airflow_delay_provider.cli.output import print_records
from airflow_delay_provider.ledger.store.model import iso


def db_clean(args: Namespace) -> None:
    with clean_up.sparing_unfinished_runs() as rows:
        clean_up.cleanup_tables(args)
    if not rows.total():
        print("\nNothing had to be spared.")
        return
    print("\nThese rows are older than the cut-off, and were spared because their runs have not ended:\n")
    print_records([{"table": table, "rows": count} for table, count in sorted((+rows).items())], "table")
    print()
    records = [
        {"dag_id": dag_id, "unfinished_runs": runs, "oldest_start": iso(oldest)}
        for dag_id, runs, oldest in clean_up.unfinished_runs(args.clean_before_timestamp)
        if dag_id in (args.dag_ids or [dag_id]) and dag_id not in (args.exclude_dag_ids or [])
    ]
    print_records(records, "table")
