"""Failures, as responses with a ``code`` and a ``detail``."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.exceptions import HTTPException

from airflow_delay_provider import errors
from airflow_delay_provider.airflow_internals.interfaces.masking import masked
from airflow_delay_provider.web.links import airflow_path
from airflow_delay_provider.web.outputs import Problem

_STATUSES = {
    errors.Forbidden: 403,
    errors.DelayNotFound: 404,
    errors.DelayConflict: 409,
    errors.InvalidInput: 422,
    errors.MissingTargetDag: 422,
    errors.RunRefused: 422,
    errors.LedgerError: 503,
    errors.MissingDispatcher: 503,
}
_CODES = {
    401: "NOT_LOGGED_IN",
    403: "FORBIDDEN",
    404: "NOT_FOUND",
    413: "BODY_TOO_LARGE",
    422: errors.InvalidArgument.code,
}
_MEANINGS = {
    401: "Not logged in.",
    403: "A right is missing, or the request could be forged.",
    404: "No such delay or hold among those that the caller may see.",
    409: "It has ended, has moved or is being started, or the request id is known with other content.",
    413: "The body is too large.",
    422: "An argument is invalid.",
    503: "The ledger cannot be used. An action may have been carried out, or a part of it.",
}


def problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Describe a route's failures for the OpenAPI document."""
    return {status: {"model": Problem, "description": _MEANINGS[status]} for status in statuses}


def status_of(error: errors.DelayError) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def _problem(status: int, code: str, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"code": code, "detail": masked(detail)}, status, headers)


def _advice(field: str | None, fault: Mapping[str, Any]) -> str:
    """Word one of pydantic's faults."""
    if field is None:
        return "body: Send a JSON object, as Content-Type: application/json."
    if fault["type"] == "missing":
        # A part of a field, such as a throttle's limit, is named after it.
        path = ".".join(
            part for part in fault["loc"][1:] if isinstance(part, str) and not part.endswith("Body")
        )
        return f"{path} is missing. Give it a value."
    return f"{field}: {fault['msg']}."


def explain_failures(app: FastAPI) -> None:
    @app.exception_handler(errors.DelayError)
    async def coded(_: Request, error: errors.DelayError) -> JSONResponse:
        return _problem(status_of(error), error.code, error.detail)

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        # Airflow answers 403 to an invalid token. With a cookie, as with none, the way on is to log in.
        is_bad_cookie = error.status_code == 403 and "Authorization" not in request.headers
        status = 401 if is_bad_cookie else error.status_code
        if status == 401 and request.url.path.endswith("/delays/"):
            # A person followed a link to the page.
            back = urlencode({"next": airflow_path(f"/delays/?{request.url.query}")})
            return RedirectResponse(airflow_path(f"/api/v2/auth/login?{back}"))
        return _problem(status, _CODES.get(status, "BAD_REQUEST"), error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        # FastAPI's own answer repeats the input. This names each field once, and no value.
        faults: dict[str | None, str] = {}
        for fault in error.errors():
            field = next((part for part in fault["loc"][1:] if isinstance(part, str)), None)
            name = field[:60] if field else None
            faults.setdefault(name, _advice(name, fault))
        return _problem(422, errors.InvalidArgument.code, " ".join(list(faults.values())[:10]))
