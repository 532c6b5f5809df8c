"""An auth manager under which the user ``viewer`` sees 2,000 of the seeded DAGs, and no others."""

from typing import Any

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager

SEEN = {"nightly", *(f"seeded_{number}" for number in range(1_999))}


class Limited(SimpleAuthManager):
    def is_authorized_dag(self, *, user: Any, details: Any = None, **question: Any) -> bool:
        is_hidden = user.get_name() == "viewer" and details and details.id and details.id not in SEEN
        return not is_hidden and super().is_authorized_dag(user=user, details=details, **question)
