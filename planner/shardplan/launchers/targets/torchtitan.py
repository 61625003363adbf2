"""torchtitan: a Python function that returns its trainer's config."""

import json
from collections.abc import Iterator

from shardplan.costs.dispatch_time import Dispatcher
from shardplan.launchers.architecture import Architecture
from shardplan.launchers.decoder import Decoder
from shardplan.launchers.dispatching import dispatcher_of
from shardplan.launchers.job import TrainingJob
from shardplan.launchers.launcher import Departure, Launcher, experts_within_shard
from shardplan.launchers.mixture import MIXTURES, latent_rope_limits
from shardplan.launchers.script_templates import filled
from shardplan.launchers.shell import torchrun
from shardplan.launchers.targets.fsdp import regathering, sequence_limits
from shardplan.launchers.targets.torchtitan_models import call, imports, is_llama, kernel, model_parts
from shardplan.sharding.pipeline import Pipeline, Schedule

FAMILIES = ("llama", "mistral", "qwen3", *MIXTURES)
_SPLIT_SCHEDULES = {Schedule.ZERO_BUBBLE: "InterleavedZeroBubble", Schedule.DUAL_PIPE_V: "DualPipeV"}
_CONVERTERS = {"mxfp8": ("MXFP8LinearConverter", 32), "nvfp4": ("NVFP4LinearConverter", 128)}
"""By precision, with the multiple that its kernels need of every size."""
_DISPATCHERS = {Dispatcher.DEEPEP: "DeepEPTokenDispatcher", Dispatcher.HYBRIDEP: "HybridEPTokenDispatcher"}
_REMAT = {
    "none": "None",
    "selective": 'ActivationRematConfig(save_regions=["attention.*"])',
    "full": "FullActivationRematConfig()",
}


class Torchtitan(Launcher):
    name = package = "torchtitan"
    version = "0.4.0"
    parallelisms = ("tp", "sp", "cp", "ulysses", "ep", "pp")
    features = ("--compile", "--fused-loss", "--document-length")
    precisions = (*Launcher.precisions, "mxfp8", "nvfp4")
    recomputes = ("none", "selective", "full")
    split_families = FAMILIES

    def model_limits(self, model: Architecture, seq: int | None) -> Iterator[str]:
        decoder = model.decoder
        if decoder is None or decoder.family not in FAMILIES:
            yield f"it builds its own models, and the export knows causal ones of type {', '.join(FAMILIES)}"
        elif decoder.qkv_bias or decoder.other_bias:
            yield "its projections have no bias"
        elif is_llama(decoder) and decoder.heads * decoder.head_dim != decoder.hidden:
            yield "its Llama has heads that add up to the hidden size"
        elif model.window(seq or 0):
            yield "the models that the export builds have no sliding window"
        elif model.config.get("hidden_act", "silu") != "silu" or model.config.get("attention_dropout"):
            yield "the models that the export builds use SiLU and no dropout"
        elif model.config.get("router_jitter_noise"):
            yield "its routers have no jitter"
        elif decoder.latent and decoder.tied:
            yield "its DeepSeek-V3 has a head of its own"
        elif decoder.latent:
            yield from latent_rope_limits(model.rope)
        elif model.rope["rope_type"] not in ("default", "llama3" if is_llama(decoder) else "default"):
            yield f"the export has no rotary scaling of type {model.rope['rope_type']}"

    def limits(self, job: TrainingJob) -> Iterator[str]:
        recipe, decoder = job.recipe, job.model.decoder
        yield from sequence_limits(job)
        if job.model.mixture and recipe.expert_tp > 1:
            yield "it never splits an expert's width, as the plan's tp does without etp=1"
        if job.model.mixture and job.options.precision == "fp32":
            yield "its experts always compute in bfloat16"
        yield from experts_within_shard(job)
        yield from _quantizing_limits(job)
        if recipe.pp > 1 and decoder and decoder.tied:
            yield "it does not tie the head to the embedding across stages"
        if job.micro_batches < recipe.pp:
            yield f"its schedule needs a pass for each of the {recipe.pp} stages, and a step has {job.micro_batches}"

    def schedule_limits(self, job: TrainingJob) -> Iterator[str]:
        """torch splits a backward by running autograd twice over one graph."""
        if job.pipeline is None or not (schedule := job.pipeline.schedule).splits_backward:
            return
        if job.recompute != "none":
            yield f"its export has {schedule} only with --recompute none, since backward then runs twice"
        if job.options.number_format:
            yield f"its export has {schedule} only without {job.options.precision}"
        if job.options.compile or job.fuses_loss or kernel(job) == "Flex":
            yield f"its export has {schedule} only for eager code: without --compile, --fused-loss, cp or fp32"
        rounds = max(job.micro_batches // job.recipe.pp, 1)
        if schedule is Schedule.ZERO_BUBBLE and job.micro_batches % rounds:
            yield f"its {schedule} takes {job.micro_batches} passes in {rounds} equal rounds"

    def departures(self, job: TrainingJob) -> Iterator[Departure]:
        if job.recipe.pp == 1:
            yield from regathering(job, (2,))
        elif job.stage > 1:
            text = "in a pipeline it keeps whole weights and gradients until the step ends, as with zero=1"
            yield Departure(text, job.names("zero"))
        if job.recompute == "selective":
            yield Departure(
                "it fuses projections, so its selective recompute keeps attention and runs the whole MLP again, "
                "which takes less memory and more time than every second product",
                job.options.recompute == "selective",
            )

    def files(self, job: TrainingJob) -> dict[str, str]:
        decoder = job.model.decoder
        assert decoder is not None
        loss = f"CrossEntropyLoss.Config(global_vocab_size={decoder.padded_vocab(job.recipe.tp)})"
        values = {
            "version": self.version,
            "ranks": job.cluster.devices,
            "parallelism": call("ParallelismConfig", _parallelism(job), 1),
            "training": call("TrainingConfig", _training(job), 1),
            "remat": _REMAT[job.recompute],
            "loss": f"ChunkedLossWrapper.Config(loss_fn={loss})" if job.fuses_loss else loss,
            "model": _model_expression(job),
            "compiled": json.dumps(_compiled_regions(decoder) if job.options.compile else []),
            **model_parts(job, decoder),
        }
        text = filled("torchtitan", imports="", **values)
        return {"titan_config.py": filled("torchtitan", imports=imports(text), **values)}

    def command(self, job: TrainingJob) -> str:
        return torchrun(job, "-m torchtitan.train --module titan_config --config config")

    def preparation(self, job: TrainingJob) -> Iterator[str]:
        yield 'export PYTHONPATH="$here${PYTHONPATH:+:$PYTHONPATH}"'

    def notes(self, job: TrainingJob) -> Iterator[str]:
        yield "Set HF_ASSETS_PATH to your tokenizer's folder, and your data and learning rate in titan_config.py."
        yield (
            "It saves to ./outputs/checkpoint every 500 steps and at the end, and goes on from the latest there. "
            "All nodes must share that folder. It deletes no save unless you set keep_latest_k."
        )
        if (decoder := job.model.decoder) and (vocab := decoder.padded_vocab(job.recipe.tp)) > decoder.vocab:
            yield f"The vocabulary is padded from {decoder.vocab} to {vocab}, so that it splits evenly."
        if kernel(job) == "Varlen" and job.cluster.device.has_flash_3:
            yield "Its attention needs FlashAttention-3 on Hopper, and FlashAttention-4 on Blackwell."
        if job.options.number_format:
            yield f"Its {job.options.precision} layers need the nightly torchao that torchtitan's README names."
        if job.options.compile:
            yield "It compiles the loss, the activation and the rotary embedding, and not whole layers."
        else:
            yield "As priced, it compiles nothing. For torchtitan's usual compiled regions, plan with --compile."
        if mixture := job.model.mixture:
            yield from mixture.notes("aux_loss_coeff in titan_config.py")


def _quantizing_limits(job: TrainingJob) -> Iterator[str]:
    if (decoder := job.model.decoder) is None or (precision := job.options.precision) not in _CONVERTERS:
        return
    if job.model.mixture:
        yield f"its export has {precision} only for dense models"
    if job.cluster.device.name.startswith("mi3"):
        yield f"its {precision} layers run only on NVIDIA's GPUs"
    tp, multiple = job.recipe.tp, _CONVERTERS[precision][1]
    heads = (
        count * decoder.head_dim // tp for count in (decoder.heads, decoder.heads + 2 * decoder.kv_heads)
    )
    sizes = decoder.hidden, decoder.ffn // tp, *heads, job.launch.tokens
    if any(size % multiple for size in sizes) or (precision == "mxfp8" and decoder.head_dim % multiple):
        yield f"its {precision} layers need each rank's tokens and widths to be multiples of {multiple}"


def _compiled_regions(decoder: Decoder) -> list[str]:
    """Those that torchtitan compiles by default for the class of model. Its norms are one kernel anyway."""
    regions = ["loss", "fused_binary_activation", "rope"]
    if not is_llama(decoder):
        regions.append("fp32_to_bf16_split")
    if decoder.latent:
        regions += ["moe_aux_loss", "mla_qk"]
    return regions


def _parallelism(job: TrainingJob) -> dict[str, object]:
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
    if recipe.ep > 1:
        arguments["expert_parallel_degree"] = recipe.ep
    if job.pipeline:
        plain = "Interleaved1F1B" if job.pipeline.interleave > 1 else "1F1B"
        arguments |= {
            "pipeline_parallel_degree": recipe.pp,
            "pipeline_parallel_schedule": json.dumps(_SPLIT_SCHEDULES.get(job.pipeline.schedule, plain)),
            "num_pp_microbatches": job.micro_batches,
            "pipeline_parallel_module_fqns_per_model_part": _chunks(job.pipeline),
        }
    return arguments


def _chunks(pipeline: Pipeline) -> str:
    """The modules of each chunk, a chunk to a line."""
    chunks = [[f"layers.{number}" for number in span] for span in pipeline.spans]
    chunks[0].insert(0, "tok_embeddings")
    chunks[-1] += ["norm", "lm_head"]
    return "[\n" + "".join(f"            {json.dumps(chunk)},\n" for chunk in chunks) + "        ]"


def _training(job: TrainingJob) -> dict[str, object]:
    seq, precision = job.seq or 0, job.options.precision
    stored = '"bfloat16"' if precision == "bf16" else '"float32"'
    return {
        "max_context_length": seq,
        "num_tokens_per_microbatch_per_dp_rank": job.micro_batch * seq,
        "num_tokens_per_train_step": job.batch * seq,
        "dtype": stored,
        "mixed_precision_param": '"float32"' if precision == "fp32" else '"bfloat16"',
        "mixed_precision_reduce": stored,
        "steps": 1000,
        # They need a cap on the documents in a micro-batch, past which the loader pads. Nor is their memory priced.
        "disable_cuda_graphs": True,
    }


def _model_expression(job: TrainingJob) -> str:
    transforms, model = [], "model(parallelism)"
    if job.options.precision in _CONVERTERS:
        model = f'{_CONVERTERS[job.options.precision][0]}.Config(fqns=["layers"]).build().convert({model})'
    if job.recipe.cp * job.recipe.ulysses > 1:
        kind, plain = "AllGatherKV" if job.recipe.cp > 1 else "Ulysses", f"{kernel(job)}InnerAttention"
        transforms.append(f"ContextParallelTransform(inner_attention_map={{{plain}: {kind}{plain}}})")
    if job.profile(Torchtitan.name).overlaps_products:
        transforms.append(
            "AsyncTensorParallelTransform(enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)"
        )
    if dispatcher := _DISPATCHERS.get(dispatcher_of(job, Torchtitan.name)):
        tokens = job.launch.tokens // job.recipe.tp
        transforms.append(
            f"TokenDispatcherTransform(dispatcher={dispatcher}, num_max_tokens_per_rank={tokens})"
        )
    if not transforms:
        return model
    listed = "".join(f"                {each},\n" for each in transforms)
    arguments = f"            {model},\n            [\n{listed}            ],\n"
    return f"transform_model_config_(\n{arguments}        )"
