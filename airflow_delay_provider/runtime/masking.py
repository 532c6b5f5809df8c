"""Hiding secrets in what people are shown."""

import sys
from typing import Any

from airflow._shared.secrets_masker import redact


def masked(value: Any) -> Any:
    # By default the masker stops five levels down.
    return redact(value, max_depth=sys.maxsize)
