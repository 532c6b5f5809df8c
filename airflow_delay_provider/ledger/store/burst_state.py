"""What a row's options keep of its burst, for ``keys.series`` and ``keys.bursts``.

Ledgers hold this JSON for years: add fields, and never change one.
"""

from datetime import datetime, timedelta

from airflow_delay_provider.ledger.store.stored import Stored


class Burst(Stored):
    """The delays of one key that have replaced each other. Only the last of them has this value.

    :param digest: Names the list of their data in ``items``, if they collect it.
    :param size: The bytes of that list, as JSON.
    :param count: How many requests it has taken.
    :param is_closed: Whether it takes no more requests, although its deadline may be ahead.
    :param max_items: With ``max_wait``, the caps of its latest request. They are kept only to be shown.
    """

    began_at: datetime
    digest: str | None = None
    size: int = 1
    count: int = 1
    is_closed: bool = False
    max_items: int | None = None
    max_wait: timedelta | None = None
