"""The right branch runs, whatever was edited in mid-wait, and whichever waits share it."""

import json

import pytest

from airflow_delay_provider.airflow_internals.compat import HAS_REGIONS
from devtools.processes import wait_until
from tests.live.installation import DAGS

pytestmark = pytest.mark.shared_airflow("default", "shared.py")

# The tasks after the wait that succeed. All its others are skipped.
AFTER_AN_EDIT = {
    ("renamed", "deadline"): {"escalate"},
    ("renamed", "signal"): {"issue_refund"},
    ("renamed", "cancel"): set(),
    ("renamed", "deadline of 0.2.0"): {"escalate"},
    ("inserted", "deadline"): {"escalate"},
    ("inserted", "signal"): {"audit", "pay"},
    ("inserted", "cancel"): set(),
    ("removed", "deadline"): {"escalate"},
    ("removed", "signal"): {"escalate"},
    ("removed", "cancel"): set(),
    ("not_chosen", "deadline"): {"escalate"},
    ("templated", "deadline"): set(),
    ("effects", "deadline"): {"next"},
    ("same_version", "deadline"): {"next"},
}
# A DAG, what ends its waits, and the branches that succeed. The waits of one step end at the same moment.
SHARED = [
    ("pair", ["signal a b"], {"proceed"}),
    ("pair", ["signal a", "resume b"], {"escalate"}),
    ("pair", ["resume a", "signal b"], {"escalate"}),
    ("pair", ["resume a b"], {"escalate"}),
    ("pair", ["signal a", "cancel b"], set()),
    ("three", ["signal a", "signal b c"], {"proceed"}),
    ("three", ["signal a b", "resume c"], {"escalate"}),
    ("eager", ["signal a", "resume b"], {"escalate"}),
    ("eager", ["signal a", "signal b"], {"proceed"}),
    ("optional", ["signal a", "cancel gate"], {"proceed"}),
    ("items", ["signal a b"], {"proceed"}),
    ("items", ["resume a", "signal b"], {"escalate"}),
    ("groups", ["signal a0 a1 b0", "resume b1"], {"group.proceed[0]", "group.escalate[1]"}),
    ("choices", [], {"after_a", "after_b"}),
]


def succeeded(run):
    """Return the tasks other than delays that succeeded, once the run has ended."""
    run.await_end()
    tasks = run.tasks().items()
    return {name for name, ti in tasks if ti["state"] == "success" and ti["operator"] != "DelayOperator"}


def end(airflow, run, step):
    action, *names = step.split()
    keys = [f"{run.run_id}/{name}" for name in names]
    for key in keys:
        wait_until(lambda key=key: any(r.key == key and r.is_waiting for r in airflow.rows(run)), key, 120)
    for key in keys:
        airflow.steer(f"/delays/{action}", key=key)


def await_decided(airflow, run, step):
    """Wait until the step's tasks have finished, or wait for the delays beside them."""
    keys = {f"{run.run_id}/{name}" for name in step.split()[1:]}
    for row in (row for row in airflow.rows(run) if row.key in keys):
        name = row.task_id + (f"[{row.map_index}]" if row.map_index >= 0 else "")
        wait_until(
            lambda row=row, name=name: (
                run.states()[name] in ("success", "skipped") or "share its branches" in run.log(row.task_id)
            ),
            f"{run.path} {name} to count the votes",
            120,
        )


@pytest.mark.together
def test_the_keeper_ends_a_plain_delay_with_its_audit_line_and_its_metrics(airflow):
    airflow.keeper()
    run = airflow.trigger("unedited")
    assert run.await_end() == "success"
    assert len(airflow.records(run, "launch")) == 1
    lines = airflow.call("GET", "/eventLogs", run_id=run.run_id, task_id="wait", event="success")[
        "event_logs"
    ]
    assert [(line["try_number"], line["map_index"], line["owner"]) for line in lines] == [(1, -1, "airflow")]
    names = (b"ti_successes", b"ti.finish", b"operator_successes", b"task.duration", b"unedited")
    wait_until(lambda: all(name in airflow.metrics.received for name in names), "the API server's metrics")


@pytest.mark.together
def test_a_shared_branch_needs_every_signal_also_after_a_clear(airflow):
    runs = [airflow.trigger(dag_id) for dag_id, _, _ in SHARED]
    for number in range(2):
        steps = [(run, case[1][number]) for run, case in zip(runs, SHARED, strict=True) if case[1][number:]]
        for run, step in steps:
            end(airflow, run, step)
        for run, step in steps:
            await_decided(airflow, run, step)
    assert [succeeded(run) for run in runs] == [expected for _, _, expected in SHARED]
    assert {run.info()["state"] for run in runs} == {"success"}

    all_signalled, b_timed_out, a_timed_out = runs[:3]
    clears = {all_signalled: "resume b", b_timed_out: "signal b", a_timed_out: "signal b"}
    for run in clears:
        run.clear("b", downstream=True)
    for run, step in clears.items():
        end(airflow, run, step)
    assert [succeeded(run) for run in clears] == [{"escalate"}, {"proceed"}, {"escalate"}]


def store_as_0_2_0(airflow, run):
    row = airflow.row(run)
    kwargs = {"delay_id": row.id, "ti_id": row.ti_id, "scheduled_at": row.scheduled_at.isoformat()}
    airflow.sql(
        "UPDATE trigger SET kwargs = :kwargs "
        "WHERE id IN (SELECT trigger_id FROM task_instance WHERE run_id = :run)",
        kwargs=json.dumps({**kwargs, "ends_task": True, "has_window": False}),
        run=run.run_id,
    )
    table, owner = ("xcom_v2", "task_instance_id = :ti") if HAS_REGIONS else ("xcom", "run_id = :run")
    announce = f"UPDATE {table} SET value = :value WHERE {owner} AND key = 'skipmixin_key' RETURNING key"
    assert airflow.sql(announce, value=json.dumps({"skipped": ["refund"]}), run=run.run_id, ti=row.ti_id)


def edit(airflow, name):
    airflow.edit_dag_file(f"{name}.py", "EDITED = False", "EDITED = True")


def parse(airflow, name):
    airflow.reparse(f"{name}_renamed")
    tasks = f"/dags/{name}_renamed/tasks"
    wait_until(lambda: "issue_refund" in str(airflow.call("GET", tasks)), "the parse")


@pytest.mark.parametrize("triggerer", ["up", "down"])
def test_todays_dag_decides_what_follows(airflow, triggerer):
    def act(cases):
        for case in cases:
            airflow.steer(f"/delays/{case[1]}", key=runs[case].run_id)

    (airflow.dags / f"{triggerer}.py").write_text((DAGS / "edited.py").read_text())
    airflow.revive()
    # Nothing fires a row until the edit is made. Then either the triggerer does, or the keeper.
    airflow.kill("triggerer")
    with airflow.without_keeper():
        runs = {
            (dag, end): airflow.trigger(f"{triggerer}_{dag}", {"wait": "1s" if "deadline" in end else "1d"})
            for dag, end in AFTER_AN_EDIT
        }
        for run in runs.values():
            run.await_task("wait", "deferred", timeout=180)
        store_as_0_2_0(airflow, runs["renamed", "deadline of 0.2.0"])
        steered = [case for case in runs if "deadline" not in case[1]]
        if triggerer == "up":
            # A worker reads this edit before the scheduler knows of it.
            early = runs["inserted", "signal"]
            airflow.kill("dag-processor")
            edit(airflow, triggerer)
            act(steered)
            airflow.launch("triggerer")
            wait_until(lambda: "to learn of new tasks" in early.log("wait"), "the worker")
            airflow.launch("dag-processor")
            for run in runs.values():
                run.await_end()
        else:
            edit(airflow, triggerer)
            parse(airflow, triggerer)
            act(steered)

    assert {case: succeeded(run) for case, run in runs.items()} == AFTER_AN_EDIT
    templated = runs.pop(("templated", "deadline"))
    assert (templated.states()["wait"], templated.tasks()["wait"]["try_number"]) == ("failed", 1)
    assert "MISSING_NEXT_MODULE: on_signal was rendered as 'refund'" in templated.log("wait")
    assert {run.info()["state"] for run in runs.values()} == {"success"}
    for dag in ("effects", "same_version"):
        assert len(airflow.records(runs[dag, "deadline"], "callback")) == 1
    events = airflow.call("GET", "/assets/events", source_dag_id=f"{triggerer}_effects")
    assert events["total_entries"] == 1
