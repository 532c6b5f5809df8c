"""The tests that ``test_skip_delays`` runs in a process with an Airflow database, as a user would."""

from datetime import timedelta

import pytest
from airflow.dag_processing.dagbag import DagBag

from airflow_delay_provider import DelayError, DelayHook
from airflow_delay_provider.ledger.store.model import iso
from airflow_delay_provider.testing import skip_delays


@pytest.fixture(scope="module")
def dags():
    return DagBag().dags


def states(run):
    return {ti.task_id: ti.state for ti in run.get_task_instances()}


def test_branches_and_mapped_delays_pass_with_their_real_output(dags):
    with skip_delays() as delays:
        run = dags["skipped"].test()
        assert {row.status for row in DelayHook().list()} == {"executed"}
    assert states(run) == dict.fromkeys(("choose", "chosen", "each", "last"), "success") | {
        "other": "skipped"
    }
    choose, *each = sorted(delays, key=lambda delay: delay.map_index)
    assert [(delay.map_index, delay.duration.days) for delay in each] == [(0, 10), (1, 20)]
    assert (choose.dag_id, choose.task_id, choose.client_id) == ("skipped", "choose", 7)
    info = {"scheduledAt": iso(choose.scheduled_at), "delayAmount": 30, "delayUnit": "days"}
    received = run.get_task_instance("chosen").xcom_pull(task_ids="chosen")
    assert received == choose.output == {"n": 1, "delayInfo": info}


def test_a_mistake_fails_as_in_production(dags):
    with skip_delays() as delays:
        run = dags["example_batches"].test(run_conf={"delay_unit": "weeks"})
    assert states(run) == {"first_batch": "success", "wait": "failed", "second_batch": "upstream_failed"}
    assert delays == []


def test_a_delayed_run_is_recorded_and_its_output_drives_the_target(dags):
    with skip_delays() as delays:
        assert dags["example_close_account"].test().state == "success"
    (delay,) = delays
    assert (delay.key, delay.duration) == ("account/7", timedelta(days=30))
    assert dags[delay.trigger_dag_id].test(run_conf=delay.output).state == "success"


def test_runs_scheduled_in_bulk_are_recorded(dags):
    with skip_delays() as delays:
        assert dags["example_schedule_reminders"].test().state == "success"
    recorded = sorted((delay.trigger_dag_id, delay.output["customer"]) for delay in delays)
    assert recorded == [("example_remind", number) for number in "123"]


def test_the_record_of_a_delayed_run_follows_an_extension(dags):
    with skip_delays() as delays:
        dags["example_close_account"].test()
        (before,) = delays
        DelayHook().reschedule(key=before.key, duration="4h", extend=True)
        assert [each.scheduled_at - before.scheduled_at for each in delays] == [timedelta(hours=4)]


def test_a_named_delay_is_cancelled(dags):
    with skip_delays(cancel=["wait2"]) as delays:
        run = dags["example_sequence"].test()
    assert [states(run)[f"mail{number}"] for number in (1, 2, 3)] == ["success", "success", "skipped"]
    assert [delay.status for delay in delays] == ["executed", "cancelled"]


@pytest.mark.parametrize(("signal", "taken"), [({"wait": {"approved": True}}, "proceed"), ({}, "escalate")])
def test_a_named_delay_gets_a_signal(dags, signal, taken):
    with skip_delays(signal=signal) as delays:
        run = dags["example_approval"].test()
    assert [task for task in ("proceed", "escalate") if states(run)[task] == "success"] == [taken]
    assert delays[0].output["signal"] == signal.get("wait")


def test_flow_control_passes_without_a_wait(dags):
    with skip_delays(signal={"wait": [{"by": "ana"}, {"by": "bo"}]}):
        assert states(dags["example_vote"].test())["approve"] == "success"
    with skip_delays() as delays:
        for dag_id in ("example_newsletter", "example_invoice_mail"):
            assert dags[dag_id].test(run_conf={"limit": 1, "per": "1d"}).state == "success"
        for dag_id in (
            "example_digest",
            "example_drip",
            "example_drip",
            "example_dunning",
            "example_meeting",
        ):
            assert set(states(dags[dag_id].test()).values()) == {"success"}
    assert delays[2].output["collected"] == [{"comment": "Looks good"}]
    assert {delay.status for delay in delays} == {"executed"}


def test_the_hook_in_a_task_acts_as_in_production(dags):
    with skip_delays() as delays:
        run = dags["self_steering"].test()
    assert [(delay.task_id, delay.status) for delay in delays] == [
        ("wait", "executed"),
        ("later", "cancelled"),
    ]
    assert (states(run)["answered"], delays[0].output["signal"]) == ("success", {"early": True})


def test_a_name_that_armed_no_delay_is_a_mistake(dags):
    with pytest.raises(DelayError, match="'wiat' armed no delay"), skip_delays(cancel=["wiat"]):
        dags["example_batches"].test()


def test_after_the_block_the_configured_ledger_is_back():
    with skip_delays():
        assert DelayHook().list() == []
    with pytest.raises(DelayError, match="'absent'"):
        DelayHook().list()
