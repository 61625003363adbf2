"""Things that people do in and around a model, as parts from which small models and their loops are composed."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH, SEQ, BATCH, VOCAB, DEPTH = 12, 5, 8, 11, 4
STEPS = 0
"""A global that forward counts up."""
SETTINGS = {"gain": 1.0}


def nothing(*args):
    return None


@dataclass(frozen=True)
class Habit:
    """Each function gets the module where the habit lives: a layer, or the whole model."""

    forward: Callable = lambda module, h: h
    build: Callable = nothing
    parallelized: Callable = nothing
    """Runs after `parallelize`."""
    each_step: Callable = nothing
    loss: Callable = lambda module, out: 0
    """What the loop adds to the loss."""
    needs_outputs: bool = False


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.scale * gradient, None


class Round(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return (x * 4 + 0.123).round() / 4

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        return gradient


class Normalising(torch.autograd.Function):
    """Its backward mixes samples, and its forward does not."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 0.1 * gradient / (gradient.norm() + 1e-9)


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        positive = x > 0
        context.mark_non_differentiable(positive)
        return positive, x * weight, x + 1

    @staticmethod
    def backward(context, _, first, second):
        x, weight = context.saved_tensors
        return 2 * first * weight + second, (first * x).sum((0, 1))


class Clipping(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        return weight * 1

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-0.01, 0.01)


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos()


class Recomputing(torch.autograd.Function):
    """Its backward calls the module again, as reversible layers do."""

    @staticmethod
    def forward(context, module, x):
        context.module = module
        context.save_for_backward(x)
        return module(x).tanh()

    @staticmethod
    def backward(context, gradient):
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            context.module(x).tanh().backward(gradient)
        return None, x.grad


class Adjoint(torch.autograd.Function):
    """It is given the module's weights, and reads them through the module, as solvers of ODEs do."""

    @staticmethod
    def forward(context, module, x, *weights):
        context.module = module
        context.save_for_backward(x, *weights)
        return module(x).tanh()

    @staticmethod
    def backward(context, gradient):
        x, *weights = context.saved_tensors
        with torch.enable_grad():
            result = context.module(x := x.detach().requires_grad_()).tanh()
        return None, *torch.autograd.grad(result, (x, *weights), gradient, materialize_grads=True)


class Remembering(torch.autograd.Function):
    """A memory bank that backward updates."""

    @staticmethod
    def forward(context, x, bank):
        context.save_for_backward(x, bank)
        return x + bank

    @staticmethod
    def backward(context, gradient):
        x, bank = context.saved_tensors
        for sample in x:
            bank.lerp_(sample[0], 0.1)
        return gradient, None


rounded = Round.apply


def config(**attributes):
    def build(module):
        for name, value in attributes.items():
            setattr(module, name, value() if callable(value) else value)

    return build


def buffer(name, *shape, value=0.0):
    return lambda module: module.register_buffer(name, torch.full(shape, value))


def weight(name, *, trained=True):
    return lambda module: setattr(module, name, nn.Parameter(torch.linspace(0.5, 1.5, WIDTH), trained))


def hooked(hook):
    def forward(module, h):
        result = h + 0.5 * h.sin()  # a reader from before the hook
        if h.requires_grad:
            h.register_hook(functools.partial(hook, module))
        return result + 0.1 * h

    return forward


def counted(module, h):
    module.count += 1
    return h * min(1.0, module.count / 3)


def counted_globally(module, h):
    global STEPS
    STEPS += 1
    return h + 0.01 * STEPS


def counted_in_a_buffer(module, h):
    module.ticks += 1
    return h * 0.5 if module.ticks > 1 else h / module.ticks


def assigned(module, h):
    module.centre = 0.5 * module.centre + 0.5 * h.detach().mean((0, 1))
    return h


def assigned_through_data(module, h):
    module.middle.data = 0.5 * module.middle.data + 0.5 * h.mean((0, 1))
    return h - module.middle


def written_through_data(module, h):
    module.level.data.mul_(0.5).add_(h.mean((0, 1)), alpha=0.5)
    return h - module.level


def written_without_gradients(module, h):
    result = h / (1 + module.peak.clone())
    with torch.no_grad():
        module.peak.copy_(torch.maximum(module.peak, h.abs().amax()))
    return result


def teacher_in_forward(module, h):
    module.teacher.data.lerp_(module.up.weight.data[0], 0.25)
    return h * module.teacher


def teacher_assigned(module, h):
    module.tutor.data = module.tutor.data * 0.9 + module.up.weight.data[1] * 0.1
    return h * module.tutor


def clamped_weight(module, h):
    module.bounded.data.clamp_(0.7, 1.2)
    return h * module.bounded


def clamped_by_halves(module, h):
    first, second, whole = *module.halved.data.chunk(2), module.halved.detach()
    first.clamp_(0.6, 0.8)
    second.clamp_(1.1, 1.2)
    return h * module.halved + whole


def assigned_after_use(module, h):
    """Linear saves a view of its weight, which keeps the old values. A product saves the weight itself."""
    result = module.codes(h) * module.codes.bias
    for parameter in module.codes.parameters():
        parameter.data = functional.normalize(parameter.data, dim=-1)
    return result


def written_after_use(module, h):
    result = h * module.prototype * module.anchor
    module.prototype.data.lerp_(h.detach().abs().mean((0, 1)), 0.5)
    module.anchor.data = module.anchor * 0.9
    return result


def with_one_mask_twice(module, h):
    with torch.random.fork_rng(devices=[]):
        first = functional.dropout(h, 0.5)
    return h + first - functional.dropout(h, 0.5)


def with_delayed_scale(module, h):
    result = h * module.amax.clone()
    if result.requires_grad:
        result.register_hook(lambda gradient: (module.amax.copy_(1 + gradient.abs().max()), None)[1])
    return result


def numpy_mask(module, h):
    return h * torch.from_numpy(np.random.rand(h.shape[0], h.shape[1], 1) > 0.3)


def logged(module, h):
    module.log.append(h.abs().mean().item())
    return h


def kept(module, h):
    module.seen = {"rows": h.detach()[:, 0], "mean": h.detach().mean()}
    return h


def stashed(module, h):
    module.penalty = h.square().mean()
    return h


def picked_rows(module, h):
    flat = h.reshape(-1, WIDTH)
    rows = (flat.argmax(-1) % 2 == 0).nonzero()[:, 0]
    return flat.index_add(0, rows, module.extra(flat[rows]).tanh()).view_as(h)


def rarely_used(module, h):
    return module.spare(h) if torch.isnan(h).any() else h


def masked_in_place(module, h):
    h = h.clone()
    h[:, 0] = 0
    h[h > 1] = 1.0
    return h


def cached(module, h):
    if module.table is None or module.table.shape[0] < h.shape[1]:
        module.table = torch.arange(h.shape[1]).float().cos()[:, None]
    return h + module.table[: h.shape[1]]


def with_input_gradient(module, h):
    if not h.requires_grad:
        return h
    (slope,) = torch.autograd.grad(module.up(h).tanh().sum(), h, create_graph=True)
    return h + 0.1 * slope


def with_inner_step(module, h):
    inner = module.learner(h).square().mean()
    (slope,) = torch.autograd.grad(inner, module.learner.weight, create_graph=True, materialize_grads=True)
    return h + functional.linear(h, module.learner.weight - slope).tanh()


def frozen_for_a_call(module, h):
    was_trained = module.up.weight.requires_grad
    module.up.weight.requires_grad = False
    result = module.up(h).tanh()
    module.up.weight.requires_grad_(was_trained)
    return h + result


def with_fixed_noise(module, h):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        return h + 0.1 * torch.randn_like(h)


def compressed(module, h):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (t * 4 + 0.123).round() / 4, lambda t: t):
        return h + module.up(h).sin()


def with_decayed_gradient(module, h):
    if module.decayed.grad is not None:
        module.decayed.grad.mul_(0.5).add_(torch.ones(WIDTH))
    return h * module.decayed


class RoundedLinear(nn.Linear):
    def forward(self, x):
        return functional.linear(x, rounded(self.weight), self.bias)


def seeded_noise(module, h):
    return h + 0.1 * torch.randn(h.shape, generator=module.generator)


def with_sign_feedback(linear):
    linear.register_full_backward_hook(
        lambda module, into, out: (None if into[0] is None else 0.1 * out[0] @ module.weight.sign(),)
    )
    return linear


def hook_weight(module):
    module.up.weight.register_hook(lambda gradient: gradient * torch.arange(WIDTH) / gradient.norm() / 50)


def hook_after(module):
    if not module.up.bias.is_meta:
        module.up.bias.register_hook(lambda gradient: gradient * (torch.arange(WIDTH) % 2))


def late_hook(module, step):
    if step == 1:
        module.handle = module.up.register_forward_hook(lambda _, args, result: result * 0.5)
    elif step == 2:
        module.handle.remove()


@torch.no_grad()
def move_teacher(module, step):
    module.guide.add_(0.001)


def freeze(module, step):
    module.up.requires_grad_(step != 1)


HABITS = {
    "gradient reversal": Habit(
        lambda m, h: Reverse.apply(h, m.alpha),
        config(alpha=0.5),
        each_step=lambda m, n: setattr(m, "alpha", 0.5 + n),
    ),
    "straight-through by an alias": Habit(lambda m, h: rounded(h)),
    "straight-through weight": Habit(lambda m, h: h * Round.apply(m.coarse), weight("coarse")),
    "backward that mixes samples": Habit(lambda m, h: h + Normalising.apply(h)),
    "function of several results": Habit(
        lambda m, h: (lambda flag, a, b: a * flag + b)(*Gated.apply(h, m.gate)), weight("gate")
    ),
    "clipped weight gradient": Habit(lambda m, h: h * Clipping.apply(m.clipped), weight("clipped")),
    "function in numpy": Habit(lambda m, h: InNumpy.apply(h)),
    "tensor hook": Habit(hooked(lambda m, gradient: 0.1 * gradient)),
    "tensor hook that clamps": Habit(hooked(lambda m, gradient: gradient.clamp(-1e-3, 1e-3))),
    "tensor hook that logs": Habit(hooked(lambda m, g: m.norms.append(g.norm().item())), config(norms=list)),
    "module backward hook": Habit(
        build=lambda m: m.up.register_full_backward_hook(
            lambda _, into, out: (None if into[0] is None else 0.1 * into[0],)
        )
    ),
    "module backward pre-hook added later": Habit(
        parallelized=lambda m: m.up.register_full_backward_pre_hook(lambda _, out: (2 * out[0],))
    ),
    "forward hook": Habit(build=lambda m: m.up.register_forward_hook(lambda _, args, result: result.sin())),
    "pre-hook added later": Habit(
        parallelized=lambda m: m.up.register_forward_pre_hook(lambda _, args: args[0] * 2)
    ),
    "hook added and removed": Habit(each_step=late_hook),
    "counter": Habit(counted, config(count=0)),
    "global counter": Habit(counted_globally),
    "counter in a buffer": Habit(counted_in_a_buffer, buffer("ticks", value=0)),
    "annealed attribute": Habit(
        lambda m, h: h / m.temperature,
        config(temperature=2.0),
        each_step=lambda m, n: setattr(m, "temperature", 2.0 * 0.8**n),
    ),
    "global setting": Habit(
        lambda m, h: h * SETTINGS["gain"], each_step=lambda m, n: SETTINGS.update(gain=1 + n / 4)
    ),
    "tensor attribute": Habit(
        lambda m, h: h + m.offset,
        config(offset=lambda: torch.zeros(WIDTH)),
        each_step=lambda m, n: m.offset.add_(0.1),
    ),
    "swapped activation": Habit(
        lambda m, h: m.act(h),
        config(act=nn.Tanh),
        each_step=lambda m, n: setattr(m, "act", nn.SiLU() if n else m.act),
    ),
    "random branch": Habit(lambda m, h: h.tanh() if random.random() < 0.5 else h * 0.9),
    "numpy number": Habit(lambda m, h: h * np.random.uniform(0.5, 1.5)),
    "numpy mask": Habit(numpy_mask),
    "layer drop": Habit(lambda m, h: h if torch.rand(()) < 0.5 else h + m.up(h).tanh()),
    "own generator": Habit(seeded_noise, config(generator=lambda: torch.Generator().manual_seed(1))),
    "assigned buffer": Habit(assigned, buffer("centre", WIDTH)),
    "buffer assigned through data": Habit(assigned_through_data, buffer("middle", WIDTH)),
    "buffer written through data": Habit(written_through_data, buffer("level", WIDTH)),
    "running maximum": Habit(written_without_gradients, buffer("peak")),
    "batch norm": Habit(
        lambda m, h: m.norm(h.mT).mT, config(norm=lambda: nn.BatchNorm1d(WIDTH, momentum=None))
    ),
    "teacher written in forward": Habit(teacher_in_forward, weight("teacher", trained=False)),
    "teacher assigned in forward": Habit(teacher_assigned, weight("tutor", trained=False)),
    "teacher moved by the loop": Habit(
        lambda m, h: h * m.guide, weight("guide", trained=False), each_step=move_teacher
    ),
    "weight clamped in forward": Habit(clamped_weight, weight("bounded")),
    "branch on values": Habit(lambda m, h: h / 2 if h.abs().max() > 1.5 else h + 0.1),
    "logged number": Habit(logged, config(log=list)),
    "kept activations": Habit(kept),
    "stashed penalty": Habit(stashed, loss=lambda m, out: 0.3 * m.penalty, needs_outputs=True),
    "rows picked by value": Habit(picked_rows, config(extra=lambda: nn.Linear(WIDTH, WIDTH))),
    "weight that is never used": Habit(rarely_used, config(spare=lambda: nn.Linear(WIDTH, WIDTH))),
    "masks in place": Habit(masked_in_place),
    "cached table": Habit(cached, config(table=None)),
    "linspace": Habit(
        lambda m, h: h * torch.linspace(0.0, 1.0, WIDTH) + torch.logspace(-2, -1, h.shape[1])[:, None]
    ),
    "sizes as numbers": Habit(lambda m, h: h * len(h) / h.shape[0] + 1 / h.shape[1] ** 0.5),
    "checkpoint": Habit(lambda m, h: h + checkpoint(m.up, h, use_reentrant=False).tanh()),
    "reentrant checkpoint": Habit(
        lambda m, h: h + checkpoint(lambda x: m.up(x).tanh(), h, use_reentrant=True)
    ),
    "gradient inside forward": Habit(with_input_gradient),
    "module called in a backward": Habit(
        lambda m, h: h + Recomputing.apply(m.inner, h), config(inner=lambda: RoundedLinear(WIDTH, WIDTH))
    ),
    "tensor hook that reads a weight": Habit(hooked(lambda m, gradient: gradient * m.up.weight[0])),
    "saved tensors compressed": Habit(compressed),
    "frozen inside forward": Habit(frozen_for_a_call),
    "noise from a fixed seed": Habit(with_fixed_noise),
    "gradient written in forward": Habit(
        with_decayed_gradient,
        weight("decayed"),
        each_step=lambda m, n: setattr(m.decayed, "grad", torch.ones_like(m.decayed)),
    ),
    "adjoint backward": Habit(lambda m, h: h + Adjoint.apply(m.up, h, m.up.weight, m.up.bias)),
    "weight gradient inside forward": Habit(with_inner_step, config(learner=lambda: nn.Linear(WIDTH, WIDTH))),
    "bank written in backward": Habit(lambda m, h: Remembering.apply(h, m.bank), buffer("bank", WIDTH)),
    "weight written through two views": Habit(clamped_by_halves, weight("halved")),
    "weight assigned after its use": Habit(assigned_after_use, config(codes=lambda: nn.Linear(WIDTH, WIDTH))),
    "buffers written after their use": Habit(
        written_after_use, lambda m: [buffer(name, WIDTH, value=1.0)(m) for name in ("prototype", "anchor")]
    ),
    "generator wound back": Habit(with_one_mask_twice),
    "generator made in forward": Habit(
        lambda m, h: h + torch.rand(h.shape, generator=torch.Generator().manual_seed(3))
    ),
    "tensor hook that writes a buffer": Habit(with_delayed_scale, buffer("amax", value=1.0)),
    "module backward hook that reads a weight": Habit(
        lambda m, h: m.aligned(h),
        lambda m: m.add_module("aligned", with_sign_feedback(nn.Linear(WIDTH, WIDTH))),
    ),
    "complex numbers": Habit(lambda m, h: torch.fft.irfft(torch.fft.rfft(h) * 0.5, WIDTH)),
    "weight hook set before": Habit(build=hook_weight),
    "weight hook set afterwards": Habit(parallelized=hook_after),
    "frozen for a step": Habit(each_step=freeze),
    "z-loss in the loop": Habit(
        loss=lambda m, out: out["logits"].logsumexp(-1).square().mean(), needs_outputs=True
    ),
    "distillation in the loop": Habit(
        loss=lambda m, out: functional.mse_loss(out["hidden"], torch.ones(BATCH, SEQ, WIDTH)),
        needs_outputs=True,
    ),
    "auxiliary loss in the loop": Habit(loss=lambda m, out: 0.5 * out["aux"], needs_outputs=True),
}


class Site(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.habits = nn.Linear(WIDTH, WIDTH), []

    def indulge(self, h):
        for name in self.habits:
            h = HABITS[name].forward(self, h)
        return h


class Layer(Site):
    def __init__(self):
        super().__init__()
        self.down = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.indulge(self.up(x).tanh()))


class Composed(Site):
    def __init__(self, placed):
        """`placed` has pairs of a habit's name and a layer's number, or None for the model's own forward."""
        torch.manual_seed(0)
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(DEPTH))
        self.head, self.side = nn.Linear(WIDTH, VOCAB), nn.Linear(WIDTH, 1)
        for name, number in placed:
            self.decision(number).habits.append(name)
            HABITS[name].build(self.decision(number))

    def decision(self, number):
        return self if number is None else self.layers[number]

    def forward(self, tokens, labels):
        hidden = x = self.embed(tokens)
        for number, layer in enumerate(self.layers):
            x = layer(x)
            hidden = x if number == 0 else hidden
        logits = self.head(self.indulge(self.up(x)))
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits, "hidden": hidden, "aux": self.side(x).square().mean()}


def inputs(step):
    tokens, labels = torch.randint(VOCAB, (2, BATCH, SEQ), generator=torch.Generator().manual_seed(step))
    labels[:3, 1:] = -100
    return {"tokens": tokens.clone(), "labels": labels.clone()}


def reset():
    global STEPS
    STEPS = 0
    SETTINGS.update(gain=1.0)
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)
