"""The kernels of an experts operator: sorting and moving rows, grouped products, and the activation between."""

from collections.abc import Sequence

from shardplan.graph.ops import work
from shardplan.graph.ops.expert_loads import Load
from shardplan.graph.ops.experts_op import DOWN, TOKENS, UP, WEIGHTS, backward_products
from shardplan.pricing.operator_kernels import NOTHING, Kernels, Run, float8_cast_bytes, total

SORTING_CALLS = 10
"""Small kernels that order and count the rows."""
COMBINING_CALLS = 5
"""Those that find each token's rows again."""


def expert_kernels(kernels: Kernels, load: Load, needs: Sequence[bool], *, fused: bool) -> tuple[Run, Run]:
    """Every expert's matrix is read however few its rows are, so small groups run at the memory's speed."""
    call, entering = load.call, load.entering
    matrix, float8 = work.operand_bytes(call, UP), bool(call.attrs.get("float8"))
    moved = (matrix + load.rows_bytes + load.inner_bytes) * (0.75 if float8 else 1)
    product = kernels.product(load.product_flops, moved, call.dtype, float8=float8)
    regrouping = [kernels.moving(2 * load.rows_bytes)] * load.regroups
    spreading = [kernels.moving(2 * load.sent_bytes, 2), *regrouping]
    combining = [*regrouping, kernels.moving(load.sent_bytes + work.result_bytes(call), COMBINING_CALLS)]

    def casts(*sizes: int) -> list[Run]:
        return [kernels.moving(float8_cast_bytes(nbytes)) for nbytes in sizes if float8]

    def pointwise(*tensors: int) -> list[Run]:
        """For each kernel, how many tensors of the inner width it reads and writes."""
        return [kernels.moving(count * load.inner_bytes) for count in tensors]

    gating = [3] * (entering - 1)
    hidden = pointwise(entering + 1) if fused else pointwise(2, *gating, 2)
    forward = [
        kernels.moving(0, SORTING_CALLS),
        *spreading,
        *[product] * (entering + 1),
        *hidden,
        *casts(*[matrix] * (entering + 1), load.rows_bytes, load.inner_bytes),
        *combining,
    ]
    if not any(needs):
        return total(forward), NOTHING
    backward = [
        *spreading,
        *[product] * backward_products(needs, gated=entering > 1),
        *casts(load.rows_bytes, *[load.inner_bytes] * entering),
    ]
    if fused:
        backward += pointwise(2 * entering + 1)
    else:  # the hidden rows are made again, not kept
        backward += hidden * needs[DOWN] + pointwise(2, 3, 2, 3, *gating, *[2] * (entering - 1))
        backward += pointwise(*gating, 1) * needs[WEIGHTS]
    if needs[TOKENS]:
        backward += [kernels.moving(3 * load.rows_bytes)] * (entering > 1 and not fused) + combining
    return total(forward), total(backward)
