"""The soak's throttle and digests. Their client is 1, whose delays the soak does not steer."""

import json
from collections import Counter
from datetime import timedelta
from pathlib import Path

from benchmarks.rig import Rig

# As in soak_dags/flow.py.
LIMIT, PER = 2, timedelta(seconds=8)
THROTTLE = {"name": "soak", "limit": LIMIT, "per": "8s"}
DIGEST = {"max_wait": "25s", "collect": True}


class FlowSoak:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.mails, self.comments = rig, list[str](), list[str]()
        self._last_requests: list[dict[str, object]] = []

    def launch_wave(self) -> None:
        """Add to the throttle and to a digest, by pauses and over REST. Repeat the last wave's requests."""
        airflow, requests = self.rig.airflow, []
        airflow.await_dag("soak_flow_target")
        for number in range(len(self.mails), len(self.mails) + 3):
            self.mails += [f"pause {number}", f"run {number}"]
            self.comments += [f"comment {number}", f"request {number}"]
            airflow.trigger("soak_throttle", {"item": f"pause {number}"})
            airflow.trigger("soak_digest", {"item": f"comment {number}"})
            for item, fields in [
                (f"run {number}", {"key": f"run {number}", "throttle": THROTTLE}),
                (f"request {number}", {"key": "doc", "duration": "10s", "debounce": DIGEST}),
            ]:
                requests.append({"data": {"item": item}, "request_id": item, **fields})
        for request in requests + self._last_requests:
            airflow.steer("/delays", target_dag_id="soak_flow_target", client_id=1, **request)
        self._last_requests = requests

    def verdict(self, records: Path) -> dict[str, int]:
        # By run, because Airflow retries a task that was killed after it wrote its line.
        lines = [json.loads(line) for line in records.read_text().splitlines()]
        by_run = {run_id: items for run_id, items, _ in lines}
        seen = Counter(item for items in by_run.values() for item in items)
        starts = sorted(at for _, items, at in lines if at and items[0] in self.mails)
        return {
            "throttled delays that did not end just once": sum(seen[item] != 1 for item in self.mails),
            "spans in which more tasks started than the throttle allows": sum(
                b - a < PER.total_seconds() for a, b in zip(starts, starts[LIMIT:], strict=False)
            ),
            "items that were not in just one digest": sum(seen[item] != 1 for item in self.comments),
        }
