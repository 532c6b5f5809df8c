"""Hiding secrets in what the page, the REST API and the command line show."""

import sys
from typing import Any


def masked(value: Any) -> Any:
    """Return the value with Airflow's known secrets, and fields with names such as ``password``, hidden."""
    from airflow._shared.secrets_masker import redact

    # By default the masker stops five levels down, and would show a password on the sixth.
    return redact(value, max_depth=sys.maxsize)
