import inspect

import pytest
import torch
from torch import nn

import shardplan
from shardplan import InputError
from shardplan.graph.ops.operators import has_rule
from shardplan.runtime.ops.interpreter import run_graph
from tests import zoo


def graph_loss(graph, model, inputs, **sizes):
    state = dict(model.named_parameters()) | {name: buffer.clone() for name, buffer in model.named_buffers()}
    return run_graph(graph, inputs | state, graph.symbols | sizes)[graph.loss]


@pytest.mark.parametrize("name", zoo.CONFIGS)
def test_the_graph_equals_the_padded_model_at_sizes_that_were_not_traced(name):
    model, graph = zoo.model(name), zoo.graph(name)
    assert [node.name for node in graph.sources("parameter")] == [key for key, _ in model.named_parameters()]
    assert all(has_rule(node) for node in graph.nodes)
    if name != "t5":  # whose position bias is a real S×S tensor
        assert not any(node.shape[-2:] == ("seq", "seq") for node in graph.nodes)
    for batch, seq in ((3, 9), (1, 17)):
        inputs = zoo.inputs(name, batch, seq, seed=1)
        torch.testing.assert_close(
            graph_loss(graph, model, inputs, batch=batch, seq=seq), model(**inputs).loss
        )


def test_packed_sequences_do_not_see_each_other():
    model = zoo.model("llama", use_cache=False)
    tokens = zoo.inputs("llama")["input_ids"]
    inputs = {"input_ids": tokens, "labels": tokens, "position_ids": torch.arange(12).expand(4, 12)}
    graph = shardplan.capture(model, inputs)
    assert model.config._attn_implementation == "eager"
    packed = inputs | {"position_ids": inputs["position_ids"] % 5}
    assert not torch.allclose(model(**packed).loss, model(**inputs).loss)
    torch.testing.assert_close(graph_loss(graph, model, packed), model(**packed).loss)


def test_a_model_on_meta_gives_the_same_graph_and_an_example_of_one_sample_is_enough():
    inputs = zoo.inputs("gpt2", batch=1)
    real = shardplan.capture(zoo.model("llama"), inputs)
    meta = shardplan.capture(
        zoo.model("llama").to("meta"), {key: value.to("meta") for key, value in inputs.items()}
    )
    assert (meta.nodes, meta.symbols) == (real.nodes, {"batch": 1, "seq": 12})
    assert real.by_name["input_ids"].attrs["range"] == (0, zoo.VOCAB)


class Awkward(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.fc, self.mode = nn.Linear(3, 3), mode

    def forward(self, x):
        y = self.fc(x)
        if self.mode == "branch" and y.sum() > 0:
            y = -y
        if self.mode == "mask":
            y = y[y > 0]
        if self.mode == "shape":
            y = y @ torch.ones(5, 5)
        if self.mode == "fixed":
            y = y.view(2, 6)
        return y if self.mode == "no loss" else y.sum()


def line_of(code):
    lines, first = inspect.getsourcelines(Awkward)
    return (
        f"test_capture.py, line {first + next(number for number, text in enumerate(lines) if code in text)}"
    )


@pytest.mark.parametrize(("mode", "code"), [("branch", "y.sum() > 0"), ("mask", "y[y > 0]")])
def test_code_that_no_graph_can_hold_is_opaque_and_its_line_is_named(mode, code):
    (warning,) = shardplan.capture(Awkward(mode), (torch.randn(4, 3),)).warnings
    assert "is opaque" in warning and line_of(code) in warning


def test_a_model_that_fails_names_the_line():
    with pytest.raises(InputError, match=rf"Cannot run(.|\n)*{line_of('ones(5, 5)')}:"):
        shardplan.capture(Awkward("shape"), (torch.randn(4, 3),))


def test_a_missing_loss_and_wrong_inputs_are_named():
    with pytest.raises(InputError, match="must return its loss"):
        shardplan.capture(Awkward("no loss"), (torch.randn(4, 3),))
    with pytest.raises(InputError, match=r"do not match Awkward\.forward"):
        shardplan.capture(Awkward(""), {"z": torch.randn(4, 3)})


def test_a_model_that_fixes_its_batch_is_planned_in_whole_passes():
    graph = shardplan.capture(Awkward("fixed"), (torch.randn(4, 3),))
    assert graph.symbols == {}
    assert shardplan.plan(graph, "cpu:2", batch=12).passes == 3
    with pytest.raises(InputError, match="multiple of that, not 6"):
        shardplan.plan(graph, "cpu:2", batch=6)


class Chunked(nn.Linear):
    def forward(self, x):
        chunks = x.shape[1] // 4
        return super().forward(x).view(len(x), chunks, -1).square().amax(-1).mean()


def test_a_model_that_divides_by_its_count_of_chunks_is_captured():
    model, x = Chunked(3, 5), torch.linspace(-1, 1, 72).view(2, 12, 3)
    torch.testing.assert_close(graph_loss(shardplan.capture(model, (x,)), model, {"x": x}), model(x))
