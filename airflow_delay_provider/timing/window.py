"""The window as its user writes it."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Window:
    """When a delay may end. Any field may be a template, so the operator validates them, not this class.

    :param days: Ranges or lists, such as ``"mon-fri"`` or ``"mon,wed"``. Default: every day.
    :param hours: A range such as ``"09:00-17:00"``, which may cross midnight. Default: all hours.
    :param timezone: A name such as ``"Europe/Madrid"``, an offset or a ``tzinfo``. Default: the DAG's.
    :param holidays: A country (``"ES"``), a subdivision (``"US-CA"``), or a list of those and of dates.
    """

    days: object = None
    hours: object = None
    timezone: object = None
    holidays: object = None

    def __repr__(self) -> str:
        # It ends up in the serialized DAG, and the order of a set differs from one process to the next.
        given = (
            f"{name}={sorted(value, key=str) if isinstance(value, set | frozenset) else value!r}"
            for name, value in vars(self).items()
            if value is not None
        )
        return f"Window({', '.join(given)})"
