"""The sentence that says what a resume or a signal leads to, for the answers of ``action_routes``."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import sqlalchemy as sa

from airflow_delay_provider.airflow_internals.metadata import joins
from airflow_delay_provider.ledger.store.model import Delay

# Each takes a query of Airflow's database.
MOST_DESCRIBED = 10


def _names(task_ids: Iterable[str]) -> str:
    return " and ".join(f"`{task_id}`" for task_id in sorted(task_ids))


def _work(delay: Delay, first_tasks: Mapping[str, list[str]]) -> str:
    if not delay.is_pause:
        return f"A run of `{delay.target_dag_id}` starts."
    if not first_tasks:
        # Airflow does not tell, so only what the row names is known.
        named = delay.on_signal if delay.signalled_at else delay.next_module
        return f"The wait ends, and `{named}` is next." if named else "The wait ends."
    verb = "is" if len(first_tasks) == 1 else "are"
    sentences = [f"The wait ends, and {_names(first_tasks)} {verb} next."]
    sentences += [
        f"`{task}` still waits for {_names(others)}." for task, others in first_tasks.items() if others
    ]
    return " ".join(sentences)


def of(action: str, delays: Sequence[Delay]) -> dict[int, str]:
    """Describe the first few delays, by id. For a signal they are given as they are once they have it."""
    described = delays[:MOST_DESCRIBED] if action in ("resume", "signal") else []
    first_tasks = {}
    # An action works while Airflow's database is down, so its answer must too.
    with suppress(sa.exc.SQLAlchemyError):
        first_tasks = joins.after(pauses) if (pauses := [each for each in described if each.is_pause]) else {}

    def sentence(delay: Delay) -> str:
        if action == "signal" and not delay.signalled_at:
            received, needed = delay.signals_received, delay.options.signals
            return f"That makes {received} of {needed} signals, so the wait goes on."
        return _work(delay, first_tasks.get(delay.id, {}))

    return {delay.id: sentence(delay) for delay in described}
