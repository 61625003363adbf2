"""The kernels that one operator runs on one device, forward and backward, and how long they take."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from shardplan.cluster import Device
from shardplan.cluster.hardware import AttentionKernel
from shardplan.costs.kernel_time import (
    KernelKind,
    KernelRates,
    Product,
    Scores,
    kernel_rates,
    misalignment_slowdown,
)
from shardplan.costs.launcher_profiles import LauncherProfile
from shardplan.costs.number_formats import NVFP4, NumberFormat
from shardplan.graph.analysis.analyzed_graph import Facts
from shardplan.graph.dtypes import ITEMSIZE
from shardplan.graph.nodes import Call
from shardplan.graph.ops import work
from shardplan.graph.ops.operators import Fusion, Operator
from shardplan.graph.ops.scan_ops import Scan
from shardplan.graph.ops.visibility import BLOCK, Reach
from shardplan.graph.passes.fusion import KEPT_AS, QUANTIZED
from shardplan.graph.passes.loss_heads import FusedLossPart
from shardplan.graph.quantization import Quantized, suits
from shardplan.pricing.attention_calls import (
    block_workspace,
    dense_mask_bytes,
    in_ring,
    is_masked_densely,
    kernel_for,
    lacks_tiled_kernel,
    runs_groups_in_blocks,
    splits_queries,
)
from shardplan.pricing.operator_cost import ExtraBytes

ATTENTION_BACKWARD = 2.5
"""A fused backward makes five products to forward's two, since it computes the scores again."""
SCALAR_SCAN_SLOWDOWN = 4
"""A parallel scan does twice a recurrence's arithmetic, and little of it as fused multiply-adds. Not measured."""
BEST_STREAMING = 0.93
"""About the share of the memory bandwidth that a plain copy reaches."""
VIEW_CALLS = 0.25
"""A view starts no kernel, but the host still dispatches it and tells autograd."""
LOSS_KERNELS = 16
"""For each chunk of the fused loss, beside its products. Most are on one number a token."""
LOSS_PASSES = 3
"""On a GPU, a cross-entropy's forward reads the logits for their maximum and sum, reads them again, and writes."""
CPU_REWRITING = 0.7
"""On a CPU, the time of a pass in place as a share of one into another buffer: fitted to whole steps."""
_CONVOLUTIONS = work.convolution_flops, work.transposed_convolution_flops


class Run(NamedTuple):
    """The device's time, and how many kernels the host issues."""

    seconds: float
    calls: float


NOTHING = Run(0.0, 0.0)
Runs = tuple[Run, Run]
"""Forward and backward."""


def total(runs: Sequence[Run]) -> Run:
    return Run(sum(run.seconds for run in runs), sum(run.calls for run in runs))


def product_of(row: Operator, call: Call, chunks: int = 1) -> Product:
    """The matrices of an operator's forward, or of one of its `chunks` of rows."""
    flops, elements = row.flops(call), math.prod(call.shape)
    if not flops or not elements:
        return Product(0, 0, 0)
    n, batch = call.shape[-1] if call.shape else 1, 1
    if row.flops in _CONVOLUTIONS:
        n = call.shape[1]  # an implicit product, of positions by channels
    elif row.flops is work.matmul_flops and len(call.operand(1)) > 2:
        batch = math.prod(call.shape[:-2])
    return Product(elements / (n * batch * chunks), n, flops / (2 * elements), batch=batch)


class Kernels:
    def __init__(self, device: Device, profile: LauncherProfile) -> None:
        usual = device.efficiency.memory
        share = min(usual * profile.streaming, max(usual, BEST_STREAMING))
        grouped = device.efficiency.grouped * profile.grouped
        device = replace(device, efficiency=device.efficiency._replace(memory=share, grouped=grouped))
        self.profile, self._device = profile, device
        self._rates = cache(partial(kernel_rates, device))
        self.streaming = self._rates("float32", "memory")
        self.host_seconds = device.host_seconds * device.correction * profile.host
        self._is_gpu = device.name != "cpu"
        self._eager = device.efficiency.eager * usual / share  # these are torch's kernels under any launcher
        self._has_multiprocessors = device.multiprocessors > 0

    def moving(self, nbytes: float, calls: float = 1) -> Run:
        return Run(self.streaming.seconds(0, nbytes, max(calls, 1)), calls)

    def eager(self, nbytes: float, calls: float = 1) -> Run:
        """As `moving`, for operators that are each a kernel of their own."""
        return self.moving(nbytes / self._eager, calls)

    def product(
        self,
        shape: Product,
        moved: float,
        dtype: str,
        *,
        narrow: str = "",
        calls: int = 1,
        slowdown: float = 1,
    ) -> Run:
        """`calls` kernels of this shape, which move `moved` bytes in all.

        The factors are in the type `narrow`, float8 or float4, if the device multiplies that faster than bfloat16.
        """
        is_narrow = narrow and self._device.peak_flops(narrow) > self._device.peak_flops("bfloat16")
        dtype, moved, groups = narrow if is_narrow else dtype, moved / calls, max(shape.groups, 1)
        rates = self._rates(dtype, "matmul").slowed(slowdown)
        if groups == 1:
            return Run(calls * rates.product_seconds(shape, moved), calls)
        # Large groups gain more from a plain product each than from sharing one kernel.
        apart = groups * rates.product_seconds(shape._replace(groups=1), moved / groups)
        together = self._rates(dtype, "grouped_matmul").product_seconds(shape, moved)
        return Run(calls * min(apart, together), calls)

    def quantizing(
        self, number_format: NumberFormat, half_bytes: float, copies: int | None = None, *, scans: bool = True
    ) -> Run:
        """By default into the copies that training needs. Without `scans`, its largest entry is known already."""
        copies = copies or (number_format.copies_on(self._device) if self.profile.keeps_quantized else 2)
        scan = [self.moving(half_bytes)] * (scans and number_format.has_tensor_scale)
        return total([*scan, self.moving(number_format.cast_bytes(half_bytes, copies))])

    def arithmetic_seconds(self, flops: float, dtype: str) -> float:
        """The least that products of so many FLOPs take, whatever their shapes."""
        return flops * self._rates(dtype, "matmul").seconds_per_flop

    def ring_startup_seconds(self, call: Call, *, backward: bool) -> float:
        """What these queries' tiles take to start and store, which they do again for each further block of keys."""
        rates = self._attention_rates("attention_backward" if backward else "attention", in_ring(call))
        scores = Scores(math.prod(call.shape[:-1]), 0, 0, call.shape[-1])
        seconds = rates.attention_seconds(scores, 0, ATTENTION_BACKWARD if backward else 1)
        return seconds - rates.launch_seconds

    def _attention_rates(self, kind: KernelKind, call: Call) -> KernelRates:
        rates = self._rates(call.dtype, kind, kernel_for(call, self.profile, self._device))
        return rates.slowed(1 / self.profile.split_speed) if splits_queries(call) else rates

    def misalignment(self, row: Operator, call: Call, whole: Call) -> float:
        """The widths of a layer are the rows of the matrices in all three of its products.

        A `call` has the fullest rank's widths. If only the `whole`'s are misaligned, another rank sets the pace.
        """
        is_padded = self.profile.pads_vocabulary and row.fusion  # of products, only a head shares a kernel
        uses_tensor_cores = self._device.has_tensor_cores and ITEMSIZE[call.dtype] == 2
        if is_padded or not uses_tensor_cores or row.flops in _CONVOLUTIONS:
            return 1.0
        return misalignment_slowdown(*product_of(row, call)[1:3], *product_of(row, whole)[1:3])

    def of(
        self, row: Operator, call: Call, facts: Facts, gradients: Sequence[int | None], whole: Call
    ) -> Runs:
        """`gradients` is the bytes that backward makes for each operand. `whole` is the call before it was split."""
        if row.scan:
            both = self._scan(row.scan, call)
        elif row.kernel == "attention":
            both = self._unfused_attention(call) if call.attrs.get("unfused") else self._attention(row, call)
        elif row.kernel == "matmul":
            slowdown = self.misalignment(row, call, whole)
            if isinstance(row.fusion, FusedLossPart):
                both = self._fused_head(row, row.fusion, call, facts, slowdown)
            else:
                both = self._product(row, call, gradients, slowdown)
        elif row.is_counted and row.flops(call):
            both = self._counted(row, call, facts)
        elif row.fusion is None:
            both = self._alone(row, call, facts, gradients)
        else:
            both = self._fused(row, row.fusion, call, facts)
        if kept_as := call.attrs.get(KEPT_AS):
            # Transformer Engine's norms also find their result's largest entry, unless it is rotated first.
            scans = kept_as is NVFP4 or not any(facts.weight_operands)
            if row.kernel != "view":
                both = (
                    total([both[0], self.quantizing(kept_as, work.result_bytes(call), scans=scans)]),
                    both[1],
                )
        return both[0], both[1] if facts.needs_gradient else NOTHING

    def extra_bytes(self, row: Operator, call: Call, facts: Facts) -> ExtraBytes:
        needs = facts.operand_gradients
        if row.scan:
            return ExtraBytes(forward_workspace=row.scan.work(call).forward_workspace)
        if row.kernel == "attention" and is_masked_densely(call, self.profile):
            return ExtraBytes(stash=dense_mask_bytes(call))
        if row.kernel == "attention" and self.profile.is_own:
            return block_workspace(call)
        if row.kernel == "matmul" and isinstance(mark := row.fusion, FusedLossPart):
            made = sum(work.operand_bytes(call, slot) for slot, need in enumerate(needs) if need)
            itemsize, rows = ITEMSIZE[call.dtype], mark.chunk_rows(math.prod(call.shape[:-1]))[0]
            wide = max(itemsize, 4) * ((itemsize < 4) + mark.is_capped)
            # The gradients that backward is taken to allocate are the stash itself.
            return ExtraBytes(made, rows * call.shape[-1] * (itemsize + wide), -made)
        if self.profile.is_own and self._quantized(call):  # each product has its own copies of its factors
            given, weight = (work.operand_bytes(call, slot) // 2 for slot in (0, 1))
            gradient = work.result_bytes(call) // 2
            return ExtraBytes(
                0, given + weight, needs[0] * (gradient + weight) + needs[1] * (gradient + given)
            )
        if KEPT_AS in call.attrs and row.kernel != "view":  # the result before it is quantized
            return ExtraBytes(forward_workspace=work.result_bytes(call))
        return ExtraBytes()

    def _quantized(self, call: Call) -> Quantized | None:
        """The runtime multiplies a shard whose sizes the format's kernel does not take in half precision."""
        mark: Quantized | None = call.attrs.get(QUANTIZED)
        return mark if mark and (not self.profile.is_own or suits(mark.format, call.operand(1))) else None

    def _conversions(self, mark: Quantized, call: Call, gradients: Sequence[int | None]) -> Runs:
        """Of a linear layer's factors forward, and of its result's gradient backward."""
        convert, result = partial(self.quantizing, mark.format), work.result_bytes(call)
        given, weight = (work.operand_bytes(call, slot) for slot in (0, 1))
        if not self.profile.keeps_quantized:
            # torchao saves factors in float8 unconverted, and converts them again.
            factors = total([*[convert(given)] * mark.converts_input, convert(weight)])
            return factors, total([convert(result), *[factors] * (mark.format is not NVFP4)])
        # A layer that is split by inputs quantizes its own tokens' gradient, before that is gathered.
        gradient = convert(result * call.operand(1)[-1] / mark.features, None if gradients[1] else 1)
        if not mark.converts_input:
            return NOTHING, gradient
        # Another operator saves the input in half precision, so backward quantizes that again.
        return convert(given, 1), total([gradient, *[convert(given, 1)] * bool(gradients[1])])

    def _fused_head(
        self, row: Operator, mark: FusedLossPart, call: Call, facts: Facts, slowdown: float
    ) -> Runs:
        """The head bears the whole kernel, whose forward also makes the gradients. Backward only scales them."""
        needs, chunks = facts.operand_gradients, len(mark.chunk_rows(math.prod(call.shape[:-1])))
        weight, logits = work.operand_bytes(call, 1), work.result_bytes(call)
        moved = row.moved_bytes(call) + (chunks - 1) * weight
        shape = product_of(row, call, chunks)
        shapes = [shape, *(shape.gradient(slot) for slot, need in enumerate(needs[:2]) if need)]
        products = [self.product(each, moved, call.dtype, calls=chunks, slowdown=slowdown) for each in shapes]
        wide = math.prod(call.shape) * max(ITEMSIZE[call.dtype], 4)
        # The maximum, its subtraction, the exponential and the sum; then the gradient; then any scaling and cap.
        softmax = 2 * logits + 4 * wide + any(needs) * (wide + logits)
        softmax += wide * (4 * mark.is_scaled + 9 * mark.is_capped) + 3 * logits * (len(call.shapes) > 2)
        made = sum(work.operand_bytes(call, slot) for slot, need in enumerate(needs) if need)
        share = 1 if self._is_gpu else CPU_REWRITING
        passes = self.moving(share * softmax + needs[1] * (chunks - 1) * weight, chunks * LOSS_KERNELS)
        return total([passes, *products]), self.moving(share * 2 * made, sum(needs))

    def _scan(self, scan: Scan, call: Call) -> Runs:
        """A scan's backward makes the states again, and then does twice the work. A convolution's is one pass."""
        kernel = AttentionKernel.TUNED if self.profile.fused_kernels else AttentionKernel.FLASH_2
        rates = self._rates(call.dtype, "attention", kernel) if scan.has_products else self.streaming
        flops, moved, times = scan.flops(call), scan.moved_bytes(call), 3 if scan.has_heads else 1.5
        flops *= SCALAR_SCAN_SLOWDOWN if scan.has_heads and not scan.has_products else 1
        least = (
            flops
            * self._device.correction
            / scan.multiprocessor_flops
            / (self._device.multiprocessors or math.inf)
        )
        forward, backward = (
            max(rates.seconds(n * flops, n * moved), rates.launch_seconds + n * least) for n in (1, times)
        )
        share = self._device.efficiency.scan
        return Run(forward / share, scan.kernels), Run(backward / share, 2 * scan.kernels)

    def _attention(self, row: Operator, call: Call) -> Runs:
        density, in_blocks = work.attention_density(call), self.profile.is_own and lacks_tiled_kernel(call)
        reach = Reach.of(call)
        if is_masked_densely(call, self.profile):
            density = 1
        elif in_blocks and reach.window < reach.tokens:
            # A block also computes the scores that only its other queries see.
            density = min(density + BLOCK / reach.tokens, 0.5 if reach.is_causal and density <= 0.5 else 1)
        keys, head_size = density * call.operand(1)[-2], (call.operand(0)[-1] + call.shape[-1]) / 2
        scores = Scores(math.prod(call.shape[:-1]), keys, reach.window, head_size)
        moved = row.moved_bytes(call)
        forward = Run(self._attention_rates("attention", call).attention_seconds(scores, moved), 2)
        rates = self._attention_rates("attention_backward", call)
        backward = Run(rates.attention_seconds(scores, 2 * moved, ATTENTION_BACKWARD), 2)
        repeats = in_blocks or (self._is_gpu and runs_groups_in_blocks(call))
        return forward, total([forward, backward]) if repeats else backward

    def _unfused_attention(self, call: Call) -> Runs:
        """Two products, a softmax that also scales and masks, and perhaps dropout, each over all the scores."""
        count = work.score_count(call)
        scores = count * ITEMSIZE[call.dtype]
        head_size, moved = (call.operand(0)[-1] + call.shape[-1]) / 2, scores + work.all_bytes(call) / 2
        shape = Product(call.shape[-2], call.operand(1)[-2], head_size, batch=math.prod(call.shape[:-2]))
        scoring, weighing = (self.product(each, moved, call.dtype) for each in (shape, shape.gradient(0)))
        read = scores / 2 if call.attrs.get("is_causal") else scores  # the softmax skips what is masked
        dropout = [self.moving(2 * scores + count)] * bool(call.attrs.get("dropout_p"))
        return (
            total([scoring, weighing, self.moving(read + scores), *dropout]),
            total([scoring, *[weighing] * 3, self.moving(2 * read + scores), *dropout]),
        )

    def _product(self, row: Operator, call: Call, gradients: Sequence[int | None], slowdown: float) -> Runs:
        chunks = row.fusion.chunks if row.fusion else 1
        result, moved = work.result_bytes(call), row.moved_bytes(call)
        casts, narrow = (NOTHING, NOTHING), ""
        if mark := self._quantized(call):
            casts, narrow = self._conversions(mark, call, gradients), mark.format.dtype
            moved -= int(
                sum(work.operand_bytes(call, slot) for slot in (0, 1)) * (1 - mark.format.itemsize / 2)
            )
        if chunks > 1:  # each chunk reads the weight, and adds to its gradient
            moved += (chunks - 1) * work.operand_bytes(call, 1)
        shape = product_of(row, call, chunks)
        product = partial(
            self.product, moved=moved, dtype=call.dtype, narrow=narrow, calls=chunks, slowdown=slowdown
        )
        backward = [
            product(shape.gradient(slot)) if slot < 2 else self.moving(result)
            for slot, nbytes in enumerate(gradients)
            if nbytes
        ]
        return total([product(shape), casts[0]]), total([*backward, casts[1]])

    def _counted(self, row: Operator, call: Call, facts: Facts) -> Runs:
        """Each product has two in backward, or one if no weight is trained."""
        dtype = "bfloat16" if call.attrs.get("autocast") else call.dtype
        products = Run(self._rates(dtype, "matmul").seconds(row.flops(call), 0), 1)
        forward = total([products, self.moving(row.moved_bytes(call))])
        return forward, total([forward] * min(sum(facts.operand_gradients), 2))

    def _alone(self, row: Operator, call: Call, facts: Facts, gradients: Sequence[int | None]) -> Runs:
        forward = Run(0, VIEW_CALLS)
        if row.kernel != "view":
            moved = row.moved_bytes(call)
            if (
                self._has_multiprocessors
                and row.exchanges is work.class_loss_exchanges
                and row.stash_bytes(call)
            ):
                moved = LOSS_PASSES * work.first_operand_bytes(call)
            forward = Run(self.streaming.seconds(row.flops(call), moved / self._eager), 1)
        made = [nbytes for nbytes in gradients if nbytes]
        if not made:
            return forward, Run(0, VIEW_CALLS)
        result = work.result_bytes(call)
        kept = result * facts.saves_output + sum(work.operand_bytes(call, slot) for slot in facts.saved)
        kept //= 2 if len(facts.saved) == len(made) == 2 else 1  # each factor's gradient needs only the other
        workspace = row.workspace_bytes(call, facts.operand_gradients)
        read = result + kept + row.stash_bytes(call) + 2 * workspace
        return forward, total([self.eager(read + nbytes, 1 + (workspace > 0)) for nbytes in made])

    def _fused(self, row: Operator, fusion: Fusion, call: Call, facts: Facts) -> Runs:
        """A kernel's traffic falls to the nodes at its edges, and the host's call to those that write."""
        if row.kernel == "view":
            return NOTHING, NOTHING
        slots = [slot for slot in range(len(call.shapes)) if slot not in fusion.at_hand]
        read = {slot: work.operand_bytes(call, slot) for slot in slots}
        edge = work.result_bytes(call) * fusion.written + row.stash_bytes(call)
        forward = edge + sum(read.values())
        backward = edge + work.result_bytes(call) * facts.saves_output
        for slot, nbytes in read.items():
            again = slot in facts.saved or fusion.chunks > 1 or fusion.in_place
            backward += nbytes * (facts.operand_gradients[slot] + again)
        calls = fusion.written * fusion.chunks
        if self._has_multiprocessors and (fusion.chunks > 1 or fusion.in_place):
            forward += (LOSS_PASSES - 1) * read.get(0, 0)
        launches = calls if self._has_multiprocessors else max(calls, 1)
        runs = [
            Run(self.streaming.seconds(0, nbytes, launches), calls) if nbytes else NOTHING
            for nbytes in (forward, backward)
        ]
        return runs[0], runs[1]
