"""Running the keeper's jobs, each on a thread of its own, in the one API server that holds the lease.

The plugin starts a ``Keeper`` in every API server process. One more thread renews the lease, and records in
the ledger which jobs are failing, so that ``airflow delays check`` can say so from any machine.
"""

import logging
import os
import socket
import threading
from contextlib import suppress
from datetime import timedelta
from uuid import uuid4

from airflow_delay_provider import settings
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.errors import DelayError, LedgerError, MissingTable, describe_error
from airflow_delay_provider.keeper.jobs import JOBS, Loader, Round
from airflow_delay_provider.ledger.store import keeper_faults, locks
from airflow_delay_provider.ledger.store.database import Ledger, check_tables

log = logging.getLogger(__name__)

LEASE = timedelta(seconds=6)
_STANDBY_SECONDS = 0.5
_RETRY_SECONDS = 2.0
# Two threads that import the same modules in another order can each be handed a half-loaded one.
_loading = threading.Lock()


class Job:
    """One job. It is loaded for its first round, and no failure gets past it.

    :ivar fault: Why it keeps failing, if it does.
    """

    def __init__(self, name: str, load: Loader) -> None:
        self.name = name
        self.fault: str | None = None
        self._load = load
        self._round: Round | None = None
        self._last_failure: type[BaseException] | None = None

    def run_round(self) -> float:
        """Return the seconds until the next round."""
        try:
            if self._round is None:
                with _loading:
                    self._round = self._load()
            pause = self._round()
        # Whatever it is, such as a SystemExit from a user's plugin, the thread must go on.
        except BaseException as error:
            self._note_failure(error)
            return _RETRY_SECONDS
        if self._last_failure:
            log.info("The keeper can %s again.", self.name)
        self._last_failure = self.fault = None
        return pause

    def _note_failure(self, error: BaseException) -> None:
        if type(error) is not self._last_failure:
            is_surprise = not isinstance(error, DelayError)
            log.warning("The keeper cannot %s, and keeps trying. %s", self.name, error, exc_info=is_surprise)
        # One failed round, as after a lock's timeout, is no fault yet. The ledger has a check of its own.
        is_lasting = self._round is None or self._last_failure is not None
        if is_lasting and not isinstance(error, LedgerError):
            self.fault = describe_error(error)
        self._last_failure = type(error)


class Keeper:
    """Neither ``start`` nor ``stop`` waits for anything. Two keepers that are active at once do no harm.

    :param web_error: Why this API server could not build the page and the REST API, if it could not.
    """

    def __init__(self, web_error: Exception | None = None) -> None:
        self._name = f"{socket.gethostname()}:{os.getpid()}:{uuid4().hex[:6]}"
        self._jobs = [Job(name, load) for name, load in JOBS.items()]
        self._web_error = web_error
        self._stopping = threading.Event()
        # It stays as it is while the ledger is down, so the hints outlast an outage.
        self._is_active = False
        self._has_tables = False
        self._recorded_faults: dict[str, str] | None = None

    def start(self) -> None:
        threading.Thread(target=self._keep_lease, name="keeper: hold the lease", daemon=True).start()
        for job in self._jobs:
            threading.Thread(target=self._repeat, args=[job], name=f"keeper: {job.name}", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _repeat(self, job: Job) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            pause = job.run_round() if self._is_active else _STANDBY_SECONDS

    def _keep_lease(self) -> None:
        job, pause = Job("hold the lease", lambda: self._renew_lease), 0.0
        while not self._stopping.wait(pause):
            pause = job.run_round()
        if self._is_active:
            # Giving the lease up lets another API server take over at once.
            with suppress(DelayError):
                locks.lease(open_ledger(), locks.KEEPER, self._name, open_ledger().now(), timedelta())

    def _renew_lease(self) -> float:
        ledger = open_ledger()
        try:
            if not self._has_tables:
                _migrate(ledger)
                self._has_tables = True
            is_active = locks.lease(ledger, locks.KEEPER, self._name, ledger.now(), LEASE)
        except MissingTable:
            self._has_tables = False
            raise
        if is_active != self._is_active:
            log.info("The keeper %s is %s.", self._name, "active" if is_active else "standing by")
            # What the ledger holds now is another keeper's.
            self._is_active, self._recorded_faults = is_active, None
        if not is_active:
            return 1.0
        self._record_faults(ledger)
        return LEASE.total_seconds() / 3

    def _record_faults(self, ledger: Ledger) -> None:
        faults = {job.name: fault for job in self._jobs if (fault := job.fault)}
        if self._web_error:
            faults["serve the page and the REST API"] = describe_error(self._web_error)
        if faults != self._recorded_faults:
            keeper_faults.replace(ledger, faults)
            self._recorded_faults = faults


def _migrate(ledger: Ledger) -> None:
    try:
        with ledger.connect() as connection:
            check_tables(connection)
    except MissingTable:
        if not settings.auto_migrate():
            raise
        from airflow_delay_provider.ledger.store.migrations import migrate

        if migrate(ledger):
            log.info("The keeper has migrated the ledger.")
