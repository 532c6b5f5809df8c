"""What a waiting run takes from a later request for the same key and time. ``runs_by_key`` writes it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from airflow_delay_provider.ledger.keys.series import Rule
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import Transaction
from airflow_delay_provider.ledger.store.model import Delay, DelayRequest
from airflow_delay_provider.ledger.store.options import Options
from airflow_delay_provider.ledger.store.schema import history

# These tell of the row's own arming. Every other option is the latest request's.
_OF_THE_ARMING = ("burst", "asked_by", "asked_at", "delay_amount", "delay_unit")


def takes_updates(row: Delay, request: DelayRequest, rule: Rule) -> bool:
    """Tell whether the row still waits for the very time that the request states, and may change."""
    is_its_run = row.is_waiting and row.stated_at == request.stated_at
    return is_its_run and not row.lease_until and rule.if_waiting != "keep"


def changes(
    tx: Transaction, repeats: Sequence[tuple[Delay, DelayRequest]], data: Mapping[int, str]
) -> dict[int, dict[str, Any]]:
    """Return, by id, the new columns of the rows to which their request brings something new.

    :param data: The rows' present data, by id.
    """
    differing = [(row, request) for row, request in repeats if not _is_alike(row, data[row.id], request)]
    moved = _moved_ids(tx, [row.id for row, request in differing if _has_other_timing(row, request)])
    found = {}
    for row, request in differing:
        options = request.options.but(**{name: getattr(row.options, name) for name in _OF_THE_ARMING})
        if row.id in moved:
            options = options.but(time_window=row.options.time_window)
        deadline = row.scheduled_at if row.id in moved or _is_fixed(row, request) else request.scheduled_at
        wanted = request._replace(options=options, scheduled_at=deadline)
        if not _is_alike(row, data[row.id], wanted):
            found[row.id] = _columns(row, wanted)
    return found


def _is_fixed(row: Delay, request: DelayRequest) -> bool:
    """Tell whether the row keeps its deadline, although another window or jitter would give it another."""
    # Once the stated time has passed, both count from now, and each repeat would put the run off again.
    has_passed = bool(row.stated_at and row.stated_at <= request.created_at)
    return has_passed or row.options.burst is not None


def _is_alike(row: Delay, data: str, request: DelayRequest) -> bool:
    return (
        data == request.continuation_data
        and row.scheduled_at == request.scheduled_at
        and row.throttle == request.throttle
        and are_equal(row.options, request.options)
    )


def are_equal(first: Options, second: Options) -> bool:
    # Several times as fast as pydantic's own comparison, and a nightly list makes one for each run.
    return vars(first) == vars(second)


def _has_other_timing(row: Delay, request: DelayRequest) -> bool:
    return (row.scheduled_at, row.options.time_window) != (request.scheduled_at, request.options.time_window)


def _moved_ids(tx: Transaction, ids: Collection[int]) -> set[int]:
    """Return the ids of the rows that have been moved or resumed since their time was stated."""
    if not ids:
        return set()
    query = sa.select(history.c.delay_id, history.c.action).where(
        among(history.c.delay_id, ids), history.c.action.in_(["replaced", "moved", "resumed"])
    )
    last_actions = dict(tx.read(query.order_by(history.c.id)))
    return {delay_id for delay_id, action in last_actions.items() if action != "replaced"}


def _columns(row: Delay, wanted: DelayRequest) -> dict[str, Any]:
    expires_after = wanted.options.expires_after
    keeps_its_place = (row.throttle, row.scheduled_at) == (wanted.throttle, wanted.scheduled_at)
    return {
        "continuation_data": wanted.continuation_data,
        "options": wanted.options,
        "scheduled_at": wanted.scheduled_at,
        "throttle": wanted.throttle,
        "review_at": expires_after and wanted.scheduled_at + expires_after,
        "set_aside_by": row.set_aside_by if keeps_its_place else 0,
    }
