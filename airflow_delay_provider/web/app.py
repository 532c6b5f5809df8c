"""The app that the API server mounts. Building it touches no database."""

from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, HTTPException
from fastapi.responses import FileResponse
from starlette.types import Lifespan

from airflow_delay_provider import __version__
from airflow_delay_provider.airflow_internals.interfaces.auth import get_user
from airflow_delay_provider.web import action_routes, hold_routes, reads
from airflow_delay_provider.web.guards import Envelope, refuse_excess, refuse_forgery, require_ledger
from airflow_delay_provider.web.links import airflow_path
from airflow_delay_provider.web.problems import explain_failures, problems

_FILES = {path.name: path for path in (Path(__file__).parent / "static").iterdir()}


def create_app(lifespan: Lifespan[FastAPI]) -> FastAPI:
    app = FastAPI(
        lifespan=lifespan,
        title="Airflow delays",
        version=__version__,
        servers=[{"url": airflow_path("/delays")}],
        root_path_in_servers=False,
        # Airflow leaves a plugin's routes open. These hold for every route added below.
        dependencies=[Depends(get_user), Depends(refuse_forgery), Depends(refuse_excess)],
        # FastAPI's own documentation routes would skip the login, and load scripts from a CDN.
        openapi_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(Envelope)
    explain_failures(app)
    # No route is a coroutine, so no database call runs on the event loop.
    needs, failures = [Depends(require_ledger)], problems(401, 403, 422, 503)
    for router in (reads.router, action_routes.router, hold_routes.router):
        app.include_router(router, prefix="/api/v1", dependencies=needs, responses=failures)
    app.include_router(reads.health_router, prefix="/api/v1", responses=problems(401))

    @app.get("/api/v1/openapi.json", include_in_schema=False)
    def openapi() -> dict[str, Any]:
        return app.openapi()

    @app.get("/", include_in_schema=False)
    def page() -> FileResponse:
        return FileResponse(_FILES["index.html"])

    @app.get("/static/{name}", include_in_schema=False)
    def static(name: str) -> FileResponse:
        if name not in _FILES:
            raise HTTPException(404)
        return FileResponse(_FILES[name])

    return app
