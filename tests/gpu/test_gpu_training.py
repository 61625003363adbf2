"""Training, saves, validation and attention on the device, against plain PyTorch on the CPU."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardplan
from shardplan.validation import validating
from shardplan.validation.tf32 import turn_off_tf32
from tests import zoo
from tests.gpu.attention_cases import CASES, compare_with_math
from tests.gpu.targets import on_each_target
from tests.training.oracle import fused, recipe_plan, whole_tensors

pytestmark = on_each_target
FP32 = {"precision": "fp32", "recompute": "none"}
RUNS = {
    "sharded": ("llama", "shard=2", {"micro_batch": 1, "recompute": "full"}),
    "tensor parallel": ("llama", "tp=2,sp=1", {"recompute": "selective"}),
    "context parallel": ("llama", "cp=2", {}),
    "pipeline": ("llama", "pp=2", {"micro_batch": 1}),
    "experts": ("mixtral", "shard=2,ep=2", {}),
    "convolutions": ("resnet", "replicate=2", {"micro_batch": 2}),
    "mixed precision": ("llama", "shard=2", {"precision": "bf16-mixed"}),
}


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3)


def train(name, model, optimizer, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        inputs = zoo.inputs(name, seed=step)
        if hasattr(model, "shard_inputs"):
            loss = shardplan.accumulate(model, inputs)
        else:
            (loss := model(**inputs).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def on_device(target, name, plan):
    turn_off_tf32()
    model = shardplan.parallelize(fused(zoo.model(name)), plan)
    assert {parameter.device.type for parameter in model.parameters()} == {target.device}
    return model, make_optimizer(model)


def flat(tensors, names):
    return torch.cat([tensors[name].detach().cpu().flatten() for name in names])


def follow_plain_pytorch(target, name, plan):
    plain, (model, optimizer) = zoo.model(name), on_device(target, name, plan)
    tolerance = 1e-3 if plan.workload.precision == "fp32" else 0.1
    losses, expected = (
        train(name, model, optimizer, range(2)),
        train(name, plain, make_optimizer(plain), range(2)),
    )
    assert losses == pytest.approx(expected, rel=tolerance / 10)
    wanted = {key: parameter.grad for key, parameter in plain.named_parameters()}
    got, want = flat(whole_tensors(model, lambda parameter: parameter.grad), wanted), flat(wanted, wanted)
    assert (got - want).norm() < tolerance * want.norm()


@pytest.mark.parametrize("run", RUNS)
def test_two_ranks_train_as_plain_pytorch_does(target, run):
    name, recipe, options = RUNS[run]
    target.run(follow_plain_pytorch, 2, target, name, recipe_plan(zoo.graph(name), recipe, **FP32 | options))


def save_resume_and_export(target, folder, first, second):
    model, optimizer = on_device(target, "llama", first)
    train("llama", model, optimizer, [0])
    shardplan.save(folder / "run", model, optimizer, extra={"step": 1})
    model, optimizer = on_device(target, "llama", second)
    train("llama", model, optimizer, range(shardplan.load(folder / "run", model, optimizer)["step"], 3))
    shardplan.save_weights(folder / "weights", model)


def test_a_run_resumes_under_another_plan_and_exports_its_weights(target, tmp_path):
    plans = [recipe_plan(zoo.graph("llama"), recipe, **FP32) for recipe in ("shard=2", "tp=2")]
    target.run(save_resume_and_export, 2, target, tmp_path, *plans)
    plain = zoo.model("llama")
    train("llama", plain, make_optimizer(plain), range(3))
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "weights")
    torch.testing.assert_close(exported.state_dict(), plain.state_dict(), atol=2e-5, rtol=0)


def test_a_validation_of_convolutions_passes(target, monkeypatch):
    """Under torchrun, with torch's default settings, which would let cuDNN use TF32."""
    if not target.is_gpu:
        monkeypatch.setattr(validating, "usable_gpus", lambda: 0)
    report = shardplan.validate(
        recipe_plan(zoo.graph("resnet"), "replicate=1", precision="fp32"), timeout=120
    )
    assert report["ok"] and report["backend"] == target.backend, report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_attention_needs_no_math_kernel(target, name, dtype):
    """cuDNN's kernel is left out too, as torch prefers it to the math kernel only on some GPUs."""
    fused_only = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
    with fused_only if target.is_gpu else nullcontext():
        for whole in (False, True):
            compare_with_math(
                CASES[name], 1100 if target.is_gpu else 40, dtype, torch.device(target.device), whole=whole
            )
