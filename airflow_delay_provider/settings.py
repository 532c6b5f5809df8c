"""The ``[delay]`` section of Airflow's configuration. Its defaults are in ``provider_info``."""

from datetime import timedelta

from airflow.sdk.configuration import conf

from airflow_delay_provider.provider_info import OPTIONS

MONITOR_DAG_ID = "delay_monitor"


def _get(name: str) -> str:
    return str(conf.get("delay", name, fallback=OPTIONS[name]["default"])).strip()


def conn_id() -> str:
    return _get("conn_id")


def scheduler_hints() -> bool:
    return bool(conf.getboolean("delay", "scheduler_hints", fallback=True))


def auto_migrate() -> bool:
    return bool(conf.getboolean("delay", "auto_migrate", fallback=True))


def max_queued_runs() -> int:
    return max(1, int(_get("max_queued_runs")))


def unchecked_queues() -> set[str]:
    return {name.strip() for name in _get("unchecked_queues").split(",")} - {""}


def link_base_url() -> str:
    return _get("link_base_url")


def client_id() -> str:
    return _get("client_id")


def grace() -> timedelta:
    # With no grace the watchdog would time out the moment that it is set.
    return timedelta(seconds=max(1.0, float(_get("grace_seconds"))))
