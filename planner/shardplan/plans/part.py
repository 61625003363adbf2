"""What all parts of a plan's document share."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Part(BaseModel):
    # A field from a later version is kept. One that changes the meaning is announced in `requires`.
    model_config = ConfigDict(frozen=True, extra="allow")

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def unless(default: Any, description: str, **limits: Any) -> Any:
    """A field that a document leaves out while it has its default."""
    return Field(
        default=default, description=description, exclude_if=lambda value: value == default, **limits
    )
