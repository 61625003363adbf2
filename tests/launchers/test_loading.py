"""An exported script holds no more copies of the weights in host memory than its launcher needs."""

import runpy
from argparse import Namespace
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.nn import functional

import shardplan
from shardplan.runtime.local_ranks import run_on_ranks
from tests.launchers import accelerate_fsdp
from tests.launchers.jobs import planned
from tests.launchers.training import OWN, Case


def test_accelerates_fsdp_loads_the_weights_on_rank_0_alone_and_saves_them_whole(tmp_path):
    whole = Case(tmp_path, "accelerate", "shard=4", optimizer="adamw")
    tied = Case(tmp_path, "accelerate", "replicate=2,shard=2", "qwen3", micro_batch=2, recompute="full")
    lora = Case(tmp_path, "accelerate", "shard=4", lora="r=4", precision="bf16-mixed")
    runs = [(case.folder, case.arguments) for case in (whole, tied, lora)] + [
        (whole.folder, ["--steps", "1"])
    ]
    first, *others = run_on_ranks(
        accelerate_fsdp.train_each,
        4,
        runs,
        timeout=900,
        preload=[accelerate_fsdp.__name__, "transformers.trainer"],
    )
    assert [[nbytes for _, nbytes, _ in rank] for rank in others] == [[0] * len(runs)] * 3
    assert all(kind.startswith("FSDP") for _, _, kind in first)
    for case, (output, _, _) in zip((whole, tied, lora), first, strict=False):
        case.check(output)
    frozen = whole.plan.workload.parameter_count
    assert first[2][1] == 2 * frozen + 4 * (lora.plan.workload.parameter_count - frozen)
    saved = transformers.AutoModelForCausalLM.from_pretrained(whole.folder / "output" / "run-1")
    torch.testing.assert_close(saved.state_dict(), whole.trained.state_dict(), atol=2e-3, rtol=0)


def test_deepspeed_loads_no_float32_copy_under_mixed_precision():
    for precision, dtype in (("bf16-mixed", "bfloat16"), ("fp32", "float32")):
        script = shardplan.export(planned("tp=4", precision=precision), "deepspeed").files["train.py"]
        assert f"'loads_in': '{dtype}'" in script


def groups_heads_in_one_call(folder):
    script, seen = runpy.run_path(str(folder / "train.py")), []
    kind, config = script["hugging_face_class"](None)
    model, attend = (
        kind._from_config(config, attn_implementation="sdpa"),
        functional.scaled_dot_product_attention,
    )
    for prepare in (lambda: None, script["keep_attention_fused"]):
        prepare()
        with mock.patch.object(functional, "scaled_dot_product_attention", wraps=attend) as watched:
            model(torch.zeros(1, 4, dtype=torch.int64))
        seen.append(watched.call_args.kwargs.get("enable_gqa", False))
    return seen


def test_in_float32_grouped_heads_stay_off_cudas_math_kernel(tmp_path):
    case = Case(tmp_path, "transformers", "shard=4")
    assert (case.folder / "train.py").read_text().count("keep_attention_fused()") == 2
    assert run_on_ranks(groups_heads_in_one_call, 1, case.folder, timeout=600) == [[True, False]]


def kept_whole(folder):
    own_model = runpy.run_path(str(folder / "train.py"))["own_model"]
    model, source, _ = own_model(Namespace(model=OWN, data=None), torch.float32)
    return dist.get_rank(), all(weight.is_meta for weight in model.parameters()), source is not None


def test_only_rank_0_keeps_the_model_that_a_function_builds(tmp_path):
    case = Case(tmp_path, "torch", "shard=4", OWN)
    assert run_on_ranks(kept_whole, 2, case.folder, timeout=600) == [(0, True, True), (1, True, False)]
