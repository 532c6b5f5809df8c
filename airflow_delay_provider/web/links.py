"""The ways from Airflow's UI to the page: the navigation, the tabs and the operators' link."""

from typing import Any
from urllib.parse import urlencode, urlsplit

from airflow.sdk import BaseOperator, BaseOperatorLink
from airflow.sdk.configuration import conf

from airflow_delay_provider.operators.delay import DelayOperator
from airflow_delay_provider.operators.delayed_run import DelayedRunOperator

_TABS = {
    "dag": "dag_id={DAG_ID}",
    "dag_run": "dag_id={DAG_ID}&run_id={RUN_ID}",
    "task": "dag_id={DAG_ID}&task_id={TASK_ID}",
    "task_instance": "dag_id={DAG_ID}&run_id={RUN_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}",
}


def airflow_path(path: str) -> str:
    """Put the prefix in ``[api] base_url`` before a path."""
    return urlsplit(str(conf.get("api", "base_url", fallback=""))).path.rstrip("/") + path


def views() -> list[dict[str, Any]]:
    page = airflow_path("/delays/")
    look = {
        "name": "Delays",
        "icon": f"{page}static/icon-light.svg",
        "icon_dark_mode": f"{page}static/icon-dark.svg",
    }
    tabs = [
        {**look, "destination": place, "url_route": f"{place}_delays", "href": f"{page}?{query}"}
        for place, query in _TABS.items()
    ]
    return [{**look, "destination": "nav", "url_route": "delays", "href": page, "nav_top_level": True}, *tabs]


class DelayLink(BaseOperatorLink):
    name = "Delay"
    operators = [DelayOperator, DelayedRunOperator]  # noqa: RUF012

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        # The page by itself, because Airflow shows the tab only to those who may read its plugins.
        task = {name: getattr(ti_key, name) for name in ("dag_id", "run_id", "task_id", "map_index")}
        return airflow_path(f"/delays/?{urlencode(task)}")
