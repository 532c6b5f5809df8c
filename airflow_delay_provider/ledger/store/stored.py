"""The base of the values that a row keeps as JSON. ``options`` and ``burst_state`` declare them."""

from typing import Self

from pydantic import BaseModel, ConfigDict


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def dump(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    def but(self, **changes: object) -> Self:
        """Return a copy with these fields changed."""
        return self.model_copy(update=changes)
