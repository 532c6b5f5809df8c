"""``make soak``: many delays under seeded random kills and actions. Every fault's count must be 0."""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from datetime import datetime, timedelta
from pathlib import Path

from airflow_delay_provider.ledger.lifecycle import following
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.ledger.store.model import utcnow
from benchmarks.rig import Rig
from benchmarks.soak_flow import FlowSoak
from devtools.airflow import COMPONENTS, Airflow, Run
from devtools.servers import MariaDB, Postgres

# Airflow's recovery from a dead scheduler or worker takes minutes by default.
SETTINGS = {
    "scheduler.scheduler_health_check_threshold": 15,
    "scheduler.orphaned_tasks_check_interval": 5,
    "scheduler.task_instance_heartbeat_timeout": 45,
    "scheduler.task_queued_timeout": 90,
    "scheduler.task_queued_timeout_check_interval": 15,
    "triggerer.capacity": 20,
    # A worker often lingers this long after its task, and the default of 5 s would keep most of them idle.
    "workers.min_heartbeat_interval": 1,
    "core.parallelism": 6,
}
WAVE = 50


class Soak:
    def __init__(self, rig: Rig, seed: int) -> None:
        self.rig, self.dice = rig, random.Random(seed)
        self.keys: list[str] = []
        self.cancelled: set[str] = set()
        # The answers to the cancels that came after the firing: whether each said that it had stopped the
        # work.
        self.late_answers: dict[str, bool] = {}
        self.shelved: set[str] = set()
        self.kills: Counter[str] = Counter()
        self.actions: Counter[str] = Counter()
        # What the soak itself knows of each deadline, apart from what the ledger says.
        self.not_before: dict[str, datetime] = {}
        self.seconds: dict[str, float] = {}

    def launch_wave(self, size: int) -> None:
        """Start delays: half of them pause a run, and half are delayed runs."""
        # Those over 30 seconds are shelved, and so are those that the triggerer has no room for.
        seconds = {f"d{len(self.keys) + n}": round(self.dice.uniform(1, 70), 2) for n in range(size)}
        keys = list(seconds)
        self.seconds |= seconds
        self.not_before |= {key: utcnow() + timedelta(seconds=seconds[key]) for key in keys}
        for key in keys[::2]:
            self.rig.airflow.trigger("soak_pause", {"seconds": seconds[key]}, run_id=key)
        self.rig.airflow.trigger("soak_schedule", {"delays": {key: seconds[key] for key in keys[1::2]}})
        self.keys += keys

    def steer(self) -> None:
        """Act on the delays that are next due, so as to race their deadlines, and on some shelved ones."""
        ledger = self.rig.ledger
        query = (
            "SELECT run_id FROM task_instance JOIN trigger t ON t.id = trigger_id WHERE t.queue IS NOT NULL"
        )
        shelved = {run_id for (run_id,) in self.rig.sql(query)}
        self.shelved |= shelved
        waiting = queries.search(ledger, Filter(status="waiting", client_id=0))
        for row in waiting[:8] + [row for row in waiting[8:] if row.run_id in shelved][:3]:
            action, key, now = self.dice.choice(["cancel", "resume", "reschedule"]), str(row.key), utcnow()
            to = [now + timedelta(seconds=self.dice.uniform(1, 20))] if action == "reschedule" else []
            if changed := self.rig.steer(action, row.id, *to, now):
                self.actions[action] += 1
                self.not_before[key] = to[0] if to else min(now, self.not_before[key])
                if action == "cancel" and changed[0].executed_at:
                    self.late_answers[key] = True
                elif action == "cancel":
                    self.cancelled.add(key)
        # A clear after the firing rightly fires again, so these are far enough from their deadlines.
        later = Filter(status="waiting", dag_id="soak_pause", due_from=utcnow() + timedelta(seconds=15))
        for row in [row for row in queries.search(ledger, later) if not row.unseen_since][:2]:
            now = utcnow()
            Run(self.rig.airflow, row.dag_id, row.run_id).clear("wait")
            self.actions["clear"] += 1
            self.not_before[str(row.key)] = now + timedelta(seconds=self.seconds[str(row.key)])

    def race_starts(self, seconds: float) -> None:
        """For this long, cancel every other delay that has fired, just as a worker takes its next task."""
        launching = (
            "SELECT COALESCE(r.conf->>'key', r.run_id) FROM task_instance t "
            "JOIN dag_run r USING (dag_id, run_id) WHERE t.task_id = 'after' AND t.state = 'running'"
        )
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for (key,) in self.rig.sql(launching):
                if int(key[1:]) % 4 < 2 and key not in self.late_answers:
                    (row,) = queries.search(self.rig.ledger, Filter(key=key))
                    time.sleep(self.dice.uniform(0, 0.2))
                    self.late_answers[key] = bool(self.rig.steer("cancel", row.id, utcnow()))
            time.sleep(0.03)

    def kill_something(self) -> None:
        victim = self.dice.choice(
            ["triggerer", "scheduler", "api-server", "api-server", "ledger", "everything"]
        )
        names = {"ledger": (), "everything": COMPONENTS}.get(victim, (victim,))
        hits_ledger = victim in ("ledger", "everything")
        self.kills[victim] += 1
        self.rig.airflow.kill(*names)
        if hits_ledger:
            self.rig.mariadb.kill()
        time.sleep(self.dice.uniform(0, 6))
        if hits_ledger:
            self.rig.mariadb.start()
        if names:
            self.rig.airflow.start(*names)

    def unfinished(self) -> int:
        runs = "SELECT count(*) FROM dag_run WHERE dag_id LIKE 'soak%' AND state IN ('queued', 'running')"
        rows = queries.count(self.rig.ledger, Filter(status="waiting")) + following.count(self.rig.ledger)
        return self.rig.one(runs) + rows

    def verdict(self, records: Path) -> dict[str, int]:
        rows = {row.key: row for row in queries.search(self.rig.ledger, Filter())}
        lines = defaultdict(list)
        for line in map(json.loads, records.read_text().splitlines()):
            lines[line["key"]].append(line)
        query = "SELECT conf->>'key' FROM dag_run WHERE dag_id = 'soak_target'"
        started = Counter(key for (key,) in self.rig.sql(query))
        # Airflow retries a next task that was killed after it wrote its line. Each such try has a
        # number of its own, and only the last succeeds, so that is no second firing.
        query = """SELECT count(*) FROM task_instance
            WHERE working_set IS NULL AND task_id = 'after' AND state = 'success'"""
        doubled = self.rig.one(query) + sum(
            started[key] > 1 or len({line["try"] for line in found}) < len(found)
            for key, found in lines.items()
        )
        stopped = {key for key, has_stopped in self.late_answers.items() if has_stopped}
        expected = set(self.keys) - self.cancelled - stopped
        return {
            "lost": sum(not lines.get(key) or rows[key].status != "executed" for key in expected),
            "doubled": doubled,
            "early": sum(
                datetime.fromisoformat(line["at"]) < max(rows[key].scheduled_at, self.not_before[key])
                for key, found in lines.items()
                for line in found
            ),
            "ran after a cancel": sum(bool(lines.get(key) or started[key]) for key in self.cancelled)
            # After a late cancel the run may exist, with its tasks skipped.
            + sum(bool(lines.get(key)) for key in stopped),
            "late cancels that won": len(stopped),
            "late cancels that lost": len(self.late_answers) - len(stopped),
            "next tasks that Airflow retried after a kill": sum(len(found) > 1 for found in lines.values()),
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delays", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, Postgres() as postgres, MariaDB() as mariadb:
        records = Path(home, "records.jsonl")
        with Airflow(
            Path(home), Path(__file__).parent / "soak_dags", {**SETTINGS, "RECORDS": records}
        ) as airflow:
            soak = Soak(Rig(airflow, postgres, mariadb), arguments.seed)
            flow = FlowSoak(soak.rig)
            airflow.start()
            while len(soak.keys) < arguments.delays:
                soak.launch_wave(min(WAVE, arguments.delays - len(soak.keys)))
                flow.launch_wave()
                soak.race_starts(soak.dice.uniform(5, 20))
                soak.steer()
                soak.kill_something()
                # Keeps a slow machine from doing all its work after the last kill.
                for _ in range(60):
                    if soak.unfinished() >= 2 * WAVE:
                        soak.race_starts(1)
                print(f"{len(soak.keys)} started, {soak.unfinished()} rows and runs unfinished", flush=True)
            # What is still unfinished after this counts as lost.
            end = time.monotonic() + 600
            while soak.unfinished() and time.monotonic() < end:
                soak.race_starts(2)
            counts, of_flow = soak.verdict(records), flow.verdict(Path(f"{records}.flow"))
    print(f"{len(soak.keys)} delays, {len(soak.shelved)} of them seen shelved.")
    print(f"Beside them, {len(flow.mails)} throttled delays and {len(flow.comments)} items of digests.")
    print(f"Actions: {dict(soak.actions)}. Kills: {dict(soak.kills)}")
    print("\n".join(f"{name}: {count}" for name, count in (counts | of_flow).items()))
    faults = ("lost", "doubled", "early", "ran after a cancel")
    return int(any(of_flow.values()) or any(counts[name] for name in faults))


if __name__ == "__main__":
    sys.exit(main())
