"""Keeping delays out of the triggerers' slots, except around their deadlines.

No promise depends on a hand-back: the keeper fires a shelved delay that is due, and so does its watchdog.
"""

import heapq
import time
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from itertools import chain

from airflow_delay_provider.keeper import hints
from airflow_delay_provider.keeper.watchdogs import Postponer
from airflow_delay_provider.ledger import queries
from airflow_delay_provider.ledger.database import batched
from airflow_delay_provider.ledger.model import utcnow
from airflow_delay_provider.runtime import shelf
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.runtime.shelf import Wait
from airflow_delay_provider.service import catching_up

# A triggerer takes 50 triggers a second, so this is time enough for 500, and for a slow round.
LEAD = timedelta(seconds=30)
# A delay that still waits this long after its deadline is held or throttled, and the keeper will end it.
LONG_PAST = timedelta(seconds=10)


def deserving(waits: Iterable[Wait], in_play: Collection[int], room: int, now: datetime) -> set[int]:
    """Return the triggers that are to be in play: at most ``room``, and those first that are due first."""
    kept, near = set(), []
    earliest, latest = now - LONG_PAST, now + LEAD
    for trigger_id, _, deadline, watchdog_at in waits:
        if watchdog_at is None:
            # On the shelf, only the keeper could end it.
            kept.add(trigger_id)
        elif deadline is None:
            near.append((latest, trigger_id not in in_play, trigger_id))
        # One that is due is not handed back, as the keeper ends it before a triggerer has loaded it.
        elif deadline <= latest and deadline > (earliest if trigger_id in in_play else now):
            near.append((deadline, trigger_id not in in_play, trigger_id))
    return kept | {trigger_id for *_, trigger_id in heapq.nsmallest(room - len(kept), near)}


class Shelver:
    """It remembers every deferred delay, and reads again only the groups whose fingerprints have changed."""

    def __init__(self) -> None:
        self._fingerprints: dict[int, object] = {}
        self._groups: dict[int, set[Wait]] = {}
        self._left: set[int] = set()
        self._postponer = Postponer()

    def work(self) -> float:
        began, now = time.monotonic(), utcnow()
        self._read_changes()
        is_hurried = self._arrange(now)
        self._close_rows()
        self._postponer.work(chain.from_iterable(self._groups.values()), now)
        return hints.pause_after(began, is_hurried)

    def undo(self) -> None:
        shelf.hand_back(shelf.shelved())

    def _read_changes(self) -> None:
        old, new = self._fingerprints, shelf.fingerprints()
        changed = [group for group in old.keys() | new.keys() if old.get(group) != new.get(group)]
        for group, waits in shelf.waits_in(changed).items():
            self._left.update(
                wait.delay_id for wait in self._groups.get(group, set()) - waits if wait.delay_id
            )
            self._groups[group] = waits
        self._fingerprints = new

    def _arrange(self, now: datetime) -> bool:
        """Shelve and hand back. Tell whether new delays, which begin in play, could soon be too many."""
        waits = list(chain.from_iterable(self._groups.values()))
        in_play = shelf.in_play() if waits else set()
        # Half of one triggerer: Airflow does not record which queues and which team each triggerer serves.
        room = shelf.capacity() // 2
        wanted = deserving(waits, in_play, room, now)
        surplus = in_play - wanted
        if surplus:
            # A trigger that is newer than this round is judged in the next.
            surplus &= {wait.trigger_id for wait in waits}
        shelf.shelve(sorted(surplus))
        shelf.hand_back(sorted(wanted - in_play))
        return len(wanted | surplus) > room / 10

    def _close_rows(self) -> None:
        """Close the rows of tasks that were marked or deleted, which a shelved trigger is not told of."""
        for ids in batched(sorted(self._left)):
            ledger = open_ledger()
            if waiting := [delay for delay in queries.get_many(ledger, ids) if delay.is_waiting]:
                catching_up.close_ended(
                    ledger, waiting, catching_up.task_states(waiting), ledger.now(), "keeper"
                )
            self._left.difference_update(ids)
