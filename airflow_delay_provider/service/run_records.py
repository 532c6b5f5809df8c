"""Short records of the runs in a list, of which ``list_retries`` and ``scheduling`` keep millions in memory.

A record has two digests: of its *subject*, which says what run is meant, and of what was *asked* for that
run. Receipts store records for 30 days, so never change how one is made.
"""

from collections import defaultdict
from hashlib import blake2b
from operator import attrgetter

from airflow_delay_provider.ledger.keys.series import Rule
from airflow_delay_provider.ledger.store import receipts
from airflow_delay_provider.ledger.store.model import DelayRequest
from airflow_delay_provider.service.run_arguments import DelayedRun
from airflow_delay_provider.wait import Wait

_SUBJECT_BYTES, _ASKED_BYTES = 8, 6
RECORD_BYTES = _SUBJECT_BYTES + _ASKED_BYTES
_unstated_rules = attrgetter("duration", "delay_amount", "delay_unit", "business_time", "jitter")
_NO_UNSTATED_RULES = _unstated_rules(Wait())


def packed(subject: str, asked: str) -> bytes:
    return (
        blake2b(subject.encode(), digest_size=_SUBJECT_BYTES).digest()
        + blake2b(asked.encode(), digest_size=_ASKED_BYTES).digest()
    )


def record_of(request: DelayRequest, rule: Rule, given: DelayedRun) -> bytes:
    """Return the record by which a retry knows a run, although its time may be "now" in each try."""
    data = request.continuation_data
    # Where a key can have many runs or items, only their data tells a retry which of them it has sent.
    subject = f"{request.target_dag_id}/{request.client_id}/{request.key}/{data if rule.is_additive else ''}"
    has_at = given.at is not None or given.until is not None
    at = receipts.part_for(request.stated_at) if has_at and request.stated_at else False
    return packed(
        subject, f"{at} {rule.if_waiting} {_flow_text(request, rule)} {data}{_wait_text(given, request)}"
    )


def also_asking(record: bytes, more: str) -> bytes:
    """Return a record with the same subject, whose digest of what was asked also covers ``more``."""
    return record[:_SUBJECT_BYTES] + blake2b(record + more.encode(), digest_size=_ASKED_BYTES).digest()


def _wait_text(given: DelayedRun, request: DelayRequest) -> str:
    """Return the rules that the stated time does not show. Without any it is empty, as in stored records."""
    values, window = _unstated_rules(given), request.options.time_window
    return "" if values == _NO_UNSTATED_RULES and window is None else f" {[*map(str, values), window]}"


def _flow_text(request: DelayRequest, rule: Rule) -> str:
    """Spelled out, so that stored records stay the same when ``Rule`` changes."""
    options = request.options
    if not (options.rate or options.expires_after or rule.max_wait or rule.max_items):
        return ""
    fields = f"if_waiting={rule.if_waiting!r}, max_wait={rule.max_wait!r}, collect={rule.collect}"
    fields += f", syncs={rule.syncs}, is_stated={rule.is_stated}"
    fields += f", max_items={rule.max_items}" if rule.max_items else ""
    return f"(Rule({fields}), {request.throttle!r}, {options.dump()!r})"


class Records:
    """A collection of records, packed into 4,096 buckets by their first bits.

    :param width: The bytes of each entry, which is a record and whatever its owner puts after it.
    """

    def __init__(self, width: int = RECORD_BYTES) -> None:
        self._width = width
        self._buckets: dict[int, bytearray] = defaultdict(bytearray)

    def _bucket(self, record: bytes) -> bytearray:
        return self._buckets[record[0] << 4 | record[1] >> 4]

    def add(self, entry: bytes) -> None:
        self._bucket(entry).extend(entry)

    def find(self, record: bytes) -> bytes | None:
        """Return the entry with this record, or else one with its subject."""
        # Digests are random bytes, so a search finds none by accident across two entries.
        bucket = self._bucket(record)
        if (with_subject := bucket.find(record[:_SUBJECT_BYTES])) < 0:
            return None
        start = max(with_subject, bucket.find(record))
        return bytes(bucket[start : start + self._width])

    def remove(self, entry: bytes) -> None:
        bucket = self._bucket(entry)
        start = bucket.index(entry)
        del bucket[start : start + self._width]
