"""One watched run of an opaque call on made-up operands, which leaves Python's state as it found it."""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardplan.compat import pytree
from shardplan.compat.dispatch import TorchDispatchMode
from shardplan.compat.patches import patched
from shardplan.errors import InputError
from shardplan.frontend.counting import Counter
from shardplan.frontend.noise import FixedNoise
from shardplan.frontend.recording.opaque.opaque_call import OpaqueCall, constants_of
from shardplan.frontend.recording.opaque.small_sizes import LARGE_ELEMENTS, Example, Probe
from shardplan.frontend.recording.opaque.snapshot import same_values
from shardplan.frontend.recording.tape import tensors_in
from shardplan.frontend.silence import quiet

_READ_NAMES = "item tolist numpy __array__ __bool__ __int__ __float__ __index__ __format__ __repr__"
READS = frozenset(_READ_NAMES.split())
_PICKING_NAMES = "argmax argmin argsort topk sort max min nonzero where isnan isinf isfinite"
_PICKING = frozenset(_PICKING_NAMES.split())
_GRAD = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[union-attr]
_SEED = 0x5EED_0F_7E57
"""The seed of torch's generator in a trial. Any other shows that the call has seeded it."""


@dataclass
class Trial:
    results: list[Tensor]
    structure: pytree.TreeSpec
    constants: tuple[Any, ...]
    signature: tuple[tuple[Any, ...], ...]
    """The operators that ran, and on what shapes."""
    reads_activations: bool
    """Whether Python read a single number made from them, other than a test for NaN or a choice of rows."""
    reads_draws: bool
    """Whether Python read a random draw, as LayerDrop does, or fixed one by a seed. It holds for the whole batch."""
    strays: bool
    """Whether it ran autograd, used an operand's `.grad`, froze one, or read a trained tensor that is none of them."""
    effects: bool
    """Whether forward changed Python's state, or either direction changed the operands."""
    backward_effects: bool
    draws: bool
    gradients: list[Tensor | None]
    costs: tuple[float, float, float]
    """Forward's FLOPs, the bytes that it saved, and those that it wrote."""


class _FunctionWatch(TorchFunctionMode):
    def __init__(
        self, operands: Sequence[Tensor], is_active: Sequence[bool], noise: FixedNoise, forces_tests: bool
    ) -> None:
        super().__init__()
        active = list(itertools.compress(operands, is_active))
        self.calls: list[tuple[Any, ...]] = []
        self.reads_activations = self.reads_draws = self.strays = False
        self._own, self._noise, self._forces_tests = {id(t): t for t in operands}, noise, forces_tests
        self._active = WeakIdKeyDictionary({t: None for t in active if t.is_floating_point()})
        self._of_samples = WeakIdKeyDictionary(dict.fromkeys(active))
        self._of_draws = WeakIdKeyDictionary()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        tensors, name = [leaf for leaf in leaves if isinstance(leaf, Tensor)], function.__name__
        if name not in ("__get__", "requires_grad_"):
            others = [t for t in tensors if t.requires_grad and t.is_leaf and id(t) not in self._own]
            self.strays |= any(torch.is_grad_enabled() or isinstance(t, torch.nn.Parameter) for t in others)
        uses_grad = function in _GRAD and id(tensors[0]) in self._own
        self.strays |= uses_grad or name in ("grad", "backward")
        if name == "backward":  # an operand stands for a leaf, whose gradient forward may go on to read
            for operand in filter(lambda t: t.requires_grad, self._own.values()):
                operand.retain_grad()
        self.calls.append((name, *map(_described, leaves)))
        if _freezes(function, leaves) and id(tensors[0]) in self._own:
            self.strays = True
            return tensors[0]
        drawn = self._noise.count
        result = function(*args, **(kwargs or {}))
        changed = tensors[:1] if name == "__setitem__" else list(tensors_in(result))
        if any(tensor in self._active for tensor in tensors):
            self.reads_activations |= name in READS and tensors[0].numel() == 1
            for made in changed:
                if name not in _PICKING or made.is_floating_point():
                    self._active[made] = None
        is_test = name in ("any", "all") and not result.dim()
        if any(tensor in self._of_samples for tensor in tensors):
            self._of_samples.update(dict.fromkeys(changed))
        elif self._noise.count > drawn or any(tensor in self._of_draws for tensor in tensors):
            self.reads_draws |= name in READS
            if not is_test or tensors[0].numel() == 1:  # else it tests a mask, as it would the samples
                self._of_draws.update(dict.fromkeys(changed))
                return result
        else:
            return result
        return torch.full_like(result, name == "any") if is_test and self._forces_tests else result


class _Noise(FixedNoise):
    is_seeded = False
    """Whether a draw came from a generator or a state of the call's own, which every rank would repeat."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        drawn = self.count
        result = super().__torch_dispatch__(function, types, args, kwargs)
        if self.count > drawn:
            given = any(isinstance(leaf, torch.Generator) for leaf in (*args, *(kwargs or {}).values()))
            self.is_seeded |= given or torch.initial_seed() != _SEED
        return result


class _NoParameters(TorchDispatchMode):
    """Stops a backward that calls the model's modules again, before it gives their real parameters gradients."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(arg, torch.nn.Parameter) and arg.requires_grad for arg in args):
            raise InputError("its backward reads a parameter that it was not given")
        return function(*args, **(kwargs or {}))


def _freezes(function: Any, leaves: Sequence[Any]) -> bool:
    setters = Tensor.requires_grad_, Tensor.requires_grad.__set__  # type: ignore[attr-defined]
    return function in setters and any(leaf is False for leaf in leaves)


def _reaches_others(results: Sequence[Tensor], leaves: Sequence[Tensor]) -> bool:
    """Whether a gradient of the results would flow to anything else, as through a tensor of an earlier call."""
    own, waiting, seen = set(map(id, leaves)), [result.grad_fn for result in results], set[Any]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and not node.next_functions and id(node.variable) not in own:
                return True
            waiting += [following for following, _ in node.next_functions]
    return False


def _described(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape), leaf.dtype, leaf.requires_grad
    return leaf == 0 if isinstance(leaf, float) else leaf if isinstance(leaf, int | str) else type(leaf)


@contextlib.contextmanager
def undone(call: OpaqueCall, device: torch.device) -> Iterator[Any]:
    """Gives a function that says whether the code so far has changed Python's state, or printed."""
    state, printed = call.snapshot(contents=True), io.StringIO()
    try:
        with (
            quiet(),
            patched(sys, "stdout", printed),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            torch.default_generator.manual_seed(_SEED)
            yield lambda: bool(printed.tell()) or state.changed()
    finally:
        state.restore()


def trial(probe: Probe, example: Example, cotangents: Any = None, *, forces_tests: bool = False) -> Trial:
    """Runs the call once. With `cotangents`, a function from the results to their gradients, backward runs too.

    With `forces_tests`, `any()` of the samples is true and `all()` is false, as another sample could make them.
    """
    call, mode, device = probe.call, probe.mode, probe.device
    large = [tensor.numel() > LARGE_ELEMENTS and not tensor.is_contiguous() for tensor in example.operands]
    leaves = [
        (tensor if is_large else tensor.clone()).detach().requires_grad_(needs)
        for tensor, needs, is_large in zip(example.operands, probe.trained, large, strict=True)
    ]
    saved: set[torch.UntypedStorage] = set()

    def save(tensor: Tensor) -> Tensor:
        saved.add(tensor.untyped_storage())
        return tensor.detach()

    with undone(call, device) as changed, torch.set_grad_enabled(mode.grad), _Noise() as noise:  # type: ignore[no-untyped-call]
        operands = [leaf if is_large else leaf.clone() for leaf, is_large in zip(leaves, large, strict=True)]

        def has_written() -> bool:
            pairs = zip(operands, leaves, large, strict=True)
            return not all(is_large or same_values(now, then) for now, then, is_large in pairs)

        with (
            mode.casting(device.type),
            torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor),
            Counter() as counter,
            _FunctionWatch(operands, probe.active, noise, forces_tests) as watch,
        ):
            returned, structure = pytree.tree_flatten(call.run(operands, example.sizes))
        results = [leaf for leaf in returned if isinstance(leaf, Tensor)]
        watch.strays |= _reaches_others(results, leaves)
        effects = changed() or has_written()
        gradients: list[Tensor | None] = [None] * len(leaves)
        wanted = [slot for slot, leaf in enumerate(leaves) if leaf.requires_grad and not large[slot]]
        ends = [place for place, result in enumerate(results) if result.requires_grad]
        if cotangents and wanted and ends and not (effects or watch.strays):
            given = cotangents(results)
            outputs, seeds = [results[place] for place in ends], [given[place] for place in ends]
            with _NoParameters():  # type: ignore[no-untyped-call]
                found = torch.autograd.grad(outputs, [leaves[s] for s in wanted], seeds, allow_unused=True)
            watch.strays |= any(operand.grad is not None for operand in operands)
            effects = has_written()
            for slot, gradient in zip(wanted, found, strict=True):
                gradients[slot] = torch.zeros_like(leaves[slot]) if gradient is None else gradient.to_dense()
        backward_effects = changed()
    saved -= {tensor.untyped_storage() for tensor in (*operands, *results)}
    return Trial(
        results,
        structure,
        constants_of(returned),
        tuple(watch.calls),
        watch.reads_activations,
        watch.reads_draws or noise.is_seeded,
        watch.strays,
        effects,
        backward_effects,
        noise.count > 0,
        gradients,
        (float(counter.flops), float(sum(s.nbytes() for s in saved)), float(counter.written_bytes)),
    )
