"""What an axis of the mesh is for."""

from enum import StrEnum


class AxisRole(StrEnum):
    """The values are the axes' names in a saved plan."""

    PP = "pp"
    """A pipeline's stages."""

    # A recipe's axes. Experts are split over the two EP axes, which otherwise replicate or shard like the plain ones.
    REPLICATE = "replicate"
    REPLICATE_EP = "replicate_ep"
    SHARD = "shard"
    SHARD_EP = "shard_ep"
    CP = "cp"
    ULYSSES = "ulysses"
    TP = "tp"

    # Without a recipe, an axis splits the batch, or the solver picks its use in each operator.
    DATA = "data"
    MODEL = "model"


EXPERT_ROLES = (AxisRole.REPLICATE_EP, AxisRole.SHARD_EP)
SEQUENCE_ROLES = (AxisRole.CP, AxisRole.ULYSSES)
DATA_ROLES = (AxisRole.DATA, AxisRole.REPLICATE, AxisRole.SHARD, *EXPERT_ROLES)
"""Those that split the batch."""
