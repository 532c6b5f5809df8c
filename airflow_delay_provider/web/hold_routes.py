"""The routes that list, preview, place and release holds. ``hold_commands`` does the work."""

from typing import Annotated

from fastapi import APIRouter, Query

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.commands import read_id
from airflow_delay_provider.errors import Forbidden
from airflow_delay_provider.ledger.conditions.coverage import Coverage
from airflow_delay_provider.ledger.conditions.holds import Hold
from airflow_delay_provider.ledger.reading.filters import Filter, Scope
from airflow_delay_provider.service import hold_commands, hold_effects, views
from airflow_delay_provider.service.hold_effects import Covered
from airflow_delay_provider.web import inputs
from airflow_delay_provider.web.inputs import RequestId
from airflow_delay_provider.web.outputs import (
    HoldAnswer,
    HoldCount,
    HoldPreview,
    HoldRow,
    Holds,
    ReleaseCounts,
    ReleasePreview,
    rows,
)
from airflow_delay_provider.web.problems import problems
from airflow_delay_provider.web.rights import START, STEER, Rights, RightsDep

# Each count is a query of its own.
MOST_COUNTED = 10
router = APIRouter()
_NOTHING_MORE = inputs.Release()


def _row(hold: Hold, rights: Rights, within: Filter | None) -> HoldRow:
    """The delays that it covers are counted ``within`` a filter, if there is one."""
    lasts = hold.released_by is None and hold.ends_at > open_ledger().now()
    may_release = lasts and rights.caller.scope.includes(Scope.load(hold.scope))
    covers = Covered(hold.coverage, within).count(open_ledger()) if lasts and within else None
    more = {"covers": covers, "actions": ["release"] if may_release else []}
    return HoldRow.model_validate(views.of_hold(hold) | more)


@router.get("/holds")
def list_holds(search: Annotated[inputs.HoldSearch, Query()], rights: RightsDep) -> Holds:
    """The holds that last and can apply to delays that the caller sees. With `ended`, past ones too.

    For the newest ten, `covers` counts the delays that also match the filter.
    """
    found = hold_commands.visible(open_ledger(), rights.sees, search.which_holds(), ended=search.ended)
    where, counted = search.filter(rights.sees), found[-MOST_COUNTED:]
    shown = [_row(hold, rights, where if hold in counted else None) for hold in found]
    return Holds(holds=shown, may_hold=rights.may(STEER))


@router.get("/holds/preview")
def preview_hold(search: Annotated[inputs.Reach, Query()], rights: RightsDep) -> HoldCount:
    """How many delays a hold would cover if the caller placed it now."""
    coverage = Coverage(**search.read(), scope=rights.caller.scope.dump())
    return HoldCount(covers=Covered(coverage, Filter()).count(open_ledger()))


@router.get("/holds/{hold_id}/preview", responses=problems(404))
def preview_release(hold_id: int, rights: RightsDep) -> ReleaseCounts:
    """What becomes of a hold's delays without it."""
    ledger = open_ledger()
    hold = hold_commands.find(ledger, read_id(max(hold_id, 0), "hold"), rights.sees)
    others = hold_effects.holds_beside(ledger, hold, ledger.now())
    return ReleaseCounts(**hold_effects.of_releasing(ledger, hold, others, rights.sees)._asdict())


def _answer(action: str, answer: hold_commands.HoldOutcome, body: inputs.Body, rights: Rights) -> HoldAnswer:
    if not answer.repeat:
        rights.audit(action, body.facts(), {"id": answer.hold.id})
    return HoldAnswer(**dict(_row(answer.hold, rights, Filter(scope=rights.sees))), repeat=answer.repeat)


@router.post("/holds", responses=problems(409, 413))
def place_hold(rights: RightsDep, body: inputs.NewHold, key: RequestId = None) -> HoldAnswer | HoldPreview:
    """Keep the matching delays that the caller may steer from firing, also those that are armed later."""
    given = body.read(key)
    # Such a hold would be acknowledged, and hold nothing.
    if (dag_id := given.get("dag_id")) and not (rights.may(STEER, dag_id) or rights.may(START, dag_id)):
        raise Forbidden(f"this hold needs the right to edit the task instances of {dag_id}.")
    if "dry_run" in given:
        hold, effect, preview_id = hold_commands.preview_hold(open_ledger(), given, rights.caller)
        more = {"preview": preview_id, "ends_at": hold.ends_at, "delays": rows(effect.delays, rights)}
        return HoldPreview.model_validate(effect._asdict() | more)
    return _answer("hold", hold_commands.hold(open_ledger(), given, rights.caller), body, rights)


@router.post("/holds/{hold_id}/release", responses=problems(404, 409))
def release_hold(
    hold_id: int, rights: RightsDep, body: inputs.Release = _NOTHING_MORE, key: RequestId = None
) -> HoldAnswer | ReleasePreview:
    """End a hold. The delays that fell due meanwhile fire, oldest first."""
    given = body.read(key)
    request = open_ledger(), max(hold_id, 0), given, rights.caller, rights.sees
    if "dry_run" in given:
        effect, preview_id = hold_commands.preview_release(*request)
        more = {"preview": preview_id, "delays": rows(effect.delays, rights)}
        return ReleasePreview.model_validate(effect._asdict() | more)
    return _answer("release", hold_commands.release(*request), body, rights)
