"""`POST /v1/reshard`: the cheapest path between two layouts."""

from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field, StrictBool, StrictInt
from starlette.concurrency import run_in_threadpool

from shardplan.errors import InputError
from shardplan.inputs.shapes import parse_shape
from shardplan.resharding import Layout, StepKind, reshard
from shardplan.resharding.path_queries import as_mesh
from shardplan.resharding.universe import pendings_near, whole_universe
from shardplan_service.bodies import ParsingRoute
from shardplan_service.forms import Checker
from shardplan_service.routes.calls import Call, Wait
from shardplan_service.routes.questions import REPLIES, ask
from shardplan_workers.kinds.query_jobs import QueryRequest

router = APIRouter(tags=["resharding"], route_class=ParsingRoute)

_SMALL_LAYOUTS = 100
_SMALL_LAYOUTS_TIMES_DEVICES = 2000

Text = Annotated[str, Field(max_length=256)]
Sizes = Annotated[list[StrictInt], Field(max_length=64)] | Text


class ReshardRequest(BaseModel, extra="forbid"):
    shape: Sizes = Field(examples=[[512, 512, 512]])
    mesh: Sizes | StrictInt = Field(examples=[[4, 4]])
    source: Text = Field(examples=["R,S01,R"])
    target: Text = Field(examples=["S01,R,R"])
    cluster: Text | dict[str, Any] | None = Field(None, description="All links are equal if it is left out.")
    dtype: Text = "float32"
    forward_only: StrictBool = False
    memory_limit: StrictInt | Text | None = Field(None, description="Bytes, or text like 64MiB.")


class PathStep(BaseModel, extra="forbid"):
    kind: StepKind
    axes: list[int]
    layout: str = Field(description="The layout after the step.")
    seconds: float
    output_bytes: int
    temporary_bytes: int


class PathMemory(BaseModel, extra="forbid"):
    allocated_bytes: int
    temporary_bytes: int
    peak_bytes: int = Field(description="All that is live at once, the input included.")


class PathMemories(BaseModel, extra="forbid"):
    forward: PathMemory
    backward: PathMemory | None


class ReshardPath(BaseModel, extra="forbid"):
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


@router.post("/v1/reshard", response_model=ReshardPath, responses=REPLIES)
async def find_path(call: Call, request: ReshardRequest, wait: Wait = 60) -> ReshardPath | Response:
    """The cheapest way from one layout of a tensor to another. Bytes are the worst device's.

    A small search is answered at once, and a larger one by a worker.
    """
    found = await run_in_threadpool(_path_or_query, call, request)
    return await ask(call, found, wait) if isinstance(found, QueryRequest) else found


def _path_or_query(call: Call, request: ReshardRequest) -> ReshardPath | QueryRequest:
    arguments = request.model_dump()
    if request.cluster is not None:
        arguments["cluster"] = Checker(call.store).cluster(request.cluster).to_dict()
    if _is_small(request):
        return ReshardPath.model_validate(reshard(**arguments).to_dict())
    return QueryRequest(topic="reshard", arguments=arguments)


def _is_small(request: ReshardRequest) -> bool:
    """A search may price every pair of layouts for every pair of devices."""
    rank = len(parse_shape(request.shape, "the tensor's shape", least=0))
    mesh = as_mesh(request.mesh)
    axes = len(mesh.shape)
    pendings = []
    for field in ("source", "target"):
        try:
            pendings.append(Layout.parse(getattr(request, field), rank, axes).pending)
        except InputError as error:
            raise InputError(f"{field}: {error}") from error
    most = min(_SMALL_LAYOUTS, _SMALL_LAYOUTS_TIMES_DEVICES // mesh.devices)
    return whole_universe(rank, axes, pendings_near(tuple(pendings), axes), most) is not None
