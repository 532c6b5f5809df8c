"""The ``[delay]`` section of Airflow's configuration. Its defaults are in ``provider_info``."""

from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.sdk.configuration import conf

from airflow_delay_provider.provider_info import OPTIONS

MONITOR_DAG_ID = "delay_monitor"
DISPATCHER_DAG_ID = "delay_dispatcher"
# Both DAGs run from the start, one run at a time, and no failure pauses them.
ALWAYS_ON: dict[str, Any] = {
    "start_date": datetime(2025, 1, 1, tzinfo=UTC),
    "catchup": False,
    "max_active_runs": 1,
    "max_consecutive_failed_dag_runs": 0,
    "is_paused_upon_creation": False,
    "tags": ["delay"],
}


def _get(name: str) -> str:
    return str(conf.get("delay", name, fallback=OPTIONS[name]["default"])).strip()


def conn_id() -> str:
    return _get("conn_id")


def api_conn_id() -> str:
    return _get("api_conn_id")


def client_id() -> str:
    return _get("client_id")


def grace() -> timedelta:
    # With no grace the watchdog would time out the moment that it is set.
    return timedelta(seconds=max(1.0, float(_get("grace_seconds"))))
