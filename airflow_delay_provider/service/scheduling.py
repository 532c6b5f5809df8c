"""Scheduling delayed runs by key: in bulk from a task, or one at a time from anywhere."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Any

from airflow_delay_provider import settings
from airflow_delay_provider.errors import InvalidArgument, InvalidExecutionTime, InvalidInput
from airflow_delay_provider.ledger import notices, series
from airflow_delay_provider.ledger.arming import new_columns
from airflow_delay_provider.ledger.database import BULK_SIZE, Ledger, without_data
from airflow_delay_provider.ledger.model import Attempt, Delay, Request, iso, utcnow
from airflow_delay_provider.ledger.queries import Selection
from airflow_delay_provider.ledger.series import IfWaiting, Outcome, Result
from airflow_delay_provider.service import targets
from airflow_delay_provider.timing.moments import check_horizon, parse_moment
from airflow_delay_provider.timing.text import quote, tidy
from airflow_delay_provider.values import Moment, encode_data, parse_client_id, parse_dag_id, parse_key

log = logging.getLogger(__name__)

# With one more row of 1 MiB, and escaped, this stays under MariaDB's default packet of 16 MiB.
_BATCH_CHARACTERS = 1_000_000
_LOG_EVERY = 5 * BULK_SIZE


@dataclass(frozen=True, kw_only=True)
class DelayedRun:
    """A run to start later.

    :param dag_id: The DAG to run.
    :param key: Names the run among those that the calling task schedules for that DAG and client.
    :param at: When to start it. Without an offset, in the calling DAG's zone. If it has passed, at once.
    :param data: The run's ``conf``, to which ``delayInfo`` is added.
    :param client_id: The tenant. Default: ``[delay] client_id``.
    """

    dag_id: str
    key: str | int
    at: Moment
    data: Any = None
    client_id: int | str | None = None


def _read_if_waiting(value: object) -> IfWaiting:
    if tidy(value) not in tuple(IfWaiting):
        raise InvalidArgument(f"if_waiting is {quote(value)}. Use 'replace', 'keep' or 'add'.")
    return IfWaiting(tidy(value))


def _request(run: DelayedRun, now: datetime, zone: tzinfo, client_id: int) -> Request:
    target, key, at = parse_dag_id(run.dag_id), parse_key(run.key), parse_moment(run.at, zone)
    if key is None:
        raise InvalidArgument("key is empty. Give each run a key, which keeps a repeat from doubling it.")
    check_horizon(at, now)
    return Request(
        created_at=now,
        scheduled_at=at,
        delay_amount=max(0, round((at - now).total_seconds(), 3)),
        delay_unit="seconds",
        continuation_data=encode_data(run.data),
        client_id=client_id if run.client_id is None else parse_client_id(run.client_id),
        key=key,
        target_dag_id=target,
    )


def _batches(ledger: Ledger, runs: Iterable[DelayedRun], zone: tzinfo) -> Iterator[list[Request]]:
    client_id, checked = parse_client_id(settings.client_id()), set()
    batch: list[Request] = []
    characters, now = 0, ledger.now()
    for number, run in enumerate(runs, 1):
        try:
            request = _request(run, now, zone, client_id)
        except InvalidInput as error:
            done = number - 1 - len(batch)
            raise type(error)(
                f"run number {number:,}: {error.detail} The first {done:,} are scheduled."
            ) from None
        if request.target_dag_id not in checked:
            targets.require_startable(ledger, str(request.target_dag_id))
            checked.add(request.target_dag_id)
        batch.append(request)
        characters += len(request.continuation_data)
        if len(batch) == BULK_SIZE or characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters, now = [], 0, ledger.now()
        if number % _LOG_EVERY == 0:
            log.info("Read %d runs so far.", number)
    if batch:
        yield batch


def _write(
    ledger: Ledger, attempt: Attempt, batch: list[Request], if_waiting: IfWaiting, actor: str
) -> Iterator[Result]:
    # A key that repeats goes into a later round, so that its requests count in their order.
    rounds: dict[int, list[Request]] = {}
    seen: Counter[object] = Counter()
    for request in batch:
        seen[name := series.identity(request)] += 1
        rounds.setdefault(seen[name], []).append(request)
    for requests in rounds.values():
        results = series.schedule(ledger, attempt, requests, if_waiting, actor)
        new = [delay for outcome, delay in results if delay and outcome in (Outcome.ARMED, Outcome.REPLACED)]
        current = {delay.id: delay for delay in notices.collect(ledger, new, batch[0].created_at)}
        yield from (Result(outcome, delay and current.get(delay.id, delay)) for outcome, delay in results)


def schedule_runs(
    ledger: Ledger,
    attempt: Attempt,
    runs: Iterable[DelayedRun],
    zone: tzinfo,
    if_waiting: str = "replace",
    cancel_missing: bool = False,
) -> int:
    """Return how many runs were armed or replaced."""
    rule, counts, named = _read_if_waiting(if_waiting), Counter[Outcome](), Selection(ledger)
    for batch in _batches(ledger, runs, zone):
        results = list(_write(ledger, attempt, batch, rule, attempt.actor))
        counts.update(outcome for outcome, _ in results)
        if cancel_missing:
            named.add(delay.id for _, delay in results if delay)
    cancelled = series.cancel_missing(ledger, attempt, named, ledger.now()) if cancel_missing else 0
    log.info(
        "Armed %d runs, replaced %d, left %d as they were, and cancelled %d that were missing.",
        *(
            counts[Outcome.ARMED],
            counts[Outcome.REPLACED],
            counts[Outcome.SAME] + counts[Outcome.KEPT],
            cancelled,
        ),
    )
    if purged := counts[Outcome.PURGED]:
        log.warning(
            "Refused %d runs whose time lies before a purge, so that they may have fired already.", purged
        )
    return counts[Outcome.ARMED] + counts[Outcome.REPLACED]


def schedule_one(
    ledger: Ledger,
    run: DelayedRun,
    zone: tzinfo,
    actor: str,
    if_waiting: str = "replace",
    team: str | None = None,
) -> tuple[Outcome, Delay]:
    """Schedule a run that no task asks for. It counts as a delay of its target."""
    now = ledger.now()
    request = _request(run, now, zone, parse_client_id(settings.client_id()))
    target = str(request.target_dag_id)
    nobody = Attempt(target, "", "", -1, "", 0, 0, run_after=utcnow(), team=team)
    draft = Delay(id=0, **without_data(new_columns(nobody, request)))
    targets.require_startable(ledger, target, draft.output(request.continuation_data))
    ((outcome, delay),) = _write(ledger, nobody, [request], _read_if_waiting(if_waiting), actor)
    if outcome is Outcome.PURGED or delay is None:
        raise InvalidExecutionTime(
            f"{iso(request.scheduled_at)} lies before a purge, so it may have fired. Give a later time."
        )
    return outcome, delay
