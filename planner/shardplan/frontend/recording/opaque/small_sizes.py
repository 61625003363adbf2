"""Made-up operands for a probe: those that a call would get if the batch were a few short samples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardplan.compat.distributed import local_shard
from shardplan.frontend.export.tracing import open_dims
from shardplan.frontend.recording.handles import Meta, size_of
from shardplan.frontend.recording.inference import infer
from shardplan.frontend.recording.opaque.opaque_call import OpaqueCall
from shardplan.frontend.recording.tape import INPUTS, PLAN, WEIGHTS, Kind, Mode, Tape, TapeStep

FEW_SAMPLES, SHORT = 4, 32
LARGE_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Example:
    operands: list[Tensor]
    sizes: list[int]
    """The arguments that are sizes."""


def input_sizes(tape: Tape) -> tuple[dict[int, dict[int, str]], dict[str, int]]:
    """Each input's open dimensions, and the symbols' values."""
    inputs = {source.name: value for value, source in tape.sources.items() if source.kind is Kind.INPUT}
    named = open_dims({name: tape.sources[value].tensor for name, value in inputs.items()})
    dims = {inputs[name]: its for name, its in named.items()}
    return dims, {name: tape.metas[value].shape[d] for value, its in dims.items() for d, name in its.items()}


def small_sizes(sizes: Mapping[str, int]) -> list[list[dict[str, int]]]:
    """Sets of sizes to try in turn. Each has a base, then half its batch, then perhaps half its lengths."""
    if "batch" not in sizes:
        return [[dict(sizes)]]
    short = {name: min(size, SHORT) for name, size in sizes.items()} | {"batch": FEW_SAMPLES}
    shorter = {name: size if name == "batch" else (size + 1) // 2 for name, size in short.items()}
    few, halved = {**sizes, "batch": FEW_SAMPLES}, {"batch": FEW_SAMPLES // 2}
    return [[short, short | halved, shorter]] * (len(sizes) > 1) + [[few, few | halved], [dict(sizes)]]


def made_up(meta: Meta, device: torch.device, generator: torch.Generator, *, weight: bool) -> Tensor:
    """Returns a random tensor. A large weight is a sliding window on few numbers, so it takes no memory."""
    if not meta.dtype.is_floating_point:
        return torch.randint(2, meta.shape, generator=generator).to(device, meta.dtype)
    windowed = weight and math.prod(meta.shape) > LARGE_ELEMENTS
    drawn = torch.randn((sum(meta.shape),) if windowed else meta.shape, generator=generator)
    if weight:
        drawn = drawn / math.sqrt(max(meta.shape[-1], 1)) if len(meta.shape) > 1 else drawn.sigmoid() + 0.25
    drawn = drawn.to(device, meta.dtype)
    return drawn.as_strided(meta.shape, (1,) * len(meta.shape)) if windowed else drawn


@dataclass
class Probe:
    """An opaque call at its place on a tape, to be tried on examples."""

    call: OpaqueCall
    tape: Tape
    operands: Sequence[int]
    mode: Mode
    device: torch.device
    half: torch.dtype | None

    def __post_init__(self) -> None:
        self.trained = [self.mode.grad and self.tape.metas[value].requires_grad for value in self.operands]
        self.active = [bool(self.tape.depends_of([value]) & (INPUTS | PLAN)) for value in self.operands]

    def example(self, sizes: Mapping[str, int]) -> Example:
        """Makes up the operands. Masks, positions and all else that follows from the inputs alone are computed."""
        tape, operands, device = self.tape, self.operands, self.device
        expressions = [s.expression if s.tape is tape.identity else int(s) for s in self.call.sizes]
        metas, generator = _metas(tape, sizes, self.half), torch.Generator().manual_seed(0)

        def shape(value: int) -> tuple[int, ...]:
            return metas[value].shape

        def source(value: int) -> Tensor:
            tensor = tape.sources[value].tensor
            tensor = local_shard(tensor) if isinstance(tensor, DTensor) else tensor.detach()
            if tensor.is_meta or not tensor.numel():
                blank = made_up(metas[value], device, generator, weight=False)
                return blank if blank.is_floating_point() else torch.ones_like(blank)
            for dim, n in enumerate(shape(value)):
                tensor = tensor.index_select(dim, torch.arange(n, device=tensor.device) % tensor.shape[dim])
            return tensor.to(device)

        def step_sizes(step: TapeStep) -> list[int]:
            return [size_of(expression, shape) for expression in step.entry.sizes]

        known = [v for v in operands if not tape.depends_of([v]) & (WEIGHTS | PLAN)]
        computed = dict(zip(known, tape.evaluate(known, source, device, step_sizes), strict=True))
        is_weight = {value: tape.depends_of([value]) == WEIGHTS for value in operands}
        tensors = [
            computed[v] if v in computed else made_up(metas[v], device, generator, weight=is_weight[v])
            for v in operands
        ]
        return Example(tensors, [size_of(expression, shape) for expression in expressions])


def _metas(tape: Tape, sizes: Mapping[str, int], half: torch.dtype | None) -> dict[int, Meta]:
    dims, real = input_sizes(tape)
    metas = dict(enumerate(tape.metas))
    if sizes == real:
        return metas
    for value, its in dims.items():
        shape = tuple(sizes[its[dim]] if dim in its else n for dim, n in enumerate(metas[value].shape))
        metas[value] = Meta.dense(shape, *metas[value][2:])
    for entry, numbers, _, opaque in tape.steps:
        given = tuple(metas[value] for value in entry.operands)
        if opaque:
            made = [result.meta([meta.shape for meta in given]) for result in entry.template.results]
        else:
            found = tuple(size_of(each, lambda value: metas[value].shape) for each in entry.sizes)
            inferred = infer(entry.function, entry.template, given, found, tuple(numbers), entry.mode, half)
            if isinstance(inferred, Exception):
                raise ValueError("The model does not take these sizes.") from inferred
            made = [result.meta for result in inferred.results if result]
        metas.update(zip(entry.results, made, strict=True))
    return metas
