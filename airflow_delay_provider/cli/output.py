"""Prints records and messages for ``handlers``, as tables for people or as JSON or YAML for programs.

Airflow's own console turns numbers into text and reads markup in a key, so it is not used.
"""

import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import yaml  # type: ignore[import-untyped]
from tabulate import tabulate  # type: ignore[import-untyped]

Record = Mapping[str, Any]
FOR_PROGRAMS = ("json", "yaml")


def inert(text: str) -> str:
    """Spell out the characters that a terminal would act on or hide."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def tell(message: str) -> None:
    """Say something to the person, apart from the output."""
    print(inert(message), file=sys.stderr)


def _cell(value: object) -> str:
    if isinstance(value, dict):
        return inert(json.dumps(value, ensure_ascii=False))
    return "" if value is None else inert(str(value))


def print_document(document: object, output: str) -> None:
    """Print JSON or YAML. Both are plain ASCII, with everything else escaped."""
    if output == "json":
        print(json.dumps(document, indent=2))
    else:
        print(yaml.safe_dump(document, sort_keys=False), end="")


def print_records(records: Sequence[Record], output: str, columns: Sequence[str] = ()) -> None:
    """Print records whole for a program, and for a person only ``columns``, if given."""
    if output in FOR_PROGRAMS:
        print_document(records, output)
    elif records:
        columns = columns or list(records[0])
        rows = [[_cell(record[column]) for column in columns] for record in records]
        print(tabulate(rows, columns, "presto" if output == "table" else "plain", disable_numparse=True))


def print_fields(record: Record) -> None:
    """Print a line for each field that has a value."""
    width = max(map(len, record))
    for name, value in record.items():
        if value is not None:
            print(f"{name:{width}}  {_cell(value)}")


def print_record(record: Record, output: str) -> None:
    if output in FOR_PROGRAMS:
        print_document(record, output)
    else:
        print_fields(record)


def progress() -> Callable[[int, int], None]:
    """Return a function that tells how far work of several batches is, at most once a second."""
    told_at = None

    def report(done: int, total: int) -> None:
        nonlocal told_at
        if done < total and (told_at is None or time.monotonic() - told_at >= 1):
            told_at = time.monotonic()
            tell(f"{done:,} of {total:,} done.")

    return report
