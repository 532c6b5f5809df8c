"""``airflow delays check`` on an installation that is bare, then healthy, and then broken part by part."""

import json

from devtools.processes import wait_until


def check(airflow):
    """Return the detail of each check that is not ok."""
    result = airflow.cli("delays", "check", "--output", "json", check=False)
    amiss = {
        found["check"]: found["detail"] for found in json.loads(result.stdout) if found["status"] != "ok"
    }
    assert result.returncode == bool(amiss), amiss
    return amiss


def test_check_names_each_fault_with_its_fix_and_passes_when_there_is_none(install):
    with install("plain.py", "daily_monitor.py") as airflow:
        amiss = check(airflow)
        assert set(amiss) == {"triggerer", "monitor", "keeper"}
        assert "monitor_dag()" in amiss["monitor"]
        assert "None has ever run" in amiss["keeper"]

        airflow.start()
        airflow.keeper()
        has_run = "SELECT 1 FROM dag_run WHERE dag_id = 'delay_monitor' AND state = 'success'"
        wait_until(lambda: airflow.sql(has_run), "the monitor's first run")
        assert check(airflow) == {}

        airflow.call("PATCH", "/dags/delay_monitor", {"is_paused": True})
        airflow.configure({"triggerer.capacity": 1})
        # The keeper would shelve the trigger that fills the slot.
        with airflow.without_keeper():
            airflow.park(amount=1, unit="days")
            amiss = check(airflow)
        assert set(amiss) == {"triggerer", "monitor"}
        assert "Raise [triggerer] capacity" in amiss["triggerer"]
        assert "airflow dags unpause delay_monitor" in amiss["monitor"]

        airflow.kill("triggerer", "api-server", "scheduler")
        airflow.sql("ALTER TABLE dag_run RENAME COLUMN last_scheduling_decision TO renamed")

        def once_its_heartbeat_has_aged():
            amiss = check(airflow)
            is_missed = 'Start "airflow triggerer"' in amiss.get("triggerer", "") and "keeper" in amiss
            return is_missed and amiss

        amiss = wait_until(once_its_heartbeat_has_aged, "the triggerer and the keeper to be missed")
        assert "None has been active since" in amiss["keeper"]
        assert "tables are not as expected" in amiss["hints"]
