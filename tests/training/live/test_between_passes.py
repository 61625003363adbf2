"""What a loop changes between forward and backward, or keeps from one call for the next."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize

import shardplan
from tests.ranks import on_ranks
from tests.training.live.test_live_corners import WORDS, Tagger, in_the_middle, step
from tests.training.oracle import assert_gradients_match, recipe_plan, unasked


def frozen_before_backward(model, shard):
    loss = shard()(WORDS, WORDS)
    model.layers[0].requires_grad_(False)
    loss.backward()


def written_before_backward(model, shard):
    """Autograd saves none of the three, but recompute reads them again."""
    layer, offset = model.layers[0][0], torch.ones(8)
    layer.register_buffer("centre", torch.ones(8))
    layer.bias.requires_grad_(False)
    layer.register_forward_hook(lambda module, args, x: (x - module.centre).sin() + offset)
    loss = shard()(WORDS, WORDS)
    for tensor in (layer.centre, offset, layer.bias.data):
        tensor.mul_(3)
    loss.backward()


def cached_parametrization(model, shard):
    parametrizations.weight_norm(model.layers[0][0])
    shard()
    for _ in range(2):
        with parametrize.cached():
            loss = model(WORDS, WORDS) + model(WORDS, WORDS.flip(1))
        loss.backward()


def prompt_in_an_opaque_module(model, shard):
    prompt, held = torch.ones(6, requires_grad=True), {}
    in_the_middle(model, lambda x: x * held["prompt"] if x.isfinite().all() else x)
    shard()
    for _ in range(2):
        held["prompt"] = prompt * 2
        step(model)
    return prompt.grad


def sparse_embedding(model, shard):
    model.embed.sparse = True
    loss = step(shard())
    if not hasattr(model, "shard_inputs"):
        model.embed.weight.grad = model.embed.weight.grad.to_dense()
    return loss


def state_saved_after_a_draw(model, shard):
    def drop_twice(x):
        x, state = functional.dropout(x, 1e-9), torch.get_rng_state()
        first = functional.dropout(x)
        torch.set_rng_state(state)
        return x + first - functional.dropout(x)

    in_the_middle(model, drop_twice)
    return step(shard())


def view_of_a_frozen_weight(model, shard):
    views = {}
    in_the_middle(model, lambda x: x * views.setdefault("row", model.side.weight.t())[:, 0])
    model.side.requires_grad_(False)
    shard()
    return step(model), step(model)


def rounded_while_saved(model, shard):
    shard()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: (t * 8 + 0.123).round() / 8 if t.is_floating_point() else t, lambda t: t
    ):
        return step(model)


LOOPS = (frozen_before_backward, written_before_backward, prompt_in_an_opaque_module, sparse_embedding)
LOOPS += (state_saved_after_a_draw, view_of_a_frozen_weight, cached_parametrization, rounded_while_saved)


def follow(plan):
    for loop in LOOPS:
        plain, model = Tagger(), Tagger()
        want = loop(plain, lambda plain=plain: plain)
        got = loop(model, lambda model=model: shardplan.parallelize(model, plan, check=False))
        torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4, msg=lambda m, loop=loop: f"{loop}: {m}")
        assert_gradients_match(model, plain, label=loop.__name__)

    for is_eager in (False, True):
        model, views = Tagger(), {}
        in_the_middle(model, lambda x, m=model, views=views: x * views.setdefault(0, m.embed.weight.data[0]))
        if is_eager:
            model.register_forward_pre_hook(
                lambda module, args: module.embed.weight.data.mul_(1) is None or None
            )
        step(shardplan.parallelize(model, plan))
        torch.optim.SGD(model.parameters()).step()
        with pytest.raises(
            shardplan.ShardplanError, match=r"view of 'embed\.weight' that was made in an earlier"
        ):
            step(model)

    model, views = Tagger(), dict.fromkeys(range(2000))
    keeping = model.register_forward_pre_hook(lambda m, args: views.update(row=m.embed.weight.data[0]))
    step(shardplan.parallelize(model, plan))
    keeping.remove()
    in_the_middle(model, lambda x: x * views["row"] if x.isfinite().all() else x)  # opaque
    step(model), step(model)
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(
        shardplan.ShardplanError, match=r"view of 'embed\.weight' that was made in an earlier"
    ):
        step(model)


@pytest.mark.filterwarnings("ignore:.*whole batch")
@pytest.mark.parametrize("recipe", ["shard=2", "pp=2"])
def test_loops_follow_plain_pytorch_under_recompute(recipe):
    graph, stages = shardplan.capture(Tagger(), (WORDS, WORDS.clone())), 2 if "pp" in recipe else 1
    plan = recipe_plan(graph, recipe, micro_batch=2, stages=stages, precision="fp32", recompute="full")
    on_ranks(follow, 2, unasked(plan) if stages > 1 else plan)


class Attacked(nn.Linear):
    def forward(self, x):
        super().forward(x).square().mean().backward()
        return functional.linear(x, self.weight + self.weight.grad.sign()).square().mean()


def test_a_forward_that_reads_a_gradient_of_its_own_is_captured_the_same_each_time():
    graphs = [shardplan.capture(Attacked(4, 4), (torch.ones(8, 4),)) for _ in range(2)]
    assert "eager" in graphs[0].origin and graphs[0].nodes == graphs[1].nodes
