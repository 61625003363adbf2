"""A Function's own backward is kept however its `apply` was stored. From torch 2.14, `apply` is C."""

import pickle
from functools import partial

import pytest
import torch
from torch import nn

import shardplan
from shardplan import InputError
from tests.ranks import on_ranks
from tests.training.oracle import assert_gradients_match, recipe_plan

INPUTS = (torch.arange(16.0).sin().view(4, 4),)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Model(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 4)

    def forward(self, x):
        return self.reverse(super().forward(x)).square().mean()


def stored(how):
    model, alias = Model(), Reverse.apply
    if how == "class":
        return type("Model", (Model,), {"reverse": alias})()
    table, items = {"reverse": Reverse.apply}, [Reverse.apply]
    model.reverse = {
        "attribute": Reverse.apply,
        "closure": lambda x: alias(x),
        "dict": lambda x: table["reverse"](x),
        "list": lambda x: items[0](x),
        "partial": partial(Reverse.apply),
    }[how]
    return model


def follow(how, plan):
    plain = stored(how)
    plain(*INPUTS).backward()
    model = shardplan.parallelize(stored(how), plan)
    if how == "partial" and torch.__version__ >= "2.14":
        with pytest.raises(InputError, match=r"Write `Reverse.apply\(...\)`"):
            model(*INPUTS)
    else:
        model(*INPUTS).backward()
        assert_gradients_match(model, plain)


@pytest.mark.parametrize("how", ["attribute", "class", "closure", "dict", "list", "partial"])
def test_an_alias_of_apply_keeps_the_backward_or_is_refused(how):
    graph = shardplan.capture(stored(how), INPUTS)
    assert "eager" not in graph.origin or how == "partial"
    on_ranks(follow, 2, how, recipe_plan(graph, "shard=2", precision="fp32"))


def test_a_captured_model_with_an_alias_still_pickles():
    shardplan.capture(model := stored("attribute"), INPUTS)
    assert pickle.loads(pickle.dumps(model))(*INPUTS) == model(*INPUTS)
