"""Megatron-LM: the flags of `pretrain_gpt.py`."""

from collections.abc import Iterator

from shardplan.launchers.architecture import LLAMA_LIKE, Architecture, Decoder
from shardplan.launchers.job import Job
from shardplan.launchers.launcher import Launcher
from shardplan.launchers.shell import NEXT_LINE, torchrun

Flags = dict[str, int | float | str | bool | None]
"""True stands for a flag with no value; False and None for one that is left out."""

FAMILIES = ("gpt2", *LLAMA_LIKE)
_LLAMA3_SCALING = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


class Megatron(Launcher):
    name = "megatron"
    package = "megatron-core"
    version = "0.21.0"
    also_checked = ("0.16.1",)
    parallelisms = ("tp", "sp", "cp", "ulysses")
    precisions = ("bf16-mixed", "fp32", "fp8")
    optimizers = ("adamw", "sgd")
    features = ("--attention unfused",)
    recomputes = (
        "none",
        "full",
        "blocks",
    )  # what it calls selective runs attention again, where ours keeps it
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
        elif model.rope["rope_type"] not in ("default", "llama3"):
            yield f"the export has no rotary scaling of type {model.rope['rope_type']}"
        elif any(model.rope.get(key, fixed) != fixed for key, fixed in _LLAMA3_SCALING.items()):
            yield "its rotary scaling has Llama 3's frequency bands and no others"

    def limits(self, job: Job) -> Iterator[str]:
        if job.stage and job.options.optimizer != "adamw":
            yield "it shards only Adam's state"
        splits_sequence = job.recipe.cp * job.recipe.ulysses > 1
        if splits_sequence and (job.options.attention == "unfused" or job.options.precision == "fp32"):
            yield "its context parallelism needs fused attention in half precision"
        if (job.seq or 1) % (2 * job.recipe.ulysses) and job.recipe.ulysses > 1:
            yield f"a sequence of {job.seq} does not split into {2 * job.recipe.ulysses} equal pieces"

    def files(self, job: Job) -> dict[str, str]:
        assert job.model.decoder is not None
        flags = _parallelism(job) | _sharding(job) | _training(job) | _model(job, job.model.decoder)
        given = {name: value for name, value in flags.items() if value is not None and value is not False}
        return {
            "megatron.args": "".join(f"--{n}\n" if v is True else f"--{n} {v}\n" for n, v in given.items())
        }

    def command(self, job: Job) -> str:
        program = '"${MEGATRON_DIR:?set it to your clone of Megatron-LM}/pretrain_gpt.py"'
        return torchrun(job, f'{program}{NEXT_LINE}$(cat "$here/megatron.args")')

    def environment(self, job: Job) -> dict[str, str | None]:
        """One queue orders tensor-parallel collectives before their products; its FSDP needs several."""
        if job.stage > 1:
            return {"CUDA_DEVICE_MAX_CONNECTIONS": None}
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if job.recipe.devices > job.data_ranks else {}

    def notes(self, job: Job) -> Iterator[str]:
        yield "Add your tokenizer, data, learning rate and --train-iters as arguments of launch.sh."
        yield "It keeps no checkpoints unless you also add --save FOLDER --save-interval STEPS --load FOLDER."
        yield (
            "The plan counts on Transformer Engine's in-place cross-entropy, which Megatron deems unstable before "
            "Transformer Engine 2.19. Without the two --cross-entropy flags, the loss also holds the logits in float32."
        )


def _parallelism(job: Job) -> Flags:
    recipe = job.recipe
    return {
        "tensor-model-parallel-size": recipe.tp,
        "pipeline-model-parallel-size": 1,
        "context-parallel-size": recipe.cp * recipe.ulysses,
        "cp-comm-type": "all_gather" if recipe.cp > 1 else "a2a" if recipe.ulysses > 1 else None,
        "sequence-parallel": job.sequence_parallel,
    }


def _sharding(job: Job) -> Flags:
    flags: Flags = {"use-distributed-optimizer": job.stage > 0}
    if job.stage and job.recipe.replicate > 1:
        flags["num-distributed-optimizer-instances"] = job.recipe.replicate
    if job.stage > 1:
        flags |= {
            "use-megatron-fsdp": True,
            "data-parallel-sharding-strategy": "optim_grads_params" if job.stage == 3 else "optim_grads",
            "ckpt-format": "fsdp_dtensor",
            "no-gradient-accumulation-fusion": True,
        }
    return flags


def _training(job: Job) -> Flags:
    options = job.options
    flags: Flags = {
        "micro-batch-size": job.micro_batch,
        "global-batch-size": job.batch,
        "seq-length": job.seq,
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


def _model(job: Job, decoder: Decoder) -> Flags:
    """Whatever comes from the config is made a number, so that no text of it reaches a shell."""
    config, rope, seq = job.model.config, job.model.rope, job.seq or 0
    flags: Flags = {
        "num-layers": decoder.layers,
        "hidden-size": decoder.hidden,
        "ffn-hidden-size": decoder.ffn,
        "num-attention-heads": decoder.heads,
        "kv-channels": decoder.head_dim,
        "vocab-size": decoder.vocab,
        "untie-embeddings-and-output-weights": not decoder.tied,
    }
    if decoder.family == "gpt2":
        return flags | {
            "max-position-embeddings": int(config.get("n_positions", seq)),
            "norm-epsilon": float(config.get("layer_norm_epsilon", 1e-5)),
            "attention-dropout": float(config.get("attn_pdrop", 0)),
            "hidden-dropout": float(config.get("resid_pdrop", 0)),
        }
    window, grouped, scaled = (
        job.model.window(seq),
        decoder.kv_heads < decoder.heads,
        rope["rope_type"] == "llama3",
    )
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
        "qk-layernorm": decoder.family == "qwen3",
        "swiglu": True,
        "disable-bias-linear": True,
        "add-qkv-bias": decoder.qkv_bias,
        "attention-dropout": float(config.get("attention_dropout", 0)),
        "hidden-dropout": 0.0,
    }
