"""Making and following the links that answer a wait without a login.

``DelayHook.signal_link`` makes one in a task. ``web.signal_links`` follows it when somebody presses its
button.
"""

import re
from datetime import timedelta
from enum import Enum, auto

from airflow.sdk.configuration import conf

from airflow_delay_provider import settings
from airflow_delay_provider.commands import Given
from airflow_delay_provider.errors import InvalidArgument
from airflow_delay_provider.ledger.conditions import notices, signal_links
from airflow_delay_provider.ledger.conditions.signal_links import Link
from airflow_delay_provider.ledger.store import receipts
from airflow_delay_provider.ledger.store.database import Ledger
from airflow_delay_provider.ledger.store.model import Attempt, Delay

# Not under /delays, so that a proxy can expose this path alone.
PATH = "/delay-links"
_USUAL_LIFE = timedelta(days=30)
_TOKEN = re.compile(f"[0-9a-f]{{{2 * signal_links.TOKEN_BYTES}}}")


class Pressed(Enum):
    DONE = auto()
    ALREADY_DONE = auto()
    TOO_LATE = auto()


def base_url() -> str:
    base = settings.link_base_url() or str(conf.get("api", "base_url", fallback="")).strip()
    if not re.match(r"https?://[^/\s]", base, re.IGNORECASE):
        raise InvalidArgument(
            "a link needs the address at which people reach Airflow, such as https://airflow.example.com. "
            "Set [delay] link_base_url or [api] base_url on the workers."
        )
    return base.rstrip("/")


def _unnamed_sender(ledger: Ledger, given: Given, attempt: Attempt) -> str:
    """Name the sender of a link without ``by``, so that the link which a retry makes is no second vote."""
    return f"link {receipts.derive_id(ledger, attempt, receipts.digest('link', given['key']))[:12]}"


def make(ledger: Ledger, given: Given, attempt: Attempt) -> tuple[str, str]:
    """Return the address of a new link to the task's own run, and the token in it."""
    base = base_url()
    link = Link(
        dag_id=attempt.dag_id,
        run_id=attempt.run_id,
        key=given["key"],
        signal_data=given.get("data", "{}"),
        sender=given.get("by") or _unnamed_sender(ledger, given, attempt),
        label=given.get("label", "Confirm"),
        ends_at=ledger.now() + given.get("valid_for", _USUAL_LIFE),
    )
    token = signal_links.create(ledger, link)
    return f"{base}{PATH}/{token}", token


def read_token(text: str) -> str | None:
    """Return the token at the end of an address, if it has the form of one."""
    token = text.strip("/ ").lower()
    return token if _TOKEN.fullmatch(token) else None


def find(ledger: Ledger, token: str) -> Link | None:
    return signal_links.find(ledger, token, ledger.now())


def _waiting(ledger: Ledger, link: Link) -> list[Delay]:
    return [row for row in signal_links.waiting_for(ledger, link) if "signal" in row.actions]


def press(ledger: Ledger, link: Link) -> Pressed:
    """Send the link's signal, unless it has been sent or comes too late."""
    # Airflow's models are slow to import, and a task that makes a link has no use for them.
    from airflow_delay_provider.airflow_internals.metadata import answerable

    run, now = (link.dag_id, link.run_id), ledger.now()
    can_be_heard = answerable.is_live(*run) and (
        _waiting(ledger, link) or answerable.has_a_wait_to_come(*run)
    )
    if not can_be_heard:
        # The wait may have been ended by this very link, even by a press at this same moment.
        return Pressed.ALREADY_DONE if signal_links.is_used(ledger, link) else Pressed.TOO_LATE
    is_first_press = signal_links.use(ledger, link, now)
    # The waits are read again, so that one which is armed meanwhile is either found here or finds the notice
    # itself. A second press does this too, in case the first was cut short.
    notices.collect(ledger, _waiting(ledger, link), now)
    return Pressed.DONE if is_first_press else Pressed.ALREADY_DONE
