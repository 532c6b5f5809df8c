"""What stands between a delay and its work, and the sentences that say so."""

from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

import sqlalchemy as sa

from airflow_delay_provider.ledger.conditions import blocked_targets, holds, throttles
from airflow_delay_provider.ledger.conditions.blocked_targets import Obstacle
from airflow_delay_provider.ledger.conditions.coverage import CoverageIndex
from airflow_delay_provider.ledger.conditions.holds import Hold
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import THROTTLE, WINDOW, Delay, Status, iso
from airflow_delay_provider.service.filtering import overdue_before

_PLACES_COUNTED = 1000


class Standing(NamedTuple):
    """``filtering`` asks the same of rows in SQL.

    :param cover: Of the holds that match it, the one that ends last.
    :param hold: That hold, if it ends after the deadline.
    :param is_due: Whether it waits past its deadline, and is not held.
    :param place: In its throttle's queue, unless it is far back.
    :param paused_dag_id: The DAG of its work, if that is paused and the work may still come.
    """

    cover: Hold | None
    hold: Hold | None
    is_due: bool
    is_late: bool
    is_throttled: bool
    place: int | None
    obstacle: Obstacle | None
    paused_dag_id: str | None


class Scene:
    """What bears on all the delays that are shown, read once."""

    def __init__(self, ledger: Ledger) -> None:
        self._now = now = ledger.now()
        self._late_before = overdue_before(now)
        self._holds, self._obstacles = (
            CoverageIndex(holds.active(ledger, now)),
            blocked_targets.current(ledger),
        )
        self._places = cache(lambda name: throttles.places(ledger, name, now, _PLACES_COUNTED))

    @cached_property
    def _paused(self) -> set[str]:
        # A task loads this module too, and has no use for Airflow's tables.
        from airflow_delay_provider.airflow_internals.metadata import airflow_db

        # The delays are still shown while Airflow's database is down, which the health checks report.
        with suppress(sa.exc.SQLAlchemyError):
            return airflow_db.paused()
        return set()

    def standing(self, delay: Delay) -> Standing:
        cover = holds.holding(delay, self._holds)
        # Fired work is held only once its task has met the hold at the start check.
        is_caught = delay.is_waiting or delay.set_aside_by > 0
        hold = cover if cover and is_caught and cover.ends_at > delay.scheduled_at else None
        is_due = delay.is_waiting and not hold and delay.scheduled_at <= self._now
        waits_to_fire = is_due and delay.throttle is not None and not delay.resumed_at
        is_throttled = waits_to_fire or (delay.is_followed and delay.set_aside_by == THROTTLE)
        dag_id = delay.target_dag_id or delay.dag_id
        return Standing(
            cover=cover,
            hold=hold,
            is_due=is_due,
            is_late=is_due and delay.scheduled_at < self._late_before,
            is_throttled=is_throttled,
            place=self._places(delay.throttle).get(delay.id) if waits_to_fire else None,
            obstacle=self._obstacles.get(delay.target_dag_id or "") if is_due else None,
            paused_dag_id=dag_id if delay.actions and dag_id in self._paused else None,
        )


def waiting_because(delay: Delay, standing: Standing) -> str | None:
    """Give the cause alone, for a delay that is held, throttled, late or stalled."""
    if hold := standing.hold:
        return f"It is held by {hold.actor}" + (f": {hold.reason}" if hold.reason else ".")
    if standing.obstacle:
        return standing.obstacle.reason
    if standing.is_throttled:
        return f"It waits for its turn in the throttle {delay.throttle}."
    if delay.is_followed:
        return "It waits for its window to open." if delay.set_aside_by == WINDOW else delay.error_message
    if standing.is_late and delay.is_pause:
        return "Neither a triggerer nor the keeper has fired it. Check that both run."
    if standing.is_late:
        return "The keeper has not started it. It is down, or busy with older delayed runs."
    return None


def _ordinal(number: int) -> str:
    ending = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{ending}"


def _work(delay: Delay) -> str:
    if not delay.is_pause:
        return f"a run of `{delay.target_dag_id}` starts"
    if task := delay.on_signal if delay.signalled_at else delay.next_module:
        return f"`{task}` runs"
    return "its time-out branch runs" if delay.on_signal else "the tasks after it run"


def _at_the_start_check(delay: Delay, standing: Standing) -> str | None:
    """Say what a task waits for that the start check has put off."""
    if hold := standing.hold:
        return f"Fired, but its work is held until {iso(hold.ends_at)}. Release hold {hold.id} to let it go."
    if delay.set_aside_by not in (THROTTLE, WINDOW) or delay.expected_at is None:
        return None
    what = (
        "its window to open"
        if delay.set_aside_by == WINDOW
        else f"its turn in the throttle `{delay.throttle}`"
    )
    return f"Fired, but its work waits for {what}, until {iso(delay.expected_at)}. Resume it to start now."


def _after_its_end(delay: Delay, standing: Standing) -> str:
    if delay.status == Status.CANCELLED:
        return "Cancelled, so nothing follows it."
    if delay.status == Status.ERROR and not delay.is_pause:
        return "Its run could not be started. Mend the cause, and resume it to try again."
    if delay.status == Status.ERROR:
        what = "It fired, but nothing followed" if delay.executed_at else "It never fired"
        return f"{what}. Clear its task, or trigger its DAG again."
    if not delay.is_followed:
        return "Fired, and nothing more is to come."
    if put_off := _at_the_start_check(delay, standing):
        return put_off
    if paused := standing.paused_dag_id:
        return f"Fired, but its DAG is paused. Unpause `{paused}`, and {_work(delay)}."
    if delay.error_message:
        return f"Fired, but its work has not started. {delay.error_message}"
    return f"Fired, so {_work(delay)} next."


def _until_its_deadline(delay: Delay) -> str:
    at_deadline = f"{iso(delay.scheduled_at)}, {_work(delay)}"
    if "signal" not in delay.actions:
        return f"At {at_deadline}."
    needed, received = delay.options.signals, delay.signals_received
    if needed == 1:
        return f"On a signal, `{delay.on_signal}` runs. Otherwise, at {at_deadline}."
    so_far = f"It has {received} of {needed} signals, which `{delay.on_signal}` needs."
    return f"{so_far} Without the rest, at {at_deadline}."


def what_next(delay: Delay, standing: Standing) -> str:
    """Say what happens to a delay next, and what to do if that needs somebody."""
    paused, obstacle = standing.paused_dag_id, standing.obstacle
    if not delay.is_waiting:
        return _after_its_end(delay, standing)
    if delay.lease_until:
        return f"Its run of `{delay.target_dag_id}` is being started."
    if paused and standing.is_due:
        return f"Unpause `{paused}`, and {_work(delay) if delay.is_pause else 'this run starts'}."
    if hold := standing.hold:
        sentence = f"Held until {iso(hold.ends_at)}. Release hold {hold.id} to let it go sooner."
    elif obstacle:
        sentence = f"{obstacle.reason} This run waits for that."
    elif standing.is_throttled:
        place = _ordinal(standing.place) if standing.place else "Far back"
        sentence = f"{place} in the throttle `{delay.throttle}`. Resume it to jump the queue."
    elif standing.is_late:
        sentence = str(waiting_because(delay, standing))
    else:
        sentence = f"It is due, so {_work(delay)} now." if standing.is_due else _until_its_deadline(delay)
    if paused:
        sentence += f" Unpause `{paused}` first, or nothing starts."
    if delay.expires_at and (hold or standing.is_due):
        sentence += f" It expires at {iso(delay.expires_at)}."
    return sentence
