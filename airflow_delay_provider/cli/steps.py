"""The steps that the handlers of all commands share: reading flags, asking, and ending on an error."""

import getpass
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from airflow_delay_provider import commands
from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.airflow_internals.interfaces.command_line import suppress_logs_and_warning
from airflow_delay_provider.airflow_internals.interfaces.masking import masked
from airflow_delay_provider.cli.output import (
    inert,
    tell,
)
from airflow_delay_provider.commands import Given
from airflow_delay_provider.errors import DelayError, InvalidData
from airflow_delay_provider.ledger.reading.filters import Filter
from airflow_delay_provider.service import (
    filtering,
)
from airflow_delay_provider.service.callers import Caller
from airflow_delay_provider.timing.text import tidy

Command = Callable[[Namespace], None]


def handler(run: Command) -> Command:
    """Make a handler end with exit code 1 and a message on a coded error, and not with a traceback."""

    # Airflow logs to stdout, which would spoil JSON and YAML.
    @suppress_logs_and_warning
    @wraps(run)
    def command(args: Namespace) -> None:
        try:
            run(args)
        except DelayError as error:
            raise SystemExit(inert(masked(str(error)))) from None
        except BrokenPipeError:
            # The reader, such as `head`, has had enough. Python would complain as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    return command


def confirm(question: str) -> None:
    tell(f"{question} [y/N]")
    with suppress(EOFError, KeyboardInterrupt):
        if tidy(input()) in ("y", "yes"):
            return
    raise SystemExit("Nothing was changed. Answer yes, or pass --yes.")


def system_user() -> Caller:
    return Caller(f"system user {getpass.getuser()}")


def read_flags(command: Any, args: Namespace, **assembled: Any) -> Given:
    """Read a command from its flags. ``assembled`` has the fields that are made of several flags."""
    given = {name: getattr(args, name) for name in commands.fields_of(command) if name not in assembled}
    if "data" in given:
        given["data"] = _data(args)
    return filtering.read(command, given | assembled)


def read_filter(args: Namespace) -> Filter:
    return filtering.resolve(open_ledger(), read_flags(commands.Where, args))


def _data(args: Namespace) -> Any:
    try:
        return None if args.data is None else json.loads(sys.stdin.read() if args.data == "-" else args.data)
    except (ValueError, RecursionError) as error:
        raise InvalidData(f"""--data is not JSON: {error}. Write it as '{{"approved": true}}'.""") from None
