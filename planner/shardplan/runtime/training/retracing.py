"""Traces the user's module again, to be sure that the plan's graph is what it would compute now."""

from collections.abc import Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch

from shardplan.errors import InputError
from shardplan.frontend.arguments import Arguments
from shardplan.frontend.capture import capture_module
from shardplan.graph.graph import Graph, Node
from shardplan.graph.lora import without_adapters
from shardplan.graph.modes import first_difference, for_inference, in_eval
from shardplan.graph.sizes import bind_shape

HOOKS = ("_forward_pre_hooks", "_forward_hooks")


class Original:
    """What `parallelize` changes in a module, kept so that it can still be traced."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._class = model, type(model)
        self._hooks = {name: dict(getattr(model, name)) for name in HOOKS}
        self._dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}

    def check(
        self,
        graph: Graph,
        arguments: Arguments,
        names: Mapping[str, str],
        now: Set[str],
        *,
        whole: bool,
        inference: bool,
    ) -> None:
        """Between the traced modes and those `now`, only dropout and batch norm may differ.

        With `whole`, the module must also give the plan's graph.
        """
        traced = set(graph.origin.get("evaluating", ()))
        if not whole and traced == now:
            return
        blanks = {
            path: torch.empty(
                bind_shape(graph.by_name[names[path]].shape, graph.symbols), dtype=tensor.dtype, device="meta"
            )
            for path, tensor in arguments.tensors.items()
        }
        arguments = replace(arguments, leaves=arguments.leaves | blanks)
        before = self._trace(arguments, traced)
        pair = [graph, for_inference(before) if inference else before]
        if (
            "lora" in graph.origin
        ):  # the adapters were checked by their settings, and peft spells them otherwise
            pair = [without_adapters(each) for each in pair]
        if whole and (node := first_difference(*pair)):
            raise InputError(
                f"The model is not the one that the plan was made for: {_place(node)} differs. Capture and plan it "
                "again or, to run the plan's graph all the same, pass check=False to parallelize."
            )
        if traced != now and (
            node := first_difference(
                in_eval(before, (now - traced).__contains__), self._trace(arguments, now)
            )
        ):
            mode, other = ("eval", "train") if now - traced else ("train", "eval")
            raise InputError(
                f"In {mode} mode the model computes something that was not traced: {_place(node)} differs from "
                f"{other} mode. Capture and plan it in {mode} mode."
            )

    def _trace(self, arguments: Arguments, evaluating: Set[str]) -> Graph:
        with torch.inference_mode(False), self._restored(evaluating):
            return capture_module(self._model, arguments)

    @contextmanager
    def _restored(self, evaluating: Set[str]) -> Iterator[None]:
        model = self._model
        blanks = {
            id(weight): torch.nn.Parameter(
                torch.empty(weight.shape, dtype=self._dtypes[name], device="meta"), weight.requires_grad
            )
            for name, weight in model.named_parameters()
        }
        with ExitStack() as stack:
            stack.callback(setattr, model, "__class__", type(model))
            model.__class__ = self._class
            for name, hooks in self._hooks.items():
                stack.enter_context(patch.object(model, name, hooks))
            for path, module in model.named_modules():
                weights = {
                    key: blanks[id(weight)]
                    for key, weight in module._parameters.items()
                    if weight is not None
                }
                stack.enter_context(patch.dict(module._parameters, weights))
                stack.enter_context(patch.object(module, "training", path not in evaluating))
            yield


def _place(node: Node) -> str:
    return f"{node.kind} in '{node.module or 'forward'}'"
