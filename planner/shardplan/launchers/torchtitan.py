"""torchtitan: a Python function that returns its trainer's config."""

import re
from collections.abc import Iterator, Mapping

from shardplan.launchers.architecture import Architecture, Decoder
from shardplan.launchers.fsdp import regathering, sequence_limits
from shardplan.launchers.job import Job
from shardplan.launchers.launcher import Departure, Launcher
from shardplan.launchers.shell import torchrun
from shardplan.launchers.templates import filled

FAMILIES = ("llama", "mistral", "qwen3")
_REMAT = {
    "none": "None",
    "selective": 'ActivationRematConfig(save_regions=["attention.*"])',
    "full": "FullActivationRematConfig()",
}
_HOMES = {
    "components.loss": ("ChunkedLossWrapper", "CrossEntropyLoss"),
    "config.transform": ("ContextParallelTransform", "transform_model_config_"),
    "distributed.activation_remat": ("ActivationRematConfig", "FullActivationRematConfig"),
    "distributed.context_parallel": ("HeadTailCPLoadBalancer",),
    "models.common": ("ComplexRoPE", "CosSinRoPE"),
    "models.common.attention": ("FlexInnerAttention", "VarlenInnerAttention"),
    "models.common.attention.cp_attention": (
        "AllGatherKVFlexInnerAttention",
        "UlyssesFlexInnerAttention",
        "UlyssesVarlenInnerAttention",
    ),
    "models.llama3.model": ("Llama3Model", "Llama3TransformerBlock"),
    "models.qwen3.model": ("Qwen3Model", "Qwen3TransformerBlock"),
}
"""Where the names live that only some configs use."""


class Torchtitan(Launcher):
    name = package = "torchtitan"
    version = "0.4.0"
    parallelisms = ("tp", "sp", "cp", "ulysses")
    features = ("--compile", "--fused-loss")
    recomputes = ("none", "selective", "full")

    def model_limits(self, model: Architecture, seq: int | None) -> Iterator[str]:
        decoder = model.decoder
        if decoder is None or decoder.family not in FAMILIES:
            yield f"it builds its own models, and the export knows causal ones of type {', '.join(FAMILIES)}"
        elif decoder.qkv_bias or decoder.other_bias:
            yield "its projections have no bias"
        elif decoder.family != "qwen3" and decoder.heads * decoder.head_dim != decoder.hidden:
            yield "its Llama has heads that add up to the hidden size"
        elif model.window(seq or 0):
            yield "its Llama and Qwen3 have no sliding window"
        elif model.config.get("hidden_act", "silu") != "silu" or model.config.get("attention_dropout"):
            yield "its Llama and Qwen3 use SiLU and no dropout"
        elif model.rope["rope_type"] not in ("default", "default" if decoder.family == "qwen3" else "llama3"):
            yield f"the export has no rotary scaling of type {model.rope['rope_type']}"

    def limits(self, job: Job) -> Iterator[str]:
        yield from sequence_limits(job)

    def departures(self, job: Job) -> Iterator[Departure]:
        yield from regathering(job, (2,))
        if job.recompute == "selective":
            yield Departure(
                "it fuses projections, so its selective recompute keeps attention and runs the whole MLP again, "
                "which takes less memory and more time than every second product",
                job.options.recompute == "selective",
            )

    def files(self, job: Job) -> dict[str, str]:
        decoder = job.model.decoder
        assert decoder is not None
        loss = f"CrossEntropyLoss.Config(global_vocab_size={decoder.vocab})"
        values = {
            "version": self.version,
            "ranks": job.cluster.devices,
            "parallelism": _call("ParallelismConfig", _parallelism(job), 1),
            "training": _call("TrainingConfig", _training(job), 1),
            "remat": _REMAT[job.recompute],
            "loss": f"ChunkedLossWrapper.Config(loss_fn={loss})" if job.options.fused_loss else loss,
            "model": _model_expression(job),
            **_model(job, decoder),
        }
        used = set(re.findall(r"\w+", filled("torchtitan", imports="", **values)))
        homes = {home: [name for name in names if name in used] for home, names in _HOMES.items()}
        imports = [
            f"from torchtitan.{home} import {', '.join(names)}" for home, names in homes.items() if names
        ]
        return {"titan_config.py": filled("torchtitan", imports="\n".join(imports), **values)}

    def command(self, job: Job) -> str:
        return torchrun(job, "-m torchtitan.train --module titan_config --config config")

    def environment(self, job: Job) -> dict[str, str | None]:
        return {"PYTHONPATH": '"$here${PYTHONPATH:+:$PYTHONPATH}"'}

    def notes(self, job: Job) -> Iterator[str]:
        yield "Set HF_ASSETS_PATH to your tokenizer's folder, and your data and learning rate in titan_config.py."
        yield (
            "It saves to ./outputs/checkpoint every 500 steps, keeps the last two, and goes on from the latest there. "
            "All nodes must share that folder."
        )
        if job.options.compile:
            yield "It compiles the loss, the activation and the rotary embedding, and not whole layers."


def _call(name: str, arguments: Mapping[str, object], depth: int) -> str:
    indent = "    " * depth
    return (
        f"{name}(\n"
        + "".join(f"{indent}    {key}={value},\n" for key, value in arguments.items())
        + f"{indent})"
    )


def _parallelism(job: Job) -> dict[str, object]:
    recipe = job.recipe
    arguments: dict[str, object] = {
        "data_parallel_replicate_degree": recipe.replicate,
        "data_parallel_shard_degree": recipe.shard,
        "fsdp_reshard_after_forward": '"default"' if recipe.zero == 3 else '"never"',
        "fsdp_defer_gradient_reduction": recipe.zero == 1,
        "tensor_parallel_degree": recipe.tp,
        "enable_sequence_parallel": job.sequence_parallel,
    }
    arguments["context_parallel_degree"] = recipe.cp * recipe.ulysses
    if recipe.cp > 1:
        arguments["context_parallel_load_balancer"] = "HeadTailCPLoadBalancer.Config()"
    return arguments


def _training(job: Job) -> dict[str, object]:
    seq, precision = job.seq or 0, job.options.precision
    stored, computed = (
        '"bfloat16"' if half else '"float32"' for half in (precision == "bf16", precision != "fp32")
    )
    return {
        "max_context_length": seq,
        "num_tokens_per_microbatch_per_dp_rank": job.micro_batch * seq,
        "num_tokens_per_train_step": job.batch * seq,
        "dtype": stored,
        "mixed_precision_param": computed,
        "mixed_precision_reduce": stored,
        "steps": 1000,
    }


def _kernel(job: Job) -> str:
    """The variable-length kernel has no float32, and cannot gather K and V."""
    return "Flex" if job.recipe.cp > 1 or job.options.precision == "fp32" else "Varlen"


def _model_expression(job: Job) -> str:
    if job.recipe.cp * job.recipe.ulysses == 1:
        return "model(parallelism)"
    kind, plain = "AllGatherKV" if job.recipe.cp > 1 else "Ulysses", f"{_kernel(job)}InnerAttention"
    transform = f"ContextParallelTransform(inner_attention_map={{{plain}: {kind}{plain}}})"
    return f"transform_model_config_(\n            model(parallelism),\n            [{transform}],\n        )"


def _model(job: Job, decoder: Decoder) -> dict[str, object]:
    """Whatever comes from the config is made a number, so that no text of it becomes code."""
    given, is_qwen = job.model.rope, decoder.family == "qwen3"
    rope: dict[str, object] = {"dim": decoder.head_dim, "max_context_length": job.seq}
    rope["theta"] = float(given["rope_theta"])
    if given["rope_type"] == "llama3":
        rope |= {
            "scaling": '"llama"',
            "scaling_factor": float(given.get("factor", 8)),
            "low_freq_factor": float(given.get("low_freq_factor", 1)),
            "high_freq_factor": float(given.get("high_freq_factor", 4)),
            "original_max_position_embeddings": int(given.get("original_max_position_embeddings", 8192)),
        }
    sizes = ("layers", "hidden", "ffn", "heads", "kv_heads", "head_dim", "vocab", "tied")
    return {name: getattr(decoder, name) for name in sizes} | {
        "family": "Qwen3" if is_qwen else "Llama3",
        "seq": job.seq,
        "epsilon": float(job.model.config.get("rms_norm_eps", 1e-6)),
        "qk_norm": f"norm({decoder.head_dim})" if is_qwen else None,
        "rope": _call("CosSinRoPE.Config" if is_qwen else "ComplexRoPE.Config", rope, 4),
        "backend": _kernel(job).lower(),
    }
