"""``airflow delays``, through Airflow's own parser."""

import csv
import getpass
import io
import json
from datetime import UTC, datetime, timedelta
from unittest.mock import ANY

import pytest
import yaml
from airflow._shared.secrets_masker import mask_secret

from airflow_delay_provider import DelayHook
from airflow_delay_provider.ledger.conditions import blocked_targets
from airflow_delay_provider.ledger.conditions.blocked_targets import Cause
from airflow_delay_provider.ledger.lifecycle import delayed_runs
from airflow_delay_provider.ledger.reading import queries
from airflow_delay_provider.ledger.store.model import Status, iso, utcnow
from devtools.processes import free_port
from tests.support import arm, arm_many, attempt, end, end_task, fire, on_sqlite, steer

HOSTILE = "[bold red]x[/nothing] :smile: \x1b[2J\x9b\u202e\r\nforged"


def ids(result):
    assert result.code == 0, result.err
    return [record["id"] for record in json.loads(result.out)]


def findings(cli):
    return {
        found["check"]: (found["status"], found["detail"]) for found in json.loads(cli("check -o json").out)
    }


def executed(ledger, days_ago):
    row = arm(ledger, seconds=-days_ago * 86400 - 2)
    return end(ledger, row, row.scheduled_at + timedelta(seconds=2))


def test_migrate_mends_what_the_other_commands_report(cli, database, use_connection):
    use_connection(database.connection)
    assert cli("list").err.startswith("MISSING_TABLE")
    status, detail = findings(cli)["ledger"]
    assert status == "fault"
    assert "airflow delays migrate" in detail
    assert cli("migrate") == (0, "Migrated the ledger.\n", "")
    assert cli("migrate") == (0, "The ledger is up to date.\n", "")
    assert findings(cli)["ledger"][0] == "ok"


@pytest.mark.parametrize(
    "line", ["migrate", "check", "list", "show 1", "cancel 1 -y", "purge --older-than 1d"]
)
def test_an_unreachable_ledger_gives_a_message_without_its_password(cli, use_connection, line):
    use_connection(
        {"conn_type": "postgres", "host": "127.0.0.1", "port": free_port(), "password": "hunter22"}
    )
    code, out, err = cli(line)
    assert code == 1
    assert "SCHEDULE_ERROR" in out + err
    assert "hunter22" not in out + err


def test_list_narrows_sorts_and_pages(cli, ledger):
    later = arm(ledger, seconds=7200, key="a", client_id=7).id
    sooner = arm(ledger, attempt(dag_id="other"), key="a").id
    within_grace = arm(ledger, seconds=-1).id
    overdue = arm(ledger, seconds=-600).id
    done = executed(ledger, 1).id
    between = iso(utcnow() + timedelta(minutes=90))
    expected = {
        "": [overdue, within_grace, sooner, later],
        "--status ALL": [done, overdue, within_grace, sooner, later],
        "--status ' Executed '": [done],
        "--status canceled": [],
        "--status overdue": [overdue],
        f"--status overdue --due-before {between}": [overdue],
        "--status overdue --due-before 2020-01-01": [],
        "--key ' a '": [sooner, later],
        "--dag-id other": [sooner],
        "--client-id 7": [later],
        f"--due-from {between}": [later],
        f"--key a --due-before {between}": [sooner],
        "--limit 2 --offset 1": [within_grace, sooner],
    }
    assert {flags: ids(cli(f"list -o json {flags}")) for flags in expected} == expected
    assert "--offset 3" in cli("list --limit 2 --offset 1").err
    assert cli("list --limit 4").err == ""
    assert "overdue by 10 minutes" in cli("list").out


@on_sqlite
@pytest.mark.parametrize(("output", "parse"), [("json", json.loads), ("YAML", yaml.safe_load)])
def test_output_for_programs_parses_and_keeps_types(cli, ledger, output, parse):
    data = {"big": 2**63 - 1, "no": None, "yes": True, "digits": "007", "long": "a 🎉 " * 200, "odd": HOSTILE}
    row = arm(ledger, seconds=-5, key="123", client_id=7, continuation_data=json.dumps(data))
    fire(ledger, row, row.scheduled_at + timedelta(seconds=1.5))
    shown = parse(cli(f"show {row.id} -o {output}").out)
    assert shown.pop("data") == data
    assert [event["action"] for event in shown.pop("history")] == ["armed", "executed"]
    assert [shown.pop(name) for name in ("signal", "signals", "signal_senders", "collected")] == [None] * 4
    expected = {"id": row.id, "key": "123", "client_id": 7, "overdue": False, "lateness_seconds": 1.5}
    assert shown == shown | expected | {"scheduled_at": iso(row.scheduled_at), "error_message": None}
    assert parse(cli(f"list --status all -o {output}").out) == [shown]
    assert parse(cli(f"list -o {output}").out) == []


@on_sqlite
@pytest.mark.parametrize("output", ["table", "plain", "json", "yaml"])
def test_hostile_text_stays_text_and_secrets_are_masked(cli, ledger, output):
    data = {HOSTILE: HOSTILE, "nested": [{"password": "hunter22"}]}
    row = arm(ledger, key=HOSTILE, continuation_data=json.dumps(data))
    results = [
        cli(f"list -o {output}"),
        cli(f"cancel -o {output}", "--key", HOSTILE, "--reason", HOSTILE, stdin="y\n"),
        cli(f"show {row.id} -o {output}"),
        cli("list --status", HOSTILE),
    ]
    for _, out, err in results:
        assert "[bold" in out + err
        assert "red]x[/nothing]" in out + err
        assert all(line.isprintable() and not line.startswith("forged") for line in (out + err).split("\n"))
    assert "***" in results[2].out
    assert "hunter22" not in results[2].out


@pytest.mark.parametrize(("verb", "action"), [("cancel", "cancelled"), ("resume", "resumed")])
def test_an_action_by_id_or_key_says_what_it_changed(cli, ledger, verb, action):
    alone, first, second = arm(ledger), arm(ledger, key="k"), arm(ledger, key="k", client_id=7)
    assert ids(cli(f"{verb} {alone.id} -y -o json --reason 'She replied'")) == [alone.id]
    assert ids(cli(f"{verb} --key k --client-id 7 -y -o json")) == [second.id]
    assert ids(cli(f"{verb} --key k --dag-id other -y -o json")) == []
    assert queries.get(ledger, first.id) == first
    event = DelayHook().history(alone.id)[-1]
    assert (event.action, event.reason) == (action, "She replied")
    assert getpass.getuser() in event.actor


@on_sqlite
def test_reschedule_moves_to_a_time_from_now_or_from_the_deadline(cli, ledger):
    row, moment = arm(ledger), datetime(2081, 3, 4, 8, tzinfo=UTC)

    def move(flags):
        assert ids(cli(f"reschedule {row.id} -y -o json {flags}")) == [row.id]
        return queries.get(ledger, row.id).scheduled_at

    assert move("--until '2081-03-04 09:00+01:00'") == moment
    assert move("--extend --delay-amount 1,5 --delay-unit Hours") == moment + timedelta(minutes=90)
    assert utcnow() <= move("--delay-amount 2 --delay-unit days") - timedelta(days=2) <= utcnow()


@on_sqlite
@pytest.mark.parametrize(
    ("answer", "agrees"), [("", False), ("\n", False), ("n\n", False), (" YES \n", True)]
)
@pytest.mark.parametrize(
    "line",
    [
        *("cancel 1", "cancel --key k", "cancel --all -d dag", "resume 1", "reschedule 1 --until 2081-01-01"),
        *("signal --key k", "purge --older-than 1d", "purge --client-id 0"),
    ],
)
def test_without_yes_a_change_waits_for_consent(cli, ledger, line, answer, agrees):
    arm(ledger, key="k", on_signal="go")
    executed(ledger, 2)
    before = DelayHook().list()
    result = cli(line, stdin=answer)
    assert "[y/N]" in result.err
    assert (result.code, DelayHook().list() != before) == (0 if agrees else 1, agrees)


@on_sqlite
@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("show 99", "DELAY_NOT_FOUND"),
        ("show 99999999999999999999999", "DELAY_NOT_FOUND"),
        ("show order/1", "INVALID_ARGUMENT"),
        ("cancel", "INVALID_ARGUMENT"),
        ("cancel -y --dag-id dag", "INVALID_ARGUMENT"),
        ("cancel -y --key ' '", "INVALID_ARGUMENT"),
        ("cancel -y 1 --key k", "INVALID_ARGUMENT"),
        ("cancel -y 1 --dag-id other", "INVALID_ARGUMENT"),
        ("cancel -y --all", "INVALID_ARGUMENT"),
        ("cancel -y --all 1", "INVALID_ARGUMENT"),
        ("cancel -y --all --key-prefix ''", "INVALID_ARGUMENT"),
        ("signal -y --key k --data yes", "INVALID_DATA"),
        ("signal -y --key k --data ''", "INVALID_DATA"),
        ("hold -y --duration 1h", "INVALID_ARGUMENT"),
        ("hold -y --client-id 1", "INVALID_DELAY_AMOUNT"),
        ("release -y 9", "HOLD_NOT_FOUND"),
        ("purge -y", "INVALID_ARGUMENT"),
        ("purge -y --status all", "INVALID_ARGUMENT"),
        ("cancel -y 2", "DELAY_CONFLICT"),
        ("resume -y 2", "DELAY_CONFLICT"),
        ("reschedule -y 2 --until 2081-01-01", "DELAY_CONFLICT"),
        ("reschedule 1", "INVALID_DELAY_AMOUNT"),
        ("reschedule -y 1 --until 2020-01-01", "INVALID_EXECUTION_TIME"),
        ("reschedule -y 1 --until 03/04/2081", "INVALID_EXECUTION_TIME"),
        ("reschedule -y 1 --delay-amount 1", "INVALID_DELAY_UNIT"),
        ("reschedule -y 1 --delay-amount -1 --delay-unit h", "INVALID_DELAY_AMOUNT"),
        ("list --status done", "INVALID_ARGUMENT"),
        ("list --limit 10001", "INVALID_ARGUMENT"),
        ("list --offset 99999999999999999999", "INVALID_ARGUMENT"),
        *[
            (f"purge -y --older-than={age}", "INVALID_ARGUMENT")
            for age in ("1", "1m", "1M", "0d", "P0D", "P1M", "-1d")
        ],
    ],
)
def test_a_mistake_gives_its_code_and_changes_nothing(cli, ledger, line, code):
    arm(ledger, key="k")
    executed(ledger, 90)
    before = DelayHook().list()
    result = cli(line)
    assert (result.code, result.out, result.err.partition(":")[0]) == (1, "", code)
    assert DelayHook().list() == before


def test_purge_deletes_only_what_closed_long_enough_ago(cli, ledger):
    old, recent, waiting = executed(ledger, 31), executed(ledger, 29), arm(ledger, seconds=-90 * 86400)
    for age in ("30d", " 30 Days ", "720h", "P30D"):
        assert json.loads(cli("purge --dry-run -o json --older-than", age).out)["would_delete"] == 1
    assert len(DelayHook().list()) == 3
    assert json.loads(cli("purge --older-than 30d -y -o json").out)["deleted"] == 1
    assert [row.id for row in DelayHook().list()] == [waiting.id, recent.id]
    assert queries.history_of(ledger, old.id) == []


def test_check_reports_overdue_delays_but_allows_the_grace(cli, ledger):
    arm(ledger, seconds=-1)
    assert findings(cli)["overdue"][0] == "ok"
    arm(ledger, seconds=-31)
    status, detail = findings(cli)["overdue"]
    assert status == "fault"
    assert detail.startswith("1 overdue")


def test_check_reports_delayed_runs_that_fail_and_those_given_up_on(cli, ledger):
    row = arm(ledger, seconds=-1, target_dag_id="gone")
    assert findings(cli)["delayed runs"][0] == "ok"
    blocked_targets.note(ledger, "gone", Cause.BROKEN, "It is gone.", utcnow())
    assert findings(cli)["delayed runs"][0] == "fault"
    delayed_runs.give_up(
        ledger, "gone", blocked_targets.current(ledger)["gone"], utcnow() + delayed_runs.PATIENCE
    )
    assert queries.get(ledger, row.id).status == Status.ERROR
    assert findings(cli)["delayed runs"][0] == "warning"
    steer(ledger, "resume", row)
    blocked_targets.note(ledger, "gone", None, None, utcnow())
    assert findings(cli)["delayed runs"][0] == "ok"


def test_check_reports_a_ledger_at_another_revision(cli, ledger, database):
    database.run_script("UPDATE workflow_delays_version SET version_num = '0000'")
    status, detail = findings(cli)["ledger"]
    assert status == "fault"
    assert "revision '0000'" in detail


def test_show_masks_a_secret_however_deep_it_lies(cli, ledger):
    mask_secret("deeply-hidden")
    row = arm(ledger, continuation_data='{"a":' * 10 + '{"note":"deeply-hidden"}' + "}" * 10)
    assert '"note": "***"' in cli(f"show {row.id} -o json").out


@on_sqlite
def test_every_command_masks_reasons_and_errors(cli, ledger):
    mask_secret("loose-secret")
    row, reason = arm(ledger, key="k"), "--reason 'It said loose-secret'"
    arm(ledger, client_id=5)
    lines = [f"cancel -y {row.id} {reason}", f"show {row.id}", "list --status cancelled"]
    lines += [f"hold -y --client-id 5 --duration 1h {reason}", "holds", "list --status held"]
    for result in [*(cli(f"{line} -o json") for line in lines), cli("export --status all")]:
        assert "It said ***" in result.out
        assert "loose-secret" not in result.out


def test_all_acts_on_a_filter_counts_first_and_tells_its_progress(cli, ledger):
    arm_many(ledger, 501, "bulk/")
    other = arm(ledger, key="bulky")
    line = "cancel --all --key-prefix bulk/ -o json"
    dry_run = json.loads(cli(f"{line} --dry-run").out)
    assert dry_run == {"would_change": 501, "missed": {}, "repeat": False, "preview": ANY}
    _, out, err = cli(line, stdin="y\n")
    assert json.loads(out) == {"changed": 501, "missed": {}, "repeat": False}
    assert "(501 now)" in err
    assert "500 of 501 done" in err
    assert ids(cli("list -o json")) == [other.id]


@on_sqlite
def test_a_cancel_or_a_signal_by_key_says_that_it_is_remembered(cli, ledger):
    row = arm(ledger, key="k", on_signal="go")
    assert "remembered" not in cli("cancel --key other --dry-run").err
    assert "cancel is remembered" in cli("cancel -y --key other").err
    result = cli("signal -y --key k --data - -o json", stdin='{"ok": true, "password": "hunter22"}')
    assert ids(result) == [row.id]
    assert "signal is remembered" in result.err
    shown = json.loads(cli(f"show {row.id} -o json").out)
    assert (shown["signal"], shown["history"][-1]["action"]) == ({"ok": True, "password": "***"}, "signalled")


@on_sqlite
def test_every_change_takes_a_request_id(cli, ledger, any_target):
    first, second = (arm(ledger, attempt(map_index=n), key="k", on_signal="go") for n in range(2))
    for line in [
        f"reschedule -y --ids {first.id} {second.id} --map-index 1 --extend --duration 1h",
        "signal -y --key k",
        f"resume -y {second.id}",
        "cancel -y --key k",
        "schedule --target-dag-id target --key s --duration 2s --if-waiting add",
        "hold -y --client-id 5 --duration 1h",
        "release -y 1",
    ]:
        answer, state = cli(f"{line} --request-id 7"), DelayHook().list() + DelayHook().holds(ended=True)
        again = cli(f"{line} --request-id 7 -o json")
        assert (answer.code, again.code) == (0, 0), answer.err + again.err
        assert "had come before" in again.err or json.loads(again.out)["repeat"]
        assert DelayHook().list() + DelayHook().holds(ended=True) == state
    assert [DelayHook().history(row.id)[1].action for row in (first, second)] == ["signalled", "moved"]
    assert cli("cancel -y --key other --request-id 7").err.startswith("DELAY_CONFLICT")


@on_sqlite
def test_schedule_takes_the_arguments_of_flow_control(cli, ledger, any_target):
    flags = "--throttle mail --limit 5 --per 1m --max-wait 10m --collect --expires-after 1h --lookback 1d"
    for data in "12":
        answer = cli(
            f"schedule --target-dag-id target --key k --time-of-day 9am {flags} --data {data} -o json"
        )
    shown = json.loads(cli(f"show {json.loads(answer.out)['id']} -o json").out)
    assert (shown["throttle"], shown["collected"]) == ("mail", [{"value": 1}, {"value": 2}])
    assert "has no limit" in cli("schedule --target-dag-id target --key k --throttle mail").err


def test_a_hold_is_listed_shown_on_its_delays_and_released(cli, ledger):
    row = arm(ledger, seconds=-600, client_id=5)
    assert cli("hold --client-id 5 --duration 2h", stdin="n\n").code == 1
    hold = json.loads(cli("hold -y --client-id 5 --duration 2h -o json").out)
    assert hold.pop("repeat") is False
    assert json.loads(cli("holds -o json").out) == [hold]
    assert "held, goes in " in cli("list").out
    assert (ids(cli("list --status overdue -o json")), findings(cli)["overdue"][0]) == ([], "ok")
    assert cli(f"release -y {hold['id']}").code == 0
    assert (ids(cli("holds -o json")), ids(cli("holds --ended -o json"))) == ([], [hold["id"]])
    assert ids(cli("list --status overdue -o json")) == [row.id]


@on_sqlite
def test_the_history_is_exported_with_a_line_for_each_event(cli, ledger):
    row = arm(ledger, key="k")
    cli(f"cancel -y {row.id} --reason Paid")
    lines = csv.DictReader(cli("export --history --status all").out.splitlines())
    assert [(line["action"], line["reason"]) for line in lines] == [("armed", ""), ("cancelled", "Paid")]


def test_an_export_keeps_keys_and_reasons_as_text(cli, ledger):
    values = ["=1+1", "+1", "-1", "@a", "007", "TRUE", "false", "Jan-1", "MAR1", "Sept 2", "Dez/24", "WAHR"]
    texts = ['a,"b"\r\nc', "é", "marketing/1", "order-17"]
    for key in values + texts:
        cli("cancel -y --reason==A1", str(arm(ledger, key=key, client_id=-1).id))
    exported = cli("export --status cancelled").out
    assert exported.startswith("\ufeffid,")
    lines = list(csv.DictReader(io.StringIO(exported, newline="")))
    assert [line["key"] for line in lines] == [f"'{key}" for key in values] + texts
    assert {(line["error_message"], line["client_id"]) for line in lines} == {("'=A1", "-1")}
    assert cli("export").out.count("\n") == 1


def test_purge_erases_a_tenant_and_says_what_stays(cli, ledger):
    gone, waiting = arm(ledger, key="k", client_id=5), arm(ledger, client_id=5)
    other = executed(ledger, 1)
    cli("cancel -y --key k --client-id 5")
    end_task(ledger, gone)
    _, out, err = cli("purge -y --client-id 5 -o json")
    assert (json.loads(out)["deleted"], json.loads(out)["remembered"]) == (1, 1)
    assert "stay (1)" in err
    assert [row.id for row in DelayHook().list()] == [other.id, waiting.id]
