"""Targets of delayed runs that have rules or troubles of their own."""

from datetime import UTC, datetime

from airflow.sdk import DAG
from airflow.utils.types import DagRunType
from recording import after

FAR_OFF = datetime(2100, 1, 1, tzinfo=UTC)
ALL_BUT_MANUAL = [each.value for each in DagRunType if each != "manual"]

with DAG("by_hand", allowed_run_types=["manual"]):
    after("{{ ds }}")

with DAG("by_operators", schedule="@yearly", start_date=FAR_OFF, allowed_run_types=ALL_BUT_MANUAL):
    after()

with DAG("backfilled", schedule="@daily", start_date=datetime(2026, 1, 1, tzinfo=UTC)):
    after.override(pool="missing")()

with DAG("not_yet", start_date=FAR_OFF):
    after()

for name in ("slow_target", "failing_target"):
    with DAG(name):
        after()
