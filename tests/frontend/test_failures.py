"""A model that cannot run is refused at once, with its line. One that only a trace cannot follow is not."""

import pytest
import torch
from torch import nn

import shardplan
from shardplan import InputError
from shardplan.api import graph_of
from shardplan.frontend import token_loops
from shardplan.frontend.export import tracing
from shardplan.frontend.recording import discovery, recorder


class Model(nn.Module):
    def __init__(self, middle, width):
        super().__init__()
        self.first, self.middle = nn.Linear(4, width), middle

    def forward(self, x):
        return self.middle(self.first(x)).square().mean()


class Misspelt(nn.Module):
    def forward(self, x):
        return self.nrom(x)


class TooWide(nn.Module):
    def forward(self, x):
        return x @ x.new_ones(x.shape[-1] + 1, 2)


class ThroughNumpy(nn.Module):
    def forward(self, x):
        return x * torch.from_numpy(x.detach().numpy() > 0)


class TokenByToken(nn.Module):
    def forward(self, x):
        return sum(x[:, t] * 0.9**t for t in range(x.shape[1]))


@pytest.mark.parametrize(
    ("middle", "cause", "code"),
    [(Misspelt, "no attribute 'nrom'", "self.nrom"), (TooWide, "cannot be multiplied", "x.new_ones")],
)
def test_a_models_own_fault_names_its_module_and_line_without_a_real_run(monkeypatch, middle, cause, code):
    monkeypatch.delattr(discovery, "eager_graph")
    with torch.device("meta"):
        model = Model(middle(), 1 << 14)
    with pytest.raises(
        InputError, match=rf"in 'middle': .*{cause}.*\n  at .*, line \d+: .*{code}.*\n.*Check that"
    ):
        shardplan.capture(model, (torch.zeros(2, 3, 4),))


def test_a_config_that_cannot_run_is_traced_once_for_each_type(monkeypatch):
    traces, export = [], tracing._export
    monkeypatch.setattr(tracing, "_export", lambda *given: traces.append(given) or export(*given))
    config = {
        "model_type": "gptj",
        "n_embd": 64,
        "n_layer": 28,
        "n_head": 4,
        "rotary_dim": 32,
        "vocab_size": 99,
    }
    with pytest.raises(InputError, match=r"in 'transformer.h.0.attn'(.|\n)*modeling_gptj.py, line"):
        graph_of(config)
    assert len(traces) == 2


@pytest.mark.parametrize(
    ("middle", "cause"), [(ThroughNumpy, "reads the values"), (TokenByToken, "loops in Python")]
)
def test_code_that_only_a_trace_cannot_follow_is_opaque(middle, cause):
    graph = shardplan.capture(Model(middle(), 4), (torch.ones(2, 600, 4),))
    assert cause in graph.origin["opaque"]["middle"] and "test_failures.py, line" in graph.warnings[0]
    assert set(graph.symbols) == {"batch", "seq"}


def test_a_configs_loop_over_tokens_is_opaque_and_never_unrolled(monkeypatch):
    monkeypatch.setattr(token_loops, "MAX_PIECES", 16)
    monkeypatch.setattr(recorder, "MAX_PIECES", 16)
    config = {"model_type": "rwkv", "hidden_size": 8, "num_hidden_layers": 2, "vocab_size": 99}
    graph = graph_of(config | {"attention_hidden_size": 8, "intermediate_size": 8}, seq=40)
    assert "loops in Python" in graph.warnings[0] and set(graph.symbols) == {"batch", "seq"}
