"""What every request passes through, besides the login: checks of its origin, its size and the ledger."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from airflow_delay_provider.errors import DelayError, LedgerUnavailable
from airflow_delay_provider.runtime.connection import open_ledger
from airflow_delay_provider.values import MAX_DATA_BYTES

# A client that escapes all but ASCII makes the data up to three times as long.
MAX_BODY_BYTES = 4 * MAX_DATA_BYTES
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
        raise HTTPException(
            403, "this request could come from another site. Send a bearer token, or X-Requested-With."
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
    """Stops reading a body at the limit, and adds the safe headers to each response."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is over {MAX_BODY_BYTES:,} bytes. Send less.")
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await self.app(scope, receive_within_limit, send_with_headers)
