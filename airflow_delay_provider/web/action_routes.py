"""The routes that schedule and steer delays. Each checks the rights, calls the service, and audits."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from fastapi import APIRouter, Request, Response

from airflow_delay_provider import commands
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.commands import Given
from airflow_delay_provider.errors import DelayNotFound, Forbidden, LedgerError
from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.keys.series import Outcome
from airflow_delay_provider.ledger.store import receipts
from airflow_delay_provider.ledger.store.database import BATCH_SIZE
from airflow_delay_provider.ledger.store.model import Delay
from airflow_delay_provider.service import actions, scheduling
from airflow_delay_provider.service.action_reports import CutShort, Report, raise_if_missed
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.web import effects, inputs, progress
from airflow_delay_provider.web.inputs import Body, RequestId
from airflow_delay_provider.web.outputs import (
    ActionAnswer,
    PurgedAnswer,
    ScheduleAnswer,
    SchedulePreview,
    rows,
)
from airflow_delay_provider.web.problems import problems
from airflow_delay_provider.web.rights import START, Rights, RightsDep

router = APIRouter(responses=problems(409, 413))
_NOTHING_MORE, _NO_DATA = inputs.OnOne(), inputs.SignalOne()


def _audit(action: str, report: Report, body: Body, rights: Rights, *, is_cut_short: bool = False) -> None:
    """Write the audit log's line, also if the ledger has failed by now."""
    changed = report.changed
    if not report.has_worked or not (changed or report.remembered):
        return
    only_delay = None
    with suppress(LedgerError, DelayNotFound):
        only_delay = changed[0] if len(changed) == 1 else None
    done = {"count": len(changed), "changed_ids": changed.ids[:20].tolist()}
    flags = {"cut_short": is_cut_short, "repeat": report.repeat}
    rights.audit(action, body.facts(), done | {name: True for name in flags if flags[name]}, only_delay)


def _new_deadlines(report: Report, listed: Sequence[Delay]) -> dict[int, datetime]:
    if not (report.preview and report.to):
        return {}
    now = open_ledger().now()
    return {each.id: at for each in listed if (at := steering.new_deadline(each, report.to, now))}


def _answer(action: str, report: Report, body: Body, rights: Rights) -> ActionAnswer:
    _audit(action, report, body, rights)
    listed = next(report.changed.batches(), [])
    if report.repeat:
        # Another user may have sent the request that this one repeats.
        listed = [delay for delay in listed if rights.sees.covers(delay)]
    answer = {
        "count": len(report.changed),
        "delays": rows(listed, rights),
        "remembered": report.remembered,
        "can_be_remembered": report.can_be_remembered,
        "repeat": report.repeat,
        "missed": report.missed,
        "missed_ids": report.missed_ids,
        "forbidden_ids": report.missed_as("forbidden"),
        "new_deadlines": _new_deadlines(report, listed),
        "effects": effects.of(action, [report.signalled.get(delay.id, delay) for delay in listed]),
        "preview": report.preview,
    }
    return ActionAnswer.model_validate(answer)


def _one(action: str, delay_id: int, body: Body, request_id: str | None, rights: Rights) -> ActionAnswer:
    given = commands.by_id(body.read(request_id), delay_id)
    if right := rights.missing_to_steer(rights.get(delay_id)):
        raise Forbidden(f"steering delay {delay_id} needs the right to {right}.")
    # That check stands for the caller's scope, which takes a question for every DAG.
    report = actions.steer(open_ledger(), action, given, Caller(rights.name))
    raise_if_missed(report, delay_id)
    return _answer(action, report, body, rights)


def _check_rights(action: str, given: Given, rights: Rights) -> None:
    """Refuse an action before it begins, since its first step uses up its request id.

    The same request then works once the right is granted. A repeat is not judged again: it gets its answer.
    """
    ledger, caller = open_ledger(), rights.caller
    if caller.scope.includes(rights.sees):
        return
    if "request_id" in given and receipts.find(ledger, caller.name_of(action, given["request_id"]), 0):
        return
    if forbidden := actions.only_forbidden(ledger, action, given, caller, rights.sees):
        raise Forbidden(f"steering these delays needs the right to {rights.missing_to_steer(forbidden)}.")


def _many(
    action: str, body: Body, request_id: str | None, rights: Rights, request: Request
) -> ActionAnswer | Response:
    given = body.read(request_id)
    is_by_key = not given.keys() & {"all", "ids"}

    def work(tell: actions.Progress | None = None) -> ActionAnswer:
        _check_rights(action, given, rights)
        try:
            report = actions.steer(open_ledger(), action, given, rights.caller, rights.sees, tell)
        except CutShort as error:
            _audit(action, error.report, body, rights, is_cut_short=True)
            raise
        answer = _answer(action, report, body, rights)
        if is_by_key:
            raise_if_missed(report)
        return answer

    return progress.stream(work) if progress.MEDIA_TYPE in request.headers.get("Accept", "") else work()


@router.post("/delays/{delay_id}/resume", responses=problems(404))
def resume_delay(
    delay_id: int, rights: RightsDep, body: inputs.OnOne = _NOTHING_MORE, key: RequestId = None
) -> ActionAnswer:
    """End the wait now. A delayed run that ended as `error` is tried again."""
    return _one("resume", delay_id, body, key, rights)


@router.post("/delays/{delay_id}/reschedule", responses=problems(404))
def reschedule_delay(
    delay_id: int, rights: RightsDep, body: inputs.RescheduleOne, key: RequestId = None
) -> ActionAnswer:
    """Move the deadline."""
    return _one("reschedule", delay_id, body, key, rights)


@router.post("/delays/{delay_id}/cancel", responses=problems(404))
def cancel_delay(
    delay_id: int, rights: RightsDep, body: inputs.OnOne = _NOTHING_MORE, key: RequestId = None
) -> ActionAnswer:
    """Call the delay off, so that what follows it never runs."""
    return _one("cancel", delay_id, body, key, rights)


@router.post("/delays/{delay_id}/signal", responses=problems(404))
def signal_delay(
    delay_id: int, rights: RightsDep, body: inputs.SignalOne = _NO_DATA, key: RequestId = None
) -> ActionAnswer:
    """Answer this delay, and no other that waits on its key."""
    return _one("signal", delay_id, body, key, rights)


@router.post("/delays/resume", response_model=ActionAnswer)
def resume_delays(
    rights: RightsDep, body: inputs.Action, request: Request, key: RequestId = None
) -> ActionAnswer | Response:
    """Resume the matches that the caller may steer."""
    return _many("resume", body, key, rights, request)


@router.post("/delays/reschedule", response_model=ActionAnswer)
def reschedule_delays(
    rights: RightsDep, body: inputs.Reschedule, request: Request, key: RequestId = None
) -> ActionAnswer | Response:
    """Move the deadlines of the matches that the caller may steer."""
    return _many("reschedule", body, key, rights, request)


@router.post("/delays/cancel", response_model=ActionAnswer)
def cancel_delays(
    rights: RightsDep, body: inputs.Action, request: Request, key: RequestId = None
) -> ActionAnswer | Response:
    """Cancel the matches that the caller may steer, also those that earlier runs arm later."""
    return _many("cancel", body, key, rights, request)


@router.post("/delays/signal", response_model=ActionAnswer)
def signal_delays(
    rights: RightsDep, body: inputs.Signal, request: Request, key: RequestId = None
) -> ActionAnswer | Response:
    """Answer the delays with this key and an `on_signal`, also those that earlier runs arm later."""
    if rights.caller.scope.dags == frozenset():
        raise Forbidden("a signal needs the right to edit the task instances of a DAG.")
    return _many("signal", body, key, rights, request)


def _schedule_preview(booking: scheduling.Booking, preview_id: str, rights: Rights) -> SchedulePreview:
    delay = booking.delay
    changed, untouched = (
        [row for row in found if rights.sees.covers(row)][:BATCH_SIZE]
        for found in (booking.changed, booking.untouched)
    )
    answer = {
        "preview": preview_id,
        "outcome": booking.outcome,
        # The id of a new run has been rolled back with it.
        "id": delay.id if delay and booking.outcome is not Outcome.ARMED else None,
        "status": delay and delay.status,
        "scheduled_at": delay and delay.scheduled_at,
        "is_due": bool(delay and delay.is_waiting and delay.scheduled_at <= open_ledger().now()),
        "changed": rows(changed, rights),
        "untouched": rows(untouched, rights),
    }
    return SchedulePreview.model_validate(answer)


@router.post("/delays")
def schedule_run(
    rights: RightsDep, body: inputs.Schedule, key: RequestId = None
) -> ScheduleAnswer | PurgedAnswer | SchedulePreview:
    """Start a run of a DAG later. The target, the client and the key identify it."""
    given = body.read(key)
    if not rights.may(START, target := given["target_dag_id"]):
        raise Forbidden(f"scheduling needs the right to create runs of {target}.")
    ledger, caller, team = open_ledger(), Caller(rights.name), airflow_db.teams_that_tasks_know().get(target)
    if "dry_run" in given:
        return _schedule_preview(*scheduling.preview_one(ledger, given, caller, team), rights)

    outcome, delay_id, delay, repeat = scheduling.schedule_one(ledger, given, caller, team)
    if not repeat:
        rights.audit("schedule", body.facts(), {"id": delay_id, "outcome": outcome.value}, delay)
    answer = {"id": delay_id, "outcome": outcome.value, "repeat": repeat}
    if delay is None:
        return PurgedAnswer.model_validate(answer)
    return ScheduleAnswer.model_validate(rows([delay], rights)[0] | answer)
