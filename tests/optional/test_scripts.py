"""More of the exported scripts on four ranks than the usual tests have time for, and their real launch lines."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.launchers.training import OWN, Case, outputs_on_ranks
from tests.optional import deepspeed_on_gloo

CASES = [
    ("torch", "replicate=2,tp=2", "qwen3", {"optimizer": "adamw", "recompute": "full"}),
    ("torch", "tp=4,sp=1", "llama", {"precision": "bf16-mixed"}),
    ("torch", "replicate=2,shard=2,zero=1", "llama", {"recompute": "1", "freeze": "*embed*"}),
    ("torch", "shard=4", "llama", {"lora": "r=4", "precision": "bf16-mixed"}),
    ("torch", "shard=4", "gpt2", {}),
    ("transformers", "shard=2,tp=2", "llama", {}),
    ("transformers", "shard=4", "gpt2", {}),
    ("transformers", "tp=4", "qwen3", {"micro_batch": 8}),
    ("accelerate", "replicate=4", "llama", {"lora": "r=4"}),
    ("torch", "shard=4", "mixtral", {}),
    ("torch", "shard=4", "deepseek_v3", {"recompute": "full"}),
    ("accelerate", "replicate=4", "mixtral", {}),
    ("transformers", "shard=4", "deepseek_v3", {}),
    ("transformers", "shard=4,ep=4", "deepseek_v3", {"recompute": "full"}),
    ("transformers", "replicate=2,shard=2,ep=2", "mixtral", {}),
    ("torch", "pp=2,tp=2", "gpt2", {"optimizer": "adamw"}),
    ("torch", "pp=2,shard=2,zero=1", "llama-7", {"interleave": 2, "recompute": "1"}),
    ("torch", "pp=4", "llama-7", {"freeze": "*embed*"}),
    ("torch", "pp=2,replicate=2", OWN, {}),
    ("torch", "shard=2,ep=2,tp=2", "deepseek_v3", {}),
]


def test_more_exports_have_the_losses_of_one_process(tmp_path):
    cases = [Case(tmp_path, *given, **options) for *given, options in CASES]
    runs = [(case.folder, case.arguments) for case in cases]
    trials = [(case.folder, ["--steps", "1", "--save", str(case.folder / "saved")]) for case in cases[4:7:2]]
    outputs = outputs_on_ranks(runs + trials)
    for case, output in zip(cases, outputs, strict=False):
        case.check(output)
    for (folder, _), output in zip(trials, outputs[len(cases) :], strict=True):
        assert "loss" in output and "nan" not in output and list((folder / "saved").iterdir())


@pytest.mark.parametrize(
    ("launcher", "recipe"),
    [("torch", "replicate=2,shard=2"), ("torch", "pp=2,shard=2"), ("accelerate", "shard=4")],
)
def test_launch_sh_starts_the_ranks(launcher, recipe, tmp_path):
    case = Case(tmp_path, launcher, recipe)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [case.folder / "launch.sh", *case.arguments],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    case.check(done.stdout)


def test_deepspeed_has_the_losses_of_one_process_and_saves(tmp_path):
    given = [
        ("shard=4,ep=2,zero=1", "mixtral", {}),
        ("shard=4,ep=4,zero=2", "deepseek_v3", {"recompute": "full"}),
        ("shard=4,ep=2", "qwen3_plain", {}),
        ("shard=4", "mixtral", {}),
        ("shard=4,zero=2", "llama", {"precision": "bf16-mixed"}),
        ("shard=4", "llama", {"precision": "bf16-mixed", "lora": "r=4"}),
        ("shard=2,tp=2", "llama", {}),  # last, since DeepSpeed keeps its groups for the whole process
    ]
    cases = [Case(tmp_path, "deepspeed", *pair, optimizer="adamw", **options) for *pair, options in given]
    outputs = outputs_on_ranks([(case.folder, case.arguments) for case in cases], deepspeed_on_gloo.run)
    for case, output in zip(cases, outputs, strict=True):
        case.check(output)
    assert len(list(cases[0].folder.glob("output/run-1/*/layer_*_expert_*"))) == 2 * 4
    for case in (cases[3], cases[6]):
        saved = transformers.AutoModelForCausalLM.from_pretrained(case.folder / "output" / "run-1")
        torch.testing.assert_close(saved.state_dict(), case.trained.state_dict(), atol=5e-3, rtol=0)
    assert (cases[5].folder / "output" / "run-1" / "adapter_model.safetensors").exists()
