"""Placing, listing and releasing holds, for the hook, the REST API and the command line.

This checks the caller's rights and recognises repeats. A dry run takes the same checks, and ``hold_effects``
counts for it. ``ledger.conditions.holds`` makes the holds work.
"""

import json
from datetime import datetime
from itertools import count
from typing import Any, NamedTuple, cast

from airflow_delay_provider import commands
from airflow_delay_provider.commands import Given
from airflow_delay_provider.errors import (
    DelayConflict,
    Forbidden,
    HoldNotFound,
    InvalidArgument,
    InvalidExecutionTime,
)
from airflow_delay_provider.ledger.conditions import holds, stopped_clocks
from airflow_delay_provider.ledger.conditions.coverage import Coverage
from airflow_delay_provider.ledger.conditions.holds import Hold
from airflow_delay_provider.ledger.reading.filters import EVERYTHING, Scope
from airflow_delay_provider.ledger.store import receipts
from airflow_delay_provider.ledger.store.database import Ledger, Source, Transaction
from airflow_delay_provider.ledger.store.model import iso
from airflow_delay_provider.service import callers, hold_effects, previews
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.service.hold_effects import HoldEffect, ReleaseEffect
from airflow_delay_provider.service.previews import Preview


class HoldOutcome(NamedTuple):
    hold: Hold
    repeat: bool


def _receipt(hold: Hold) -> dict[str, Any]:
    return {"id": hold.id, "created_at": hold.created_at.isoformat(), "ends_at": hold.ends_at.isoformat()}


def _answer(ledger: Ledger, receipt: dict[str, Any], repeat: bool) -> HoldOutcome:
    """Return the hold that a receipt names. If it has been purged, the receipt gives its id and times."""
    if found := holds.every(ledger, hold_id=receipt["id"]):
        return HoldOutcome(found[0], repeat)
    purged = Hold(
        id=receipt["id"],
        client_id=None,
        dag_id=None,
        key_prefix=None,
        scope=None,
        actor="",
        reason=None,
        created_at=datetime.fromisoformat(receipt["created_at"]),
        ends_at=datetime.fromisoformat(receipt["ends_at"]),
    )
    return HoldOutcome(purged, repeat)


def _coverage(given: Given, caller: Caller) -> Coverage:
    fields: dict[str, Any] = {name: given.get(name) for name in commands.fields_of(commands.WhoseAndKeys)}
    if set(fields.values()) == {None}:
        raise InvalidArgument("a hold needs a client_id, a dag_id, a key or a key_prefix.")
    if caller.scope.dags == frozenset():
        raise Forbidden("you may steer no delays, so you may hold none.")
    return Coverage(**fields, scope=caller.scope.dump())


def _new_hold(source: Source, coverage: Coverage, given: Given, caller: Caller, now: datetime) -> Hold:
    """Return the hold that a request asks for, which has no id yet."""
    if (end := cast(datetime, commands.deadline(given, now))) <= now:
        raise InvalidExecutionTime(f"the hold's end, {iso(end)}, has passed. Choose a later one.")
    new = Hold(
        id=0,
        actor=caller.actor,
        reason=given.get("reason"),
        created_at=now,
        ends_at=end,
        stop_clock="stop_clock" in given,
        **coverage._asdict(),
    )
    _shown(source, given, new)
    return new


def _summary(hold: Hold) -> str:
    """Sum up what a preview is of. The coverage includes the sender's rights, which can have grown since."""
    return receipts.digest(json.dumps([hold.id, hold.coverage, hold.stop_clock]))


def _shown(source: Source, given: Given, hold: Hold) -> Preview | None:
    """Return the preview that a request is held to, if it gives one. Raise if that is of another hold."""
    if "preview" not in given:
        return None
    preview = previews.load(source, given["preview"])
    if preview.outcome != _summary(hold):
        raise DelayConflict(
            "the preview was of another hold, or your rights have changed. Make a new one with a dry run."
        )
    return preview


def preview_hold(ledger: Ledger, given: Given, caller: Caller) -> tuple[Hold, HoldEffect, str]:
    """Return the hold that ``hold`` would place, what it would do, and the id of this preview."""
    new = _new_hold(ledger, _coverage(given, caller), given, caller, ledger.now())
    return new, hold_effects.of_placing(ledger, new), previews.save(ledger, Preview(_summary(new)))


def hold(ledger: Ledger, given: Given, caller: Caller) -> HoldOutcome:
    """Keep the matching delays within the caller's scope from firing, from the moment that this returns."""
    now, coverage = ledger.now(), _coverage(given, caller)

    def place(tx: Transaction) -> dict[str, Any]:
        return _receipt(holds.insert(tx, _new_hold(tx, coverage, given, caller, now)))

    ticket = callers.ticket(ledger, "hold", given, caller)
    for part in count():
        answer = _answer(ledger, *receipts.once(ledger, ticket, part, place))
        # A task's retry is answered with the hold of its earlier try. If that has run out, or the earlier try
        # released it as it failed, the retry needs a new hold, which it places as the request's next part. A
        # hold that somebody else has released stays released.
        has_lapsed = answer.hold.ends_at <= now and answer.hold.released_by in (None, caller.actor)
        if "request_id" in given or not has_lapsed or cast(datetime, commands.deadline(given, now)) <= now:
            break
    if answer.hold.ends_at > now:
        holds.catch_due(ledger, answer.hold)
    return answer


def _may_apply(hold: Hold, scope: Scope) -> bool:
    """Tell whether the hold can cover any delay in ``scope``. For teams and DAGs, ``None`` means all."""
    theirs = Scope.load(hold.scope)
    if None not in (scope.team, theirs.team) and scope.team != theirs.team:
        return False
    dags = {hold.dag_id} if hold.dag_id else theirs.dags
    if scope.dags is None:
        return True
    return bool(scope.dags if dags is None else scope.dags & dags)


def _chosen(source: Source, which: Given, scope: Scope, active_at: datetime | None) -> list[Hold]:
    values = {name: which[name] for name in commands.fields_of(commands.WhichHolds) if name in which}
    return [hold for hold in holds.placed_with(source, values, active_at) if _may_apply(hold, scope)]


def visible(ledger: Ledger, scope: Scope, which: Given | None = None, *, ended: bool = False) -> list[Hold]:
    """Return, oldest first, the holds that can apply to delays in ``scope``.

    :param which: The command ``WhichHolds``.
    """
    return _chosen(ledger, which or {}, scope, active_at=None if ended else ledger.now())


def find(source: Source, hold_id: int, sees: Scope) -> Hold:
    found = next((hold for hold in holds.every(source, hold_id=hold_id) if _may_apply(hold, sees)), None)
    if found is None:
        raise HoldNotFound(f"there is no hold {hold_id}. Look its id up in the list of holds.")
    return found


def _require_right(hold: Hold, caller: Caller) -> None:
    if not caller.scope.includes(Scope.load(hold.scope)):
        raise Forbidden(f"hold {hold.id} covers delays that you may not steer.")


def _restart_clocks(ledger: Ledger, released: Hold) -> None:
    if released.stop_clock:
        stopped_clocks.restart(ledger, released)


def check_release(hold_id: object, given: Given) -> None:
    """Raise unless the command ``Release`` names its holds in exactly one way."""
    if hold_id is None and "key" not in given:
        raise InvalidArgument("give a hold's id, or the key with which it was placed.")
    if hold_id is not None and given.keys() & commands.fields_of(commands.WhichHolds):
        raise InvalidArgument("give either a hold's id or a key, but not both.")


def _already_ended(hold_id: int) -> DelayConflict:
    return DelayConflict(f"hold {hold_id} has already ended, so nothing was changed.")


def _to_release(
    source: Source, hold_id: int, given: Given, caller: Caller, sees: Scope, now: datetime
) -> Hold:
    """Return the hold that a release is for, or raise why it may not be released."""
    found = find(source, hold_id, sees)
    _require_right(found, caller)
    if found.released_by is not None or found.ends_at <= now:
        raise _already_ended(hold_id)
    # Delays that are armed or come due after the preview are no conflict. Some do in every second of an
    # outage, so its hold could never be released.
    shown = _shown(source, given, found)
    if shown and hold_effects.is_left_alone_with_a_delay(source, found, shown.hold_ids, now):
        raise DelayConflict(
            "another hold has ended since the preview, so this release would let more delays go. "
            "Make a new one with a dry run."
        )
    return found


def preview_release(
    ledger: Ledger, hold_id: object, given: Given, caller: Caller, sees: Scope
) -> tuple[ReleaseEffect, str]:
    """Return what ``release`` would do, and the id of this preview."""
    now = ledger.now()
    found = _to_release(ledger, commands.read_id(hold_id, "hold"), given, caller, sees, now)
    others = hold_effects.holds_beside(ledger, found, now)
    preview = Preview(_summary(found), hold_ids=(each.id for each in others))
    return hold_effects.of_releasing(ledger, found, others, sees), previews.save(ledger, preview)


def release(
    ledger: Ledger, hold_id: object, given: Given, caller: Caller, sees: Scope = EVERYTHING
) -> HoldOutcome:
    """End a hold. The caller must be able to steer all that it covers."""
    number, now = commands.read_id(hold_id, "hold"), ledger.now()

    def end(tx: Transaction) -> dict[str, Any]:
        found = _to_release(tx, number, given, caller, sees, now)
        if not holds.release(tx, number, now, caller.actor):
            raise _already_ended(number)
        return _receipt(found._replace(ends_at=now))

    ticket = callers.ticket(ledger, "release", given | {"hold_id": number}, caller)
    answer = _answer(ledger, *receipts.once(ledger, ticket, 0, end))
    _restart_clocks(ledger, answer.hold)
    return answer


def release_by_key(ledger: Ledger, given: Given, caller: Caller) -> list[HoldOutcome]:
    """End the holds that were placed with a key, of which there may be none. ``given`` is a ``Release``."""
    now = ledger.now()

    def end(tx: Transaction) -> dict[str, Any]:
        ended = []
        for found in _chosen(tx, given, caller.scope, active_at=now):
            _require_right(found, caller)
            if holds.release(tx, found.id, now, caller.actor):
                ended.append(_receipt(found._replace(ends_at=now)))
        return {"holds": ended}

    # A task's retry is no repeat here. If its first try held the key, released it and then failed, the retry
    # places a new hold, and has to release that one too.
    ticket = callers.ticket(ledger, "release", given, caller) if "request_id" in given else None
    receipt, repeat = receipts.once(ledger, ticket, 0, end)
    answers = [_answer(ledger, each, repeat) for each in receipt["holds"]]
    for answer in answers:
        _restart_clocks(ledger, answer.hold)
    return answers
