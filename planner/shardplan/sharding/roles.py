"""What an axis of the mesh is for."""

from enum import StrEnum


class AxisRole(StrEnum):
    """The values are the axes' names in a saved plan."""

    PP = "pp"
    """A pipeline's stages."""

    # A recipe's axes. Experts are split over the EP axes, which otherwise do what the plain ones do.
    REPLICATE = "replicate"
    REPLICATE_EP = "replicate_ep"
    SHARD = "shard"
    SHARD_EP = "shard_ep"
    CP = "cp"
    CP_EP = "cp_ep"
    ULYSSES = "ulysses"
    ULYSSES_EP = "ulysses_ep"
    TP_EP = "tp_ep"
    TP = "tp"

    # Without a recipe, an axis splits the batch, or the solver picks its use in each operator.
    DATA = "data"
    MODEL = "model"

    @property
    def plain(self) -> "AxisRole":
        """What the axis does outside the experts."""
        return _PLAIN.get(self, self)


WITH_EXPERTS = {
    AxisRole.TP: AxisRole.TP_EP,
    AxisRole.ULYSSES: AxisRole.ULYSSES_EP,
    AxisRole.CP: AxisRole.CP_EP,
    AxisRole.SHARD: AxisRole.SHARD_EP,
    AxisRole.REPLICATE: AxisRole.REPLICATE_EP,
}
"""For each plain role, nearest first, the one that splits the experts too."""
_PLAIN = {role: plain for plain, role in WITH_EXPERTS.items()}
EXPERT_ROLES = tuple(WITH_EXPERTS.values())
SEQUENCE_ROLES = (AxisRole.CP, AxisRole.ULYSSES)
DATA_ROLES = (AxisRole.DATA, AxisRole.REPLICATE, AxisRole.SHARD, AxisRole.REPLICATE_EP, AxisRole.SHARD_EP)
"""Those that split the batch."""
