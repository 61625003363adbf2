"""Megatron-LM: the flags of `pretrain_gpt.py`."""

from collections.abc import Iterator
from itertools import groupby

from shardplan.graph.prediction_layers import describe_missing
from shardplan.launchers.architecture import FAMILIES, Architecture, Decoder
from shardplan.launchers.job import TrainingJob
from shardplan.launchers.launcher import Departure, Launcher, experts_within_shard
from shardplan.launchers.mixture import LATENT_EPSILON, Latent, Mixture, latent_rope_limits
from shardplan.launchers.script_templates import script_text
from shardplan.launchers.shell import torchrun
from shardplan.sharding.pipeline import Pipeline

Flags = dict[str, int | float | str | bool | None]
"""True stands for a flag with no value; False and None for one that is left out."""

_ALIGNMENT = 8
"""Tensor cores need each rank's part of the vocabulary to be a multiple of this."""
_MOST_LATE_GATHERS = 4
"""Without interleaving, an overlapped gather starts only when a stage's first input arrives, so the stages gather one
after another. Up to this many, that takes no longer than the blocking gather and reduction that are priced."""
_LLAMA3_SCALING = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


class Megatron(Launcher):
    name = "megatron"
    package = "megatron-core"
    version = "0.21.0"
    parallelisms = ("tp", "sp", "cp", "ulysses", "ep", "pp")
    precisions = ("bf16-mixed", "fp32", "fp8")
    optimizers = ("adamw", "sgd")
    features = ("--attention unfused",)
    # What it calls selective runs attention again, where ours keeps it.
    recomputes = ("none", "full", "blocks")
    split_families = FAMILIES

    def model_limits(self, model: Architecture, seq: int | None) -> Iterator[str]:
        decoder = model.decoder
        if decoder is None:
            yield f"it builds its own models, and the export knows causal ones of type {', '.join(FAMILIES)}"
        elif decoder.family == "gpt2":
            if not str(model.config.get("activation_function", "gelu")).startswith("gelu"):
                yield "the export's GPT uses GELU"
        elif decoder.other_bias:
            yield "the export's gated models have a bias on Q, K and V at most"
        elif model.config.get("hidden_act", "silu") != "silu":
            yield "the export's gated models use SiLU"
        elif model.window(seq or 0) and "full_attention" in (model.config.get("layer_types") or ()):
            yield "the export gives a sliding window to all layers or none"
        elif decoder.latent and not decoder.latent.query_rank:
            yield "with no q_lora_rank, it adds a norm before the queries' projection, which the model lacks"
        elif decoder.latent:
            yield from latent_rope_limits(model.rope)
        elif model.rope["rope_type"] not in ("default", "llama3"):
            yield f"the export has no rotary scaling of type {model.rope['rope_type']}"
        elif any(model.rope.get(key, fixed) != fixed for key, fixed in _LLAMA3_SCALING.items()):
            yield "its rotary scaling has Llama 3's frequency bands and no others"
        if mixture := model.mixture:
            if model.config.get("router_jitter_noise"):
                yield "its jitter reaches the router alone, and not the experts"
            if mixture.sigmoid and not mixture.normalised and mixture.chosen > 1:
                yield "its sigmoid router always normalises a token's weights"
            if mixture.normalised and mixture.chosen == 1:
                yield "it does not normalise the weight of a token's only expert"
            if mixture.groups and (best := mixture.chosen // mixture.groups[1]) != 2:
                yield f"it rates a group of experts by its best {best}, not its best 2"

    def limits(self, job: TrainingJob) -> Iterator[str]:
        if job.stage and job.options.optimizer != "adamw":
            yield "it shards only Adam's state"
        splits_sequence = job.recipe.cp * job.recipe.ulysses > 1
        if splits_sequence and (job.options.attention == "unfused" or job.options.precision == "fp32"):
            yield "its context parallelism needs fused attention in half precision"
        if (job.seq or 1) % (2 * job.recipe.ulysses) and job.recipe.ulysses > 1:
            yield f"a sequence of {job.seq} does not split into {2 * job.recipe.ulysses} equal pieces"
        if job.recipe.pp > 1 and job.stage > 1:
            yield "its export pipelines with the distributed optimizer (zero=1), and not with its FSDP"
        if job.stage > 1 and _has_learned_positions(job) and not _is_built_whole_safely(job):
            yield "its FSDP must build a model with learned positions whole on each device, and this one is too large"
        if job.model.mixture and job.recipe.tp > 1 and not job.sequence_parallel:
            yield "it trains experts under tensor parallelism only with sp=1"
        if job.stage and job.recipe.replicate > 1:
            yield from experts_within_shard(job)
        if job.model.prediction_layers and job.pipeline and job.recipe.pp == 2 and not job.pipeline.spans[-1]:
            yield "its first stage cannot hold multi-token prediction layers, so the head cannot be alone"

    def departures(self, job: TrainingJob) -> Iterator[Departure]:
        pipeline, spares = job.pipeline, bool(job.model.prediction_layers)
        if pipeline and pipeline != pipeline.recomputing(
            pipeline.recompute, tapered=False, spares_last=spares
        ):
            text = f"it recomputes {job.recompute} in every chunk, also in the stages that have room to keep more"
            yield Departure(text, True)

    def files(self, job: TrainingJob) -> dict[str, str]:
        assert job.model.decoder is not None
        flags = _parallelism(job) | _sharding(job) | _overlap(job) | _training(job)
        flags |= _model(job, job.model.decoder)
        if mixture := job.model.mixture:
            flags |= _experts(job, mixture)
        if latent := job.model.decoder.latent:
            flags |= _latent_attention(job, latent)
        given = {name: value for name, value in flags.items() if value is not None and value is not False}
        lines = [f"--{name}\n" if value is True else f"--{name} {value}\n" for name, value in given.items()]
        return {"megatron.args": "".join(lines)}

    def command(self, job: TrainingJob) -> str:
        return torchrun(job, '"${MEGATRON_DIR:?set it to your clone of Megatron-LM}/pretrain_gpt.py"')

    def preparation(self, job: TrainingJob) -> Iterator[str]:
        """One queue orders tensor-parallel collectives before their products. FSDP and expert overlap need more."""
        if _pairs_micro_batches(job):
            yield "export CUDA_DEVICE_MAX_CONNECTIONS=32"
        elif job.stage > 1:
            yield "unset CUDA_DEVICE_MAX_CONNECTIONS"
        elif job.recipe.devices > job.data_ranks:
            yield "export CUDA_DEVICE_MAX_CONNECTIONS=1"
        if job.profile(self.name).overlaps_products and job.cluster.levels[-1].kind != "nvls":
            yield "export UB_SKIPMC=1  # these links have no multicast, which --tp-comm-overlap would otherwise use"
        yield from script_text("megatron_saving.sh").splitlines()

    def notes(self, job: TrainingJob) -> Iterator[str]:
        yield "Add your tokenizer, data, learning rate and --train-iters as arguments of launch.sh."
        yield "It needs Transformer Engine and Apex with its CUDA extensions."
        yield (
            "Given data, launch.sh saves every 500 steps and at the end, under ./output, which all nodes must share. "
            "The flags alone save nothing. For a run that can restart, add --save FOLDER --load FOLDER "
            "--save-interval STEPS."
        )
        yield (
            "The plan counts on Transformer Engine's in-place cross-entropy, which Megatron deems unstable before "
            "Transformer Engine 2.19. Without the two --cross-entropy flags, the loss also holds the logits in float32."
        )
        if job.pipeline and _pairs_micro_batches(job):
            yield (
                "--overlap-moe-expert-parallel-comm keeps one more micro-batch in flight, for which the plan has "
                "room. The prediction counts neither that nor the time that it gains."
            )
        if job.options.mtp is None and (missing := describe_missing(job.model.graph)):
            yield f"The config has {missing}, which the export has only if the plan is made --for megatron."
        if mixture := job.model.mixture:
            yield from mixture.notes("--moe-router-load-balancing-type aux_loss and --moe-aux-loss-coeff")


def _parallelism(job: TrainingJob) -> Flags:
    recipe = job.recipe
    keys_and_values = "p2p" if job.requires("ring") else "all_gather"
    return {
        "tensor-model-parallel-size": recipe.tp,
        "pipeline-model-parallel-size": recipe.pp,
        **(_stages(job.pipeline, job.model.prediction_layers) if job.pipeline else {}),
        "context-parallel-size": recipe.cp * recipe.ulysses,
        "cp-comm-type": keys_and_values if recipe.cp > 1 else "a2a" if recipe.ulysses > 1 else None,
        "sequence-parallel": job.sequence_parallel,
    }


def _stages(pipeline: Pipeline, prediction_layers: int) -> Flags:
    """Uneven chunks take a layout: E is the embedding, t a layer, m one of multi-token prediction, and L the head."""
    layers = pipeline.blocks - bool(prediction_layers)
    lengths = [len(span) - (layers in span) for span in pipeline.spans]
    if len(set(lengths)) == 1 and not prediction_layers:
        interleaved = pipeline.interleave > 1
        return {"num-virtual-stages-per-pipeline-rank": pipeline.interleave if interleaved else None}
    chunks = (
        f"t*{length}" * (length > 0) + "m" * prediction_layers * (layers in span)
        for length, span in zip(lengths, pipeline.spans, strict=True)
    )
    return {"pipeline-model-parallel-layout": f"E{'|'.join(chunks)}L"}


def _sharding(job: TrainingJob) -> Flags:
    flags: Flags = {"use-distributed-optimizer": job.stage > 0}
    if job.stage and job.recipe.replicate > 1:
        flags["num-distributed-optimizer-instances"] = job.recipe.replicate
    if job.stage > 1:
        flags |= {
            "use-megatron-fsdp": True,
            "data-parallel-sharding-strategy": "optim_grads_params" if job.stage == 3 else "optim_grads",
            "ckpt-format": "fsdp_dtensor",
            "no-gradient-accumulation-fusion": True,
            "megatron-fsdp-main-grads-dtype": "fp32",
            "init-model-with-meta-device": not _has_learned_positions(job),
        }
    return flags


def _overlap(job: TrainingJob) -> Flags:
    """It overlaps an interleaved pipeline's transfers unless told not to, and with two stages it must."""
    recipe, profile, is_interleaved = job.recipe, job.profile(Megatron.name), job.launch.is_interleaved
    gathers_in_time = is_interleaved or recipe.pp <= _MOST_LATE_GATHERS
    return {
        "overlap-grad-reduce": profile.overlaps and recipe.devices > recipe.tp * recipe.pp,
        "overlap-param-gather": profile.overlaps and job.stage > 0 and gathers_in_time,
        "tp-comm-overlap": profile.overlaps_products,
        "overlap-moe-expert-parallel-comm": _pairs_micro_batches(job),
        "no-overlap-p2p-communication": is_interleaved and recipe.pp > 2 and not profile.overlaps_stages,
    }


def _pairs_micro_batches(job: TrainingJob) -> bool:
    """In a pipeline that takes room for one more forward through a chunk, perhaps the one with the logits."""
    if job.plan is None or job.plan.pipeline is None or job.model.decoder is None:
        return job.profile(Megatron.name).overlaps_dispatch
    fullest = max(job.plan.pipeline.stages, key=lambda stage: stage.peak_bytes)
    logits = 2 * job.micro_batch * (job.seq or 0) * job.model.decoder.vocab
    needed = job.plan.memory.breakdown.get("activations", 0) / max(fullest.in_flight, 1) + logits
    return job.options.overlap == "auto" and job.launch.may_pair_micro_batches and needed <= job.spare_bytes


def _has_learned_positions(job: TrainingJob) -> bool:
    """From the meta device they get `nn.Embedding`'s initial values, 50 times as large as Megatron's."""
    return job.model.decoder is not None and job.model.decoder.family == "gpt2"


def _is_built_whole_safely(job: TrainingJob) -> bool:
    itemsize = 4 if job.options.precision == "fp32" else 2
    return itemsize * job.model.graph.parameter_count / job.recipe.tp <= job.cluster.device.memory_bytes / 2


def _training(job: TrainingJob) -> Flags:
    options = job.options
    flags: Flags = {
        "micro-batch-size": job.micro_batch,
        "global-batch-size": job.batch,
        "seq-length": job.seq,
        "no-create-attention-mask-in-dataloader": True,  # its attention makes the causal mask itself
        "bf16": options.precision != "fp32",
        "fp8-format": "hybrid" if options.precision == "fp8" else None,
        "cross-entropy-loss-fusion": True,
        "cross-entropy-fusion-impl": "te",
        "attention-backend": "unfused" if options.attention == "unfused" else None,
    }
    if options.optimizer == "sgd":
        flags |= {"optimizer": "sgd", "sgd-momentum": 0}
    if job.recompute != "none":
        every = job.recompute == "full"
        flags |= {
            "recompute-granularity": "full",
            "recompute-method": "uniform" if every else "block",
            "recompute-num-layers": 1 if every else job.recomputed_blocks,
        }
    return flags


def _model(job: TrainingJob, decoder: Decoder) -> Flags:
    """Whatever comes from the config is made a number, so that no text of it reaches a shell."""
    config, rope, seq = job.model.config, job.model.rope, job.seq or 0
    flags: Flags = {
        "num-layers": decoder.layers,
        "mtp-num-layers": job.model.prediction_layers or None,
        "hidden-size": decoder.hidden,
        "ffn-hidden-size": decoder.ffn,
        "num-attention-heads": decoder.heads,
        "kv-channels": decoder.head_dim,
        "vocab-size": decoder.vocab,  # for NullTokenizer alone
        "padded-vocab-size": decoder.padded_vocab(_ALIGNMENT * job.recipe.tp),
        "untie-embeddings-and-output-weights": not decoder.tied,
    }
    if decoder.family == "gpt2":
        return flags | {
            "max-position-embeddings": int(config.get("n_positions", seq)),
            "norm-epsilon": float(config.get("layer_norm_epsilon", 1e-5)),
            "attention-dropout": float(config.get("attn_pdrop", 0)),
            "hidden-dropout": float(config.get("resid_pdrop", 0)),
        }
    window, grouped = job.model.window(seq), decoder.kv_heads < decoder.heads
    scaled = rope["rope_type"] == "llama3"
    return flags | {
        "group-query-attention": grouped,
        "num-query-groups": decoder.kv_heads if grouped else None,
        "max-position-embeddings": max(int(config.get("max_position_embeddings", 0)), seq),
        "position-embedding-type": "rope",
        "rotary-base": int(rope["rope_theta"]),
        "use-rope-scaling": scaled,
        "rope-scaling-factor": float(rope.get("factor", 8)) if scaled else None,
        "window-size": f"{window - 1},0" if window else None,
        "normalization": "RMSNorm",
        "norm-epsilon": float(config.get("rms_norm_eps", 1e-6)),
        "qk-layernorm": decoder.has_head_norms or decoder.latent is not None,
        "swiglu": True,
        "disable-bias-linear": True,
        "add-qkv-bias": decoder.qkv_bias,
        "attention-dropout": float(config.get("attention_dropout", 0)),
        "hidden-dropout": 0.0,
    }


def _experts(job: TrainingJob, mixture: Mixture) -> Flags:
    """Its expert groups are the nearest ranks beyond those that split an expert's width."""
    groups, chosen_groups = mixture.groups or (None, None)
    runs = [f"[{int(routed)}]*{len(list(run))}" for routed, run in groupby(mixture.routed)]
    return {
        "expert-model-parallel-size": job.recipe.ep,
        "expert-tensor-parallel-size": job.recipe.expert_tp,
        "moe-token-dispatcher-type": "alltoall",
        "moe-grouped-gemm": True,
        "num-experts": mixture.experts,
        "moe-layer-freq": None if all(mixture.routed) else "+".join(runs),
        "moe-ffn-hidden-size": mixture.width,
        "moe-shared-expert-intermediate-size": mixture.shared_width or None,
        "moe-router-topk": mixture.chosen,
        "moe-router-score-function": "sigmoid" if mixture.sigmoid else "softmax",
        "moe-router-pre-softmax": not mixture.sigmoid and not mixture.normalised,
        "moe-router-dtype": "fp32" if mixture.sigmoid else None,
        "moe-router-enable-expert-bias": mixture.sigmoid,
        "moe-router-num-groups": groups,
        "moe-router-group-topk": chosen_groups,
        "moe-router-topk-scaling-factor": None if mixture.scale == 1 else mixture.scale,
        "moe-router-load-balancing-type": "aux_loss" if mixture.balancing else "none",
        "moe-aux-loss-coeff": mixture.balancing or None,
    }


def _latent_attention(job: TrainingJob, latent: Latent) -> Flags:
    rope, epsilon = job.model.rope, float(job.model.config.get("rms_norm_eps", LATENT_EPSILON))
    flags: Flags = {
        "multi-latent-attention": True,
        "q-lora-rank": latent.query_rank,
        "kv-lora-rank": latent.kv_rank,
        "qk-head-dim": latent.plain_dim,
        "qk-pos-emb-head-dim": latent.rotary_dim,
        "v-head-dim": latent.value_dim,
        "attention-latent-norm-epsilon": None if epsilon == LATENT_EPSILON else LATENT_EPSILON,
    }
    if rope["rope_type"] == "default":
        return flags | {"rope-type": "rope", "no-rope-fusion": True}
    return flags | {
        "rope-type": "yarn",
        "rotary-scaling-factor": float(rope["factor"]),
        "original-max-position-embeddings": int(rope["original_max_position_embeddings"]),
        "mscale": float(rope["mscale"]),
        "mscale-all-dim": float(rope["mscale"]),
    }
