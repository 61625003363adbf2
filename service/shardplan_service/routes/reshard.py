"""`POST /v1/reshard`: the cheapest path between two layouts."""

from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt

from shardplan.resharding import StepKind, reshard
from shardplan_service.forms import Checker
from shardplan_service.routes.calls import Call

router = APIRouter(tags=["resharding"])

Text = Annotated[str, Field(max_length=256)]
Sizes = Annotated[list[StrictInt], Field(max_length=64)] | Text


class _Document(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ReshardRequest(_Document):
    shape: Sizes = Field(examples=[[512, 512, 512]])
    mesh: Sizes | StrictInt = Field(examples=[[4, 4]])
    source: Text = Field(examples=["R,S01,R"])
    target: Text = Field(examples=["S01,R,R"])
    cluster: Text | dict[str, Any] | None = Field(None, description="All links are equal if it is left out.")
    dtype: Text = "float32"
    forward_only: StrictBool = False
    memory_limit: StrictInt | Text | None = Field(None, description="Bytes, or text like 64MiB.")


class PathStep(_Document):
    kind: StepKind
    axes: list[int]
    layout: str = Field(description="The layout after the step.")
    seconds: float
    output_bytes: int
    temporary_bytes: int


class PathMemory(_Document):
    allocated_bytes: int
    temporary_bytes: int
    peak_bytes: int = Field(description="All that is live at once, the input included.")


class PathMemories(_Document):
    forward: PathMemory
    backward: PathMemory | None


class ReshardPath(_Document):
    shape: list[int]
    dtype: str
    mesh: list[int]
    source: str
    target: str
    steps: list[PathStep]
    backward_steps: list[PathStep] | None
    forward_seconds: float
    backward_seconds: float
    total_seconds: float
    received_bytes: int
    backward_received_bytes: int
    peak_bytes: int = Field(description="The largest shard on the way.")
    memory: PathMemories


@router.post("/v1/reshard")
def find_path(call: Call, request: ReshardRequest) -> ReshardPath:
    """The cheapest way from one layout of a tensor to another. Bytes are the worst device's."""
    path = reshard(
        request.shape,
        request.mesh,
        request.source,
        request.target,
        cluster=None if request.cluster is None else Checker(call.store).cluster(request.cluster),
        dtype=request.dtype,
        forward_only=request.forward_only,
        memory_limit=request.memory_limit,
    )
    return ReshardPath.model_validate(path.to_dict())
