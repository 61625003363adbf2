"""Every setting of the service. `lease_seconds` is read from `SHARDPLAN_LEASE_SECONDS`, and so on."""

import os
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from shardplan.errors import InputError
from shardplan.inputs.units import parse_bytes

DAY = 86_400

Seconds = Annotated[float, Field(gt=0, le=3650 * DAY)]
Count = Annotated[int, Field(ge=1)]
Bytes = Annotated[int, BeforeValidator(lambda size: parse_bytes(size, "the size")), Field(ge=1)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    redis_url: str | None = Field(default=None, repr=False)
    api_keys: str = Field("", repr=False)
    allowed_hosts: str = ""
    log_level: Annotated[Literal["info", "warning", "error"], BeforeValidator(str.lower)] = "info"

    plan_ttl_seconds: Seconds = 30 * DAY
    job_ttl_seconds: Seconds = 7 * DAY
    provisional_seconds: Seconds = 600
    lease_seconds: Seconds = 30
    heartbeat_seconds: Seconds = 5
    drain_seconds: Annotated[float, Field(ge=0)] = 20
    attempts: Count = 3
    preload_torch: bool = True

    max_body_bytes: Bytes = 32 << 20
    max_nesting: Count = 32
    max_nodes: Count = 100_000
    max_layers: Count = 512
    max_labels: Count = 65_536
    max_parts: Count = 4_096
    max_devices: Count = 65_536
    max_batch_rows: Count = 2_000
    max_batch_globs: Count = 500
    max_requests_per_second: Annotated[float, Field(gt=0)] = 5_000
    max_queued_jobs: Count = 20_000
    max_job_seconds: Seconds = 1_800
    max_job_bytes: Bytes = 16 << 30

    @classmethod
    def read(cls, environment: Mapping[str, str] = os.environ) -> Self:
        given = {name: environment.get(variable(name), "").strip() for name in cls.model_fields}
        try:
            settings = cls.model_validate({name: text for name, text in given.items() if text})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            raise InputError(f"{variable(name)} cannot be '{given[name]}': {problem['msg']}.") from None
        if settings.lease_seconds < 2 * settings.heartbeat_seconds:
            raise InputError(
                f"{variable('lease_seconds')} must be at least twice {variable('heartbeat_seconds')}, "
                "or live workers would lose their jobs."
            )
        return settings

    def check(self, limit: str, amount: float, what: str) -> None:
        """`what` is a sentence's start, such as 'The graph has 12 nodes'."""
        if amount > (most := getattr(self, limit)):
            raise InputError(f"{what}; this server's limit is {most:,.0f} ({variable(limit)}).")


def variable(name: str) -> str:
    return f"SHARDPLAN_{name.upper()}"
