"""The state of the backward pass that is running on this thread."""

from collections.abc import Callable

import torch


def current_backward_id() -> int:
    """Returns a number that is unique to the running backward pass, or -1 outside one."""
    return torch._C._current_graph_task_id()


def keeps_graph() -> bool:
    """Whether the running backward pass was called with `retain_graph=True`. True outside one."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], object]) -> None:
    """Calls `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


def is_plain_backward() -> bool:
    """False under `autograd.grad` and `backward(inputs=...)`, which compute only the gradients asked for."""
    return bool(torch.autograd._is_checkpoint_valid())
