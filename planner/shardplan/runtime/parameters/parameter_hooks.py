"""Runs a sharded parameter's hooks as autograd would: once in a backward, on the sum of its gradients."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor.experimental import implicit_replication


def accumulate_gradient(parameter: Any, gradient: Tensor) -> None:
    for hook in list((parameter._backward_hooks or {}).values()):
        gradient = gradient if (changed := hook(gradient)) is None else changed
    parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
    for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
        with implicit_replication():
            hook(parameter)


class DelayedHooks:
    """A loop's backward brings a parameter one gradient from each call, and one from the loop's own terms."""

    def __init__(self, parameters: Mapping[str, Any], finish: Callable[[], None]) -> None:
        """`finish` completes the gradients."""
        self._parameters, self._finish = parameters, finish
        self._delay: Callable[[], object] = lambda: None

    def delayed(self) -> AbstractContextManager[None]:
        return contextmanager(self._delaying)()

    def until_backward_ends(self) -> None:
        """To be called in that backward, before it reaches a parameter."""
        if self._delay() is None:
            next(delay := self._delaying())
            self._delay, later = weakref.ref(delay), torch.autograd.Variable._execution_engine.queue_callback
            later(lambda: later(lambda: next(delay, None)))  # after the callbacks that finish the passes

    def _delaying(self) -> Iterator[None]:
        """A backward that fails drops its callbacks, which closes this generator."""
        aside: list[tuple[dict[int, Any], dict[int, Any]]] = []
        earlier: dict[str, Any] = {}
        for name, parameter in reversed(list(self._parameters.items())):
            if tables := [t for t in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks) if t]:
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
