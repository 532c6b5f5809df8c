"""Hiding secrets in the data that people are shown."""

import sys
from typing import Any

from airflow._shared.secrets_masker import redact


def masked(data: dict[str, Any]) -> Any:
    # By default the masker stops five levels down.
    return redact(data, max_depth=sys.maxsize)
