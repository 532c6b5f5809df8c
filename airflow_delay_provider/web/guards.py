"""What every request passes through, besides the login: checks of its origin, its size and the ledger.

``app`` installs ``Envelope`` as middleware, and the other public functions as dependencies of its routes.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.errors import DelayError, Forbidden, InvalidArgument, LedgerUnavailable
from airflow_delay_provider.values import MAX_DATA_BYTES
from airflow_delay_provider.web.json_limits import MAX_VALUES, check_unparsed

# A client that escapes all but ASCII makes the data up to three times as long.
MAX_BODY_BYTES = 4 * MAX_DATA_BYTES
MAX_TEXT_LENGTH = 10_000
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
        if isinstance(body, dict) and "data" in body:
            # `data` has larger limits of its own, in `values`.
            body = body | {"data": None}
        _check_values("the body", body)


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
                check_unparsed(bytes(body))
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await self.app(scope, receive_within_limit, send_with_headers)
