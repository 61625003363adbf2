"""The state of the backward pass that is running on this thread."""

from collections.abc import Callable
from typing import Any

import torch

current_backward_id = torch._C._current_graph_task_id
"""Returns a number that is unique to the running backward pass, or -1 outside one."""
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
"""Whether the running backward pass was called with `retain_graph=True`. True outside one."""
is_plain_backward: Callable[[], bool] = torch.autograd._is_checkpoint_valid
"""False under `autograd.grad` and `backward(inputs=...)`, which compute only the gradients asked for."""
after_backward: Callable[[Any], None] = torch.autograd.Variable._execution_engine.queue_callback
"""Calls the given function when the running backward pass ends."""
