"""``airflow delays hand-over``: leaving every waiting delay to Airflow, before the provider is removed."""

from argparse import Namespace

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.interfaces.masking import masked
from airflow_delay_provider.cli.output import print_records, progress, tell
from airflow_delay_provider.cli.steps import confirm, handler, read_filter, system_user
from airflow_delay_provider.ledger.reading.queries import Selection
from airflow_delay_provider.service import leaving


@handler
def hand_over(args: Namespace) -> None:
    """Print the delays that had to stay, and exit with 1 if there are any."""
    ledger = open_ledger()
    delays = Selection.matching(ledger, read_filter(args))
    if delays and not args.yes and not args.dry_run:
        confirm(f"Hand {len(delays):,} delays over to Airflow? No cancel or hold will reach them any more.")
    handed_over, stayed, report = 0, [], progress()
    for delay, why in leaving.hand_over(ledger, delays, system_user().actor, dry_run=args.dry_run):
        if why:
            stayed.append({"id": delay.id, "key": delay.key, "dag_id": delay.dag_id, "why": masked(why)})
        else:
            handed_over += 1
        report(handed_over + len(stayed), len(delays))
    print_records(stayed, args.output)
    tell(f"{'Would hand' if args.dry_run else 'Handed'} over {handed_over:,}, and {len(stayed):,} must stay.")
    if stayed:
        raise SystemExit(1)
