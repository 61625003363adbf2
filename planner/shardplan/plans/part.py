"""What all parts of a plan's document share."""

from pydantic import BaseModel, ConfigDict


class Part(BaseModel):
    # A field from a later version is kept. One that changes the meaning is announced in `requires`.
    model_config = ConfigDict(frozen=True, extra="allow")
