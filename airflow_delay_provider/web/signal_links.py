"""The page behind a signal's link. It is the provider's only route without a login.

It is an app of its own, so that no other route can be reached through its path. It reads nothing of a request
but the method and the token, shows nothing of a link but its label, and needs no script.
"""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from html import escape
from typing import NamedTuple

from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from starlette.types import Receive, Scope, Send

from airflow_delay_provider.airflow_internals.connections.ledger_connection import open_ledger
from airflow_delay_provider.errors import DelayError, describe_error
from airflow_delay_provider.service import signal_links
from airflow_delay_provider.service.signal_links import PATH, Pressed

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 5
# Anybody can call this route. A flood of calls, or a frozen ledger, holds these threads and none of
# Airflow's.
_THREADS = ThreadPoolExecutor(4, "delays: links")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Robots-Tag": "noindex",
}
_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{title}</title>
<style>
  body {{ font: 1.125rem/1.5 system-ui, sans-serif; max-width: 28rem; margin: 15vh auto; padding: 0 1rem; }}
  h1 {{ font-size: 1.5rem; overflow-wrap: anywhere; }}
  button {{ font: inherit; font-weight: 600; width: 100%; min-height: 3rem; padding: 0.75rem; cursor: pointer;
    overflow-wrap: anywhere; color: #fff; background: #1a5fd0; border: 0; border-radius: 0.5rem; }}
</style>
<main>
  <h1>{title}</h1>
  <p>{text}</p>
  {form}
</main>
</html>
"""


class _Page(NamedTuple):
    status: int
    title: str
    text: str
    button: str | None = None

    def response(self) -> HTMLResponse:
        form = f'<form method="post"><button>{escape(self.button)}</button></form>' if self.button else ""
        html = _TEMPLATE.format(title=escape(self.title), text=escape(self.text), form=form)
        return HTMLResponse(html, self.status, _HEADERS)


_OUTCOMES = {
    Pressed.DONE: _Page(200, "Done", "Your answer has been sent. You can close this page."),
    Pressed.ALREADY_DONE: _Page(200, "Already done", "This answer was sent before. It counts once."),
    Pressed.TOO_LATE: _Page(409, "Too late", "Nothing waits for this answer any more, so it was not sent."),
}
# The same for a wrong token and an expired one, so that the answer tells a stranger nothing.
_REFUSAL = _Page(
    404, "This link does not work", "It may have expired, or a part of its address may be missing."
)
_WRONG_METHOD = _Page(405, "This link does not work that way", "Open it in a browser.")
_OUTAGE = _Page(
    503, "Please try again", "The service is not answering. Open the link again in a few minutes."
)


def _visit(token: str, is_press: bool) -> _Page:
    ledger = open_ledger()
    if (link := signal_links.find(ledger, token)) is None:
        return _REFUSAL
    if is_press:
        return _OUTCOMES[signal_links.press(ledger, link)]
    # Mail scanners open links, so to open one changes nothing.
    return _Page(200, link.label, "Press the button to send this answer.", button=link.label)


async def _answer(method: str, token: str | None) -> _Page:
    if method not in ("GET", "HEAD", "POST"):
        return _WRONG_METHOD
    if token is None:
        return _REFUSAL
    try:
        visit = asyncio.wrap_future(_THREADS.submit(_visit, token, method == "POST"))
        return await asyncio.wait_for(visit, PATIENCE_SECONDS)
    except Exception as error:
        cause = str(error) if isinstance(error, DelayError) else describe_error(error)
        log.warning("A signal's link could not be served. %s", cause)
        return _OUTAGE


class _LinkPage:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        before, _, after = scope["path"].partition(f"{PATH}/")
        # Airflow's access log reads the path from this very mapping once the request has been answered.
        scope["path"], scope["query_string"] = f"{before}{PATH}/***", b""
        page = await _answer(scope["method"], signal_links.read_token(after))
        await page.response()(scope, receive, send)


def create_app() -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.mount("/", _LinkPage())
    return app
