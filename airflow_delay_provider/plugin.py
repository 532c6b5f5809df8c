"""Puts the page, the REST API and the keeper into Airflow.

Every Airflow process loads this module, each task included, so its parts are built only when asked for.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any

from airflow.plugins_manager import AirflowPlugin

from airflow_delay_provider.runtime.preload import preload


@asynccontextmanager
async def _keeping(_: object) -> AsyncIterator[None]:
    """The API server enters this as it starts. Other processes build the app too, but never run it."""
    from airflow_delay_provider.keeper.loop import Keeper

    keeper = Keeper()
    keeper.start()
    try:
        yield
    finally:
        keeper.stop()


class DelayPlugin(AirflowPlugin):
    name = "delays"

    @classmethod
    def on_load(cls, *args: Any, **kwargs: Any) -> None:
        preload()

    @cached_property
    def fastapi_apps(self) -> list[Any]:  # type: ignore[override]
        from airflow_delay_provider.web.app import create_app

        return [{"app": create_app(_keeping), "url_prefix": "/delays", "name": "Delays"}]

    @cached_property
    def external_views(self) -> list[Any]:  # type: ignore[override]
        from airflow_delay_provider.web.links import views

        return views()

    @cached_property
    def operator_extra_links(self) -> list[Any]:  # type: ignore[override]
        # On the operators themselves, a link would cost each task an XCom write.
        from airflow_delay_provider.web.links import DelayLink

        return [DelayLink()]
