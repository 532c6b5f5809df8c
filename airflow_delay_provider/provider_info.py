"""What Airflow's provider manager reads."""

from typing import Any

from airflow_delay_provider import __version__


def _option(kind: str, default: str, description: str) -> dict[str, Any]:
    return {
        "description": description,
        "version_added": "0.1.0",
        "type": kind,
        "example": None,
        "default": default,
    }


OPTIONS = {
    "conn_id": _option(
        "string", "", "The ledger's Connection (MySQL, Postgres or SQLite). Empty: delays.db in AIRFLOW_HOME."
    ),
    "client_id": _option("integer", "0", "The tenant of a delay that names none."),
    "grace_seconds": _option(
        "float", "30", "How long past its deadline a delay waits for its trigger before a worker steps in."
    ),
    "api_conn_id": _option(
        "string",
        "delay_airflow_api",
        "The Connection (host is the base URL; login, password) with which the monitor backfills.",
    ),
}


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-delay-provider",
        "name": "Delay",
        "description": "Pause a DAG run: never early, never lost, never fired twice.",
        "versions": [__version__],
        "config": {"delay": {"description": "Settings of the delay provider.", "options": OPTIONS}},
        "cli": ["airflow_delay_provider.cli.definition.get_cli_commands"],
    }
