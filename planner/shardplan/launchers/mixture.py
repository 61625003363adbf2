"""The parts of a mixture-of-experts decoder that a dense one lacks, for the launchers that build it themselves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

MIXTURES = ("mixtral", "qwen3_moe", "deepseek_v3")
LATENT_EPSILON = 1e-6
"""Of the norms inside latent attention, whatever the config gives the others."""
_YARN_BANDS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


@dataclass(frozen=True, slots=True)
class Mixture:
    routed: tuple[bool, ...]
    """For each layer, whether it has experts."""
    experts: int
    chosen: int
    width: int
    shared_width: int
    sigmoid: bool
    """DeepSeek's router: sigmoid scores, and a bias that only the choice sees. Otherwise a softmax."""
    normalised: bool
    """A token's chosen weights add up to one, before `scale`."""
    scale: float
    groups: tuple[int, int] | None
    """The number of groups of experts, and from how many of them a token may choose."""
    balancing: float
    """The weight of each layer's Switch loss; 0 if the model's loss has none."""

    @classmethod
    def read(cls, config: Mapping[str, Any], shapes: Mapping[str, Sequence[Any]], layers: int) -> Self:
        family, mlps = config["model_type"], [f"model.layers.{number}.mlp" for number in range(layers)]
        routed = tuple(f"{mlp}.experts.down_proj" in shapes for mlp in mlps)
        first = mlps[routed.index(True)]
        experts, _, width = map(int, shapes[f"{first}.experts.down_proj"])
        chosen, sigmoid = int(config["num_experts_per_tok"]), family == "deepseek_v3"
        groups = (int(config["n_group"]), int(config["topk_group"])) if sigmoid else (1, 1)
        # transformers has one loss for all layers' mean, and counts a token once for each of its experts.
        balancing = float(config.get("router_aux_loss_coef", 0)) * chosen / sum(routed)
        return cls(
            routed,
            experts,
            chosen,
            width,
            int(shapes.get(f"{first}.shared_experts.up_proj.weight", (0,))[0]),
            sigmoid,
            family == "mixtral" or bool(config["norm_topk_prob"]),
            float(config["routed_scaling_factor"]) if sigmoid else 1.0,
            groups if groups[1] < groups[0] else None,
            balancing if config.get("output_router_logits") and not sigmoid else 0.0,
        )

    def notes(self, how: str) -> Iterator[str]:
        """`how` says where a user sets the balancing loss."""
        if self.sigmoid:
            yield "For balance it moves the routers' bias by 0.001 a step, where transformers holds it still."
        elif self.balancing:
            yield "Its balancing loss evens out each layer's experts, where transformers pools all layers' counts."
        else:
            yield f"Like the planned model, it has no loss that balances the experts. For pre-training, set {how}."


@dataclass(frozen=True, slots=True)
class Latent:
    """Multi-head latent attention."""

    query_rank: int
    """0 where the queries are projected directly."""
    kv_rank: int
    plain_dim: int
    rotary_dim: int
    value_dim: int

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        keys = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        return cls(int(config["q_lora_rank"] or 0), *(int(config[key]) for key in keys))


def latent_rope_limits(rope: Mapping[str, Any]) -> Iterator[str]:
    if rope["rope_type"] not in ("default", "yarn"):
        yield f"the export's latent attention has no rotary scaling of type {rope['rope_type']}"
    elif rope["rope_type"] == "yarn" and (
        any(rope.get(key, fixed) != fixed for key, fixed in _YARN_BANDS.items())
        or not rope.get("mscale")
        or rope["mscale"] != rope.get("mscale_all_dim")
        or rope.get("attention_factor")
        or not {"factor", "original_max_position_embeddings"} <= rope.keys()
    ):
        yield "the export's YaRN is DeepSeek-V3's: beta_fast 32, beta_slow 1, and mscale equal to mscale_all_dim"
