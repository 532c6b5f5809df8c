"""Whether all that delays rely on is well: what ``check``, ``GET /health`` and the page show.

Each function here is one check, and ``findings`` runs them. A check that fails is a finding too.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Literal, NamedTuple

import sqlalchemy as sa
from airflow.sdk.configuration import conf

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.errors import DelayError, describe_error
from airflow_delay_provider.ledger.conditions import blocked_targets
from airflow_delay_provider.ledger.conditions.blocked_targets import Cause
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import EVERYTHING, IS_PAUSE, Filter, Scope
from airflow_delay_provider.ledger.store import keeper_faults, locks
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Ledger, check_tables
from airflow_delay_provider.ledger.store.model import Status, iso
from airflow_delay_provider.ledger.store.schema import REVISION, delays
from airflow_delay_provider.service import filtering, views


class Finding(NamedTuple):
    """The result of one check. Unless all is well, ``detail`` ends with the fix."""

    status: Literal["ok", "warning", "fault"]
    detail: str


def _ledger() -> Finding:
    ledger = open_ledger()
    with ledger.connect() as connection:
        check_tables(connection)
    locks.try_writing(ledger)
    return Finding("ok", f"Reachable and writable ({ledger.kind}), at revision {REVISION}.")


def _keeper(ledger: Ledger, now: datetime) -> Finding:
    lease = locks.look(ledger, locks.KEEPER)
    if lease and lease.ends_at and lease.ends_at > now:
        return _active_keeper(ledger, lease.holder)
    since = (
        f"None has been active since {iso(lease.ends_at)}" if lease and lease.ends_at else "None has ever run"
    )
    return Finding(
        "fault",
        f"{since}, so delayed runs are late and waiting runs slow the scheduler. "
        "Start an API server that has this provider and this ledger, and read its log.",
    )


def _active_keeper(ledger: Ledger, holder: str | None) -> Finding:
    active = f"Active in the API server {holder}."
    faults = [f"It cannot {job} ({cause})." for job, cause in keeper_faults.current(ledger).items()]
    if not faults:
        return Finding("ok", active)
    fix = "Read that server's log. If this began with an upgrade of Airflow, upgrade the provider."
    return Finding("fault", " ".join([active, *faults, fix]))


def _hints() -> Finding:
    # Imported here, so that if it cannot load, the other checks still run.
    from airflow_delay_provider.airflow_internals.hints import scheduler

    if not settings.scheduler_hints():
        return Finding("ok", "Off, by [delay] scheduler_hints.")
    if unexpected := scheduler.what_is_unexpected():
        return Finding(
            "warning",
            f"Off, because Airflow's tables are not as expected ({unexpected}). Waiting runs count toward "
            "max_active_runs and slow the scheduler. Upgrade the provider.",
        )
    return Finding("ok", "On.")


def _triggerer() -> Finding:
    alive, triggers, shelved = airflow_db.triggerer_load()
    if not alive:
        return Finding("fault", "None is alive, so only the keeper ends delays. Start `airflow triggerer`.")
    slots = alive * conf.getint("triggerer", "capacity")
    load = f"{alive} alive, with {triggers:,} triggers for {slots:,} slots, and {shelved:,} delays shelved."
    if triggers >= slots:
        return Finding(
            "warning",
            f"{load} The keeper ends the delays that get none, but other deferred tasks wait for one. "
            "Raise [triggerer] capacity, or start another triggerer.",
        )
    return Finding("ok", load)


def _monitor() -> Finding:
    dag_id = settings.MONITOR_DAG_ID
    dag = airflow_db.dags([dag_id]).get(dag_id)
    if dag is None or dag.is_stale:
        fix = "Add a DAG file that calls airflow_delay_provider.monitor_dag(), or mend its import error."
        return Finding("fault", f"The DAG {dag_id} is missing. {fix}")
    if dag.is_paused:
        return Finding("fault", f"The DAG {dag_id} is paused. Run `airflow dags unpause {dag_id}`.")
    return Finding("ok", f"The DAG {dag_id} is installed and unpaused.")


def _overdue(ledger: Ledger, scope: Scope) -> Finding:
    late, blocked = filtering.resolve(ledger, {"status": "overdue"}, scope), blocked_targets.current(ledger)
    # The overdue runs of a blocked target are left to the check "stalled", which gives their cause.
    if unexplained := queries.count(ledger, late, IS_PAUSE | sa.not_(among(delays.c.target_dag_id, blocked))):
        return Finding(
            "fault",
            f"{unexplained:,} overdue with no reason. See `airflow delays list --status overdue`, "
            "and check that the API server and the triggerer run.",
        )
    return Finding("ok", "Nothing is overdue without a reason.")


def _stalled(ledger: Ledger, scope: Scope) -> Finding:
    stalled = filtering.resolve(ledger, {"status": "stalled"}, scope)
    if number := queries.count(ledger, stalled):
        oldest = views.of_delays(ledger, queries.search(ledger, stalled, limit=100))
        distinct_causes = dict.fromkeys(str(view["waiting_because"]) for view in oldest if view["stalled"])
        causes = " ".join(list(distinct_causes)[:3])
        fix = "See `airflow delays list --status stalled`."
        return Finding("fault", f"{number:,} stalled: their work is due, and has not started. {causes} {fix}")
    return Finding("ok", "Nothing is stalled.")


def _delayed_runs(ledger: Ledger, now: datetime, scope: Scope) -> Finding:
    due = Filter(status=Status.WAITING, due_before=now, scope=scope)
    broken = [
        target
        for target, each in blocked_targets.current(ledger).items()
        if each.cause in (Cause.BROKEN, Cause.OUTAGE)
    ]
    if broken and (failing := queries.count(ledger, due, among(delays.c.target_dag_id, broken))):
        fix = "Find them with `airflow delays list --status overdue`; `airflow delays show ID` says why."
        return Finding("fault", f"{failing:,} failing to start. {fix}")
    if failed := queries.count(ledger, replace(due, status=Status.ERROR, due_before=None), ~IS_PAUSE):
        # Not a fault, which would last until somebody cancels or purges the rows.
        fix = "Find them with `airflow delays list --status error`; `airflow delays resume ID` tries again."
        return Finding("warning", f"{failed:,} given up on. {fix}")
    return Finding("ok", "None is failing.")


def _tasks(ledger: Ledger, scope: Scope) -> Finding:
    failed = Filter(status=Status.ERROR, scope=scope)
    if not (total := queries.count(ledger, failed, IS_PAUSE)):
        return Finding("ok", "No delay was lost with its task or its run.")
    had_fired = queries.count(ledger, failed, IS_PAUSE, delays.c.executed_at.is_not(None))
    sentences = []
    if had_fired:
        sentences.append(f"{had_fired:,} fired, but nothing followed, because their tasks failed.")
    if never_fired := total - had_fired:
        sentences.append(f"{never_fired:,} never fired, because their tasks or runs were deleted, or failed.")
    fix = "Find them with `airflow delays list --status error`, and clear or trigger them again."
    return Finding("warning", " ".join([*sentences, fix]))


def _run_check(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except DelayError as error:
        return Finding("fault", str(error))
    except sa.exc.SQLAlchemyError as error:
        cause = f"Airflow's own database cannot be read ({type(error).__name__})."
        return Finding("fault", f"{cause} Run `airflow db check` and `airflow db migrate`.")
    except Exception as error:
        fix = "If this began with an upgrade of Airflow, upgrade the provider."
        return Finding("fault", f"This check cannot run ({describe_error(error)}). {fix}")


def findings(scope: Scope = EVERYTHING, outage: DelayError | None = None) -> dict[str, Finding]:
    """Run every check. Counts cover the delays in ``scope``. With an ``outage``, the ledger is not asked."""
    found = {"ledger": Finding("fault", str(outage)) if outage else _run_check(_ledger)}
    checks: dict[str, Callable[[], Finding]] = {"triggerer": _triggerer, "monitor": _monitor, "hints": _hints}
    if found["ledger"].status == "ok":
        ledger = open_ledger()
        checks |= {
            "keeper": lambda: _keeper(ledger, ledger.now()),
            "overdue": lambda: _overdue(ledger, scope),
            "stalled": lambda: _stalled(ledger, scope),
            "delayed runs": lambda: _delayed_runs(ledger, ledger.now(), scope),
            "tasks": lambda: _tasks(ledger, scope),
        }
    found |= {name: _run_check(check) for name, check in checks.items()}
    return {name: _as_plain_text(finding) for name, finding in found.items()}


def _as_plain_text(finding: Finding) -> Finding:
    """Messages from all over the provider mark names and commands with backticks. Here they get quotes."""
    return finding._replace(detail=finding.detail.replace("`", '"'))
