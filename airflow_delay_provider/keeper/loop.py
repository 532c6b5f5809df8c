"""Running the keeper's jobs, each on a thread of its own, in the one API server that holds the lease."""

import logging
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from uuid import uuid4

from airflow_delay_provider import settings
from airflow_delay_provider.errors import DelayError, MissingTable
from airflow_delay_provider.keeper.follower import Follower
from airflow_delay_provider.keeper.hints import Switched
from airflow_delay_provider.keeper.parking import Parker
from airflow_delay_provider.keeper.postdating import postdate_triggers
from airflow_delay_provider.keeper.resuming import Resumer
from airflow_delay_provider.keeper.shelving import Shelver
from airflow_delay_provider.keeper.starting import Starter
from airflow_delay_provider.ledger import arming, locks
from airflow_delay_provider.ledger.database import Ledger, check_tables
from airflow_delay_provider.runtime import airflow_db
from airflow_delay_provider.runtime.connection import open_ledger

log = logging.getLogger(__name__)

LEASE = timedelta(seconds=6)
# Returns the seconds until it is to be called again.
Job = Callable[[], float]


class Keeper:
    """Neither ``start`` nor ``stop`` waits for anything. Two keepers that are active at once do no harm."""

    def __init__(self) -> None:
        self._name = f"{socket.gethostname()}:{os.getpid()}:{uuid4().hex[:6]}"
        self._stopping = threading.Event()
        # It stays as it is while the ledger is down, so the hints outlast an outage.
        self._is_active = False
        self._has_tables = False

    def start(self) -> None:
        jobs: dict[str, Job] = {
            "resume tasks": Resumer().work,
            "start runs": Starter().work,
            "postdate triggers": postdate_triggers,
            "park runs": Switched(Parker()).work,
            "shelve triggers": Switched(Shelver()).work,
            "follow fired delays": (follower := Follower()).work,
            "count stalled delays": follower.count,
        }
        for name, job in {"hold the lease": self._hold_lease, **jobs}.items():
            threading.Thread(
                target=self._repeat, args=(name, job, name in jobs), name=f"keeper: {name}", daemon=True
            ).start()

    def stop(self) -> None:
        self._stopping.set()

    def _repeat(self, name: str, job: Job, needs_lease: bool) -> None:
        pause, trouble = 0.0, None
        while not self._stopping.wait(pause):
            try:
                pause = job() if self._is_active or not needs_lease else 0.5
            # Whatever it is, such as a SystemExit from a user's plugin, the thread must go on.
            except BaseException as error:
                if type(error) is not trouble:
                    is_surprise = not isinstance(error, DelayError)
                    log.warning(
                        "The keeper cannot %s, and keeps trying. %s", name, error, exc_info=is_surprise
                    )
                pause, trouble = 2.0, type(error)
            else:
                if trouble:
                    log.info("The keeper can %s again.", name)
                trouble = None
        if self._is_active and not needs_lease:
            with suppress(DelayError):
                locks.lease(open_ledger(), locks.KEEPER, self._name, open_ledger().now(), timedelta())

    def _hold_lease(self) -> float:
        ledger = open_ledger()
        try:
            if not self._has_tables:
                _migrate(ledger)
                self._has_tables = True
            is_active = locks.lease(ledger, locks.KEEPER, self._name, ledger.now(), LEASE)
        except MissingTable:
            self._has_tables = False
            raise
        was_active, self._is_active = self._is_active, is_active
        if is_active != was_active:
            log.info("The keeper %s is %s.", self._name, "active" if is_active else "standing by")
        if is_active and not was_active:
            for dag_id, team in airflow_db.teams_that_tasks_know().items():
                arming.assign_team(ledger, dag_id, team)
        return LEASE.total_seconds() / 3 if is_active else 1.0


def _migrate(ledger: Ledger) -> None:
    try:
        with ledger.connect() as connection:
            check_tables(connection)
    except MissingTable:
        if not settings.auto_migrate():
            raise
        from airflow_delay_provider.ledger.migrations import migrate

        if migrate(ledger):
            log.info("The keeper has migrated the ledger.")
