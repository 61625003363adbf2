"""What Hugging Face's `Trainer` holds in memory where no FSDP wraps the model.

It then runs float32 weights under `torch.autocast`, so only products and attention compute in half precision. With
replicas it may use DistributedDataParallel, whose buckets are a second copy of the gradients.
"""

from shardplan.plans.setting import Setting
from shardplan.plans.workload import Workload
from shardplan.strategies.program import Program

CASTING_KERNELS = ("matmul", "attention")


def has_buckets(setting: Setting) -> bool:
    recipe = setting.recipe or setting.priced_recipe
    return setting.workload.habits.ddp and recipe is not None and 1 < recipe.replicate == recipe.devices


def autocasts(setting: Setting) -> bool:
    recipe, workload = setting.recipe or setting.priced_recipe, setting.workload
    if recipe is None or not workload.habits.autocast or workload.options.precision != "bf16-mixed":
        return False
    return recipe.tp == recipe.devices or has_buckets(setting)


def widened(workload: Workload) -> frozenset[int]:
    """The activations that the graph has in bfloat16, and that autocast leaves in float32."""
    return workload.once("widened by autocast", lambda: _widened(workload.program))


def _widened(program: Program) -> frozenset[int]:
    wide = {index for index in program.parameters if program.facts[index].needs_gradient}
    for index in program.operators:
        if program.rows[index].kernel not in CASTING_KERNELS and wide.intersection(program.operands[index]):
            wide.add(index)
    return frozenset(
        index
        for index in wide.difference(program.parameters)
        if program.nodes[index].dtype == "bfloat16" and not program.facts[index].is_weight
    )
