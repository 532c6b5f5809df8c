"""The reference names exactly what the code has. If a test fails here, a page needs to follow the code."""

import dataclasses
import inspect
import re
from typing import get_args, get_type_hints

import pytest

from airflow_delay_provider import (
    Debounce,
    DelayedRun,
    DelayedRunOperator,
    DelayHook,
    DelayOperator,
    Throttle,
    Window,
    __version__,
    commands,
    errors,
)
from airflow_delay_provider.cli.definition import get_cli_commands
from airflow_delay_provider.keeper.jobs import JOBS
from airflow_delay_provider.ledger.keys.series import Outcome
from airflow_delay_provider.ledger.store import schema
from airflow_delay_provider.operators.base import BaseDelayOperator
from airflow_delay_provider.provider_info import OPTIONS
from airflow_delay_provider.testing import SkippedDelay, skip_delays
from airflow_delay_provider.web import outputs
from airflow_delay_provider.web.app import create_app
from tests.docs.pages import Page, page, quoted
from tests.support import ROOT, arm

FILTER = set(commands.fields_of(commands.Where))


def parameters_of(function):
    """Return the names that a function takes, apart from ``self`` and ``**kwargs``."""
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind != each.VAR_KEYWORD} - {"self"}


def fields_of(dataclass):
    return {field.name for field in dataclasses.fields(dataclass)}


def listed_in(cell, filter_names):
    """Return the names in a cell of a table, where "the filter" stands for all of its fields."""
    return quoted(cell) | (filter_names if "the filter" in cell.lower() else set())


TABLES = [
    ("operators.md", "Arguments", parameters_of(BaseDelayOperator.__init__)),
    ("operators.md", "Only DelayOperator", parameters_of(DelayOperator.__init__)),
    ("operators.md", "Only DelayedRunOperator", parameters_of(DelayedRunOperator.__init__)),
    ("delayed-runs.md", "The fields of DelayedRun", fields_of(DelayedRun)),
    ("delayed-runs.md", "Outcomes", {outcome.value for outcome in Outcome}),
    ("times.md", "Window", fields_of(Window)),
    ("flow-control.md", "Throttles", fields_of(Throttle)),
    ("flow-control.md", "Bursts and digests", fields_of(Debounce)),
    ("actions.md", "The filter", FILTER),
    ("holds.md", "Placing a hold", set(commands.fields_of(commands.PlaceHold))),
    ("delays.md", "Statuses", set(commands.STATUSES) - {"all"}),
    ("testing.md", "Arguments", parameters_of(skip_delays)),
    ("testing.md", "The records", fields_of(SkippedDelay)),
]


@pytest.mark.parametrize(("name", "heading", "in_code"), TABLES, ids=[f"{n}: {h}" for n, h, _ in TABLES])
def test_a_table_has_the_names_of_the_code(name, heading, in_code):
    assert page(f"reference/{name}").names(heading) == in_code


def test_the_hooks_methods_and_their_arguments():
    in_code = {}
    for name, method in vars(DelayHook).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            in_code[name] = parameters_of(method)
            if unpacked := inspect.getfullargspec(method).varkw:
                (command,) = get_args(get_type_hints(method)[unpacked])
                in_code[name] |= set(commands.fields_of(command))

    rows = page("reference/hook.md").rows("Methods")
    assert {name.strip("`"): listed_in(arguments, FILTER) for name, _, arguments in rows} == in_code


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_what_the_hook_returns(ledger):
    hook_page = page("reference/hook.md")
    changed = DelayHook().cancel(arm(ledger).id)
    assert hook_page.names("What an action returns") == set(vars(changed))
    assert hook_page.names("A delay") == set(changed[0])


def test_the_commands_and_their_flags():
    (group,) = get_cli_commands()
    explained_once = {"--output", "--verbose", "--yes"}
    in_code = {}
    for command in group.subcommands:
        flags = {flag for argument in command.args for flag in argument.flags if flag.startswith("--")}
        in_code[command.name] = flags - explained_once
    # Its flags are Airflow's own, so the page only says whose they are.
    in_code["db-clean"] = {"airflow db clean"}

    filter_flags = {"--" + name.replace("_", "-") for name in FILTER}
    rows = page("reference/cli.md").rows("Commands")
    assert {name.strip("`"): listed_in(flags, filter_flags) for name, _, flags in rows} == in_code


def test_the_routes():
    in_code = set()
    for path, methods in create_app(None).openapi()["paths"].items():
        route = re.sub(r"\{\w+\}", "{id}", path.removeprefix("/api/v1"))
        in_code |= {f"{method.upper()} {route}" for method in methods}
    assert {name for name in page("reference/rest-api.md").names() if " /" in name} == in_code


def test_the_fields_of_answers():
    rest = page("reference/rest-api.md")
    for heading, answer in [
        ("Steering", outputs.ActionAnswer),
        ("Scheduling a run", outputs.SchedulePreview),
    ]:
        assert {name for name in rest.names(heading) if " /" not in name} == set(answer.model_fields)


def test_the_fields_of_a_delay_exist():
    assert page("reference/delays.md").names("Fields") - set(outputs.DelayDetail.model_fields) == set()


def test_the_settings_and_their_defaults():
    in_code = {name: option["default"] or "empty" for name, option in OPTIONS.items()}
    rows = page("reference/settings.md").rows()
    assert {name.strip("`"): default.strip("`") for name, default, _ in rows} == in_code


def test_the_error_codes():
    codes = {each.code for each in vars(errors).values() if inspect.isclass(each)}
    assert page("reference/errors.md").names() == codes - {errors.DelayError.code}


def test_the_ledgers_tables():
    assert page("running/ledger.md").names("Tables") == {*schema.metadata.tables, schema.VERSION_TABLE}


def test_the_keepers_jobs():
    assert {job for job, _ in page("running/how-it-works.md").rows("The keeper")} == set(JOBS)


def test_the_changelog_begins_with_this_version():
    assert Page(ROOT / "CHANGELOG.md").prose.startswith(f"# Changelog\n\n## {__version__}\n")
