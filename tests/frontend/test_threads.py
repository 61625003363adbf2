"""While one thread captures a model, another thread's torch and transformers act as they do with no capture."""

import logging
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardplan
from shardplan.compat.patches import VersionError
from shardplan.frontend.export.capture import capture_module
from shardplan.frontend.recording.interception import intercepting
from shardplan.frontend.recording.opaque.probing import Probes
from shardplan.frontend.recording.recorder import Recorder
from shardplan.frontend.silence import quiet
from tests import zoo
from tests.compat.test_functions import Reverse
from tests.compat.threads import elsewhere

TOKENS = torch.arange(3, 11)[None]
X = torch.linspace(-1, 1, 16).view(4, 4)


class Mean(nn.Module):
    def forward(self, x):
        return x.mean()


class Bystander:
    """A training step that goes through everything that a capture patches."""

    def __init__(self):
        self.model = zoo.model("mixtral")
        self.model.lm_head.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 3,))

    def step(self):
        self.model.zero_grad()
        packed = {"position_ids": torch.arange(8)[None] % 4, "use_cache": False}
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.clone(), lambda t: t):
            result = self.model(TOKENS, labels=TOKENS, output_router_logits=True, **packed)
        squared = checkpoint(torch.square, Reverse.apply(result.loss), use_reentrant=False)
        checkpoint(torch.sin, squared, use_reentrant=True).backward()
        gradients = [weight.grad.tolist() for weight in self.model.parameters()]
        return result.logits.tolist(), gradients, len(result.router_logits), len(torch.get_rng_state())


@pytest.mark.parametrize("skip_repeats", [False, True])
def test_another_threads_step_and_the_graph_are_both_unchanged(skip_repeats, capsys):
    model, bystander = zoo.model("mixtral", num_hidden_layers=3, output_router_logits=True), Bystander()
    expected = bystander.step()

    def capture():
        if skip_repeats:
            return capture_module(model, zoo.inputs("mixtral"), skip_repeats=True).to_dict()
        return shardplan.capture(model, zoo.inputs("mixtral")).to_dict()

    def meanwhile(*given):
        """Prints, since a capture undoes what a hook appends to a list."""
        print(f"exporting={torch.compiler.is_exporting()} same={elsewhere(bystander.step) == expected}")

    alone = capture()
    model.model.norm.register_forward_hook(meanwhile)
    assert capture() == alone
    recorded = [] if skip_repeats else ["exporting=False same=True"]
    assert capsys.readouterr().out.splitlines() == [*recorded, "exporting=True same=True"]


def test_two_threads_capture_at_once():
    models = [nn.Sequential(nn.Linear(4, width), nn.Tanh(), Mean()) for width in (3, 5, 7, 9)]

    def capture(model):
        return shardplan.capture(model, (X,)).to_dict()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(capture, models)) == list(map(capture, models))


def test_a_backward_on_another_thread_meets_the_recording_threads_patches():
    """On a GPU, autograd runs a hook on its own thread while forward waits."""
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.Identity(), Mean()), []
    recorder = Recorder(model, None, Probes(torch.device("cpu"), None), {})
    model[1].register_forward_hook(lambda *given: seen.append(recorder.modules[-1]))
    with intercepting(recorder, model, {}):
        elsewhere(lambda: model[1](None))
        elsewhere(recorder.for_backward(recorder, lambda: model[1](None)))
    assert seen == ["", "1"]


def test_only_the_capturing_thread_is_quiet(capsys, caplog):
    def speak(text):
        print(text, file=sys.stderr)
        logging.getLogger("model").warning(text)
        warnings.warn(text, stacklevel=1)

    with warnings.catch_warnings(record=True, action="always") as caught:
        filters = list(warnings.filters)
        with quiet():
            speak("here")
            elsewhere(lambda: speak("there"))
        assert warnings.filters == filters
    assert capsys.readouterr().err.split() == caplog.messages == [str(w.message) for w in caught] == ["there"]


def test_a_probe_does_not_take_another_threads_prints_for_its_own(capsys):
    class Reading(nn.Module):
        def forward(self, x):
            elsewhere(lambda: print("progress"))
            return x * 2 if x.max() > 0 else x

    graph = shardplan.capture(nn.Sequential(nn.Linear(4, 4), Reading(), Mean()), (X,))
    assert list(graph.origin["opaque"]) == ["1"] and "progress" in capsys.readouterr().out


def test_a_missing_private_name_stops_a_capture_and_makes_nothing_opaque(monkeypatch):
    monkeypatch.delattr(nn.Module, "_get_backward_pre_hooks")
    with pytest.raises(VersionError, match=r"Module\._get_backward_pre_hooks does not exist in torch 2"):
        shardplan.capture(nn.Sequential(nn.Linear(4, 4), Mean()), (X,))
