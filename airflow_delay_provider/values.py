"""Checks the values that a delay carries: its data, its key, its tenant, and the reasons that people give.

Every interface passes its input through these, so the ledger holds only what each database can store and
Airflow can hand on. DAG files load this module, so it imports little.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Set
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import chain
from numbers import Integral
from typing import Any
from uuid import UUID

from airflow_delay_provider.errors import InvalidArgument, InvalidData
from airflow_delay_provider.timing.text import printed, quote

# A datetime or a date, text, or a Unix time.
Moment = date | str | float

MAX_DATA_BYTES = 1024 * 1024
# Airflow's messages fail at about 250 levels, and it wraps the data in a few of its own.
MAX_DATA_DEPTH = 64
MAX_KEY_LENGTH = 255
MAX_REASON_LENGTH = 1000
_JSON_TYPES = frozenset({dict, list, str, int, float, bool, type(None)})
_CLIENT_IDS = range(-(2**63), 2**63)
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# In JSON text: \u0000 after an even number of backslashes, which is a NUL and not those six characters.
_ESCAPED_NUL = re.compile(r"(?<!\\)(?:\\\\)*\\u0000")
# Airflow reads a mapping with one of these keys as an object to rebuild, so it would not come back equal.
_RESERVED_KEY = re.compile(r'[{,]"(__classname__|__id__|__type|__var)":')
_DAG_ID = re.compile(r"[\w.-]{1,250}")
# Printable ASCII without spaces needs no cleaning, which saves time in a list of a million keys.
_PLAIN_KEY = re.compile(r"[!-~]{1,255}")
# What "order/{{ params.id }}" renders without an id: the word None, but not the start of "Nonetheless".
_NONE_PART = re.compile(r"(?<![^\W_])None(?![^\W_])")
_TOO_DEEP = f"data is nested over the limit of {MAX_DATA_DEPTH} levels, or holds itself. Flatten it."

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def _plain(value: object, depth: int = 1) -> object:
    """``value`` in JSON's own types, within what Airflow's messages can carry."""
    if value is None or isinstance(value, (str, float)):
        return value
    if isinstance(value, int):
        _check_integer(value)
        return value
    if not isinstance(value, (dict, list, tuple)):
        return _plain(_convert(value), depth)
    if depth > MAX_DATA_DEPTH:
        raise InvalidData(_TOO_DEEP)
    if not isinstance(value, dict):
        return [_plain(item, depth + 1) for item in value]
    plain = {_plain_key(key): _plain(item, depth + 1) for key, item in value.items()}
    if len(plain) < len(value):
        raise ValueError("two of its keys, such as 1 and '1', are the same as text")
    return plain


def _is_flat(data: dict[Any, Any]) -> bool:
    """Tell whether ``data`` has only texts and ordinary numbers, as that of most runs in a long list has."""
    for name, value in data.items():
        if type(name) is not str or not (type(value) is str or (type(value) is int and 0 <= value < 2**63)):
            return False
    return True


def _is_plain(data: dict[Any, Any]) -> bool:
    """Tell whether ``_plain`` would only copy ``data``, which takes a second for a mebibyte of small lists.

    This looks at one level of nesting at a time, so that Python's own loops do the work.
    """
    level: list[Any] = [data]
    for _ in range(MAX_DATA_DEPTH + 1):
        if not _JSON_TYPES.issuperset(map(type, level)):
            return False
        integers = [item for item in level if type(item) is int]
        _check_integer(min(integers, default=0))
        _check_integer(max(integers, default=0))
        lists = [item for item in level if type(item) is list]
        mappings = [item for item in level if type(item) is dict]
        if not lists and not mappings:
            return True
        # A list that holds itself twice would double with each level. `_plain` finds that by its depth.
        if sum(map(len, chain(lists, mappings))) > MAX_DATA_BYTES:
            return False
        if not {str}.issuperset(map(type, chain.from_iterable(mappings))):
            return False
        level = list(chain.from_iterable(chain(lists, map(dict.values, mappings))))
    raise InvalidData(_TOO_DEEP)


def _check_integer(value: int) -> None:
    if not -(2**63) <= value < 2**64:
        raise InvalidData(
            "data holds an integer outside -2**63 to 2**64 - 1, the limit of Airflow's messages. "
            "Pass it as text."
        )


def _plain_key(key: object) -> str:
    """Return a mapping's key as text, which is all that JSON has: 1 becomes "1", and a date its ISO form."""
    plain = key if isinstance(key, (str, int)) else _plain(key)
    if isinstance(plain, (dict, list)):
        raise TypeError(f"one of its keys is a {type(key).__name__}")
    return plain if isinstance(plain, str) else _encode(plain)


def _convert(value: Any) -> object:
    """Turn an object into a value that is nearer to JSON. What it holds may need converting in turn.

    pydantic's converter would fail on numpy and NaT, and use up an iterator. The types of pandas, numpy and
    Airflow are known by name, so that this module need not import them.
    """
    kind = type(value)
    if kind.__name__ in ("NaTType", "NAType"):
        return None
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal | UUID):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        # The order of a set differs from one process to the next.
        return sorted(value, key=lambda item: (0, item) if isinstance(item, int | float) else (1, str(item)))
    if isinstance(value, timedelta):
        return _iso_duration(value)
    if hasattr(kind, "model_dump"):
        return value.model_dump(mode="json", fallback=_plain)
    if is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in fields(kind)}
    # Airflow hands over the results of a mapped task as a lazy sequence.
    if kind.__name__ in ("LazyXComSequence", "ndarray"):
        return list(value)
    if kind.__module__ == "numpy" and hasattr(value, "dtype"):
        return _from_numpy(value)
    raise TypeError(f"it holds a {kind.__name__}")


def _iso_duration(length: timedelta) -> str:
    from pydantic_core import to_jsonable_python

    # pydantic writes 400 days as P1Y35D, whose year other readers take for one of the calendar.
    text = to_jsonable_python(length)
    return re.sub(r"(\d+)Y(?:(\d+)D)?", lambda part: f"{365 * int(part[1]) + int(part[2] or 0)}D", text)


def _from_numpy(value: Any) -> object:
    """``item()`` alone would give nanoseconds as a bare integer, and a float32's 0.1 as 0.10000000149."""
    match value.dtype.kind:
        case "M":  # datetime64
            return None if value.item() is None else str(value)
        case "m":  # timedelta64
            return value.astype("timedelta64[us]", casting="same_kind").item()
        case "f":
            return float(str(value))
        case "b" | "i" | "u":
            return value.item()
    raise TypeError(f"it holds a {type(value).__name__}")


def encode_data(data: Any) -> str:
    """Return the JSON object that the ledger stores for ``data``."""
    try:
        while not isinstance(data, (dict, list, tuple, str, int, float)) and data is not None:
            data = _convert(data)
        if not isinstance(data, dict):
            data = {} if data is None else {"value": data}
        text = _encode(data if _is_flat(data) or _is_plain(data) else _plain(data))
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InvalidData("data holds half of a surrogate pair. Pass valid Unicode text.") from None
    except (TypeError, ValueError, OverflowError, RecursionError, NotImplementedError) as error:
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
    if '"__' in text and (reserved := _RESERVED_KEY.search(text)):
        raise InvalidData(f"data has the key {reserved[1]!r}, which Airflow reserves. Rename it.")
    return text


def check_stored(text: str) -> None:
    """Raise for stored data that Airflow could not hand on. Release 0.1.0 wrote without limits."""
    try:
        data = json.loads(text)
    except RecursionError:
        raise InvalidData(_TOO_DEEP) from None
    except ValueError:
        data = None
    if not isinstance(data, dict):
        raise InvalidData("The stored data is no JSON object. Cancel the delay, and arm it again.")
    _plain(data)


def _text(name: str, value: object, limit: int, clean: Callable[[str], str] = str.strip) -> str | None:
    """Read text of up to ``limit`` characters, or a number or a UUID as text. Empty text is None."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, (str, int, UUID, Integral)):
        raise InvalidArgument(f"{name} is a {type(value).__name__}. Pass text.")
    # Python refuses to print an integer of thousands of digits.
    if isinstance(value, int) and abs(value) >= 10**limit:
        raise InvalidArgument(f"{name} is a number of over {limit:,} digits. Shorten it.")
    text = clean(str(value))
    if len(text) > limit:
        raise InvalidArgument(f"{name} has {len(text):,} characters. Shorten it to {limit:,}.")
    if _UNSTORABLE.search(text):
        raise InvalidArgument(f"{name} {text!r} holds a NUL or half of a surrogate pair. Remove it.")
    return text or None


def _composed(text: str) -> str:
    """Unicode NFC, so that an accent is the same whether it was typed with its letter or after it."""
    # Composing takes quadratic time. It joins at most four characters, so a longer text is refused anyway.
    return unicodedata.normalize("NFC", text) if len(text) <= 4 * MAX_KEY_LENGTH else text


def parse_key(value: object) -> str | None:
    if type(value) is str and _PLAIN_KEY.fullmatch(value):
        return value
    return _text("key", value, MAX_KEY_LENGTH, lambda text: _composed(text.strip()))


def parse_key_prefix(value: object) -> str | None:
    """The start of a key. A space at its end stays, or ``"acme "`` would match ``acme2/...`` too."""
    return _text("key_prefix", value, MAX_KEY_LENGTH, lambda text: _composed(text.lstrip()))


def parse_shared_key(value: object) -> str:
    """The key for debounce or a signal. Delays that share one end each other, so it has to name something."""
    key = parse_key(value)
    if key is None:
        raise InvalidArgument(
            "key is empty or None, but debounce, if_waiting and on_signal need one. Give a key."
        )
    if _NONE_PART.search(key):
        raise InvalidArgument(
            f"key {key!r} has None where a template found no value, "
            "so unrelated delays would share it. Give the template its value."
        )
    return key


def parse_name(name: str, value: object) -> str:
    """A name that delays share, such as a throttle's."""
    text = _text(name, value, MAX_KEY_LENGTH, lambda text: _composed(text.strip()))
    if text is None or _NONE_PART.search(text):
        raise InvalidArgument(
            f"{name} is {quote(value)}, as from a template that found no value. Give it one."
        )
    return text


def parse_text(name: str, value: object) -> str | None:
    return _text(name, value, MAX_KEY_LENGTH)


def parse_reason(value: object) -> str | None:
    return _text("reason", value, MAX_REASON_LENGTH)


def parse_dag_id(value: object) -> str:
    if type(value) is str and _DAG_ID.fullmatch(value):
        return value
    dag_id = _text("The DAG id", value, 250)
    if not dag_id or not _DAG_ID.fullmatch(dag_id):
        raise InvalidArgument(
            f"{quote(value)} is no DAG id. Use letters, digits, dashes, dots and underscores."
        )
    return dag_id


def parse_client_id(value: object) -> int:
    whole = re.fullmatch(r"([+-]?\d{1,19})(\.0)?", printed(value))
    if not whole or int(whole[1]) not in _CLIENT_IDS:
        raise InvalidArgument(f"client_id {quote(value)} is not a 64-bit integer. Pass one, such as 42.")
    return int(whole[1])
