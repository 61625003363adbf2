"""Without FSDP, Trainer runs autocast and DDP. Their memory is priced as plain PyTorch holds it."""

import pytest
import torch

from shardplan.frontend.huggingface.building import build_model
from shardplan.plans.needs import priced_routes
from shardplan.simulator.trace import trace
from tests.launchers.jobs import CONFIGS, SEQ, planned

SAMPLES = 4096


def saved_bytes(samples):
    model, ids, seen = build_model(CONFIGS["llama"], torch.float32), torch.zeros(samples, SEQ).long(), {}

    def note(tensor):
        seen[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), torch.autocast("cpu"):
        model(ids, labels=ids, use_cache=False)
    return sum(storage.nbytes() for storage in seen.values())


def held(launcher, recipe, cluster="h100:2", **options):
    return planned(recipe, cluster=cluster, launcher=launcher, **options).memory.breakdown


@pytest.mark.parametrize(("launcher", "ranks"), [("accelerate", 2), ("transformers", 1)])
def test_activations_are_those_that_autocast_saves(launcher, ranks):
    priced = held(launcher, f"replicate={ranks}", f"h100:{ranks}", batch=ranks * SAMPLES, micro_batch=SAMPLES)
    assert priced["activations"] / SAMPLES == pytest.approx(saved_bytes(3) - saved_bytes(2), rel=0.02)


def test_ddp_holds_the_gradients_twice_and_fsdp_is_priced_as_torchs():
    ddp, plan = held("accelerate", "replicate=2"), planned("replicate=2", cluster="h100:2", launcher="torch")
    assert ddp["gradients"] == 2 * 4 * plan.workload.parameter_count
    assert held("transformers", "replicate=2") == plan.memory.breakdown


@pytest.mark.parametrize(("recipe", "recompute"), [("replicate=2", "none"), ("tp=2", "full")])
def test_a_saved_plan_replays_to_the_same_peak(recipe, recompute):
    plan = planned(recipe, cluster="h100:2", launcher="accelerate", recompute=recompute)
    assert max(sum(point.held) for point in trace(priced_routes(plan)).memory[0]) == plan.memory.peak_bytes
