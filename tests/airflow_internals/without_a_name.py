"""A program that starts Airflow's API server and imports DAGs, once for each private name, without that name.

``test_missing_names.py`` runs it. It loads Airflow once, and forks for each name to load the provider anew.
A name is hidden from the provider alone, because a release of Airflow that drops a name stops using it too.
"""

import ast
import asyncio
import builtins
import gc
import json
import os
import sys
import time
import traceback
from importlib import import_module, metadata
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).parents[2]
PACKAGE = "airflow_delay_provider"
PUBLIC_MODULES = {
    "airflow",
    "airflow.plugins_manager",
    "airflow.policies",
    "airflow.sdk",
    "airflow.sdk.configuration",
    "airflow.sdk.exceptions",
    "airflow.triggers.base",
}


def is_private(module, name):
    if module == "airflow":
        return name != "__version__"
    return module.startswith("airflow.") and module not in PUBLIC_MODULES and ".providers." not in module


def private_names():
    """Return each private name that the provider imports, as in ``airflow.utils.db:DBLocks``."""
    return sorted(
        {
            f"{node.module}:{alias.name}"
            for path in (ROOT / PACKAGE).rglob("*.py")
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
            if is_private(node.module, alias.name)
        }
    )


def hide(hidden):
    real_import = builtins.__import__

    def import_without(module, globals=None, locals=None, fromlist=(), level=0):
        is_ours = (globals or {}).get("__name__", "").startswith(PACKAGE)
        if is_ours and any(f"{module}:{name}" == hidden for name in fromlist or ()):
            raise ImportError(f"cannot import {hidden}")
        return real_import(module, globals, locals, fromlist, level)

    builtins.__import__ = import_without


def import_dags():
    """Import and serialize the examples, and the DAGs in Airflow's own folder. Return the import errors."""
    from airflow.dag_processing.dagbag import DagBag
    from airflow.serialization.serialized_objects import DagSerialization

    errors = {}
    for folder in (ROOT / "dags", Path(os.environ["AIRFLOW_HOME"]) / "dags"):
        bag = DagBag(folder, safe_mode=False)
        assert bag.dags or bag.import_errors
        errors |= bag.import_errors
        for dag in bag.dags.values():
            DagSerialization.from_dict(DagSerialization.to_dict(dag))
    return errors


async def run_api_server(hidden):
    """Build Airflow's own app and run its lifespan. Return what a user could then find out."""
    import httpx
    from airflow.api_fastapi.app import create_app

    from airflow_delay_provider.keeper import jobs

    stopped_jobs = []
    for name, load in jobs.JOBS.items():
        try:
            load()
        except ImportError:
            stopped_jobs.append(name)
    # How the keeper reports a job is tested elsewhere. Here it would only add seconds for each name.
    jobs.JOBS.clear()

    # Airflow's own routes take most of the time, and no plugin has a part in them.
    with patch("airflow.api_fastapi.app.init_views"):
        app = create_app("core")
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=transport, base_url="http://localhost") as client,
    ):
        status = (await client.get("/delays/api/v1/counts")).status_code
        # A keeper takes the lease first, and only then replaces the faults that the one before it recorded.
        keeper = await_keeper(f"cannot import {hidden}" if status == 503 else "Active")
    await_keeper("None has been active")
    return {"status": status, "keeper": keeper, "stopped_jobs": stopped_jobs}


def await_keeper(text):
    """Return what the check of the keeper says, once it has this text or its time is up."""
    from airflow_delay_provider.service import health

    end = time.monotonic() + 20
    while text not in (detail := health.findings()["keeper"].detail) and time.monotonic() < end:
        time.sleep(0.02)
    return detail


def load_entry_points():
    """Load what Airflow loads of the provider in every process, and all that the UI asks of a plugin."""
    from airflow import plugins_manager

    for entry_point in metadata.distribution(PACKAGE).entry_points:
        entry_point.load()
    plugins_manager.get_plugin_info()


def command_line_loads():
    """Tell whether the commands of ``airflow delays``, and so ``check``, load."""
    try:
        import_module(f"{PACKAGE}.cli.definition").get_cli_commands()
        import_module(f"{PACKAGE}.cli.handlers")
    except ImportError:
        return False
    return True


def try_without(name):
    hide(name)
    try:
        load_entry_points()
        return {
            "import_errors": import_dags(),
            "command_line_loads": command_line_loads(),
            **asyncio.run(run_api_server(name)),
        }
    except BaseException:
        return {"crash": traceback.format_exc()}


def in_a_fork(work):
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        os.write(writing, json.dumps(work()).encode())
        os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        answer = json.load(pipe)
    os.waitpid(pid, 0)
    return answer


def warm_up():
    """Load once what every fork would load: all the modules that a trial uses, except the provider's."""

    def modules_of_a_trial():
        try_without("nothing")
        return [name for name in sys.modules if not name.startswith((PACKAGE, "unusual_prefix"))]

    for module in in_a_fork(modules_of_a_trial):
        try:
            import_module(module)
        except ImportError:
            # Some are made at run time, and cannot be imported by their names.
            continue
    import_module("sqlalchemy.orm").configure_mappers()
    # Airflow has loaded the provider's description and its policy, and each fork must load them anew.
    for module in [name for name in sys.modules if name.startswith(PACKAGE)]:
        del sys.modules[module]
    gc.freeze()
    gc.disable()


if __name__ == "__main__":
    warm_up()
    results = {name: in_a_fork(lambda name=name: try_without(name)) for name in ["nothing", *private_names()]}
    Path(sys.argv[1]).write_text(json.dumps(results))
