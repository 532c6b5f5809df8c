"""Refuses a body of JSON before it is parsed. ``guards.Envelope`` calls it, ahead of the login.

No parser at hand can do this. Neither ``json`` nor pydantic's limits the number of values, and both turn 4 MB
of small lists into over 100 MB of objects, on the event loop of Airflow's API server. ``json`` does give up
on extreme nesting and on huge numbers, but FastAPI then answers with a 400 that names no cause.

Anybody can send a body, so each step is a method of ``str`` or ``bytes``, and none is a loop in Python.
"""

import json
from array import array
from itertools import accumulate

from fastapi import HTTPException

from airflow_delay_provider.values import MAX_DATA_BYTES, MAX_DATA_DEPTH

# Outside `data`. The largest request that a route takes has 500 ids and a few fields.
MAX_VALUES = 1000
# These two hold inside `data` too, and are above its own limits. Python's parser fails at about ten times
# the depth, and at four times the digits.
MAX_BODY_DEPTH = 100
MAX_DIGITS = 1000
# Quotes, brackets and commas: room for a `data` that has nothing else, and for the other values.
_MAX_PUNCTUATION = MAX_DATA_BYTES + 10 * MAX_VALUES

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
# As signed bytes, an opening bracket is 1 and a closing one is -1.
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def check_unparsed(body: bytes) -> None:
    """Raise for a body with too many values, too deep a nesting, or too long a number."""
    text = body.decode(json.detect_encoding(body), "replace")
    # Without the escaped backslashes and quotes, every quote that is left begins or ends a string.
    text = text.replace("\\\\", "").replace('\\"', "")
    quotes = text.count('"')
    # This comes first, because the split below makes an object for each quote.
    _check_punctuation(quotes)
    outside_strings = "".join(text.split('"')[::2]).encode()

    brackets = outside_strings.translate(_BRACKETS_AS_STEPS, _ALL_BUT_BRACKETS)
    _check_depth(array("b", brackets))
    commas = outside_strings.count(b",")
    _check_punctuation(quotes + len(brackets) + commas)
    # A number has no punctuation of its own, but takes at least a byte of `data` beside its comma.
    _check_punctuation(2 * commas)
    if b"0" * (MAX_DIGITS + 1) in outside_strings.translate(_DIGITS_AS_ZEROS):
        raise HTTPException(422, f"the body has a number of over {MAX_DIGITS:,} digits. Send it as text.")


def _check_punctuation(count: int) -> None:
    if count > _MAX_PUNCTUATION:
        raise HTTPException(
            413,
            f"the body has too many values. Send at most {MAX_VALUES:,}, "
            "besides up to 1 MiB of JSON in data.",
        )


def _check_depth(steps: "array[int]") -> None:
    if max(accumulate(steps), default=0) > MAX_BODY_DEPTH:
        raise HTTPException(
            422,
            f"the body is nested over the limit of {MAX_BODY_DEPTH} levels, "
            f"of which data may have {MAX_DATA_DEPTH}. Flatten it.",
        )
