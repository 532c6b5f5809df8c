"""``Window``, as a DAG's author writes it. It only holds the values: ``schedule`` reads them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, tzinfo
from typing import TYPE_CHECKING

from airflow_delay_provider.timing.days_off import without_calendars

if TYPE_CHECKING:
    from airflow.sdk import XComArg

    _Text = str | XComArg


@dataclass(frozen=True, repr=False)
class Window:
    """When a delay may end. Any field may be a template, so the operator validates them, not this class.

    :param days: Ranges or lists, such as ``"mon-fri"`` or ``"mon,wed"``. Default: every day.
    :param hours: Ranges such as ``"09:00-13:00, 14:00-18:00"``, which may cross midnight, or a dict of
        them by day, which also sets the days. Default: all hours.
    :param timezone: A name such as ``"Europe/Madrid"``, an offset or a ``tzinfo``. Default: the DAG's.
    :param holidays: A country (``"ES"``), a subdivision (``"US-CA"``), a market (``"NYSE"``), a calendar of
        the ``holidays`` package, a date, a range (``"2031-12-24..2031-12-31"``), or a list of those.
    """

    days: _Text | Collection[_Text] | None = None
    hours: _Text | Sequence[_Text] | Mapping[str, _Text | Sequence[_Text]] | None = None
    timezone: _Text | tzinfo | None = None
    holidays: _Text | date | Collection[_Text | date | Mapping[date, str]] | None = None

    def __post_init__(self) -> None:
        # A calendar is a dict that fills itself on demand, and Airflow would render it to an empty one.
        object.__setattr__(self, "holidays", without_calendars(self.holidays))

    def __repr__(self) -> str:
        # It ends up in the serialized DAG, and the order of a set differs from one process to the next.
        given = (
            f"{name}={sorted(value, key=str) if isinstance(value, set | frozenset) else value!r}"
            for name, value in vars(self).items()
            if value is not None
        )
        return f"Window({', '.join(given)})"
