"""What a loop keeps around a parallelized model: precision, parameters, scalers, schedules and saved state."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

import shardplan
from shardplan.runtime.comm.together import gathered
from tests.ranks import on_ranks
from tests.training.oracle import assert_gradients_match, recipe_plan, unasked, whole_tensors

RECIPES = ("shard=2", "tp=2", "pp=2")
X = torch.linspace(-1, 1, 64).view(8, 8).sin()


class Stack(nn.Module):
    def __init__(self, loss=lambda model, h, x: h.square().mean()):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)) for _ in range(2)
        )
        self.teacher = nn.Parameter(torch.ones(8), requires_grad=False)
        self.register_buffer("average", torch.ones(8))
        self.loss, self.note = loss, {"seen": 0}

    def forward(self, x):
        h = x.tanh()
        for layer in self.layers:
            h = layer(h)
        return self.loss(self, h, x)

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def plans(model, recipes=RECIPES, **options):
    graph, options = shardplan.capture(model, (X,)), {"precision": "fp32", "recompute": "none"} | options
    return [recipe_plan(graph, recipe, stages=2 if "pp" in recipe else 1, **options) for recipe in recipes]


def for_each(function, found, *more):
    for plan in found:
        function(plan, *more)


def delicate(model, h, x):
    with torch.autocast("cpu", enabled=False):
        wave = (x[:, :1] @ torch.ones(1, 1)).sin()
        exact = functional.linear(x, model.layers[0][0].weight)
    model.average = 0.999 * model.average + 0.001 * h.detach().mean(0)
    shifted = h.float() * 1000 - (h.float() * 1000).floor()
    return functional.mse_loss(h * model.teacher + x, x + 1), wave, exact, shifted


def precise(plan):
    plain, model, x = Stack(delicate), shardplan.parallelize(Stack(delicate), plan), X + 999
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            expected = plain(x)
        got = model(x)
        for each in (plain, model):
            if not each.teacher.is_meta:
                each.teacher.data.add_(0.001)
    torch.testing.assert_close(got[0], expected[0], atol=0, rtol=0.01)
    torch.testing.assert_close([tensor + 0 for tensor in got[1:3]], list(expected[1:3]))
    assert got[3].dtype == torch.float32 and (got[3] != got[3].bfloat16()).any()
    torch.testing.assert_close(model.average, plain.average, atol=2e-5, rtol=0)
    torch.testing.assert_close(whole_tensors(model)["teacher"], torch.full((8,), 1.003))
    products = [node.dtype for node in model._runner.live.engine.graph.nodes if node.kind == "linear"]
    assert products.count("bfloat16") == 4


def test_mixed_precision_loses_no_more_than_autocast():
    on_ranks(for_each, 2, precise, plans(Stack(delicate), precision="bf16-mixed"))


def same_objects(plan, folder):
    plain, model = Stack(), Stack()
    before, mask = dict(model.named_parameters()), torch.arange(8) % 2
    optimizers = [torch.optim.Adagrad(each.parameters(), 0.1) for each in (plain, model)]
    for each in (plain, model):
        each.layers[0][0].weight._no_weight_decay = True
        each.layers[1][0].weight.register_hook(lambda gradient: gradient * mask)
    shardplan.parallelize(model, plan).to("cpu")
    assert all(parameter is before[name] for name, parameter in model.named_parameters())
    assert all(isinstance(p, DTensor) and isinstance(p, nn.Parameter) for p in model.parameters())
    assert model.layers[0][0].weight._no_weight_decay
    for _ in range(2):
        for each, optimizer in zip((plain, model), optimizers, strict=True):
            (loss := each(X)).backward(retain_graph=True)
            (2 * loss).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(whole_tensors(model), dict(plain.named_parameters()), atol=1e-4, rtol=1e-3)
    model.note = {"seen": 7}
    shardplan.save(folder / plan.id, model, optimizers[1])
    model.note = None
    shardplan.load(folder / plan.id, model, optimizers[1])
    assert model.note == {"seen": 7}


def test_parameters_keep_their_identity_and_a_save_keeps_extra_state(tmp_path):
    on_ranks(
        for_each, 2, same_objects, plans(Stack()) + plans(Stack(), ["shard=2"], recompute="full"), tmp_path
    )


def scaled(plan):
    model = shardplan.parallelize(Stack(), plan)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 1024)
    before = whole_tensors(model, lambda p: p.detach().clone())
    scaler.scale(model(X)).backward()
    if dist.get_rank() == 1:
        model.layers[1][2].weight.grad.to_local()[0] = math.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 512
    torch.testing.assert_close(whole_tensors(model), before)


def test_an_infinity_on_one_rank_makes_all_skip_the_step():
    found = plans(Stack())
    on_ranks(for_each, 2, scaled, [*found, unasked(found[-1])])


def unnoticed(plan, folder):
    plain, model = Stack(), shardplan.parallelize(Stack(), plan)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in plain.named_parameters()]
    assert sum(p.to_local().numel() for p in model.parameters()) < 0.6 * sum(
        p.numel() for p in plain.parameters()
    )
    norms = [
        lambda grads: math.sqrt(sum(g.norm().item() ** 2 for g in grads)),
        lambda grads: float(sum(g.pow(2).sum() for g in grads).sqrt()),
        lambda grads: float(torch.stack([g.abs().max() for g in grads]).max()),
        lambda grads: float(
            torch.cat(
                [g.full_tensor().flatten() if isinstance(g, DTensor) else g.flatten() for g in grads]
            ).norm()
        ),
        lambda grads: float(nn.utils.get_total_norm(grads)),
    ]
    for number, kind in enumerate(({"fused": True}, {"foreach": True}, {})):
        optimizers = [torch.optim.AdamW(each.parameters(), eps=1e-3, **kind) for each in (plain, model)]
        plain(X).backward()
        shardplan.accumulate(model, (X,))
        for norm in norms:
            got, want = (
                norm([p.grad for p in each.parameters() if p.grad is not None]) for each in (model, plain)
            )
            assert got == pytest.approx(want, rel=1e-4)
        total = nn.utils.clip_grad_norm_(model.parameters(), 0.01).full_tensor()
        torch.testing.assert_close(total, nn.utils.clip_grad_norm_(plain.parameters(), 0.01))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        shardplan.save(folder / str(number), model, optimizers[1])
        model, stepped = shardplan.parallelize(Stack(), plan), optimizers[1]
        shardplan.load(folder / str(number), model, loaded := torch.optim.AdamW(model.parameters()))
        assert len(loaded.state) == len(stepped.state) // 2
        torch.testing.assert_close(
            {n: p.full_tensor() for n, p in model.named_parameters()}, dict(plain.named_parameters())
        )


def test_a_pipeline_that_nobody_asked_for_shows_every_parameter_and_norm(tmp_path):
    on_ranks(unnoticed, 2, unasked(*plans(Stack(), ["pp=2"])), tmp_path)


def scheduled(model, h, x):
    dropped = functional.dropout(h, model.rate) * 0
    return (h * model.step / model.temperature + dropped).square().mean()


def with_schedule():
    model = Stack(scheduled)
    model.step, model.temperature, model.rate = 0, 1.0, 0.1
    return model


def schedule(plan):
    plain, model, traces = with_schedule(), shardplan.parallelize(with_schedule(), plan), []
    for step in range(10):
        for each in (plain, model):
            each.step, each.temperature, each.rate = step + 2, 0.9**step, 0.1 + step / 100
        x = X[: 8 - step % 3]
        torch.testing.assert_close(shardplan.accumulate(model, (x,)), plain(x))
        assert model._runner.live.engine is not None
        traces.append(model._runner.live.variants.traces)
    assert traces[1:] == [2] * 9


def test_numbers_that_change_in_every_step_take_no_new_traces():
    model = with_schedule()
    model.loss = lambda model, h, x: h.square().mean()
    on_ranks(for_each, 2, schedule, plans(model, ["shard=2"]))


def by_chance(model, h, x):
    return h.square().mean() * random.random(), h.abs().mean()


def unseeded(plan):
    random.seed(dist.get_rank())
    model, state = shardplan.parallelize(Stack(by_chance), plan), random.getstate()
    loss, penalty = model(X)
    (loss + penalty).backward()
    assert (random.getstate() == state) == (dist.get_rank() == 1)
    random.seed(0)
    sum((plain := Stack(by_chance))(X)).backward()
    assert_gradients_match(model, plain)
    if dist.get_rank() == 0:  # as people log
        model.layers[0].register_forward_hook(
            lambda module, args, result: model.note.update(top=result.max().item())
        )
    with torch.no_grad():
        assert len(set(gathered(float(model(X)[0])))) == 1


def test_ranks_with_other_seeds_follow_rank_0():
    on_ranks(for_each, 2, unseeded, plans(Stack(by_chance)))


def contrastive(model, h, x):
    return functional.cross_entropy(h @ h.T, torch.arange(h.shape[0]))


def larger(plan):
    plain, model, x = (
        Stack(contrastive),
        shardplan.parallelize(Stack(contrastive), plan),
        torch.cat([X, X.cos()]),
    )
    (expected := plain(x)).backward()
    torch.testing.assert_close(shardplan.accumulate(model, (x,)), expected)
    assert_gradients_match(model, plain)
    with pytest.raises(
        shardplan.InputError, match="mixes samples, so these 80000 samples must take one pass"
    ):
        shardplan.accumulate(model, (x.repeat(5000, 1),))


def test_a_larger_batch_of_samples_that_mix_takes_one_pass_or_is_refused():
    on_ranks(for_each, 2, larger, plans(Stack(contrastive), memory_limit="2GiB"))


def fixed(model, h, x):
    return h.view(8, 8).square().mean()


def in_whole_passes(plan):
    plain, model = Stack(fixed), shardplan.parallelize(Stack(fixed), plan)
    (expected := (plain(X) + plain(X.cos())) / 2).backward()
    torch.testing.assert_close(shardplan.accumulate(model, (torch.cat([X, X.cos()]),)), expected)
    assert_gradients_match(model, plain)


def test_a_model_that_fixes_its_batch_takes_it_pass_by_pass():
    on_ranks(for_each, 2, in_whole_passes, plans(Stack(fixed), ["shard=2"], batch=16))
