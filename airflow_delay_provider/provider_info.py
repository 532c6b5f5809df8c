"""What Airflow's provider manager reads."""

from typing import Any

from airflow_delay_provider import __version__


def _option(kind: str, default: str, description: str, added: str = "0.1.0") -> dict[str, Any]:
    return {
        "description": description,
        "version_added": added,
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
    "scheduler_hints": _option(
        "boolean",
        "True",
        "Keep runs that only wait for delays out of the scheduler's way and of the default max_active_runs, "
        "and their triggers out of the triggerers.",
        "0.2.0",
    ),
    "auto_migrate": _option(
        "boolean", "True", "Let the API server create and upgrade the ledger's tables.", "0.2.0"
    ),
    "max_queued_runs": _option(
        "integer", "100", "A DAG's delayed runs are held back while it has this many runs queued.", "0.2.0"
    ),
    "link_base_url": _option(
        "string", "", "What the links of signals begin with. Empty: [api] base_url.", "0.4.0"
    ),
    "unchecked_queues": _option(
        "string",
        "",
        "Queues whose workers have no way to the ledger, separated by commas. Their tasks run without the "
        "start check, so a delay's work counts as started when the delay fires.",
        "0.4.0",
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
