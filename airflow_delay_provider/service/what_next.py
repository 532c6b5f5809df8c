"""The sentences that say why a delay waits and what happens to it next. ``views`` shows them.

Backticks mark names, which the page sets as code.
"""

from datetime import datetime

from airflow_delay_provider.ledger.steering import in_window
from airflow_delay_provider.ledger.store.model import THROTTLE, WINDOW, Delay, Status, iso
from airflow_delay_provider.service.standing import Standing


def waiting_because(delay: Delay, standing: Standing) -> str | None:
    """Give the cause alone, for a delay that is held, throttled, late or stalled, or that has expired."""
    if standing.cause_of_expiry:
        return standing.cause_of_expiry
    if hold := standing.hold:
        return f"It is held by {hold.actor}" + (f": {hold.reason}" if hold.reason else ".")
    if standing.obstacle:
        return standing.obstacle.reason
    if "throttled" in standing.derived:
        return f"It waits for its turn in the throttle {delay.throttle}."
    if delay.is_followed:
        return "It waits for its window to open." if delay.set_aside_by == WINDOW else delay.error_message
    if "overdue" in standing.derived and delay.is_pause:
        return "Neither a triggerer nor the keeper has fired it. Check that both run."
    if "overdue" in standing.derived and delay.scheduled_at < delay.created_at:
        return "It was scheduled for a time that had passed. The keeper starts it at once, unless it is down."
    if "overdue" in standing.derived:
        return "The keeper has not started it. It is down, or busy with older delayed runs."
    return None


def what_next(delay: Delay, standing: Standing) -> str:
    """Say what happens to a delay next, and what to do if that needs somebody."""
    if delay.is_waiting:
        return _while_it_waits(delay, standing)
    if delay.is_followed:
        return _before_its_work(delay, standing)
    if delay.status == Status.EXECUTED:
        return _after_its_work_began(delay, standing.work_state)
    if delay.status == Status.CANCELLED:
        return _after_a_cancel(standing)
    if not delay.is_pause:
        return "Its run could not be started. Mend the cause, and resume it to try again."
    what = "It fired, but nothing followed" if delay.executed_at else "It never fired"
    return f"{what}. Clear its task, or trigger its DAG again."


def _ordinal(number: int) -> str:
    ending = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{ending}"


def _work(delay: Delay) -> str:
    if not delay.is_pause:
        return f"a run of `{delay.target_dag_id}` starts"
    if task := delay.on_signal if delay.signalled_at else delay.next_module:
        return f"`{task}` runs"
    return "its time-out branch runs" if delay.on_signal else "the tasks after it run"


def _while_it_waits(delay: Delay, standing: Standing) -> str:
    paused = standing.paused_dag_id
    if delay.lease_until:
        return f"Its run of `{delay.target_dag_id}` is being started."
    if paused and standing.is_due:
        return f"Unpause `{paused}`, and {_work(delay) if delay.is_pause else 'this run starts'}."
    sentences = [_what_it_waits_for(delay, standing)]
    if paused:
        sentences.append(f"Unpause `{paused}` first, or nothing starts.")
    if delay.expires_at and (standing.hold or standing.is_due) and not standing.prospect.will_expire:
        sentences.append(f"It expires at {iso(delay.expires_at)}.")
    if delay.digest:
        sentences.append(_about_its_digest(delay))
    return " ".join(sentences)


def _what_it_waits_for(delay: Delay, standing: Standing) -> str:
    fires_at, place = standing.prospect.fires_at, standing.prospect.place
    if standing.prospect.will_expire:
        return _expires_first(delay, standing)
    if hold := standing.hold:
        then = f", and then goes at about {iso(fires_at)}" if fires_at and fires_at > hold.ends_at else ""
        held = "Its clock is stopped" if hold.stop_clock and delay.clock_since else "Held"
        return f"{held} until {iso(hold.ends_at)}{then}. Release hold {hold.id} to let it go sooner."
    if standing.obstacle:
        return f"{standing.obstacle.reason} This run waits for that."
    if "overdue" in standing.derived:
        return str(waiting_because(delay, standing))
    if "throttled" in standing.derived:
        where = f"{_ordinal(place)} in" if place else "In"
        return f"{where} the throttle `{delay.throttle}`. {_its_turn(delay, standing)}"
    if standing.is_due:
        # The row cannot tell whether the next task also follows another wait.
        return "It is due, so it ends now." if delay.is_pause else f"It is due, so {_work(delay)} now."
    if delay.throttle and fires_at != delay.scheduled_at:
        return _later_than_its_deadline(delay, standing)
    return _until_its_deadline(delay)


def _its_turn(delay: Delay, standing: Standing) -> str:
    fires_at = standing.prospect.fires_at
    if fires_at is None:
        return "Its turn is over 100 years away. Resume it to jump the queue."
    if standing.prospect.has_its_turn:
        return "Its turn has come."
    if fires_at > delay.scheduled_at:
        return f"It goes at about {iso(fires_at)}. Resume it to jump the queue."
    return "It is passed until its task asks again."


def _later_than_its_deadline(delay: Delay, standing: Standing) -> str:
    fires_at = standing.prospect.fires_at
    when = f"at about {iso(fires_at)}" if fires_at else "in over 100 years"
    return (
        f"{_on_signals(delay)}It is due at {iso(delay.scheduled_at)}, but others are ahead of it "
        f"in the throttle `{delay.throttle}`. So {_work(delay)} {when}."
    )


def _expires_first(delay: Delay, standing: Standing) -> str:
    assert delay.expires_at
    if hold := standing.hold:
        return (
            f"Held until {iso(hold.ends_at)}, so it will expire at {iso(delay.expires_at)} and not go. "
            f"Release hold {hold.id}, or resume it, to let it go in time."
        )
    obstacle = f"before its turn in the throttle `{delay.throttle}`" if delay.throttle else "before it can go"
    return f"It will expire at {iso(delay.expires_at)}, {obstacle}. Resume it to let it go now."


def _on_signals(delay: Delay) -> str:
    """Say what signals would do, with a space after it. Without a gate that takes them, say nothing."""
    if "signal" not in delay.actions:
        return ""
    needed, received = delay.options.signals, delay.signals_received
    if needed == 1:
        return f"On a signal, `{delay.on_signal}` runs. "
    return f"It has {received} of {needed} signals, which `{delay.on_signal}` needs. "


def _until_its_deadline(delay: Delay) -> str:
    at_deadline = f"{iso(delay.scheduled_at)}, {_work(delay)}."
    if "signal" not in delay.actions:
        return f"At {at_deadline}"
    otherwise = "Otherwise" if delay.options.signals == 1 else "Without the rest"
    return f"{_on_signals(delay)}{otherwise}, at {at_deadline}"


def cap_of_its_burst(delay: Delay) -> datetime | None:
    """Return the latest deadline that more requests can give it. A person who put it off has moved that."""
    burst = delay.options.burst
    if not (burst and burst.max_wait):
        return None
    return max(delay.scheduled_at, in_window(delay, burst.began_at + burst.max_wait))


def _about_its_digest(delay: Delay) -> str:
    burst = delay.options.burst
    assert burst
    if burst.max_items:
        sentence = f"Its digest has {burst.count:,} of at most {burst.max_items:,} items."
    else:
        sentence = f"Its digest has {burst.count:,} item{'' if burst.count == 1 else 's'}."
    if (cap := cap_of_its_burst(delay)) and cap > delay.scheduled_at and not burst.is_closed:
        sentence += f" More can put it off until {iso(cap)}."
    return sentence


def _before_its_work(delay: Delay, standing: Standing) -> str:
    """Speak of a delay that has fired, and whose work has yet to pass the start check."""
    fires_at = standing.prospect.fires_at
    if standing.prospect.will_expire:
        return f"Fired, but its work has not started. {_expires_first(delay, standing)}"
    if hold := standing.hold:
        then = f", and then starts at about {iso(fires_at)}" if fires_at and fires_at > hold.ends_at else ""
        remedy = f"Release hold {hold.id} to let it go."
        return f"Fired, but its work is held until {iso(hold.ends_at)}{then}. {remedy}"
    if delay.set_aside_by in (THROTTLE, WINDOW) and fires_at:
        turn = f"its turn in the throttle `{delay.throttle}`"
        what = "its window to open" if delay.set_aside_by == WINDOW else turn
        return f"Fired, but its work waits for {what}, until {iso(fires_at)}. Resume it to start now."
    if paused := standing.paused_dag_id:
        return f"Fired, but its DAG is paused. Unpause `{paused}`, and {_work(delay)}."
    if delay.error_message:
        return f"Fired, but its work has not started. {delay.error_message}"
    return f"Fired, so {_work(delay)} next."


def _after_its_work_began(delay: Delay, work_state: str | None) -> str:
    if work_state is None:
        return "Fired, and the delay is over."
    work = "the work after it" if delay.is_pause else f"its run of `{delay.target_dag_id}`"
    outcomes = {
        "success": f"and {work} succeeded.",
        "failed": f"but {work} failed. Clear it in Airflow to try again.",
        "upstream_failed": f"but {work} did not run, because an earlier task failed.",
        "skipped": f"but {work} was skipped.",
        "running": f"and {work} is running.",
        "none": f"but {work} has not run.",
        "deleted": f"but Airflow no longer has {work}.",
    }
    return "Fired, " + outcomes.get(work_state, f"and {work} has the state `{work_state}`.")


def _after_a_cancel(standing: Standing) -> str:
    if standing.merged_into_id:
        return f"Its item went into the digest of delay {standing.merged_into_id}, and goes with that delay."
    if standing.cause_of_expiry:
        return f"It expired, so nothing follows it. {standing.cause_of_expiry}"
    return "Cancelled, so nothing follows it."
