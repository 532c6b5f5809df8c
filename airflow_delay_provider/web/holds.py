"""The routes of holds."""

from fastapi import APIRouter

from airflow_delay_provider.errors import Forbidden
from airflow_delay_provider.ledger.filters import Scope
from airflow_delay_provider.ledger.holds import Hold
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.service import holding, views
from airflow_delay_provider.web import inputs
from airflow_delay_provider.web.inputs import RequestId
from airflow_delay_provider.web.outputs import AnsweredHold, HoldRow, Holds
from airflow_delay_provider.web.problems import problems
from airflow_delay_provider.web.rights import START, STEER, Rights, RightsDep

router = APIRouter()
_NOTHING_MORE = inputs.Release()


def _row(hold: Hold, rights: Rights) -> HoldRow:
    lasts = hold.released_by is None and hold.ends_at > open_ledger().now()
    may_release = lasts and rights.caller.scope.includes(Scope.load(hold.scope))
    return HoldRow.model_validate(views.of_hold(hold) | {"actions": ["release"] if may_release else []})


@router.get("/holds")
def list_holds(rights: RightsDep, ended: bool = False) -> Holds:
    """The holds that last and can apply to delays that the caller sees. With `ended`, past ones too."""
    found = holding.visible(open_ledger(), rights.sees, ended=ended)
    return Holds(holds=[_row(hold, rights) for hold in found], may_hold=rights.may(STEER))


def _answer(action: str, answer: holding.Answer, body: inputs.Body, rights: Rights) -> AnsweredHold:
    if not answer.repeat:
        rights.audit(action, body.facts() | {"id": answer.hold.id})
    return AnsweredHold(**dict(_row(answer.hold, rights)), repeat=answer.repeat)


@router.post("/holds", responses=problems(409, 413))
def place_hold(rights: RightsDep, body: inputs.NewHold, key: RequestId = None) -> AnsweredHold:
    """Keep the matching delays that the caller may steer from firing, also those that are armed later."""
    given = body.read(key)
    # Such a hold would be acknowledged, and hold nothing.
    if (dag_id := given.get("dag_id")) and not (rights.may(STEER, dag_id) or rights.may(START, dag_id)):
        raise Forbidden(f"this hold needs the right to edit the task instances of {dag_id}.")
    return _answer("hold", holding.hold(open_ledger(), given, rights.caller), body, rights)


@router.post("/holds/{hold_id}/release", responses=problems(404, 409))
def release_hold(
    hold_id: int, rights: RightsDep, body: inputs.Release = _NOTHING_MORE, key: RequestId = None
) -> AnsweredHold:
    """End a hold. The delays that fell due meanwhile fire, oldest first."""
    answer = holding.release(open_ledger(), max(hold_id, 0), body.read(key), rights.caller, rights.sees)
    return _answer("release", answer, body, rights)
