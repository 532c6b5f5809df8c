"""Checks for the values that a delay carries: its data, key, tenant and the reasons people give."""

import json
import re
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from airflow_delay_provider.errors import InvalidArgument, InvalidData

MAX_DATA_BYTES = 1024 * 1024
MAX_KEY_LENGTH = 255
MAX_REASON_LENGTH = 1000
_CLIENT_IDS = range(-(2**63), 2**63)
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_ESCAPED_NUL = re.compile(r"(?<!\\)(?:\\\\)*\\u0000")
# Airflow reads a mapping with one of these keys as an object to rebuild, so it would not come back equal.
_RESERVED_KEY = re.compile(r'[{,]"(__classname__|__id__|__type|__var)":')
_CONVERTED_KEY = re.compile(r'[{,]"(-?\d[^"]*|true|false|null)":')


def _refuse_repeated_keys(pairs: list[tuple[str, object]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("two of its keys, such as 1 and '1', are the same as text")


def _as_json(value: object) -> object:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal | UUID):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    # Airflow hands over the results of a mapped task as a lazy sequence.
    if type(value).__name__ == "LazyXComSequence":
        return list(value)  # type: ignore[call-overload]
    raise TypeError(f"it holds a {type(value).__name__}")


_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_json
).encode


def encode_data(data: Any) -> str:
    """Return the JSON object that the ledger stores for ``data``."""
    if not isinstance(data, Mapping):
        data = {} if data is None else {"value": data}
    try:
        text = _encode(data)
        size = len(text.encode())
        if _CONVERTED_KEY.search(text):
            json.loads(text, object_pairs_hook=_refuse_repeated_keys)
    except UnicodeEncodeError:
        raise InvalidData("data holds half of a surrogate pair. Pass valid Unicode text.") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidData(
            f"data is not JSON: {error}. Pass mappings, lists, text, finite numbers, booleans and None."
        ) from None
    if size > MAX_DATA_BYTES:
        raise InvalidData(
            f"data is {size:,} bytes of JSON, over the limit of {MAX_DATA_BYTES:,} (1 MiB). "
            "Store it elsewhere and pass a reference."
        )
    if "\\u0000" in text and _ESCAPED_NUL.search(text):
        raise InvalidData("data holds a NUL character, which Airflow cannot store. Encode it, as base64 say.")
    if reserved := _RESERVED_KEY.search(text):
        raise InvalidData(f"data has the key {reserved[1]!r}, which Airflow reserves. Rename it.")
    return text


def _text(name: str, value: object, limit: int) -> str | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise InvalidArgument(f"{name} is a {type(value).__name__}. Pass text.")
    text = str(value).strip()
    if len(text) > limit:
        raise InvalidArgument(f"{name} has {len(text):,} characters. Shorten it to {limit:,}.")
    if _UNSTORABLE.search(text):
        raise InvalidArgument(f"{name} {text!r} holds a NUL or half of a surrogate pair. Remove it.")
    return text or None


def parse_key(value: object) -> str | None:
    return _text("key", value, MAX_KEY_LENGTH)


def parse_reason(value: object) -> str | None:
    return _text("reason", value, MAX_REASON_LENGTH)


def parse_dag_id(value: object) -> str:
    dag_id = _text("The DAG id", value, 250)
    if not dag_id or not re.fullmatch(r"[\w.-]+", dag_id):
        raise InvalidArgument(f"{value!r} is no DAG id. Use letters, digits, dashes, dots and underscores.")
    return dag_id


def parse_client_id(value: object) -> int:
    whole = re.fullmatch(r"([+-]?\d{1,19})(\.0)?", str(value).strip())
    if not whole or int(whole[1]) not in _CLIENT_IDS:
        raise InvalidArgument(f"client_id {value!r:.60} is not a 64-bit integer. Pass one, such as 42.")
    return int(whole[1])
