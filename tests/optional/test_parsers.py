"""Each export, read by its launcher's own parser. docs/launchers.md says how to install them."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardplan
from shardplan.frontend.huggingface import build_model
from shardplan.launchers import LAUNCHERS
from tests.launchers.jobs import CONFIGS, chunk_layers, groups, planned
from tests.models import ROOT

INSTALLED = Path(os.environ.get("SHARDPLAN_TEST_LAUNCHERS", ROOT / "build" / "launchers"))
CLUSTER = {"cluster": "h100:2x4"}
FULL_SIZE = {"cluster": "h100:32x8", "seq": 8192, "batch": 512, "recompute": "full"}


def exported(folder, launcher, cases):
    """Each case's plan, and the folder and the number of ranks of its export."""
    plans = [planned(recipe, family, launcher=launcher, **CLUSTER | more) for recipe, family, more in cases]
    jobs = []
    for number, plan in enumerate(plans):
        shardplan.export(plan, launcher).save(folder / str(number))
        jobs.append([str(folder / str(number)), math.prod(plan.mesh.shape)])
    return plans, jobs


def read_by(reader, given, first="python3.11"):
    assert (INSTALLED / first).is_dir(), (
        f"{INSTALLED / first} is missing; docs/launchers.md says how to install it"
    )
    folders = [INSTALLED / first, INSTALLED / "python3.11", ROOT, ROOT / "planner"]
    tools = os.pathsep.join([os.environ["PATH"], str(INSTALLED / "python3.11" / "bin")])
    done = subprocess.run(
        [sys.executable, Path(__file__).parent / "readers" / f"{reader}_reader.py"],
        input=json.dumps(given),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PATH": tools},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def agree(plans, reports):
    assert [(r["ranks"], r["passes"]) for r in reports] == [
        (math.prod(p.mesh.shape), p.passes) for p in plans
    ]


def routing(family):
    """Logits, and what transformers makes of them: the experts' weights, and the balancing loss."""
    if "num_experts_per_tok" not in CONFIGS.get(family, {}):
        return None, None
    torch.manual_seed(0)
    model = build_model(CONFIGS[family], torch.float32)
    routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
    logits, weights, chosen = routers[0](torch.randn(64, model.config.hidden_size))
    loss = 0.0
    if CONFIGS[family].get("output_router_logits"):
        pooled = sys.modules[type(model).__module__].load_balancing_loss_func
        loss = (
            model.router_aux_loss_coef
            * pooled((logits,) * len(routers), logits.shape[1], chosen.shape[1]).item()
        )
    return logits.tolist(), (torch.zeros_like(logits).scatter(1, chosen, weights).detach(), loss)


def place_and_route_as_planned(launcher, cases, folder, *more, first="python3.11"):
    plans, jobs = exported(folder, launcher, cases)
    routings = [routing(family) for _, family, _ in cases]
    given = [[*job, *more, logits] for job, (logits, _) in zip(jobs, routings, strict=True)]
    reports = read_by(launcher, given, first)
    agree(plans, reports)
    for plan, report, (_, expected) in zip(plans, reports, routings, strict=True):
        assert report["chunks"] == chunk_layers(plan)
        assert report["groups"] == {axis: groups(plan, axis) for axis in ("pp", "ep", "tp")}
        if expected:
            torch.testing.assert_close(torch.tensor(report["routing"]["weights"]), expected[0])
            assert report["routing"]["balancing"] == pytest.approx(expected[1], rel=1e-5)
    return plans, reports


def older_megatron_has_the_flags(folders, reports):
    renamed = {
        "num_experts": "num_moe_experts",
        "num_virtual_stages_per_pipeline_rank": "virtual_pipeline_model_parallel_size",
    }
    written = []
    for folder, report in zip(folders, reports, strict=True):
        names = re.findall(r"--([\w-]+)", Path(folder, "megatron.args").read_text())
        fields = [name.replace("-", "_") for name in names]
        parsed = report["arguments"]
        flags = {renamed.get(name, name): parsed[name] for name in fields if name in parsed}
        flags |= {"cp_comm_type": flags["cp_comm_type"][0]} if "cp_comm_type" in fields else {}
        written.append(flags | {"add_bias_linear": parsed["add_bias_linear"]})
    for report in read_by("megatron_core", written):
        assert report["version"] in LAUNCHERS["megatron"].also_checked
        planning = "parallel|recompute|shard|fsdp|optimizer|moe|pipeline"
        assert not [name for name in report["rest"] if re.search(planning, name)]


def test_torchtitan_cuts_and_routes_as_planned(tmp_path):
    cases = [
        ("pp=2,shard=2,tp=2,sp=1,zero=1", "llama-7", {}),
        ("pp=2,replicate=4", "llama-7", {"interleave": 2, "recompute": "full"}),
        ("replicate=2,shard=4,ep=2", "mixtral", {}),
        ("pp=2,shard=4,ep=4,zero=1", "qwen3_moe", {}),
        ("shard=8,ep=4", "deepseek_v3", {}),
        ("shard=8", "deepseek_yarn", {}),
        ("shard=4,cp=2", "mixtral", {}),
    ]
    plans, reports = place_and_route_as_planned("torchtitan", cases, tmp_path)
    assert [report["parameters"] for report in reports] == [plan.workload.parameter_count for plan in plans]
    assert [report["schedule"] for report in reports[:2]] == [["1F1B", 4], ["Interleaved1F1B", 2]]


def test_megatron_cuts_and_routes_as_planned(tmp_path):
    cases = [
        ("pp=2,shard=2,tp=2,sp=1,zero=1", "llama-8", {"recompute": "1"}),
        ("pp=2,replicate=4", "llama-8", {"interleave": 2}),
        ("pp=4,replicate=2", "llama-7", {}),
        ("pp=2,tp=4", "llama-7", {"interleave": 2}),
        ("pp=2,replicate=4", "qwen3", {}),
        ("replicate=4,ep=2,tp=2,sp=1", "mixtral", {}),
        ("pp=2,shard=4,ep=4,zero=1", "qwen3_moe", {}),
        ("replicate=2,shard=4,ep=2,zero=1", "deepseek_v3", {}),
        ("pp=2,shard=2,ep=2,tp=2,sp=1,zero=1", "deepseek_yarn", {}),
    ]
    environment = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    plans, reports = place_and_route_as_planned("megatron", cases, tmp_path, environment, first="python3.12")
    for plan, report in zip(plans, reports, strict=True):
        shapes = [weight.shape for weight in plan.parameters.values()]
        assert report["matrices"] == sum(math.prod(shape) for shape in shapes if len(shape) > 1)
    older_megatron_has_the_flags([tmp_path / str(number) for number in range(len(cases))], reports)


def test_torchtitan_loads_the_config_and_builds_the_planned_model(tmp_path):
    cases = [
        ("shard=4,tp=2,sp=1", "llama", {"recompute": "selective", "fused_loss": True}),
        ("shard=32,tp=8,sp=1", "llama3-70b", FULL_SIZE),
        ("replicate=2,shard=2,cp=2,zero=1", "llama3", {"precision": "bf16"}),
        ("shard=2,ulysses=2,tp=2", "qwen3", {}),
        ("replicate=4,ulysses=2", "llama", {"precision": "fp32"}),
    ]
    plans, jobs = exported(tmp_path, "torchtitan", cases)
    reports = read_by("torchtitan", jobs)
    agree(plans, reports)
    assert [report["parameters"] for report in reports] == [plan.workload.parameter_count for plan in plans]
    assert [report["kept"] for report in reports[:3]] == [
        ["attention.wo", "attention.qkv_linear.wqkv"],
        [],
        None,
    ]


def test_megatron_validates_the_flags_of_the_planned_model(tmp_path):
    cases = [
        ("shard=32,tp=8,sp=1,zero=1", "llama3-70b", FULL_SIZE),
        ("replicate=2,shard=2,tp=2,zero=1", "llama3", {"recompute": "1"}),
        ("shard=2,cp=2,tp=2,sp=1", "qwen3", {"precision": "fp8"}),
        ("replicate=2,shard=2,ulysses=2,zero=2", "qwen2", {}),
        ("replicate=8", "mistral", {"precision": "fp32", "optimizer": "sgd"}),
        ("replicate=4,tp=2", "gpt2", {"attention": "unfused"}),
    ]
    plans, jobs = exported(tmp_path, "megatron", cases)
    for job in jobs:
        job.append(dict(re.findall(r"(?m)^export (\w+)=(\w+)", Path(job[0], "launch.sh").read_text())))
    reports = read_by("megatron", jobs, "python3.12")
    agree(plans, reports)
    for plan, report in zip(plans, reports, strict=True):
        shapes = [weight.shape for name, weight in plan.parameters.items() if "wpe" not in name]
        assert report["matrices"] == sum(math.prod(shape) for shape in shapes if len(shape) == 2)
    older_megatron_has_the_flags([folder for folder, *_ in jobs], reports)


def test_deepspeed_accepts_the_json_and_the_trainer_agrees_with_it(tmp_path):
    cases = [
        ("replicate=8", "gpt2", {"precision": "fp32"}),
        ("shard=8,zero=1", "llama", {"batch": 32}),
        ("shard=4,tp=2,zero=2", "qwen3", {"recompute": "full"}),
        ("shard=4,tp=2", "llama", {}),
    ]
    plans, jobs = exported(tmp_path, "deepspeed", cases)
    reports = read_by("deepspeed", jobs)
    agree(plans, reports)
    assert [(report["stage"], report["mismatches"]) for report in reports] == [
        (stage, []) for stage in range(4)
    ]


@pytest.mark.parametrize("recipe", ["replicate=8", "shard=8", "replicate=2,shard=2,cp=2", "shard=4,tp=2"])
def test_accelerate_launch_turns_the_yaml_into_the_planned_degrees(recipe, tmp_path, monkeypatch):
    from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils import prepare_multi_gpu_env

    (plan,), ((folder, ranks),) = exported(tmp_path, "accelerate", [(recipe, "llama", {"recompute": "full"})])
    parser, file = launch_command_parser(), Path(folder, "accelerate.yaml")
    given = parser.parse_args(
        ["--config_file", str(file), "--machine_rank", "1", "--main_process_ip", "n0", "x.py"]
    )
    assert set(re.findall(r"(?m)^  (\w+):", file.read_text())) <= vars(given).keys()
    given = _validate_launch_command(given)[0]
    for name, value in prepare_multi_gpu_env(given).items():
        monkeypatch.setenv(name, value)
    assert (given.num_processes, given.nnodes, given.nproc_per_node, given.node_rank) == (ranks, "2", "4", 1)
    if plan.recipe["shard"] > 1:
        mesh = ParallelismConfig()
        sizes = [mesh.dp_replicate_size, mesh.dp_shard_size, mesh.cp_size, mesh.tp_size]
        assert sizes == [plan.recipe[key] for key in ("replicate", "shard", "cp", "tp")]
    if given.use_fsdp:
        fsdp = FullyShardedDataParallelPlugin()
        assert (fsdp.fsdp_version, fsdp.reshard_after_forward, fsdp.activation_checkpointing) == (
            2,
            True,
            True,
        )
