"""Calibrates one device, runs real steps on it, and prints what was measured beside what was predicted."""

import pytest
import torch
import torch.distributed as dist

import shardplan
from shardplan.calibration import Evidence
from shardplan.calibration.gpu_names import preset_named
from shardplan.runtime.measuring import calibrate_on_ranks
from shardplan.validation.full_size import measure
from tests import zoo
from tests.gpu.targets import on_each_target

pytestmark = on_each_target
DECODER = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
DECODER |= {"vocab_size": 32000, "max_position_embeddings": 4096}
LLAMA = DECODER | {"model_type": "llama", "num_hidden_layers": 12}
MIXTRAL = DECODER | {"model_type": "mixtral", "num_hidden_layers": 4, "num_local_experts": 8}
RUNS = {
    "gpt2": ("gpt2", zoo.CONFIGS["gpt2"], {"batch": 4, "seq": 1024}),
    "bert-base": ("bert-base", zoo.CONFIGS["bert"], {"batch": 16, "seq": 512}),
    "llama": (LLAMA, zoo.CONFIGS["llama"], {"batch": 2, "seq": 4096}),
    "llama, recomputed": (LLAMA, zoo.CONFIGS["llama"], {"batch": 2, "seq": 4096, "recompute": "full"}),
    "llama, fp32": (LLAMA, zoo.CONFIGS["llama"], {"batch": 2, "seq": 2048, "precision": "fp32"}),
    "mixtral": (MIXTRAL, zoo.MIXTURES["mixtral"], {"batch": 2, "seq": 2048}),
}
"""The model for a GPU, the one for the CPU, and the workload, which on the CPU has short sequences."""


@pytest.fixture(scope="module")
def calibration(target):
    evidence = Evidence([], device=None if target.is_gpu else "cpu")
    return calibrate_on_ranks(evidence, 1, quick=not target.is_gpu, timeout=120)


def test_a_calibration_measures_products_attention_and_memory(target, calibration):
    fitted = " ".join(fit.what for fit in calibration.fits)
    assert all(kind in fitted for kind in ("matmul", "attention", "memory")), fitted


def make_plan(name, cluster, is_gpu):
    large, small, workload = RUNS[name]
    options = {"recompute": "none"} | workload | ({} if is_gpu else {"seq": 64})
    return shardplan.estimate(
        large if is_gpu else small, cluster, recipe="replicate=1", micro_batch=options["batch"], **options
    )


def five_steps(plan):
    return measure(plan, steps=5), torch.cuda.get_device_name() if dist.get_backend() == "nccl" else "cpu"


@pytest.mark.parametrize("name", RUNS)
def test_the_peak_memory_is_as_predicted(target, calibration, name, capsys):
    """Times are printed and not asserted: they depend on what else the machine does."""
    plan = make_plan(name, calibration.cluster, target.is_gpu)
    ((report, device),) = target.run(five_steps, 1, plan)
    seconds, peak = report["step_seconds"], report["peak_bytes"]
    predicted = {"calibrated": plan.step_seconds}
    if preset := preset_named(device):
        predicted["preset"] = make_plan(name, f"{preset.device.name}:1", target.is_gpu).step_seconds
    times = ", ".join(
        f"{how} {1e3 * time:.1f} ms ({time / seconds - 1:+.0%})" for how, time in predicted.items()
    )
    with capsys.disabled():
        print(
            f"\n{name} on {device}\n  step: measured {1e3 * seconds:.1f} ms; predicted: {times}\n"
            f"  peak: measured {peak / 2**20:,.1f} MiB; predicted {plan.memory.peak_bytes / 2**20:,.1f} MiB "
            f"({plan.memory.peak_bytes / peak - 1:+.1%})"
        )
    assert report["ok"] and report["backend"] == target.backend, report
    assert plan.memory.peak_bytes == pytest.approx(peak, rel=0.15)
