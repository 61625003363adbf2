"""What an experts operator costs: sorting and moving rows, and the kernels of its body.

Its tokens run all together, or as two halves that take turns, so that one's rows travel while the other's compute.
"""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from shardplan.costs.dispatch_time import Dispatcher
from shardplan.costs.kernel_time import Product
from shardplan.costs.launcher_profiles import LauncherProfile
from shardplan.costs.number_formats import NumberFormat
from shardplan.graph.nodes import Call
from shardplan.graph.ops import work
from shardplan.graph.ops.expert_body import EXPERT, FEATURES, INTERLEAVED, SCORE, WIDTH, BodyOp, Step
from shardplan.graph.ops.expert_loads import RowTensors
from shardplan.graph.ops.expert_program import PRODUCTS, VIEWS, BackwardOp, RowKernel, program_of
from shardplan.graph.ops.experts_op import TOKENS, UP, WEIGHTS
from shardplan.graph.ops.operators import OPERATORS
from shardplan.graph.passes.fusion import QUANTIZED
from shardplan.pricing.expert_moves import RowMoves
from shardplan.pricing.operator_cost import COLLECTIVE_CALLS, HostSync, OperatorCost, PricedCollective, beside
from shardplan.pricing.operator_kernels import NOTHING, VIEW_CALLS, Kernels, Run, total

GROUPED_LINEARS = 2
"""Megatron's for an expert: one for gate and up together, and one for down."""
_FULL_RANK = {EXPERT, WIDTH, FEATURES, INTERLEAVED}


class _PieceKernels(NamedTuple):
    forward: Run
    backward: Run
    leading: Run
    """What forward runs between reading the counts of rows and its first product."""
    product_seconds: tuple[float, float, float]
    """Forward, backward until the rows' gradient leaves, and after that."""


def experts_cost(
    kernels: Kernels, profile: LauncherProfile, moves: RowMoves, needs: Sequence[bool], *, fused: bool
) -> OperatorCost:
    """Under a launcher, backward is autograd's. No CUDA graph holds any of this, since its sizes follow the routing."""
    load, is_own = moves.load, profile.is_own
    call, tensors = load.call, RowTensors(load, program_of(load.call, needs))
    piece = _piece_kernels(kernels, moves, tensors, needs, fused=fused)
    forward, backward = total([piece.forward] * load.pieces), total([piece.backward] * load.pieces)
    gradients = tuple(work.operand_bytes(call, slot) if need else None for slot, need in enumerate(needs))
    if load.pieces > 1:  # the halves' results are joined, and their gradients of the matrices added
        joining = kernels.moving(2 * work.result_bytes(call))
        adding = [kernels.moving(3 * nbytes) for nbytes in gradients[UP:] if nbytes]
        forward, backward = total([forward, joining]), total([backward, *[joining] * needs[TOKENS], *adding])
    if profile.flat_buffers:  # the products add the matrices' gradients to those
        gradients = (*gradients[:UP], *(nbytes and 0 for nbytes in gradients[UP:]))
    there, back = _transfers(moves, needs, piece.product_seconds) if moves.axes else ([], [])
    stash = tensors.stash_bytes()
    if any(needs) and (fused or not is_own):
        stash += load.pieces * _kept_by_autograd(tensors, fused=fused)
        for name, found in _quantized_inputs(tensors).items():  # saved in the products' format
            stash -= load.pieces * int(tensors.nbytes[name] * (1 - found.itemsize / 2))
    workspaces = tensors.forward_workspace_bytes(), tensors.backward_workspace_bytes()
    if moves.launcher == "megatron":
        workspaces = _megatron_workspaces(moves, tensors)
        stash += any(needs) * _clamped_bytes(tensors)
    launches = [each * profile.expert_launch for each in _expert_launches(tensors, needs)]
    return OperatorCost(
        forward.seconds,
        backward.seconds,
        tuple(there),
        tuple(back),
        work.result_bytes(call),
        stash,
        workspaces[1] if any(needs) else 0,
        gradients,
        (forward.calls + launches[0]) * kernels.host_seconds,
        (backward.calls + launches[1]) * kernels.host_seconds,
        workspaces[0],
        load.pieces,
        _sync(kernels, moves, piece.leading, there),
        moves.dispatcher if moves.axes else None,
    )


def _expert_launches(tensors: RowTensors, needs: Sequence[bool]) -> tuple[int, int]:
    """Forward and backward, in a launcher that multiplies and converts each expert's rows apart."""
    linears = tensors.load.experts * GROUPED_LINEARS
    converts = bool(_quantized_inputs(tensors))
    return linears * (1 + converts), linears * (any(needs) * (1 + converts) + any(needs[UP:]))


def _pads_rows(moves: RowMoves, tensors: RowTensors) -> bool:
    """Megatron copies rows to give each expert a multiple that quantized products take. HybridEP pads as it goes."""
    is_padded = moves.launcher == "megatron" and moves.dispatcher is not Dispatcher.HYBRIDEP
    return is_padded and bool(_quantized_inputs(tensors))


def _megatron_workspaces(moves: RowMoves, tensors: RowTensors) -> tuple[int, int]:
    """Quantized products save copies, so their inputs in half precision are workspace. So is a gradient's copy."""
    rows, hidden = moves.load.rows_bytes, tensors.nbytes[tensors.program.body.products[-1].args[0]]
    quantized = _quantized_inputs(tensors)
    forward, backward = moves.megatron_workspaces(
        rows * (1 + 2 * _pads_rows(moves, tensors)) + sum(tensors.nbytes[name] for name in quantized),
        hidden + max(rows * (1 + bool(quantized)), hidden),
    )
    return moves.load.pieces * forward, moves.load.pieces * backward


def _sync(
    kernels: Kernels, moves: RowMoves, leading: Run, there: Sequence[PricedCollective]
) -> HostSync | None:
    """The host reads the counts of rows: after their exchange, inside DeepEP's dispatch, or after HybridEP's."""
    if not (kernels.host_seconds and moves.waits_for_counts):
        return None
    later = there[moves.dispatcher is not Dispatcher.DEEPEP :]
    # With two halves, the second's way out runs beside the first's products.
    outward = later[: -2 * moves.load.pieces + 1]
    busy = leading.seconds + sum(each.seconds for each in outward)
    issuing = (leading.calls + 1 + COLLECTIVE_CALLS * len(outward)) * kernels.host_seconds
    return HostSync(moves.permutation.counting * kernels.host_seconds, len(later), max(issuing - busy, 0))


def fastest_way(ways: Sequence[OperatorCost]) -> OperatorCost:
    """The device's time picks the dispatcher, since their hosts' times differ by less than is known of them."""
    best = min(ways, key=lambda way: way.forward_seconds + way.backward_seconds + sum(way.comm_seconds))
    return min((way for way in ways if way.dispatcher is best.dispatcher), key=_busy_seconds)


def _busy_seconds(cost: OperatorCost) -> float:
    """Forward and backward, each on the device or on the host, whichever takes longer."""
    there, back = cost.comm_seconds
    idle = cost.sync.idle_seconds if cost.sync else 0
    forward = max(cost.forward_seconds + there + idle, cost.forward_host_seconds)
    return forward + max(cost.backward_seconds + back, cost.backward_host_seconds)


def _transfers(
    moves: RowMoves, needs: Sequence[bool], product_seconds: tuple[float, ...]
) -> tuple[list[PricedCollective], list[PricedCollective]]:
    """Forward and backward, in order. Of two halves, the first's way out is exposed, and forward the second's back."""
    small, out, home = moves.transfers()
    counts, weights = small[:1], small[1:] * moves.load.pieces
    there, back = [out, home], [out] * any(needs) + [home] * needs[TOKENS]
    if moves.load.pieces > 1:
        forward, early, late = (
            partial(beside, compute_seconds=each, mesh=moves.mesh) for each in product_seconds
        )
        there = [out, *forward([out]), *forward([home]), home]
        back = [out, *early([out])] * any(needs) + [*early([home]), *late([home])] * needs[TOKENS]
    return [*counts, *weights, *there], back + weights * needs[WEIGHTS]


def _kept_by_autograd(tensors: RowTensors, *, fused: bool) -> int:
    """Beyond the program's own: what products read and, between separate kernels, all that the operator table saves.

    Those kernels apply the score to the results, so they keep these, and no scaled copy of the hidden rows.
    """
    program = tensors.program
    steps = [kernel.step for kernel in program.forward]
    saved = {step.args[0] for step in steps if step.op == BodyOp.LINEAR}
    if not fused:
        for step in steps:
            slots = OPERATORS[step.op].saves([True] * len(step.operands)) if step.op in OPERATORS else ()
            saved.update((*step.operands, step.name)[slot] for slot in slots)
        saved -= {step.name for step in steps if SCORE in step.args or step.op in VIEWS}
    made = {step.name for step in steps}.difference(program.kept)
    return sum(tensors.nbytes[name] for name in saved & made) + tensors.load.sent_bytes * (not fused)


def _piece_kernels(
    kernels: Kernels, moves: RowMoves, tensors: RowTensors, needs: Sequence[bool], *, fused: bool
) -> _PieceKernels:
    load, program = tensors.load, tensors.program
    spreading, combining = moves.kernels(kernels)
    if _pads_rows(moves, tensors):
        padding = kernels.moving(2 * load.rows_bytes)
        spreading, combining = [*spreading, padding], [padding, *combining]
    first = [_product(kernels, tensors, step) for step in program.body.products]
    makers = {step.args[1]: step for step in program.body.products}
    early, late = list[Run](), list[Run]()
    later = early
    for step, _, _ in program.backward:
        if step.op in PRODUCTS:
            weight = program.tensors[step.name].weight
            later.append(
                _product(kernels, tensors, makers[weight or step.args[1]], gradient=int(bool(weight)))
            )
        later = late if step.op == BackwardOp.RETURN else later
    if fused:
        between = _fused_kernels(kernels, tensors)
    else:
        separate = partial(_separate_kernels, kernels, tensors)
        between = separate(program.forward), separate(program.backward)
    casts = _conversions(kernels, tensors)
    if moves.launcher == "megatron":
        unfused = _megatron_unfused(kernels, tensors)
        between = [*between[0], *unfused[0]], [*between[1], *unfused[1]]
    counting, indexing = moves.permutation[:2]
    leading = total([kernels.moving(0, indexing) if indexing else NOTHING, *spreading])
    forward = total([kernels.moving(0, counting), leading, *first, *between[0], *casts[0], *combining])
    backward = total([*spreading, *early, *late, *between[1], *casts[1], *combining * needs[TOKENS]])
    seconds = total(first).seconds, total(early).seconds, total(late).seconds
    return _PieceKernels(forward, backward if any(needs) else NOTHING, leading, seconds)


def _clamped_bytes(tensors: RowTensors) -> int:
    """Megatron clamps gate and up before its fused quick GELU, so both they and their clamped copies are saved."""
    steps = [kernel.step for kernel in tensors.program.forward]
    is_quick_gelu = any(step.op == "sigmoid" for step in steps)
    return is_quick_gelu * sum(tensors.nbytes[step.name] for step in steps if step.op == "clamp")


def _megatron_unfused(kernels: Kernels, tensors: RowTensors) -> tuple[list[Run], list[Run]]:
    """Forward and backward, what its `TEGroupedMLP` leaves to eager PyTorch, counted in passes over each tensor."""
    forward, backward, load = [], [], tensors.load

    def eager(nbytes: float, calls: float) -> Run:
        return kernels.eager(nbytes / kernels.profile.unfused_speed, calls)

    if clamped := _clamped_bytes(tensors):
        # Two clamps and a join; then their masks, their choices and a join.
        forward.append(eager(4 * clamped, 3))
        backward.append(eager(8 * clamped, 7))
    if (EXPERT, FEATURES) in tensors.program.body.weights.values():
        # Each expert's bias, times each row's score.
        forward.append(eager(6 * load.rows_bytes, 2 * load.experts + 1))
        backward.append(eager(8 * load.rows_bytes, 4 * load.experts + 2))
    return forward, backward


def _format_of(tensors: RowTensors, product: Step) -> NumberFormat | None:
    """An adapter's low-rank products stay in half precision."""
    terms = tensors.program.body.weights[product.args[1]]
    mark = tensors.load.call.attrs.get(QUANTIZED)
    return mark.format if mark and _FULL_RANK.issuperset(terms) else None


def _product(kernels: Kernels, tensors: RowTensors, step: Step, gradient: int | None = None) -> Run:
    """Forward, or for a factor's `gradient`. Every expert's matrix is read however few its rows are."""
    load, quantized = tensors.load, _format_of(tensors, step)
    experts, outputs, inputs = (tensors.widths[term] for term in tensors.program.body.weights[step.args[1]])
    call = Call(((load.received, inputs),), (load.call.dtype,), (load.received, outputs), load.call.dtype, {})
    factors = work.operand_bytes(call, 0) + tensors.nbytes[step.args[1]]
    moved = work.result_bytes(call) + factors * (quantized.itemsize / 2 if quantized else 1)
    shape = Product(load.received / max(experts, 1), outputs, inputs, groups=experts)
    shape = shape if gradient is None else shape.gradient(gradient)
    return kernels.product(shape, moved, call.dtype, narrow=quantized.dtype if quantized else "")


def _quantized_inputs(tensors: RowTensors) -> dict[str, NumberFormat]:
    products = tensors.program.body.products
    return {step.args[0]: found for step in products if (found := _format_of(tensors, step))}


def _conversions(kernels: Kernels, tensors: RowTensors) -> tuple[list[Run], list[Run]]:
    """Forward of the products' inputs, and backward of their results' gradients. Weights are quantized once a step."""
    products = tensors.program.body.products
    results = {step.name: found for step in products if (found := _format_of(tensors, step))}
    forward, backward = (
        [kernels.quantizing(found, tensors.nbytes[name]) for name, found in each.items()]
        for each in (_quantized_inputs(tensors), results)
    )
    return forward, backward


def _separate_kernels(kernels: Kernels, tensors: RowTensors, listed: Sequence[RowKernel]) -> list[Run]:
    runs = []
    for kernel in listed:
        step = kernel.step
        if step.op in VIEWS:
            runs.append(Run(0, VIEW_CALLS))
        elif step.name and step.op not in PRODUCTS:
            moved = sum(tensors.nbytes[name] for name in (step.name, *step.operands))
            scratch = tensors.scratch_bytes(kernel)
            runs.append(kernels.moving(moved + 2 * scratch, 3 if scratch else 1))
    return runs


def _fused_kernels(kernels: Kernels, tensors: RowTensors) -> tuple[list[Run], list[Run]]:
    """The steps between two products are one kernel, whose backward reads its operands again."""
    steps = [kernel.step for kernel in tensors.program.forward]
    depth: dict[str, int] = {}
    for step in steps:
        before = max((depth.get(name, 0) for name in step.operands), default=0)
        depth[step.name] = before + (step.op == BodyOp.LINEAR)
    between = sorted((step for step in steps if step.op != BodyOp.LINEAR), key=lambda step: depth[step.name])
    written = {tensors.program.result, *(step.args[0] for step in steps if step.op == BodyOp.LINEAR)}
    forward, backward = [], []
    for _, group in groupby(between, lambda step: depth[step.name]):
        members = list(group)
        made = {step.name for step in members}
        if out := sum(tensors.nbytes[name] for name in made & written):
            read = {name for step in members for name in step.operands} - {step.name for step in between}
            into = sum(tensors.nbytes[name] for name in read)
            forward.append(kernels.moving(into + out))
            backward.append(kernels.moving(2 * into + out))
    return forward, backward
