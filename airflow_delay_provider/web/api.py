"""The routes under ``/delays/api/v1``. None is a coroutine, so no database call runs on the event loop."""

from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import JSONResponse

from airflow_delay_provider.hooks.delay import DelayHook
from airflow_delay_provider.ledger import queries, summary
from airflow_delay_provider.ledger.model import Delay, utcnow
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.runtime.masking import masked
from airflow_delay_provider.service.lateness import overdue_before
from airflow_delay_provider.web import chart, inputs
from airflow_delay_provider.web.outputs import (
    Bucket,
    Changed,
    Chart,
    Counts,
    DelayDetail,
    DelayRow,
    Page,
    Problem,
)
from airflow_delay_provider.web.rights import Rights, RightsDep

_MEANINGS = {
    401: "Not logged in.",
    403: "A right is missing, or the request could be forged.",
    404: "No such delay among those that the caller may see.",
    409: "The delay has ended, or is being started. By key, the other matches have changed.",
    413: "The body is too large.",
    422: "An argument is invalid.",
    503: "The ledger cannot be used.",
}


def _problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": _MEANINGS[status]} for status in statuses}


router = APIRouter(responses=_problems(401, 403, 422, 503))
_BY_ID = _problems(404, 409, 413)
_NO_REASON = inputs.Action.model_validate({})


def _visible(delay_id: int, rights: Rights) -> Delay:
    delay = DelayHook().get(delay_id)
    if not rights.may_see(delay):
        raise queries.not_found(delay_id)
    return delay


def _hook_for(delay_id: int, rights: Rights) -> DelayHook:
    if right := rights.missing_to_steer(_visible(delay_id, rights)):
        raise HTTPException(403, f"steering delay {delay_id} needs the right to {right}.")
    return DelayHook(actor=rights.user.get_name())


def _changed(delays: list[Delay], rights: Rights, forbidden: list[int] | None = None) -> Changed:
    return Changed(delays=[DelayRow.of(delay, rights) for delay in delays], forbidden_ids=forbidden or [])


def _by_key(action: Callable[..., list[Delay]], body: inputs.ActionByKey, rights: Rights) -> Changed:
    forbidden: dict[int, str] = {}

    def may_steer(delay: Delay) -> bool:
        if not rights.may_see(delay):
            return False
        if right := rights.missing_to_steer(delay):
            forbidden[delay.id] = right
        return not right

    changed = action(DelayHook(actor=rights.user.get_name(), may_steer=may_steer), **body.model_dump())
    if forbidden and not changed:
        raise HTTPException(403, f"steering by this key needs the right to {min(forbidden.values())}.")
    return _changed(changed, rights, list(forbidden))


@router.get("/delays")
def list_delays(search: Annotated[inputs.PageSearch, Query()], rights: RightsDep) -> Page:
    """A page of delays, without their data. `/counts` has the totals."""
    where = search.filter_with_status(rights.visible_dags)
    found = queries.search(
        open_ledger(), where, order_by=search.order_by, limit=search.limit + 1, offset=search.offset
    )
    rows = [DelayRow.of(delay, rights) for delay in found[: search.limit]]
    return Page(delays=rows, has_more=len(found) > search.limit, now=utcnow())


@router.get("/counts")
def count_delays(search: Annotated[inputs.Search, Query()], rights: RightsDep) -> Counts:
    """How many delays there are of each status."""
    found = summary.counts(open_ledger(), search.filter(rights.visible_dags), overdue_before())
    return Counts(**found._asdict())


@router.get("/chart")
def chart_delays(search: Annotated[inputs.ChartSearch, Query()], rights: RightsDep) -> Chart:
    """How many waiting delays fall due in each part of the coming hour, day, week or month."""
    edges = chart.edges(search.span, utcnow(), search.zone())
    numbers = summary.falling_due(open_ledger(), search.filter(rights.visible_dags), edges)
    buckets = zip(pairwise(edges), numbers, strict=True)
    return Chart(buckets=[Bucket(due_from=start, due_before=end, waiting=n) for (start, end), n in buckets])


@router.get("/delays/{delay_id}", response_model=DelayDetail, responses=_problems(404))
def get_delay(delay_id: int, rights: RightsDep) -> JSONResponse:
    """One delay, with its history and data."""
    delay, hook = _visible(delay_id, rights), DelayHook()
    detail = DelayDetail.of(delay, rights, history=[line._asdict() for line in hook.history(delay_id)])
    data = masked(hook.data(delay_id)) if rights.may_read_data(delay) else None
    # Not through pydantic, which refuses deep nesting that the ledger takes.
    return JSONResponse(detail.model_dump(mode="json") | {"data": data})


@router.post("/delays/{delay_id}/resume", responses=_BY_ID)
def resume_delay(delay_id: int, rights: RightsDep, body: inputs.Action = _NO_REASON) -> Changed:
    """End the wait now. A delayed run that ended as `error` is tried again."""
    return _changed(_hook_for(delay_id, rights).resume(delay_id, reason=body.reason), rights)


@router.post("/delays/{delay_id}/reschedule", responses=_BY_ID)
def reschedule_delay(delay_id: int, rights: RightsDep, body: inputs.Reschedule) -> Changed:
    """Move the deadline."""
    hook = _hook_for(delay_id, rights)
    rest = body.model_dump(exclude={"until", "timezone"})
    return _changed(hook.reschedule(delay_id, until=body.moment(body.until), **rest), rights)


@router.post("/delays/{delay_id}/cancel", responses=_BY_ID)
def cancel_delay(delay_id: int, rights: RightsDep, body: inputs.Action = _NO_REASON) -> Changed:
    """Call the delay off, so that what follows it never runs."""
    return _changed(_hook_for(delay_id, rights).cancel(delay_id, reason=body.reason), rights)


@router.post("/delays/resume", responses=_problems(409, 413))
def resume_by_key(rights: RightsDep, body: inputs.ActionByKey) -> Changed:
    """Resume the waiting delays with this key that the caller may steer."""
    return _by_key(DelayHook.resume, body, rights)


@router.post("/delays/cancel", responses=_problems(409, 413))
def cancel_by_key(rights: RightsDep, body: inputs.ActionByKey) -> Changed:
    """Cancel the waiting delays with this key that the caller may steer."""
    return _by_key(DelayHook.cancel, body, rights)
