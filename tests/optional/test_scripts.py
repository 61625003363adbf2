"""More of the exported scripts on four ranks than the usual tests have time for, and their real launch lines."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launchers.training import Case, outputs_on_ranks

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
    ("launcher", "recipe"), [("torch", "replicate=2,shard=2"), ("accelerate", "shard=4")]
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
