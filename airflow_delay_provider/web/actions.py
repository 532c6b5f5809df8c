"""The routes that schedule and steer delays."""

from datetime import datetime, timedelta
from typing import Annotated, cast

from fastapi import APIRouter, Header, Request, Response

from airflow_delay_provider.errors import Forbidden
from airflow_delay_provider.ledger import steering
from airflow_delay_provider.ledger.filters import Filter
from airflow_delay_provider.runtime import database
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.service import actions, scheduling
from airflow_delay_provider.service.actions import Caller, Order, Outcome
from airflow_delay_provider.values import encode_data, parse_dag_id
from airflow_delay_provider.web import inputs, progress
from airflow_delay_provider.web.outputs import Changed, Scheduled, rows
from airflow_delay_provider.web.problems import problems
from airflow_delay_provider.web.rights import START, Rights, RightsDep

router = APIRouter(responses=problems(409, 413))
_NOTHING_MORE = inputs.Action.model_validate({})
_RequestId = Annotated[inputs.RequestId | None, Header(description="The same as `request_id`.")]


def _move(body: inputs.Reschedule, idempotency_key: str | None) -> Order:
    to = body.deadline(body.until, body.extend)
    return Order("reschedule", body.reason, to, body.request_id or idempotency_key)


def _report(order: Order, outcome: Outcome, body: inputs.Action | inputs.Signal, rights: Rights) -> Changed:
    """Write the audit log's line, and return the answer."""
    first, count = next(outcome.changed.batches(), []), len(outcome.changed)
    deadlines = {}
    if not (isinstance(body, inputs.Action) and body.dry_run):
        if count or outcome.remembered:
            facts = body.facts() | {"count": count, "changed_ids": [delay.id for delay in first[:20]]}
            rights.audit(order.action, facts, first[0] if len(first) == 1 else None)
    elif to := order.to:
        deadlines = {d.id: steering.extended(d, to) if isinstance(to, timedelta) else to for d in first}
    answer = {
        "count": count,
        "delays": rows(first, rights),
        "remembered": outcome.remembered,
        "missed": outcome.missed,
        "missed_ids": outcome.missed_ids,
        "forbidden_ids": [each for each, cause in outcome.missed_ids.items() if cause == "forbidden"],
        "new_deadlines": deadlines,
    }
    return Changed.model_validate(answer)


def _one(order: Order, delay_id: int, body: inputs.Action, rights: Rights) -> Changed:
    if right := rights.missing_to_steer(rights.get(delay_id)):
        raise Forbidden(f"steering delay {delay_id} needs the right to {right}.")
    # That check stands for the caller's scope, which takes a question for every DAG.
    where, caller = Filter(ids=(delay_id,)), Caller(rights.name)
    outcome = actions.steer(open_ledger(), order, where, caller, dry_run=body.dry_run)
    actions.insist(outcome, delay_id)
    return _report(order, outcome, body, rights)


def _many(
    order: Order,
    body: inputs.ActionOnMany | inputs.Signal,
    rights: Rights,
    tell: progress.Progress | None = None,
) -> Changed:
    every, dry_run = (body.all, body.dry_run) if isinstance(body, inputs.Action) else (False, False)
    where = body.filter(rights.sees)
    outcome = actions.steer(
        open_ledger(), order, where, rights.caller, every=every, dry_run=dry_run, progress=tell
    )
    answer = _report(order, outcome, body, rights)
    if answer.forbidden_ids and not answer.count:
        right = rights.missing_to_steer(rights.get(answer.forbidden_ids[0]))
        raise Forbidden(f"steering these delays needs the right to {right}.")
    if not every and where.ids is None:
        actions.insist(outcome)
    return answer


def _answer(order: Order, body: inputs.ActionOnMany, rights: Rights, request: Request) -> Changed | Response:
    if progress.MEDIA_TYPE in request.headers.get("Accept", ""):
        return progress.stream(lambda tell: _many(order, body, rights, tell))
    return _many(order, body, rights)


@router.post("/delays/{delay_id}/resume", responses=problems(404))
def resume_delay(delay_id: int, rights: RightsDep, body: inputs.Action = _NOTHING_MORE) -> Changed:
    """End the wait now. A delayed run that ended as `error` is tried again."""
    return _one(Order("resume", body.reason), delay_id, body, rights)


@router.post("/delays/{delay_id}/reschedule", responses=problems(404))
def reschedule_delay(
    delay_id: int, rights: RightsDep, body: inputs.Reschedule, idempotency_key: _RequestId = None
) -> Changed:
    """Move the deadline."""
    return _one(_move(body, idempotency_key), delay_id, body, rights)


@router.post("/delays/{delay_id}/cancel", responses=problems(404))
def cancel_delay(delay_id: int, rights: RightsDep, body: inputs.Action = _NOTHING_MORE) -> Changed:
    """Call the delay off, so that what follows it never runs."""
    return _one(Order("cancel", body.reason), delay_id, body, rights)


@router.post("/delays/resume", response_model=Changed)
def resume_delays(rights: RightsDep, body: inputs.ActionOnMany, request: Request) -> Changed | Response:
    """Resume the matches that the caller may steer."""
    return _answer(Order("resume", body.reason), body, rights, request)


@router.post("/delays/reschedule", response_model=Changed)
def reschedule_delays(
    rights: RightsDep, body: inputs.RescheduleMany, request: Request, idempotency_key: _RequestId = None
) -> Changed | Response:
    """Move the deadlines of the matches that the caller may steer."""
    return _answer(_move(body, idempotency_key), body, rights, request)


@router.post("/delays/cancel", response_model=Changed)
def cancel_delays(rights: RightsDep, body: inputs.ActionOnMany, request: Request) -> Changed | Response:
    """Cancel the matches that the caller may steer. By key, also those that earlier runs arm later."""
    return _answer(Order("cancel", body.reason), body, rights, request)


@router.post("/delays/signal")
def signal_delays(rights: RightsDep, body: inputs.Signal) -> Changed:
    """End the delays with this key and an `on_signal`, also those that earlier runs arm later."""
    if rights.caller.scope.dags == frozenset():
        raise Forbidden("a signal needs the right to edit the task instances of a DAG.")
    return _many(Order("signal", body.reason, signal_data=encode_data(body.data)), body, rights)


@router.post("/delays")
def schedule_run(rights: RightsDep, body: inputs.Schedule) -> Scheduled:
    """Start a run of a DAG later. The target, the client and the key identify it."""
    if not rights.may(START, target := parse_dag_id(body.target_dag_id)):
        raise Forbidden(f"scheduling needs the right to create runs of {target}.")
    at = cast(datetime, body.deadline(body.at))
    run = scheduling.DelayedRun(dag_id=target, key=body.key, at=at, data=body.data, client_id=body.client_id)
    team = database.teams_that_tasks_know().get(target)
    outcome, delay = scheduling.schedule_one(
        open_ledger(), run, body.zone(), rights.name, body.if_waiting, team
    )
    rights.audit("schedule", body.facts() | {"id": delay.id, "outcome": outcome.value}, delay)
    return Scheduled.model_validate(rows([delay], rights)[0] | {"outcome": outcome.value})
