"""Airflow's login and its auth manager, for the page and the REST API. Only the API server loads this."""

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep, get_user

__all__ = ["DagAccessEntity", "DagDetails", "GetUserDep", "get_auth_manager", "get_user"]
