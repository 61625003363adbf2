"""What an experts operator costs: sorting and moving rows, grouped products, and the activation between.

Its tokens run all together, or as two halves that take turns, so that one's rows travel while the other's compute.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shardplan.cluster import Mesh
from shardplan.graph.ops import work
from shardplan.graph.ops.expert_loads import Load
from shardplan.graph.ops.experts_op import DOWN, GATE, TOKENS, UP, WEIGHTS, backward_products
from shardplan.pricing.operator_cost import OperatorCost, PricedCollective, beside
from shardplan.pricing.operator_kernels import NOTHING, Kernels, Run, float8_cast_bytes, total

SORTING_CALLS = 10
"""Small kernels that order and count the rows."""
COMBINING_CALLS = 5
"""Those that find each token's rows again."""


class _PieceKernels(NamedTuple):
    forward: Run
    backward: Run
    product_seconds: float


def experts_cost(
    kernels: Kernels,
    mesh: Mesh,
    axes: tuple[int, ...],
    load: Load,
    needs: Sequence[bool],
    *,
    fused: bool,
    is_own: bool,
) -> OperatorCost:
    """Rows travel over `axes`. Unless it `is_own`, the operator is a launcher's, whose backward is autograd's."""
    call, piece = load.call, _piece_kernels(kernels, load, needs, fused=fused)
    forward, backward = total([piece.forward] * load.pieces), total([piece.backward] * load.pieces)
    gradients = tuple(work.operand_bytes(call, slot) if need else None for slot, need in enumerate(needs))
    if load.pieces > 1:  # the halves' results are joined, and their gradients of the matrices added
        joining = kernels.moving(2 * work.result_bytes(call))
        adding = [kernels.moving(3 * nbytes) for nbytes in gradients[UP:] if nbytes]
        forward, backward = total([forward, joining]), total([backward, *[joining] * needs[TOKENS], *adding])
    there, back = _all_to_alls(mesh, axes, load, needs, piece.product_seconds) if axes else ([], [])
    stash = load.stash_bytes(needs)
    if any(needs) and (fused or not is_own):
        # Autograd keeps the hidden rows, and between separate kernels also the activation's and the results.
        stash += load.pieces * (
            load.inner_bytes if fused else load.entering * load.inner_bytes + load.sent_bytes
        )
    return OperatorCost(
        forward.seconds,
        backward.seconds,
        tuple(there),
        tuple(back),
        work.result_bytes(call),
        stash,
        load.backward_workspace_bytes(needs) if any(needs) else 0,
        gradients,
        forward.calls * kernels.host_seconds,
        backward.calls * kernels.host_seconds,
        load.forward_workspace_bytes(),
        load.pieces,
    )


def busy_seconds(cost: OperatorCost) -> float:
    """Forward and backward, each on the device or on the host, whichever takes longer."""
    there, back = cost.comm_seconds
    forward = max(cost.forward_seconds + there, cost.forward_host_seconds)
    return forward + max(cost.backward_seconds + back, cost.backward_host_seconds)


def _all_to_alls(
    mesh: Mesh, axes: tuple[int, ...], load: Load, needs: Sequence[bool], product_seconds: float
) -> tuple[list[PricedCollective], list[PricedCollective]]:
    """Forward and backward, in order. Of two halves, the first's way out is exposed, and forward the second's back."""
    sizes = load.count_bytes, load.exchanged_weight_bytes, load.exchanged_row_bytes
    counts, weights, rows = (PricedCollective.on(mesh, "all_to_all", axes, nbytes) for nbytes in sizes)
    if load.pieces == 1:
        return [counts, weights, rows, rows], [rows] * (any(needs) + needs[TOKENS]) + [weights] * needs[
            WEIGHTS
        ]

    def behind(products: int) -> list[PricedCollective]:
        return beside([rows], products * product_seconds, mesh)

    there = [counts, weights, weights, rows, *behind(load.entering + 1) * 2, rows]
    late = needs[UP] + sum(needs[GATE:])  # the products that wait until the rows' gradients have gone back
    early = backward_products(needs, gated=load.entering > 1) - late
    back = [rows, *behind(early)] * any(needs) + [*behind(early), *behind(late)] * needs[TOKENS]
    return there, back + [weights, weights] * needs[WEIGHTS]


def _piece_kernels(kernels: Kernels, load: Load, needs: Sequence[bool], *, fused: bool) -> _PieceKernels:
    """Every expert's matrix is read however few its rows are, so small groups run at the memory's speed."""
    call, entering = load.call, load.entering
    matrix, float8 = work.operand_bytes(call, UP), bool(call.attrs.get("float8"))
    moved = (matrix + load.rows_bytes + load.inner_bytes) * (0.75 if float8 else 1)
    product = kernels.product(load.product_flops, moved, call.dtype, float8=float8)
    regrouping = [kernels.moving(2 * load.rows_bytes)] * load.regroups
    spreading = [kernels.moving(2 * load.sent_bytes, 2), *regrouping]
    summed = load.sent_bytes + work.result_bytes(call) / load.pieces
    combining = [*regrouping, kernels.moving(summed, COMBINING_CALLS)]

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
        return _PieceKernels(total(forward), NOTHING, product.seconds)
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
    return _PieceKernels(total(forward), total(backward), product.seconds)
