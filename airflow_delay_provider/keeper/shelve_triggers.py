"""The keeper's job "shelve triggers": giving a delay a triggerer's slot only near its deadline.

``airflow_internals/hints/shelf.py`` says what the shelf is. No promise depends on a trigger being handed back
in time: the keeper fires a shelved delay that is due, and so does its watchdog.
"""

import heapq
import time
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime, timedelta
from itertools import chain

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.hints import shelf
from airflow_delay_provider.airflow_internals.hints.shelf import DeferredDelay
from airflow_delay_provider.keeper import hints
from airflow_delay_provider.keeper.watchdogs import WatchdogPostponer
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.database import batched
from airflow_delay_provider.ledger.store.model import utcnow
from airflow_delay_provider.service import reconciling

# A trigger is handed back this long before its deadline. A triggerer loads 50 triggers a second, so this is
# time enough for 500, and for a slow round.
LEAD = timedelta(seconds=30)
# A delay that still waits this long after its deadline is held or throttled. It needs no trigger, because
# the keeper fires it when it may go.
LONG_PAST = timedelta(seconds=10)


def deserving(
    deferred: Iterable[DeferredDelay], in_play: Collection[int], room: int, now: datetime
) -> set[int]:
    """Return the triggers that are to be in play: at most ``room``, and those first that are due first."""
    never_shelved, candidates = set(), []
    earliest, latest = now - LONG_PAST, now + LEAD
    for trigger_id, _, deadline, watchdog_at in deferred:
        is_shelved = trigger_id not in in_play
        if watchdog_at is None:
            # On the shelf, nothing but the keeper could end this one.
            never_shelved.add(trigger_id)
        elif deadline is None:
            # It waits for the ledger or for other tasks, and takes what room the deadlines leave.
            candidates.append((latest, is_shelved, trigger_id))
        # A shelved delay that is due stays there, since the keeper ends it before a triggerer has loaded it.
        elif (now if is_shelved else earliest) < deadline <= latest:
            candidates.append((deadline, is_shelved, trigger_id))
    # Among equal deadlines those in play sort first, so that they are not swapped in every round.
    chosen = heapq.nsmallest(room - len(never_shelved), candidates)
    return never_shelved | {trigger_id for _, _, trigger_id in chosen}


def _arrange(deferred: Sequence[DeferredDelay], now: datetime) -> bool:
    """Shelve and hand back. Tell whether new delays, which begin in play, could soon be too many."""
    in_play = shelf.in_play() if deferred else set()
    # Half of one triggerer, because Airflow does not record which queues and which team each one serves.
    room = shelf.capacity() // 2
    wanted = deserving(deferred, in_play, room, now)
    if surplus := in_play - wanted:
        # A trigger that was made after this round's reading is judged in the next round.
        surplus &= {each.trigger_id for each in deferred}
    shelf.shelve(sorted(surplus))
    shelf.hand_back(sorted(wanted - in_play))
    return len(wanted | surplus) > room / 10


class Shelver:
    """It remembers every deferred delay, and reads again only the groups whose fingerprints have changed."""

    def __init__(self) -> None:
        self._fingerprints: dict[int, object] = {}
        self._groups: dict[int, set[DeferredDelay]] = {}
        # The ids of the delays whose tasks have stopped being deferred, and whose rows are yet to be checked.
        self._no_longer_deferred: set[int] = set()
        self._watchdogs = WatchdogPostponer()

    def work(self) -> float:
        began, now = time.monotonic(), utcnow()
        self._read_changes()
        deferred = list(chain.from_iterable(self._groups.values()))
        is_hurried = _arrange(deferred, now)
        self._close_rows_of_ended_tasks()
        self._watchdogs.work(deferred, now)
        return hints.pause_after(time.monotonic() - began, len(deferred), is_hurried=is_hurried)

    def undo(self) -> None:
        shelf.hand_back(shelf.shelved())

    def _read_changes(self) -> None:
        old, new = self._fingerprints, shelf.fingerprints()
        changed = [group for group in old.keys() | new.keys() if old.get(group) != new.get(group)]
        for group, members in shelf.deferred_delays(changed).items():
            former_members = self._groups.get(group, set()) - members
            self._no_longer_deferred.update(each.delay_id for each in former_members if each.delay_id)
            self._groups[group] = members
        self._fingerprints = new

    def _close_rows_of_ended_tasks(self) -> None:
        """When a person marks or deletes a task, Airflow tells its trigger, but not one on the shelf."""
        for ids in batched(sorted(self._no_longer_deferred)):
            ledger = open_ledger()
            if waiting := [delay for delay in queries.get_many(ledger, ids) if delay.is_waiting]:
                states = reconciling.task_states(waiting)
                reconciling.close_ended(ledger, waiting, states, ledger.now(), "keeper")
            self._no_longer_deferred.difference_update(ids)
