"""What every request passes through, besides the login: the CSRF check, the body limit and safe headers."""

from fastapi import HTTPException, Request
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 16 * 1024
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
