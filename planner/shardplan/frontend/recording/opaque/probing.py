"""Finds by experiment what an opaque call returns, what it costs, and whether its samples mix."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from shardplan.compat.dispatch import without_dispatch_modes
from shardplan.frontend.recording.opaque.opaque_call import Dim, Made, OpaqueCall, Profile
from shardplan.frontend.recording.opaque.small_sizes import Example, Probe, input_sizes, small_sizes
from shardplan.frontend.recording.opaque.trials import Trial, trial
from shardplan.frontend.recording.tape import Mode, Tape
from shardplan.frontend.tracebacks import describe_failure

KEPT_PROFILES = 4096
_OTHER_ROWS: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.zeros_like,
    lambda rows: rows * 1000 + 500 if rows.is_floating_point() else rows,
    lambda rows: rows * -3 - 2 if rows.is_floating_point() else rows.flip(-1),
)
_OVERFLOWS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda rows: rows * math.nan if rows.is_floating_point() else rows,
    lambda rows: rows * math.inf if rows.is_floating_point() else rows,
)
"""Changes to rows whose results pass every threshold, and survive every sum."""


class NotOpaqueError(Exception):
    """The call cannot be put off, so the module around it must run its own Python."""


@dataclass
class Probes:
    """A call is probed again when the code or the plain values that it can reach have changed.

    That takes one small run if it then calls the same operators as before.
    """

    device: torch.device
    half: torch.dtype | None
    _by_state: dict[Hashable, Profile] = field(default_factory=dict)
    _by_operators: dict[Hashable, Profile] = field(default_factory=dict)

    def profile(self, call: OpaqueCall, tape: Tape, operands: Sequence[int], mode: Mode) -> Profile:
        metas = tuple(tape.metas[value] for value in operands)
        key = call.what, call.state.fingerprint, metas, tuple(map(int, call.sizes)), mode
        if key not in self._by_state:
            if len(self._by_state) > KEPT_PROFILES:
                self._by_state.clear()
                self._by_operators.clear()
            with torch.inference_mode(False), torch.autocast(self.device.type, enabled=False):
                self._by_state[key] = replace(self._probe(call, tape, operands, mode), what=call.what)
        return self._by_state[key]

    def _probe(self, call: OpaqueCall, tape: Tape, operands: Sequence[int], mode: Mode) -> Profile:
        if not call.state.reversible:
            raise NotOpaqueError("it can reach an iterator, which a probe would advance")
        probe, failure = Probe(call, tape, operands, mode, self.device, self.half), None
        for sizes in small_sizes(input_sizes(tape)[1]):
            try:
                base = probe.example(sizes[0])
                first = trial(probe, base, _cotangents)
                if first.effects:
                    raise NotOpaqueError("it also changes Python's state, a buffer, a weight or an argument")
                if first.reads_draws:
                    raise NotOpaqueError("it also reads a random draw in Python, or seeds it")
                if first.strays:
                    raise NotOpaqueError("it runs autograd, or reads a trained tensor that it was not given")
                flags = first.draws, first.backward_effects, first.reads_activations
                gradients = tuple(None if g is None else _fingerprint(g) for g in first.gradients)
                key = first.signature, first.structure, first.constants, flags, mode, gradients, len(sizes)
                if key not in self._by_operators:
                    self._by_operators[key] = _profile(probe, [base, *map(probe.example, sizes[1:])], first)
                return self._by_operators[key]
            except NotOpaqueError:
                raise
            except Exception as error:  # the model's own code can raise anything, above all at other sizes
                failure = error
        assert failure is not None
        raise NotOpaqueError(f"its probe failed with {describe_failure(failure)}") from failure


def _fingerprint(gradient: Tensor) -> float:
    """Sums a gradient up. A backward's operators are not watched, so a backward is known by its result."""
    return float(gradient.double().nan_to_num().abs().sum())


def _cotangents(results: Sequence[Tensor], seed: int = 0) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    with without_dispatch_modes():  # a trial fixes all other draws
        return [torch.randn(result.shape, generator=generator).to(result) for result in results]


def _profile(probe: Probe, examples: Sequence[Example], first: Trial) -> Profile:
    """The examples are those of `small_sizes`, and `first` ran on the first."""
    trials = [first, *(trial(probe, each) for each in examples[1:])]
    plain = (type(None), bool, int, str)
    if not first.results or not all(leaf is Tensor or isinstance(leaf, plain) for leaf in first.constants):
        raise NotOpaqueError("it returns something other than tensors and plain constants")
    if any((each.structure, each.constants) != (first.structure, first.constants) for each in trials):
        raise NotOpaqueError("it returns numbers that vary")
    shapes = [[tuple(tensor.shape) for tensor in each.operands] for each in examples]

    def made(place: int, result: Tensor) -> Made:
        dims = (_dim([t.results[place].shape[dim] for t in trials], shapes) for dim in range(result.dim()))
        return Made(tuple(dims), result.dtype, result.requires_grad)

    results = tuple(itertools.starmap(made, enumerate(first.results)))
    batch = _batch_dims(examples, trials)
    _check_shapes(probe, examples[0], first)
    apart = not (first.reads_activations or first.backward_effects)
    split = batch if batch and apart and _keeps_samples_apart(probe, examples[0], first, batch) else ()
    has_batch = len(shapes) == 1 or shapes[0] != shapes[1] or examples[0].sizes != examples[1].sizes
    additive = bool(split) or (not has_batch and apart and _is_linear(probe, examples[0], first))
    costs = fitted_costs(shapes, [each.costs for each in trials])
    return Profile(
        results, first.structure, first.constants, split, additive, first.backward_effects, first.draws, costs
    )


def _check_shapes(probe: Probe, base: Example, first: Trial) -> None:
    for change in _OTHER_ROWS:
        pairs = zip(base.operands, probe.active, strict=True)
        try:
            other = trial(probe, Example([change(t) if on and t.dim() else t for t, on in pairs], base.sizes))
        except Exception:  # such values may make no sense to it
            continue
        if other.effects or other.reads_draws:
            raise NotOpaqueError("for some values it also changes Python's state or reads a random draw")
        same_sizes = [r.shape for r in other.results] == [r.shape for r in first.results]
        if not same_sizes or other.constants != first.constants:
            raise NotOpaqueError("the sizes of its results depend on values")


def _batch_dims(examples: Sequence[Example], trials: Sequence[Trial]) -> tuple[int, ...]:
    """Returns each operand's and result's batch dimension, or () if a result has none or their sizes differ."""
    if len(examples) == 1 or examples[0].sizes != examples[1].sizes:
        return ()
    more, fewer = ([*examples[n].operands, *trials[n].results] for n in (0, 1))
    varying = [
        [dim for dim, size in enumerate(one.shape) if size != other.shape[dim]]
        for one, other in zip(more, fewer, strict=True)
    ]
    rows = {tensor.shape[dim] for tensor, dims in zip(more, varying, strict=True) for dim in dims}
    if len(rows) != 1 or max(map(len, varying)) > 1 or not all(varying[len(examples[0].operands) :]):
        return ()
    return tuple(dims[0] if dims else -1 for dims in varying)


def _keeps_samples_apart(probe: Probe, base: Example, first: Trial, dims: Sequence[int]) -> bool:
    """Whether two uneven parts give what the whole does, forward and backward, whatever the other part holds."""
    count = len(base.operands)
    rows, cotangents = first.results[0].shape[dims[count]], _cotangents(first.results)

    def cut(tensors: Sequence[Any], its: Sequence[int], start: int, length: int) -> list[Any]:
        pairs = zip(tensors, its, strict=True)
        return [t if t is None or dim < 0 else t.narrow(dim, start, length) for t, dim in pairs]

    def changed(tensors: Sequence[Tensor], its: Sequence[int], span: Any, change: Any) -> list[Tensor]:
        copies = [t if dim < 0 else t.clone() for t, dim in zip(tensors, its, strict=True)]
        for part, dim in zip(cut(copies, its, *span), its, strict=True):
            if dim >= 0:
                part.copy_(change(part))
        return copies

    def run(operands: list[Tensor], given: list[Tensor]) -> Trial:
        return trial(probe, Example(operands, base.sizes), lambda results: given)

    spans, ins, outs = [(0, 1), (1, rows - 1)], dims[:count], dims[count:]
    try:
        parts = [run(cut(base.operands, ins, *span), cut(cotangents, outs, *span)) for span in spans]
        checks = [(first, 0), (first, 1)]
        for number, change in enumerate(_OTHER_ROWS):
            others = spans[1 - number % 2]
            operands = changed(base.operands, ins, others, change)
            checks.append((run(operands, changed(cotangents, outs, others, change)), number % 2))
    except Exception:  # then it needs the whole batch
        return False
    for change in _OVERFLOWS:
        gradients = changed(cotangents, outs, spans[0], change)
        for operands in (changed(base.operands, ins, spans[0], change), base.operands):
            with suppress(Exception):  # it stops the step, split or not
                checks.append((run(operands, gradients), 1))
                break
    if any(name in ("any", "all") for name, *_ in first.signature):
        with suppress(Exception):
            checks.append((trial(probe, base, _cotangents, forces_tests=True), 1))
    for whole, own in checks:
        got = cut([*whole.gradients, *whole.results], dims, *spans[own])
        want = [*parts[own].gradients, *parts[own].results]
        if not all(dim < 0 or _close(a, b) for a, b, dim in zip(got, want, dims, strict=True)):
            return False
    shared = zip(first.gradients, parts[0].gradients, parts[1].gradients, ins, strict=True)
    scale = max((float(g.abs().max()) for g in first.gradients if g is not None and g.numel()), default=0)
    return all(
        dim >= 0 or whole is None or (a is not None and b is not None and _close(whole, a + b, scale / 10))
        for whole, a, b, dim in shared
    ) and _is_linear(probe, base, first, [dim < 0 for dim in ins])


def _is_linear(probe: Probe, base: Example, first: Trial, among: Sequence[bool] | None = None) -> bool:
    """Whether these operands' gradients add up. Made-up gradients are far from real ones in size, so try others."""
    slots = [s for s, g in enumerate(first.gradients) if g is not None and (among is None or among[s])]
    for scale in (2.0**-12, -(2.0**10)) if slots else ():
        scaled = trial(probe, base, lambda results, by=scale: [g * by for g in _cotangents(results)])
        pairs = [(scaled.gradients[slot], first.gradients[slot]) for slot in slots]
        if not all(got is not None and _close(got / scale, want) for got, want in pairs):
            return False
    return True


def _close(got: Tensor | None, want: Tensor | None, floor: float = 0.0) -> bool:
    if got is None or want is None or got.shape != want.shape:
        return got is want
    if not want.is_floating_point() or not want.numel():
        return torch.equal(got, want)
    tolerance = 1e-4 if want.itemsize > 2 else 4e-2
    got, want = got.detach().double(), want.detach().double()
    largest = max(float(want.nan_to_num(0, 0, 0).abs().max()), floor)
    return torch.allclose(got, want, 0, tolerance * largest + 1e-30)


def _dim(sizes: Sequence[int], shapes: Sequence[Sequence[tuple[int, ...]]]) -> Dim:
    """A rule for a result's size in each trial, from the operands' shapes in each."""
    if len(set(sizes)) == 1:
        return sizes[0], ()
    places = [(slot, dim) for slot, shape in enumerate(shapes[0]) for dim in range(len(shape))]
    moving = [(slot, dim) for slot, dim in places if len({each[slot][dim] for each in shapes}) > 1]
    for exact in (True, False):
        for factors in (*itertools.combinations(moving, 1), *itertools.combinations(moving, 2)):
            rests = {
                size - math.prod(each[slot][dim] for slot, dim in factors)
                for size, each in zip(sizes, shapes, strict=True)
            }
            if rests == {0} or (not exact and len(rests) == 1 and len(factors) == 1):
                return rests.pop(), factors
    raise NotOpaqueError("the sizes of its results do not follow from its arguments'")


def fitted_costs(
    shapes: Sequence[Sequence[tuple[int, ...]]], costs: Sequence[Sequence[float]]
) -> tuple[tuple[str, Any], ...]:
    """The attributes that price a node, from the operands' shapes and the costs at the sizes of `small_sizes`."""
    halved = [at for at in range(len(shapes[0])) if len(shapes) > 1 and shapes[0][at] != shapes[1][at]]

    def lengths(slot: int) -> list[int]:
        return [d for d, size in enumerate(shapes[0][slot]) if len(shapes) > 2 and size != shapes[2][slot][d]]

    slot = max(halved, key=lambda slot: (len(lengths(slot)) == 1, math.prod(shapes[0][slot])), default=0)
    dim = lengths(slot)[0] if halved and len(lengths(slot)) == 1 else -1
    elements, fitted = [math.prod(each[slot]) for each in shapes], []
    for name, amounts in zip(("flops", "saved", "moved"), zip(*costs, strict=True), strict=True):
        each = max((amounts[0] - amounts[1]) / (elements[0] - elements[1]), 0) if halved else 0.0
        fixed, quadratic = max(amounts[0] - each * elements[0], 0), 0.0
        if dim >= 0:
            long, short = shapes[0][slot][dim], shapes[2][slot][dim]
            quadratic = max((each - (amounts[2] - fixed) / elements[2]) / (long - short), 0)
            each -= quadratic * long
        fitted.append((name, (float(fixed), float(each), float(quadratic))))
    return ("reference", (slot, dim)), *fitted
