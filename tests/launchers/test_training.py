"""The scripts that are exported train on four real ranks as one process does."""

import runpy
import shutil
import sys
from argparse import Namespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardplan
from examples import train_resumable
from tests.launchers.jobs import planned
from tests.launchers.training import OWN, Case, outputs_on_ranks

CASES = [
    ("torch", "shard=2,tp=2,sp=1", "llama", {"recompute": "selective"}),
    ("torch", "shard=4,zero=2", OWN, {"optimizer": "adamw"}),
    ("transformers", "replicate=2,shard=2", "llama", {"recompute": "full"}),
    ("accelerate", "replicate=4", "llama", {"optimizer": "adamw"}),
    ("transformers", "shard=4,ep=2", "mixtral", {}),
]


def test_each_export_has_the_losses_of_one_process(tmp_path):
    cases = [Case(tmp_path, *given, **options) for *given, options in CASES]
    staged = Case(tmp_path, "torch", "pp=2,shard=2,ep=2", "mixtral", optimizer="adamw")
    resuming = [*staged.arguments, "--checkpoints", "saves"]
    halves = [[*resuming, "--steps", "1"], [*resuming, "--save", "weights"]]
    *outputs, before, after = outputs_on_ranks(
        [(case.folder, case.arguments) for case in cases] + [(staged.folder, half) for half in halves]
    )
    for case, output in zip([*cases, staged], [*outputs, before + after], strict=True):
        case.check(output)
    saved = transformers.AutoModelForCausalLM.from_pretrained(staged.folder / "weights")
    torch.testing.assert_close(saved.state_dict(), staged.trained.state_dict(), atol=2e-3, rtol=0)


def test_wrong_ranks_models_and_data_are_named_before_training(tmp_path, monkeypatch):
    case = Case(tmp_path, "accelerate", "replicate=4", optimizer="adamw")
    script = runpy.run_path(str(case.folder / "train.py"))
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit, match="for 4 ranks, but 2 were started"):
        script["main"]()

    other = shutil.copytree(case.weights, tmp_path / "other") / "config.json"
    other.write_text(other.read_text().replace('"intermediate_size": 48', '"intermediate_size": 64'))
    with pytest.raises(SystemExit, match=f"{case.plan.workload.parameter_count:,} parameters, not"):
        script["hugging_face_class"](str(other.parent))

    tensors = load_file(case.weights / "model.safetensors")
    holed = shutil.copytree(case.weights, tmp_path / "holed")
    save_file(
        {name: each for name, each in tensors.items() if name != "model.norm.weight"},
        holed / "model.safetensors",
    )
    with pytest.raises(SystemExit, match=r"lacks 1 of the model's tensors, such as model\.norm\.weight"):
        script["pretrained"](script["hugging_face_class"](str(holed))[0], str(holed))

    np.save(tmp_path / "floats.npy", np.zeros(1000))
    with pytest.raises(SystemExit, match="token ids, as integers"):
        script["Samples"](str(tmp_path / "floats.npy"), 1)


def test_a_model_without_weights_is_named_before_training(tmp_path, monkeypatch):
    shardplan.export(planned("shard=4"), "torch").save(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    arguments = Namespace(model=f"{train_resumable.__file__}:build", data=None)
    with pytest.raises(SystemExit, match=r"without weights: embed\.weight is on the meta device"):
        runpy.run_path(str(tmp_path / "train.py"))["own_model"](arguments, None)
