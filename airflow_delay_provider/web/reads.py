"""The routes that show delays, their counts and their health. Each sees only what the caller may see."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import JSONResponse, StreamingResponse

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.interfaces.masking import masked
from airflow_delay_provider.airflow_internals.metadata import dag_runs
from airflow_delay_provider.errors import InvalidExecutionTime
from airflow_delay_provider.service import export, filtering, health, throttle_queues, views
from airflow_delay_provider.timing.amounts import MAX_SPAN
from airflow_delay_provider.timing.moments import parse_moment
from airflow_delay_provider.web import chart, inputs
from airflow_delay_provider.web.guards import OutageDep
from airflow_delay_provider.web.outputs import (
    Bucket,
    Chart,
    Counts,
    DelayDetail,
    Health,
    Page,
    Queue,
    Queues,
    rows,
)
from airflow_delay_provider.web.problems import problems
from airflow_delay_provider.web.rights import READ_DATA, START, RightsDep

MOST_THROTTLES = 20
_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}
router = APIRouter()
# Apart, because it answers without the ledger.
health_router = APIRouter()


@router.get("/delays")
def list_delays(search: Annotated[inputs.PageSearch, Query()], rights: RightsDep) -> Page:
    """A page of delays, without their data. `/counts` has the totals."""
    ledger, where, limit = open_ledger(), search.filter(rights.sees), search.limit
    found = filtering.page(ledger, where, search.order_by, limit + 1, search.offset)
    page = {
        "delays": rows(found[:limit], rights),
        "has_more": len(found) > limit,
        "now": ledger.now(),
        "may_schedule": rights.may(START),
        "user": rights.name,
    }
    return Page.model_validate(page)


@router.get("/counts")
def count_delays(search: Annotated[inputs.Search, Query()], rights: RightsDep) -> Counts:
    """How many delays there are of each status."""
    return Counts(**filtering.counts(open_ledger(), search.filter(rights.sees)))


@router.get("/chart")
def chart_delays(search: Annotated[inputs.ChartSearch, Query()], rights: RightsDep) -> Chart:
    """How many waiting delays fire in each part of the coming hour, day, week or month."""
    now, zone = open_ledger().now(), search.read()["timezone"]
    start = now if search.start is None else parse_moment(search.start, zone)
    if abs(start - now) > MAX_SPAN:
        raise InvalidExecutionTime("start is over 100 years away. Give a nearer time.")
    edges = chart.edges(search.span, start, zone)
    numbers = filtering.chart(open_ledger(), search.read(), rights.sees, edges)
    buckets = zip(pairwise(edges), numbers, strict=True)
    return Chart(buckets=[Bucket(due_from=since, due_before=end, waiting=n) for (since, end), n in buckets])


@router.get("/throttles")
def list_throttles(search: Annotated[inputs.Search, Query()], rights: RightsDep) -> Queues:
    """The throttles in which matching delays wait for their turn."""
    found = throttle_queues.of(open_ledger(), search.filter(rights.sees), MOST_THROTTLES)
    return Queues(throttles=[Queue(**each._asdict()) for each in found])


def _csv_file(name: str, lines: Iterator[str]) -> StreamingResponse:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return StreamingResponse(lines, media_type="text/csv", headers=headers)


@router.get("/export", response_class=StreamingResponse, responses=_CSV)
def export_delays(search: Annotated[inputs.Search, Query()], rights: RightsDep) -> StreamingResponse:
    """Every match as CSV, earliest deadline first."""
    return _csv_file("delays.csv", export.as_csv(open_ledger(), search.filter(rights.sees)))


@router.get("/export/history", response_class=StreamingResponse, responses=_CSV)
def export_history(search: Annotated[inputs.Search, Query()], rights: RightsDep) -> StreamingResponse:
    """Every line of the history of every match, as CSV."""
    return _csv_file("delays-history.csv", export.history_as_csv(open_ledger(), search.filter(rights.sees)))


@router.get("/delays/{delay_id}", response_model=DelayDetail, responses=problems(404))
def get_delay(delay_id: int, rights: RightsDep) -> JSONResponse:
    """One delay, with its history and data."""
    delay = rights.get(delay_id)
    events = views.history(open_ledger(), delay)
    runs = dag_runs.existing([(each.target_dag_id, each.target_run_id) for each in events])
    history = [
        views.of_event(each) | {"target_run_exists": (each.target_dag_id, each.target_run_id) in runs}
        for each in events
    ]
    detail = DelayDetail.model_validate(rows([delay], rights, with_work=True)[0] | {"history": history})
    data = views.data(open_ledger(), delay) if rights.may(READ_DATA, delay.dag_id) else {}
    # Not through pydantic, which refuses the deep nesting that release 0.1.0 could store.
    return JSONResponse(detail.model_dump(mode="json") | data)


@health_router.get("/health")
def check_health(outage: OutageDep, rights: RightsDep) -> Health:
    """What `airflow delays check` says. A fault is a 200 too, so read `status`."""
    found = health.findings(rights.sees, outage)
    worst = max((finding.status for finding in found.values()), key=["ok", "warning", "fault"].index)
    checks = [{"check": name, **masked(finding._asdict())} for name, finding in found.items()]
    return Health.model_validate({"status": worst, "checks": checks})
