"""Skipping repeated layers gives the graph of a full trace, whatever the layers and the loop over them do."""

import json

import pytest
import torch
from torch import nn

from shardplan.frontend.config_capture import capture_config
from shardplan.frontend.export import repeats
from shardplan.frontend.export.capture import capture_module
from tests import zoo


@pytest.fixture
def skipped(monkeypatch):
    """Gains an item for each call of a layer that is not traced."""
    calls, copy = [], repeats._copy
    monkeypatch.setattr(repeats, "_copy", lambda *given: calls.append(given[-1]) or copy(*given))
    return calls


def deep(name, layers, **changes):
    return zoo.CONFIGS[name] | {"num_hidden_layers": layers} | changes


GPT2 = zoo.CONFIGS["gpt2"] | {"n_layer": 5, "resid_pdrop": 0.1}
WINDOWED = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 3}
BALANCED = {"num_hidden_layers": 5, "output_router_logits": True}
SWIN = {"embed_dim": 8, "depths": [6, 2], "num_heads": [2, 2], "image_size": 32, "window_size": 2}

# Each with the number of layers that need no trace.
FAMILIES = {
    "gpt2": (GPT2, 3),
    "gpt2 scaled by depth": (GPT2 | {"n_layer": 3, "scale_attn_by_inverse_layer_idx": True}, 0),
    "qwen2": (deep("llama", 6, model_type="qwen2", **WINDOWED), 2),
    "t5": (zoo.CONFIGS["t5"] | {"num_layers": 4, "num_decoder_layers": 1}, 1),
    "albert": (deep("bert", 4, model_type="albert", embedding_size=8), 2),
    "resnet": (zoo.CONFIGS["resnet"] | {"depths": [1, 6]}, 3),
    "mixtral with its auxiliary loss": (zoo.MIXTURES["mixtral"] | BALANCED, 3),
    "llama": (deep("llama", 7), 5),
    "gemma2": (deep("gemma2", 11), 7),
    "gemma3": (deep("gemma2", 19, model_type="gemma3_text"), 15),
    "smollm3": (deep("llama", 12, model_type="smollm3"), 8),
    "pythia": (deep("pythia", 6), 4),
    "falcon": (deep("falcon", 6), 4),
    "bert": (deep("bert", 6), 4),
    "vit": (deep("vit", 6), 4),
    "t5 with two stacks": (zoo.CONFIGS["t5"] | {"num_layers": 6}, 6),
    "whisper": (zoo.CONFIGS["whisper"] | {"encoder_layers": 5, "decoder_layers": 6}, 6),
    "swin": (SWIN | {"model_type": "swin", "drop_path_rate": 0.0}, 2),
    "swin with stochastic depth": (SWIN | {"model_type": "swin", "drop_path_rate": 0.1}, 0),
    "deepseek": (zoo.MIXTURES["deepseek_v3"] | {"num_hidden_layers": 7, "first_k_dense_replace": 3}, 3),
    "qwen3 with dense layers between": (
        zoo.MIXTURES["qwen3_moe"] | BALANCED | {"mlp_only_layers": [1, 3]},
        1,
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_config_gives_the_graph_of_its_full_trace(name, skipped):
    config, count = FAMILIES[name]
    graph = capture_config(config, name, None)
    assert len(skipped) == count
    full = capture_config(config, name, None, skip_repeats=False)
    assert len(skipped) == count
    assert json.dumps(graph.to_dict()) == json.dumps(full.to_dict())


class Block(nn.Module):
    def __init__(self, index, body):
        super().__init__()
        self.fc, self.layer_idx, self.body, self.gain = nn.Linear(4, 4, bias=False), index, body, 2.0

    def forward(self, x, extra=None):
        return self.body(self, x, extra)


class Stacked(nn.Module):
    def __init__(self, body, loop, prepare):
        super().__init__()
        self.layers, self.loop = nn.ModuleList(Block(index, body) for index in range(7)), loop
        self.scale = nn.Parameter(torch.ones(4))
        prepare(self.layers)

    def forward(self, x):
        return self.loop(self.layers, x * self.scale).sum()


def plain(block, x, extra):
    return block.fc(x) * block.gain


def in_turn(layers, x, extra=lambda index: None):
    for index, layer in enumerate(layers):
        x = layer(x, extra(index))
    return x


def sharing(make, end=lambda x, shared: x):
    def loop(layers, x):
        shared = make(x)
        return end(in_turn(layers, x, lambda index: shared), shared)

    return loop


def counting(block, x, counts):
    counts["calls"] += 1
    return block.fc(x) * (2 + (counts["calls"] > 5))


def hooked(layers, x):
    seen = []
    hooks = [
        module.register_forward_hook(lambda module, given, result: seen.append(result))
        for module in layers.modules()
        if isinstance(module, nn.Linear)
    ]
    x = in_turn(layers, x)
    for hook in hooks:
        hook.remove()
    return x + seen[-2]


NOTED = []


def noting(block, x, extra):
    NOTED.append(block.fc(x))
    return NOTED[-1].sin()


def reading_notes(layers, x):
    NOTED.clear()
    return in_turn(layers, x) + sum(NOTED)


# Each with the number of calls that need no trace, where skipping any is right.
ODDITIES = {
    "a late layer reads its index": {"body": lambda b, x, _: b.fc(x) * (2 + (b.layer_idx > 5))},
    "a late layer has another attribute": {
        "prepare": lambda layers: setattr(layers[6], "gain", 3.0),
        "count": 4,
    },
    "a late layer is frozen": {"prepare": lambda layers: layers[6].requires_grad_(False), "count": 4},
    "a late layer is tied": {"prepare": lambda ls: setattr(ls[6].fc, "weight", ls[5].fc.weight), "count": 5},
    "a late layer gets another argument": {
        "body": lambda b, x, gain: b.fc(x) * gain,
        "loop": lambda layers, x: in_turn(layers, x, lambda index: 2 + (index == 6)),
    },
    "the loop reads a late weight": {"loop": lambda layers, x: in_turn(layers, x) @ layers[6].fc.weight},
    "the loop asks for a late module": {"loop": lambda ls, x: in_turn(ls, x) * (2 + hasattr(ls[6], "fc"))},
    "the loop skips and repeats": {
        "loop": lambda ls, x: in_turn([ls[i] for i in (1, 0, 6, 6, 3)], x),
        "count": 3,
    },
    "an argument changes in place": {
        "body": lambda b, x, total: b.fc(x) + total.add_(x),
        "loop": sharing(torch.cos, torch.mul),
        "count": 5,
    },
    "an operator returns its argument": {
        "body": lambda b, x, table: b.fc(x) + table.to(x.dtype),
        "loop": sharing(torch.cos, torch.mul),
        "count": 5,
    },
    "layers count in an argument": {"body": counting, "loop": sharing(lambda x: {"calls": 0})},
    "hooks collect tensors": {"loop": hooked},
    "tensors leave by a global": {"body": noting, "loop": reading_notes},
    "layers make constants": {"body": lambda b, x, _: b.fc(x) * torch.tensor([1.0, 2, 3, 4])},
    "layers return views": {"body": lambda b, x, _: b.fc(x).repeat(1, 2)[:, 4:]},
}


@pytest.mark.parametrize("name", ODDITIES)
def test_odd_layers_and_loops_give_the_graph_of_a_full_trace(name, skipped):
    parts = {"body": plain, "loop": in_turn, "prepare": id} | ODDITIES[name]
    count = parts.pop("count", None)
    model, inputs = Stacked(**parts), (torch.ones(3, 4),)
    graph = capture_module(model, inputs, skip_repeats=True)
    assert count in (None, len(skipped))
    assert json.dumps(graph.to_dict()) == json.dumps(capture_module(model, inputs).to_dict())
