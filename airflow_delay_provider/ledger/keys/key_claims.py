"""Which runs of a DAG armed a key first, for an operator's ``if_waiting="keep"``.

A run claims a key with a delay that waits or has fired, and the claim lasts until the run ends. That can be
long after the delay has closed, so ``purging`` leaves a record of the claim in place of such a delay.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.reading.filters import unindexed
from airflow_delay_provider.ledger.store import bulk, receipts
from airflow_delay_provider.ledger.store.database import SELECT_DELAYS, Source, Transaction
from airflow_delay_provider.ledger.store.model import Attempt, Delay, DelayRequest, Status
from airflow_delay_provider.ledger.store.schema import delays, key_claims

# A run that armed a key before this many others did is taken to have ended.
_RECENT = 40


class KeyClaim(NamedTuple):
    """One delay's claim on its key.

    :param task_digest: Names the task instance that armed the delay.
    :param has_waiting_run: Whether it is a delayed run that waits. That claim outlasts the run that armed it.
    """

    created_at: datetime
    run_id: str
    task_digest: str
    has_waiting_run: bool = False


def _key_digest(dag_id: str, delay: DelayRequest | Delay) -> str:
    return receipts.digest("key", dag_id, delay.client_id, delay.key)


def _claim_of(row: Delay) -> KeyClaim:
    task_digest = receipts.digest(row.workflow_id, row.delay_node_id)
    return KeyClaim(row.created_at, row.run_id, task_digest, row.is_waiting and not row.is_pause)


def _of_stored_delays(source: Source, dag_id: str, request: DelayRequest) -> list[KeyClaim]:
    query = SELECT_DELAYS.with_hint(delays, "FORCE INDEX (ix_workflow_delays_by_key)", "mysql").where(
        delays.c.key == request.key,
        delays.c.client_id == request.client_id,
        unindexed(delays.c.dag_id) == dag_id,
        delays.c.status.in_([Status.WAITING.value, Status.EXECUTED.value]),
    )
    # With "+ 0", no planner reads the whole table for its order.
    rows = map(Delay._make, source.read(query.order_by((delays.c.id + 0).desc()).limit(_RECENT)))
    return [_claim_of(row) for row in rows if not row.stated_at]


def _of_purged_delays(source: Source, dag_id: str, request: DelayRequest) -> list[KeyClaim]:
    query = sa.select(key_claims.c.created_at, key_claims.c.run_id, key_claims.c.task_digest)
    query = query.where(key_claims.c.key_digest == _key_digest(dag_id, request))
    return [KeyClaim(*row) for row in source.read(query.order_by(key_claims.c.id.desc()).limit(_RECENT))]


def earlier(source: Source, attempt: Attempt, request: DelayRequest) -> list[KeyClaim]:
    """Return, oldest first, the claims on the key that the DAG's runs made before this run made one."""
    # In this order, a delay that is purged between the two reads is found twice, and not never.
    claims = _of_stored_delays(source, attempt.dag_id, request)
    claims += _of_purged_delays(source, attempt.dag_id, request)
    # A cleared task arms anew, so its old delay gives it no precedence.
    own_task = receipts.digest(attempt.workflow_id, attempt.node_id)
    claims = sorted(claim for claim in claims if claim.task_digest != own_task)
    own = next((claim for claim in claims if claim.run_id == attempt.run_id), None)
    return [claim for claim in claims if own is None or claim.created_at < own.created_at]


def keep(tx: Transaction, rows: Sequence[Delay], oldest_live_run: datetime | None) -> None:
    """Record the claims of delays that are about to be purged, unless their runs must have ended."""
    if oldest_live_run is None:
        return
    of_operators = [row for row in rows if row.key and row.owner and not row.stated_at]
    claims = [
        {
            "key_digest": _key_digest(row.dag_id, row),
            "task_digest": _claim_of(row).task_digest,
            "client_id": row.client_id,
            "run_id": row.run_id,
            "created_at": row.created_at,
        }
        for row in of_operators
        if row.status == Status.EXECUTED and row.created_at >= oldest_live_run
    ]
    bulk.insert(tx.connection, key_claims, claims)
