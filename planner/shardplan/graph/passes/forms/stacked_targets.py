"""The weights of a Hugging Face mixture that peft adapts although they are no linear layers.

Older versions of transformers had a linear layer for each expert's matrices and for the router. For the families
listed here, peft takes those layers' names to mean the parameters that replaced them. The facts are peft 0.22's.
"""

from collections.abc import Collection, Mapping

from shardplan.errors import InputError
from shardplan.graph.lora_settings import ALL_LINEAR

FUSED = "gate_up_proj"
_AS_MIXTRAL = "mixtral minimax minimax_m2"
_AS_QWEN = """
afmoe beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe flex_olmo glm4_moe
glm4_moe_lite glm4v_moe glm_moe_dsa hunyuan_v1_moe longcat_flash mellum olmoe qwen2_moe qwen3_moe qwen3_next
qwen3_omni_moe qwen3_omni_moe_text qwen3_omni_moe_thinker sarvam_mla solar_open
"""
RENAMED: dict[str, Mapping[str, str]] = {
    family: {"gate": "gate.weight", gate: FUSED, up: FUSED, down: "down_proj"}
    for families, gate, up, down in (
        (_AS_MIXTRAL, "w1", "w3", "w2"),
        (_AS_QWEN, "gate_proj", "up_proj", "down_proj"),
    )
    for family in families.split()
}
"""By `model_type`: for each old layer's name, how the name of its parameter ends now."""


def stacked_targets(
    family: str, parameters: Collection[str], wanted: Collection[str]
) -> dict[str, list[str]]:
    """For each wanted target that reaches any of these parameters, those that it does."""
    renamed, found = RENAMED.get(family, {}), {}
    for target in renamed if ALL_LINEAR in wanted else wanted:
        path, dot, leaf = target.rpartition(".")
        ending = f".{path}{dot}{renamed[leaf]}" if leaf in renamed else None
        if reached := [name for name in parameters if ending and f".{name}".endswith(ending)]:
            found[target] = reached
    halves = [old for old, new in renamed.items() if new == FUSED]
    given = {target.rpartition(".")[2] for target in found}.intersection(halves)
    if len(given) == 1:
        raise InputError(
            f"The experts' {' and '.join(halves)} are one parameter, so LoRA must have both as targets or neither."
        )
    return found


def rank_of(parameter: str, r: int) -> int:
    """A parameter that holds two layers gets the rank of both."""
    return 2 * r if parameter.endswith(FUSED) else r
