"""The graph file's fields. `docs/graph.schema.json` is generated from these."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, ValidationError

from shardplan.graph.dtypes import ITEMSIZE

FORMAT = 1
MAX_NODES = 200_000
MAX_RANK = 8
MAX_SIZE = 2**40

Name = Annotated[str, Field(min_length=1, max_length=500)]
Count = Annotated[StrictInt, Field(ge=0, le=MAX_SIZE)]
Dims = Annotated[
    list[Count | StrictStr],
    Field(max_length=MAX_RANK, description="Numbers, or expressions over the symbols such as 'batch*seq'"),
]
_ATTRS = "The other arguments, by their names in the ATen schema; for shardplan.experts, its 'body' or 'activation'"


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Tensor(_Fields):
    name: Name
    shape: Dims
    dtype: str = Field("float32", json_schema_extra={"enum": list(ITEMSIZE)})


class Input(Tensor):
    range: tuple[int, int] | None = Field(None, description="Integer values lie in [low, high)")


class Parameter(Tensor):
    trainable: bool = True


class Constant(Tensor):
    values: list[Any] = Field(description="The elements, in row-major order")


class Operation(Tensor):
    op: Annotated[str, Field(pattern=r"^\w+(\.\w+){0,2}$", max_length=200, examples=["aten.add.Tensor"])]
    inputs: list[Name | None] = Field([], description="Tensor operands, in the order of the ATen schema")
    attrs: dict[str, Any] = Field({}, description=_ATTRS)
    module: str = Field("", description="The path of the module that ran it")


class GraphFile(_Fields):
    """A shardplan graph: the forward pass of a model, ending in its loss."""

    format: Literal[1]
    name: Name = "model"
    symbols: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Annotated[Count, Field(ge=1)]] = Field(
        {}, description="The example value of each symbolic size; the planner changes 'batch' and 'seq'"
    )
    guards: list[str] = Field([], description="Conditions on the symbols, such as 'seq <= 512'")
    inputs: list[Input] = Field(max_length=MAX_NODES)
    parameters: list[Parameter] = Field(max_length=MAX_NODES)
    buffers: list[Tensor] = Field([], max_length=MAX_NODES)
    constants: list[Constant] = Field([], max_length=MAX_NODES)
    nodes: list[Operation] = Field(max_length=MAX_NODES)
    loss: Name
    outputs: list[Name] = Field([], description="Every tensor returned, if more than the loss")
    updates: dict[str, Name] = Field({}, description="The new value of each buffer changed in place")
    origin: dict[str, Any] = Field({}, description="How the model was called, and its config")
    passes: dict[str, int] = Field({}, description="How many nodes each pass changed")
    warnings: list[str] = []


def first_problem(error: ValidationError) -> str:
    """`nodes[3].shape: Field required`. An unknown field comes first: it is often a missing one's typo."""
    problem = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    parts = [part for part in problem["loc"] if part not in ("constrained-int", "int", "str")]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
    message = "there is no such field" if problem["type"] == "extra_forbidden" else problem["msg"]
    return f"{place}: {message}" if place else message
