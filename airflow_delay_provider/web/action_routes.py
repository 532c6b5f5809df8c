"""The routes that schedule and steer delays."""

from contextlib import suppress

from fastapi import APIRouter, Request, Response

from airflow_delay_provider import commands
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.metadata import airflow_db
from airflow_delay_provider.commands import Given
from airflow_delay_provider.errors import DelayNotFound, Forbidden, LedgerError
from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.store import receipts
from airflow_delay_provider.service import actions, scheduling
from airflow_delay_provider.service.actions import Report
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.web import inputs, progress
from airflow_delay_provider.web.inputs import Body, RequestId
from airflow_delay_provider.web.outputs import ActionAnswer, PurgedAnswer, ScheduleAnswer, rows
from airflow_delay_provider.web.problems import problems
from airflow_delay_provider.web.rights import START, Rights, RightsDep

router = APIRouter(responses=problems(409, 413))
_NOTHING_MORE, _NO_DATA = inputs.OnOne(), inputs.SignalOne()


def _audit(action: str, report: Report, body: Body, rights: Rights, **more: bool) -> None:
    """Write the audit log's line, also if the ledger has failed by now."""
    changed, only = report.changed, None
    if report.has_worked and (changed or report.remembered):
        with suppress(LedgerError, DelayNotFound):
            only = changed[0] if len(changed) == 1 else None
        more |= {"repeat": True} if report.repeat else {}
        facts = {"count": len(changed), "changed_ids": changed.ids[:20].tolist()}
        rights.audit(action, body.facts(), facts | more, only)


def _answer(action: str, report: Report, body: Body, given: Given, rights: Rights) -> ActionAnswer:
    _audit(action, report, body, rights)
    first, count = next(report.changed.batches(), []), len(report.changed)
    # Another user may have sent the request that this one repeats.
    first = [delay for delay in first if not report.repeat or rights.sees.covers(delay)]
    deadlines = {}
    if "dry_run" in given:
        now = open_ledger().now()
        deadlines = {
            d.id: at for d in first if report.to and (at := steering.new_deadline(d, report.to, now))
        }
    answer = {
        "count": count,
        "delays": rows(first, rights),
        "remembered": report.remembered,
        "repeat": report.repeat,
        "missed": report.missed,
        "missed_ids": report.missed_ids,
        "forbidden_ids": [each for each, cause in report.missed_ids.items() if cause == "forbidden"],
        "new_deadlines": deadlines,
    }
    return ActionAnswer.model_validate(answer)


def _one(action: str, delay_id: int, body: Body, request_id: str | None, rights: Rights) -> ActionAnswer:
    given = commands.by_id(body.read(request_id), delay_id)
    if right := rights.missing_to_steer(rights.get(delay_id)):
        raise Forbidden(f"steering delay {delay_id} needs the right to {right}.")
    # That check stands for the caller's scope, which takes a question for every DAG.
    report = actions.steer(open_ledger(), action, given, Caller(rights.name))
    actions.raise_if_missed(report, delay_id)
    return _answer(action, report, body, given, rights)


def _raise_if_all_forbidden(preview: Report, rights: Rights) -> None:
    forbidden = [each for each, cause in preview.missed_ids.items() if cause == "forbidden"]
    if forbidden and not preview.changed:
        right = rights.missing_to_steer(rights.get(forbidden[0]))
        raise Forbidden(f"steering these delays needs the right to {right}.")


def _check_rights(action: str, given: Given, rights: Rights) -> None:
    """Refuse an action before it begins, since its first step uses up its request id.

    The same request then works once the right is granted. A repeat is not judged again: it gets its answer.
    """
    ledger, caller = open_ledger(), rights.caller
    if caller.scope.includes(rights.sees):
        return
    if "request_id" in given and receipts.find(ledger, caller.name_of(action, given["request_id"]), 0):
        return
    preview = actions.steer(ledger, action, given | {"dry_run": True}, caller, rights.sees)
    _raise_if_all_forbidden(preview, rights)


def _many(
    action: str, body: Body, request_id: str | None, rights: Rights, request: Request
) -> ActionAnswer | Response:
    given = body.read(request_id)
    is_dry = "dry_run" in given

    def work(tell: progress.Progress | None = None) -> ActionAnswer:
        if not is_dry:
            _check_rights(action, given, rights)
        try:
            report = actions.steer(open_ledger(), action, given, rights.caller, rights.sees, tell)
        except actions.CutShort as error:
            _audit(action, error.report, body, rights, cut_short=True)
            raise
        if is_dry:
            _raise_if_all_forbidden(report, rights)
        answer = _answer(action, report, body, given, rights)
        if not given.keys() & {"all", "ids"}:
            actions.raise_if_missed(report)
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


@router.post("/delays")
def schedule_run(
    rights: RightsDep, body: inputs.Schedule, key: RequestId = None
) -> ScheduleAnswer | PurgedAnswer:
    """Start a run of a DAG later. The target, the client and the key identify it."""
    given = body.read(key)
    if not rights.may(START, target := given["target_dag_id"]):
        raise Forbidden(f"scheduling needs the right to create runs of {target}.")
    team = airflow_db.teams_that_tasks_know().get(target)
    outcome, delay_id, delay, repeat = scheduling.schedule_one(
        open_ledger(), given, Caller(rights.name), team
    )
    answer = {"id": delay_id, "outcome": outcome.value, "repeat": repeat}
    if not repeat:
        rights.audit("schedule", body.facts(), {"id": delay_id, "outcome": outcome.value}, delay)
    return (
        ScheduleAnswer.model_validate(rows([delay], rights)[0] | answer)
        if delay
        else PurgedAnswer.model_validate(answer)
    )
