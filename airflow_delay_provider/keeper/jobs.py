"""The keeper's jobs, which ``loop`` runs. To add one, give it a module and a line in ``JOBS``.

A job's module is imported only inside its loader. So if it cannot load, as when Airflow has dropped a name
that it needs, that job alone stops.
"""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_delay_provider.keeper.follow_fired_delays import Follower

# Does one round of a job, and returns the seconds until the next.
Round = Callable[[], float]
Loader = Callable[[], Round]


def _resume_tasks() -> Round:
    from airflow_delay_provider.keeper.resume_tasks import Resumer

    return Resumer().work


def _start_runs() -> Round:
    from airflow_delay_provider.keeper.start_runs import Starter

    return Starter().work


def _postdate_triggers() -> Round:
    from airflow_delay_provider.keeper.postdate_triggers import postdate_triggers

    return postdate_triggers


def _park_runs() -> Round:
    from airflow_delay_provider.keeper.hints import HintSwitch
    from airflow_delay_provider.keeper.park_runs import Parker

    return HintSwitch(Parker()).work


def _shelve_triggers() -> Round:
    from airflow_delay_provider.keeper.hints import HintSwitch
    from airflow_delay_provider.keeper.shelve_triggers import Shelver

    return HintSwitch(Shelver()).work


def _assign_teams() -> Round:
    from airflow_delay_provider.keeper.assign_teams import assign_teams

    return assign_teams


def _move_sensors_in() -> Round:
    from airflow_delay_provider.keeper.move_sensors_in import move_sensors_in

    return move_sensors_in


@cache
def _follower() -> "Follower":
    """Two jobs share it: one counts the fired delays, and the other paces itself by that count."""
    from airflow_delay_provider.keeper.follow_fired_delays import Follower

    return Follower()


# A name completes the sentence "The keeper cannot ...", in the log and in `airflow delays check`.
JOBS: dict[str, Loader] = {
    "resume tasks": _resume_tasks,
    "start runs": _start_runs,
    "postdate triggers": _postdate_triggers,
    "park runs": _park_runs,
    "shelve triggers": _shelve_triggers,
    "assign teams": _assign_teams,
    "move sensors in": _move_sensors_in,
    "follow fired delays": lambda: _follower().work,
    "count stalled delays": lambda: _follower().count,
}
