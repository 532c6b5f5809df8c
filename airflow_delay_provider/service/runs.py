"""Scheduling delayed runs in bulk."""

import hashlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime, tzinfo
from typing import Any

from airflow_delay_provider import settings
from airflow_delay_provider.errors import InvalidArgument, InvalidInput
from airflow_delay_provider.ledger import arming
from airflow_delay_provider.ledger.database import BATCH_SIZE, Ledger
from airflow_delay_provider.ledger.model import Attempt, Request, utcnow
from airflow_delay_provider.runtime import supervisor
from airflow_delay_provider.timing.moments import check_horizon, parse_moment
from airflow_delay_provider.values import encode_data, parse_client_id, parse_dag_id, parse_key

log = logging.getLogger(__name__)

_MAX_NODE_ID = 267
# With one more row of 1 MiB, and escaped, this stays under MariaDB's default packet of 16 MiB.
_BATCH_CHARACTERS = 1_000_000
_LOG_EVERY = 20 * BATCH_SIZE


@dataclass(frozen=True, kw_only=True)
class DelayedRun:
    """A run to start later.

    :param dag_id: The DAG to run.
    :param key: Names the run among those that the calling task schedules for that DAG.
    :param at: When to start it. Without an offset, in the calling DAG's zone. If it has passed, at once.
    :param data: The run's ``conf``, to which ``delayInfo`` is added.
    :param client_id: The tenant. Default: ``[delay] client_id``.
    """

    dag_id: str
    key: str
    at: datetime | date | str
    data: Any = None
    client_id: int | None = None


def _node_id(attempt: Attempt, target: str, key: str) -> str:
    node_id = f"{attempt.node_id}/{target}/{key}"
    if len(node_id) <= _MAX_NODE_ID:
        return node_id
    return f"{node_id[:200]}#{hashlib.sha256(node_id.encode()).hexdigest()}"


def _request(attempt: Attempt, run: DelayedRun, zone: tzinfo, client_id: int) -> Request:
    now = utcnow()
    target, key, at = parse_dag_id(run.dag_id), parse_key(run.key), parse_moment(run.at, zone)
    if key is None:
        raise InvalidArgument("key is empty. Give each run a key, which keeps a retry from doubling it.")
    check_horizon(at, now)
    return Request(
        delay_node_id=_node_id(attempt, target, key),
        created_at=now,
        scheduled_at=at,
        delay_amount=max(0, round((at - now).total_seconds(), 3)),
        delay_unit="seconds",
        continuation_data=encode_data(run.data),
        client_id=client_id if run.client_id is None else parse_client_id(run.client_id),
        key=key,
        target_dag_id=target,
    )


def schedule_runs(ledger: Ledger, attempt: Attempt, runs: Iterable[DelayedRun], zone: tzinfo) -> int:
    client_id = parse_client_id(settings.client_id())
    targets: set[str | None] = set()
    batch: list[Request] = []
    read = written = characters = 0
    for read, run in enumerate(runs, 1):
        try:
            request = _request(attempt, run, zone, client_id)
        except InvalidInput as error:
            raise type(error)(
                f"run number {read:,}: {error.detail} {written:,} are already written."
            ) from None
        if request.target_dag_id not in targets:
            supervisor.require_dispatch(str(request.target_dag_id))
            targets.add(request.target_dag_id)
        batch.append(request)
        characters += len(request.continuation_data)
        if len(batch) == BATCH_SIZE or characters > _BATCH_CHARACTERS:
            written += arming.arm_many(ledger, attempt, batch)
            batch, characters = [], 0
        if read % _LOG_EVERY == 0:
            log.info("Read %d runs so far, and scheduled %d.", read, written)
    if batch:
        written += arming.arm_many(ledger, attempt, batch)
    log.info("Scheduled %d runs of %d. The rest were repeats, or were scheduled before.", written, read)
    return written
