"""Puts the page, the REST API and the keeper into Airflow, through the entry point ``airflow.plugins``.

Every Airflow process loads this module, each task included, so its parts are built only when asked for.
Airflow does not guard those requests: an error here would stop the API server, or the parsing of every DAG.
So a part that cannot be built is logged and left out.
"""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import cached_property, partial
from typing import Any

from airflow.plugins_manager import AirflowPlugin

from airflow_delay_provider.airflow_internals.worker.preload import preload

log = logging.getLogger(__name__)


@contextmanager
def _or_do_without(part: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("The delay provider cannot load %s. Airflow goes on without that.", part)


@asynccontextmanager
async def _run_keeper(_app: object, web_error: Exception | None = None) -> AsyncIterator[None]:
    """The lifespan of our app. Other processes build the app too, but only the API server enters this.

    :param web_error: Why the page and the REST API could not be built, for the keeper to report.
    """
    with ExitStack() as on_shutdown:
        with _or_do_without("its keeper"):
            from airflow_delay_provider.keeper.loop import Keeper

            keeper = Keeper(web_error)
            on_shutdown.callback(keeper.stop)
            keeper.start()
        yield


def _build_app() -> Any:
    try:
        from airflow_delay_provider.web.app import create_app

        return create_app(_run_keeper)
    except Exception as error:
        log.exception("The delay provider cannot load its page and its REST API. The keeper still runs.")
        return _stand_in_app(error)


def _stand_in_app(error: Exception) -> Any:
    """Return an app that runs the keeper, and answers 503. It has no login, so it does not give the cause."""
    from fastapi import FastAPI
    from fastapi.responses import JSONResponse

    detail = "the page and the REST API cannot load. See `airflow delays check` or the API server's log."
    app = FastAPI(lifespan=partial(_run_keeper, web_error=error), openapi_url=None)
    app.mount("/", JSONResponse({"code": "NOT_LOADED", "detail": detail}, 503))
    return app


class DelayPlugin(AirflowPlugin):
    name = "delays"

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        with _or_do_without("the modules that it shares with workers"):
            preload()

    @cached_property
    def fastapi_apps(self) -> list[Any]:  # type: ignore[override]
        apps = [{"app": _build_app(), "url_prefix": "/delays", "name": "Delays"}]
        with _or_do_without("the page behind its links"):
            from airflow_delay_provider.service.signal_links import PATH
            from airflow_delay_provider.web.signal_links import create_app

            apps.append({"app": create_app(), "url_prefix": PATH, "name": "Links of delays"})
        return apps

    @cached_property
    def external_views(self) -> list[Any]:  # type: ignore[override]
        with _or_do_without("its tabs"):
            from airflow_delay_provider.web.links import views

            return views()
        return []

    @cached_property
    def operator_extra_links(self) -> list[Any]:  # type: ignore[override]
        # On the operators themselves, a link would cost each task an XCom write.
        with _or_do_without("its operators' link"):
            from airflow_delay_provider.web.links import DelayLink

            return [DelayLink()]
        return []
