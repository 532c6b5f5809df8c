"""What every request passes through, besides the login: checks of its origin, its size and the ledger."""

import asyncio
import json
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from airflow_delay_provider.errors import DelayError, Forbidden, InvalidArgument, LedgerUnavailable
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.values import MAX_DATA_BYTES, MAX_DATA_DEPTH

# A client that escapes all but ASCII makes the data up to three times as long.
MAX_BODY_BYTES = 4 * MAX_DATA_BYTES
# These two hold outside ``data``. The largest request that a route takes has 500 ids and a few fields.
MAX_VALUES = 1000
MAX_TEXT_LENGTH = 10_000
# These two hold inside ``data`` too, and are above its own limits. Python's parser fails at ten
# times the depth, and at four times the digits.
MAX_BODY_DEPTH = 100
MAX_DIGITS = 1000
# Room for the most that ``data`` can hold, and for the other values.
_MAX_PUNCTUATION = MAX_DATA_BYTES + 10 * MAX_VALUES
_TOO_MANY_IN_BODY = (
    f"the body has too many values. Send at most {MAX_VALUES:,}, besides up to 1 MiB of JSON in data."
)
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
# As signed bytes, an opening bracket is 1 and a closing one is -1.
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
PROBE_SECONDS = 3
# A frozen ledger holds these threads, and none of those that the rest of the API server needs.
_PROBES = ThreadPoolExecutor(4, "delays: probe")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


async def refuse_forgery(request: Request) -> None:
    """Another site can make a browser send its cookie, but not a header of that site's choosing."""
    headers = request.headers
    has_token = headers.get("Authorization", "").lower().startswith("bearer ")
    # A login proxy adds the token to whatever a browser sends, a forged form too.
    is_foreign = headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
    if request.method != "GET" and "X-Requested-With" not in headers and (is_foreign or not has_token):
        raise Forbidden(
            "this request could come from another site. Send a bearer token, or X-Requested-With."
        )


def _check_unparsed(body: bytes) -> None:
    """Refuse JSON that is too costly to parse: as objects, nested lists take 40 times their bytes.

    This runs before the login is checked, so it has no loop in Python.
    """
    text = body.decode(json.detect_encoding(body), "replace").replace("\\\\", "").replace('\\"', "")
    quotes = text.count('"')
    if quotes > _MAX_PUNCTUATION:
        raise HTTPException(413, _TOO_MANY_IN_BODY)
    unquoted = "".join(text.split('"')[::2]).encode()
    steps = array("b", unquoted.translate(_BRACKETS_AS_STEPS, _ALL_BUT_BRACKETS))
    if max(accumulate(steps), default=0) > MAX_BODY_DEPTH:
        raise HTTPException(
            422,
            f"the body is nested over the limit of {MAX_BODY_DEPTH} levels, "
            f"of which data may have {MAX_DATA_DEPTH}. Flatten it.",
        )
    commas = unquoted.count(b",")
    # A number has no punctuation of its own, but takes at least a byte beside its comma.
    if max(quotes + len(steps) + commas, 2 * commas) > _MAX_PUNCTUATION:
        raise HTTPException(413, _TOO_MANY_IN_BODY)
    if b"0" * (MAX_DIGITS + 1) in unquoted.translate(_DIGITS_AS_ZEROS):
        raise HTTPException(422, f"the body has a number of over {MAX_DIGITS:,} digits. Send it as text.")


def _check_values(place: str, given: object) -> None:
    """Refuse too many values in all the lists and mappings of ``given``, and a text that is too long."""
    pending, count = [given], 0
    while pending:
        value = pending.pop()
        if isinstance(value, str) and len(value) > MAX_TEXT_LENGTH:
            raise InvalidArgument(f"{place} has a text of over {MAX_TEXT_LENGTH:,} characters. Shorten it.")
        if isinstance(value, list | dict):
            count += len(value)
            if count > MAX_VALUES:
                raise InvalidArgument(f"{place} has over {MAX_VALUES:,} values. Send fewer.")
            pending += [*value, *value.values()] if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            pending += value


async def refuse_excess(request: Request) -> None:
    """Bound the input before pydantic sees it, which builds an error of a kilobyte for each wrong item.

    FastAPI's time also grows with the square of the number of query parameters, and of headers.
    """
    _check_values("the query", request.query_params.multi_items())
    _check_values("the list of headers", request.headers.keys())
    # A body that is missing or is no JSON is for the route to judge.
    with suppress(ValueError):
        body = await request.json()
        _check_values(
            "the body", body | {"data": None} if isinstance(body, dict) and "data" in body else body
        )


async def _probe() -> DelayError | None:
    try:
        await asyncio.wait_for(
            asyncio.wrap_future(_PROBES.submit(lambda: open_ledger().now())), PROBE_SECONDS
        )
    except DelayError as error:
        return error
    except TimeoutError:
        return LedgerUnavailable(f"the ledger has not answered in {PROBE_SECONDS} seconds. Check its server.")
    return None


OutageDep = Annotated[DelayError | None, Depends(_probe)]


async def require_ledger(outage: OutageDep) -> None:
    if outage:
        raise outage


class Envelope:
    """Stops a body that is over a limit before it is parsed, and adds the safe headers to each response."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = bytearray()

        async def receive_within_limit() -> Message:
            message = await receive()
            body.extend(message.get("body", b""))
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is over {MAX_BODY_BYTES:,} bytes. Send less.")
            if message["type"] == "http.request" and not message.get("more_body"):
                _check_unparsed(bytes(body))
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await self.app(scope, receive_within_limit, send_with_headers)
