"""The routes of holds."""

from fastapi import APIRouter

from airflow_delay_provider.errors import Forbidden
from airflow_delay_provider.ledger.filters import Hold, Scope
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.service import actions, views
from airflow_delay_provider.web import inputs
from airflow_delay_provider.web.outputs import HoldRow, Holds
from airflow_delay_provider.web.problems import problems
from airflow_delay_provider.web.rights import START, STEER, Rights, RightsDep

router = APIRouter()


def _row(hold: Hold, rights: Rights) -> HoldRow:
    lasts = hold.released_by is None and hold.ends_at > open_ledger().now()
    may_release = lasts and rights.caller.scope.includes(Scope.load(hold.scope))
    return HoldRow.model_validate(views.of_hold(hold) | {"actions": ["release"] if may_release else []})


@router.get("/holds")
def list_holds(rights: RightsDep, ended: bool = False) -> Holds:
    """The holds that last and can apply to delays that the caller sees. With `ended`, past ones too."""
    found = actions.visible_holds(open_ledger(), rights.sees, ended=ended)
    return Holds(holds=[_row(hold, rights) for hold in found], may_hold=rights.may(STEER))


@router.post("/holds", responses=problems(409, 413))
def place_hold(rights: RightsDep, body: inputs.NewHold) -> HoldRow:
    """Keep the matching delays that the caller may steer from firing, also those that are armed later."""
    # Such a hold would be acknowledged, and hold nothing.
    if body.dag_id and not (rights.may(STEER, body.dag_id) or rights.may(START, body.dag_id)):
        raise Forbidden(f"this hold needs the right to edit the task instances of {body.dag_id}.")
    matching = body.model_dump(include={"client_id", "dag_id", "key_prefix", "reason"})
    hold = actions.hold(open_ledger(), rights.caller, body.deadline(body.until), **matching)
    rights.audit("hold", body.facts() | {"id": hold.id})
    return _row(hold, rights)


@router.post("/holds/{hold_id}/release", responses=problems(404, 409))
def release_hold(hold_id: int, rights: RightsDep) -> HoldRow:
    """End a hold. The delays that fell due meanwhile fire, oldest first."""
    hold = actions.release(open_ledger(), rights.caller, hold_id, rights.sees)
    rights.audit("release", {"id": hold.id})
    return _row(hold, rights)
