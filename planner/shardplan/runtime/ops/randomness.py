"""Random operators draw from a stream of their own: equal on replicas and when recomputed, else different."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from shardplan.graph.nodes import Node
from shardplan.graph.ops.opaque_op import OPAQUE


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def current_state(device: torch.device) -> Tensor:
    return _generator(device).get_state()


@contextmanager
def restored(device: torch.device, state: Tensor | None) -> Iterator[None]:
    """Draws from this state, and leaves the user's stream where it was."""
    before = current_state(device)
    try:
        if state is not None:
            _generator(device).set_state(state)
        yield
    finally:
        _generator(device).set_state(before)


@contextmanager
def seeded(device: torch.device, *key: int) -> Iterator[None]:
    with restored(device, None):
        _generator(device).manual_seed(int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7]))
        yield


def is_random(node: Node) -> bool:
    if node.kind == "scaled_dot_product_attention":
        return bool(node.attrs.get("dropout_p"))
    return _is_seeded(node.op)


@cache
def _is_seeded(op: str) -> bool:
    """Whether the operator may draw random numbers. A user's own may do so without saying it."""
    namespace, name, *_ = op.split(".")
    if namespace != "aten":
        return namespace != "shardplan" or op == OPAQUE
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)
