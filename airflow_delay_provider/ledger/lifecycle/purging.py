"""Deleting closed delays with their history, and the notices, holds and receipts that are as old.

``airflow delays purge`` calls this. A purge changes nothing that happens later: no time fires again, no
cancel is undone and no duplicate gets past ``if_waiting="keep"``. For that it leaves digests behind, in
``identities`` and ``key_claims``, which hold neither a key nor data. The one exception is the erasure of a
tenant, which ends the holds on its keys.
"""

from collections.abc import Callable, Collection
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.conditions.holds import HAS_ROWS, OWES_A_RESTART
from airflow_delay_provider.ledger.conditions.notices import longest_lookback, uses_of
from airflow_delay_provider.ledger.conditions.signals import HAS_UNUSED_SIGNALS
from airflow_delay_provider.ledger.keys import identities, key_claims
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import (
    IS_PAUSE,
    IS_WAITING,
    LONG_AGO,
    Condition,
    Filter,
    is_set,
    starts_with,
)
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.ledger.store.bulk import among
from airflow_delay_provider.ledger.store.database import (
    BULK_SIZE,
    Ledger,
    Transaction,
    batched,
    transactional,
)
from airflow_delay_provider.ledger.store.item_lists import signals_list
from airflow_delay_provider.ledger.store.receipts import part_for
from airflow_delay_provider.ledger.store.schema import (
    delays,
    history,
    holds,
    items,
    links,
    notices,
    receipts,
    throttles,
)

_execute = transactional(Transaction.execute)


class Purged(NamedTuple):
    """How many rows a purge deleted.

    :param spared: The notices that match, and stay because a run could still meet them.
    :param spared_until: When the longest ``lookback`` has passed for the last of those. A purge takes them
        once the runs that were triggered before this moment have ended.
    """

    delays: int
    notices: int
    holds: int
    spared: int
    spared_until: datetime | None = None


def purge(
    ledger: Ledger,
    where: Filter,
    now: datetime,
    before: datetime | None = None,
    *,
    oldest_live_run: datetime | None = None,
    dry_run: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Purged:
    """Delete what matches and ended ``before`` a moment. Without one, all that matches and has ended.

    A purge of one client with no moment is the erasure of that tenant.

    :param oldest_live_run: When the oldest run that has not ended was triggered.
    """
    cutoff = before or now
    closed = sa.and_(*where.conditions(), _is_over(cutoff), ~_numbers_other_items(ledger))
    if before and oldest_live_run:
        # A wait that ended with too few signals stays while its run may be live, because a later wait of that
        # run takes the signals over.
        closed &= ~(HAS_UNUSED_SIGNALS & (delays.c.created_at >= oldest_live_run))
    # `tenant` is set only if this purge is the erasure of one.
    tenant = where.client_id if where.named == {"client_id"} and before is None else None
    tenant_cancel = None if tenant is None else _last_cancel_of_tenant(ledger, tenant)

    is_tenants_by_key = sa.false() if tenant is None else _has_key_of_erased_delays(notices, closed)
    is_tenants_hold_by_key = sa.false() if tenant is None else _has_key_of_erased_delays(holds, closed)
    matching = (_addressed_to(notices, where) | is_tenants_by_key) & (notices.c.created_at < cutoff)
    # A delay meets the notices that were sent since its run was triggered, less its `lookback`. So a notice
    # is needed while a live run, or a future one, could still reach back to it.
    lookback, live_since = longest_lookback(ledger), min(oldest_live_run or now, now)
    is_needed = notices.c.created_at >= live_since - lookback
    if tenant_cancel:
        # A cancel of the whole tenant makes the older notices needless. Any delay that could meet one of them
        # also meets that cancel, which wins.
        is_needed &= notices.c.created_at >= tenant_cancel

    old_notices = _ids(ledger, notices, matching & ~is_needed)
    is_spent_hold = (holds.c.ends_at <= cutoff) & ~OWES_A_RESTART
    if tenant_cancel and not queries.count(ledger, where, IS_WAITING):
        # The tenant has no delay left to hold, and no clock to restart. A hold on `cart/ana` would keep that
        # name in the ledger until its end, so it goes now. A hold on the whole tenant names nobody.
        is_spent_hold |= holds.c.key.is_not(None) | holds.c.key_prefix.is_not(None)
    is_matching_hold = _addressed_to(holds, where) | is_tenants_hold_by_key
    old_holds = _ids(ledger, holds, is_matching_hold & is_spent_hold & ~HAS_ROWS)
    ((spared, last_spared),) = ledger.read(
        sa.select(sa.func.count(), sa.func.max(notices.c.created_at)).where(matching, is_needed)
    )
    planned = Purged(0, len(old_notices), len(old_holds), spared, last_spared and last_spared + lookback)
    if dry_run:
        return planned._replace(delays=queries.count(ledger, Filter(), closed))

    if tenant is not None:
        _strip_what_stays(ledger, tenant, _ids(ledger, notices, is_tenants_by_key))
    _end_holds(ledger, old_holds, now)
    _delete(ledger, links, _ids(ledger, links, _is_dead_link(closed, now, is_by_age=bool(before))))
    chosen, deleted = queries.Selection.where(ledger, closed), 0
    for ids in chosen.id_batches():
        deleted += _delete_delays(ledger, ids, cutoff, oldest_live_run)
        if progress:
            progress(deleted, len(chosen))
    for ids in batched(old_notices, BULK_SIZE):
        _delete_notices(ledger, ids)
    _delete(ledger, holds, old_holds, ~HAS_ROWS)
    _delete_unused_throttles(ledger)
    _delete_ended_claims(ledger, live_since, tenant, tenant_cancel)
    if before:
        _delete_old_receipts(ledger, now)
    return planned._replace(delays=deleted)


def _is_over(cutoff: datetime) -> Condition:
    """Match the delays that closed by then, and that neither their task nor the keeper still needs."""
    return (delays.c.closed_at <= cutoff) & delays.c.unseen_since.is_(None) & delays.c.review_at.is_(None)


def _numbers_other_items(ledger: Ledger) -> Condition:
    """Match the fired items of mapped delays in runs where the work of another item has yet to start.

    These must stay. The start check of ``send[2]`` finds its delay as the third of the items that have fired,
    and would find the wrong one if the first were deleted.
    """
    is_fired_item = IS_PAUSE & (delays.c.map_index >= 0) & delays.c.executed_at.is_not(None)
    query = sa.select(delays.c.workflow_id).distinct().where(is_set(delays.c.review_at), is_fired_item)
    return is_fired_item & among(delays.c.workflow_id, [run for (run,) in ledger.read(query)])


def _addressed_to(table: sa.Table, where: Filter) -> Condition:
    """Match the notices or holds that themselves name the filter's DAG, client and key.

    A filter on any other field, such as a status, is about delays alone, and matches none of them.
    """
    if where.named - {"dag_id", "client_id", "key", "key_prefix"}:
        return sa.false()
    key = sa.func.coalesce(table.c.key_prefix, table.c.key)
    named = [(table.c.dag_id, where.dag_id), (table.c.client_id, where.client_id), (key, where.key)]
    tests: list[Condition] = [column == value for column, value in named if value is not None]
    if where.key_prefix:
        tests.append(starts_with(key, where.key_prefix))
    return sa.and_(sa.true(), *tests)


def _is_dead_link(closed: Condition, now: datetime, is_by_age: bool) -> Condition:
    """Match the links that have expired and, in an erasure, those to the waits that it deletes."""
    if is_by_age:
        return links.c.ends_at <= now
    same_wait = (delays.c[name] == links.c[name] for name in ("key", "dag_id", "run_id"))
    return (links.c.ends_at <= now) | sa.exists().where(*same_wait, closed)


def _has_key_of_erased_delays(table: sa.Table, closed: Condition) -> Condition:
    """Match the notices or holds that name no client, but whose key only the ``closed`` delays have.

    A cancel of the key ``cart/ana`` need not name client 7. It still belongs to that tenant if every delay
    with this key is one that the erasure deletes.
    """
    with_key = sa.exists().where(delays.c.key == table.c.key)
    is_theirs = with_key.where(closed) & ~with_key.where(sa.case((closed, 0), else_=1) == 1)
    return table.c.client_id.is_(None) & is_theirs


def _last_cancel_of_tenant(ledger: Ledger, tenant: int) -> datetime | None:
    """Return when the last cancel was sent that reaches every delay of the tenant."""
    limits = notices.c.key_prefix, notices.c.dag_id, notices.c.scope, notices.c.workflow_id
    query = sa.select(sa.func.max(notices.c.created_at)).where(
        notices.c.action == "cancel",
        notices.c.key == "",
        notices.c.client_id == tenant,
        *(column.is_(None) for column in limits),
    )
    sent_at: datetime | None = ledger.read(query)[0][0]
    return sent_at


def _strip_what_stays(ledger: Ledger, tenant: int, implied_ids: Collection[int]) -> None:
    """Erase the reasons, which are free text, from a tenant's notices and holds. Some of those must stay.

    :param implied_ids: The notices that belong to the tenant by their keys alone.
    """
    # These get the tenant's id, because with its delays gone the next purge could not tell whose they are.
    for ids in batched(implied_ids, BULK_SIZE):
        _execute(ledger, notices.update().where(among(notices.c.id, ids)).values(client_id=tenant))
    for table in (notices, holds):
        _execute(ledger, table.update().where(table.c.client_id == tenant).values(reason=None))


def _end_holds(ledger: Ledger, ids: Collection[int], now: datetime) -> None:
    """End those of the holds that are in force, so that no row is set aside for one as it is deleted."""
    for batch in batched(ids, BULK_SIZE):
        in_force = holds.update().where(among(holds.c.id, batch), holds.c.ends_at > now)
        _execute(ledger, in_force.values(ends_at=now, released_by="purge"))


def _ids(ledger: Ledger, table: sa.Table, condition: Condition) -> list[int]:
    return [each for (each,) in ledger.read(sa.select(table.c.id).where(condition))]


def _delete(ledger: Ledger, table: sa.Table, ids: Collection[int], *conditions: Condition) -> None:
    for batch in batched(ids, BULK_SIZE):
        _execute(ledger, table.delete().where(among(table.c.id, batch), *conditions))


@transactional
def _delete_delays(
    tx: Transaction, ids: Collection[int], cutoff: datetime, oldest_live_run: datetime | None
) -> int:
    # A row may have been resumed or armed again since it was chosen.
    closed = [row for row in tx.lock(ids) if row.closed_at and row.closed_at <= cutoff]
    rows = [row for row in closed if not (row.unseen_since or row.review_at)]
    identities.detach(tx, rows)
    key_claims.keep(tx, rows, oldest_live_run)
    # Every pause's list of signals goes. A pause that was armed again without `on_signal` may still have one.
    lists = [signals_list(row) for row in rows if row.is_pause] + [row.digest for row in rows if row.digest]
    ids = [row.id for row in rows]
    tx.execute(items.delete().where(among(items.c.list_name, lists)))
    tx.execute(history.delete().where(among(history.c.delay_id, ids)))
    tx.execute(delays.delete().where(among(delays.c.id, ids)))
    return len(ids)


@transactional
def _delete_notices(tx: Transaction, ids: Collection[int]) -> None:
    tx.execute(notices.delete().where(among(notices.c.id, ids)))
    tx.execute(receipts.delete().where(among(receipts.c.name, [uses_of(each) for each in ids])))


def _delete_unused_throttles(ledger: Ledger) -> None:
    """A throttle's name can identify a tenant, so it goes once no row has it. Its turns stay as receipts."""
    is_unused = ~sa.exists().where(delays.c.throttle == throttles.c.name)
    _delete(ledger, throttles, _ids(ledger, throttles, is_unused), is_unused)


def _delete_ended_claims(
    ledger: Ledger, live_since: datetime, tenant: int | None, tenant_cancel: datetime | None
) -> None:
    """Delete the claims of the runs that have ended, and of those that the tenant's cancel has stopped."""
    claims = schema.key_claims
    has_ended = claims.c.created_at < live_since
    if tenant_cancel:
        has_ended |= (claims.c.client_id == tenant) & (claims.c.created_at < tenant_cancel)
    _delete(ledger, claims, _ids(ledger, claims, has_ended))


def _delete_old_receipts(ledger: Ledger, now: datetime) -> None:
    """Delete the receipts that have expired.

    Those of one name go together, once the last has expired, so that no request is left half remembered. A
    busy throttle's log always has a fresh turn, so its turns go one by one.
    """
    name, kept_until = receipts.c.name, receipts.c.kept_until
    has_expired_whole = sa.func.max(kept_until) < now
    # The parts of a throttle's log are moments in microseconds, far above the number of any step.
    is_of_a_throttle = sa.func.min(receipts.c.part) > part_for(LONG_AGO)
    query = sa.select(name).where(kept_until.is_not(None)).group_by(name).order_by(name).limit(BULK_SIZE)
    query = query.having(has_expired_whole | is_of_a_throttle, sa.func.min(kept_until) < now)
    last = ""
    while names := [each for (each,) in ledger.read(query.where(name > last))]:
        _execute(ledger, receipts.delete().where(among(name, names), kept_until < now))
        last = names[-1]
