"""Runs a sharded parameter's hooks as autograd would: once in a backward, on the sum of its gradients."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor.experimental import implicit_replication

from shardplan.compat.autograd import after_backward
from shardplan.compat.tensors import gradient_hooks
from shardplan.runtime.parameters.sparse_gradients import dense, is_sparse


def accumulate_gradient(parameter: Any, gradient: Tensor) -> None:
    before, after = gradient_hooks(parameter)
    for hook in list(before.values()):
        gradient = gradient if (changed := hook(gradient)) is None else changed
    if parameter.grad is not None and is_sparse(parameter.grad) and not is_sparse(gradient):
        parameter.grad = dense(parameter.grad)
    parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
    for hook in list(after.values()):
        with implicit_replication():
            hook(parameter)


class DelayedHooks:
    """Holds hooks back until a parameter has the gradients of all calls and of the loop's own terms."""

    def __init__(self, parameters: Mapping[str, Any], finish: Callable[[], None]) -> None:
        """`finish` completes the gradients."""
        self._parameters, self._finish = parameters, finish
        self._delay: Callable[[], object] = lambda: None

    def delayed(self) -> AbstractContextManager[None]:
        return contextmanager(self._delaying)()

    def until_backward_ends(self) -> None:
        """Delays the hooks to the end of the running backward pass, which must not have reached a parameter yet."""
        if self._delay() is None:
            next(delay := self._delaying())
            self._delay = weakref.ref(delay)
            # Queued twice, so that it comes after the callbacks that deliver the last gradients.
            after_backward(lambda: after_backward(lambda: next(delay, None)))

    def _delaying(self) -> Iterator[None]:
        """Sets the hooks aside, yields, and runs them. A backward that fails drops this generator, which closes it."""
        aside: list[tuple[dict[int, Any], dict[int, Any]]] = []
        earlier: dict[str, Any] = {}
        for name, parameter in reversed(list(self._parameters.items())):
            if tables := [table for table in gradient_hooks(parameter) if table]:
                aside += [(table, dict(table)) for table in tables]
                earlier[name], parameter.grad = parameter.grad, None
        for table, _ in aside:
            table.clear()
        try:
            yield
            self._finish()
        finally:
            for table, hooks in aside:
                table.update(hooks)
            sums = {name: self._parameters[name].grad for name in earlier}
            for name, gradient in earlier.items():
                self._parameters[name].grad = gradient
            self._delay = lambda: None
        with torch.no_grad():
            for name in earlier:
                if (gradient := sums.pop(name)) is not None:
                    accumulate_gradient(self._parameters[name], gradient)
