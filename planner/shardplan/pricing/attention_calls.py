"""Which kernel a call of attention gets, and what the runtime's blocks and tiles hold beside it."""

from dataclasses import replace

from shardplan.cluster.hardware import AttentionKernel, Device
from shardplan.costs.launcher_profiles import LauncherProfile
from shardplan.graph.dtypes import ITEMSIZE
from shardplan.graph.nodes import Call
from shardplan.graph.ops import work
from shardplan.graph.ops.ring_steps import HEAD_ALIGNMENT
from shardplan.graph.ops.visibility import BLOCK, BLOCKS, MASK, SEGMENTS, SINKS, Reach, has
from shardplan.pricing.operator_cost import ExtraBytes

IN_RING = "in_ring"
"""The attribute of a call that stands for all the steps of a ring."""


def in_ring(call: Call) -> Call:
    return replace(call, attrs={**call.attrs, IN_RING: True})


def splits_queries(call: Call) -> bool:
    """Whether it needs the kernel for split sequences. Gathered keys with no causal mask make a plain call."""
    return IN_RING in call.attrs or _splits_causal_queries(call)


def _splits_causal_queries(call: Call) -> bool:
    reach = Reach.of(call)
    return reach.is_causal and call.operand(0)[-2] < reach.tokens


def kernel_for(call: Call, profile: LauncherProfile, device: Device) -> AttentionKernel:
    """The kernel that the launcher would run. No flash kernel takes float32."""
    if ITEMSIZE[call.dtype] > 2:
        return AttentionKernel.STOCK
    kernel = profile.split_attention if splits_queries(call) else profile.attention
    falls_back = kernel is AttentionKernel.STOCK and not _suits_cudnn(call, device)
    return AttentionKernel.FLASH_2 if falls_back else kernel


def _suits_cudnn(call: Call, device: Device) -> bool:
    """Its limits in torch 2.13's sdp_utils.cpp. A call with a mask may reach it too, but no timing shows that."""
    reach, widths = Reach.of(call), (call.operand(0)[-1], call.shape[-1])
    is_masked = reach.window < reach.tokens or any(has(call, slot) for slot in (MASK, SINKS, BLOCKS))
    is_narrow = max(widths) <= device.efficiency.widest_head or widths == (192, 128)
    return is_narrow and not is_masked and not call.attrs.get("softcap")


def is_masked_densely(call: Call, profile: LauncherProfile) -> bool:
    reach = Reach.of(call)
    return profile.masks_densely and reach.window < reach.tokens and not call.attrs.get("unfused")


def dense_mask_bytes(call: Call) -> int:
    """Each call saves its own additive copy of the mask, and transformers then repeats grouped keys and values."""
    (samples, heads, queries, _), (_, key_heads, keys, _) = call.shape, call.operand(1)
    repeated = (work.operand_bytes(call, 1) + work.operand_bytes(call, 2)) * (heads // max(key_heads, 1) - 1)
    return samples * queries * keys * ITEMSIZE[call.dtype] + max(repeated, 0)


def runs_groups_in_blocks(call: Call) -> bool:
    """Flash attention takes no mask and no float32, so such grouped heads run in blocks that backward repeats."""
    is_grouped = len(call.shape) == 4 and call.operand(0)[1] > call.operand(1)[1]
    return is_grouped and (ITEMSIZE[call.dtype] > 2 or has(call, MASK))


def lacks_tiled_kernel(call: Call) -> bool:
    """Whether the runtime computes it in blocks: it needs tiles, but has an option that their kernels refuse."""
    reach, key = Reach.of(call), call.operand(1)
    is_tiled = reach.window < reach.tokens or has(call, SEGMENTS) or has(call, SINKS)
    is_tiled |= _splits_causal_queries(call) and key != call.operand(2)
    is_awkward = call.attrs.get("softcap") or call.attrs.get("dropout_p") or key != call.operand(2)
    return has(call, BLOCKS) or (is_tiled and bool(is_awkward or has(call, MASK)))


def _tile_workspace(call: Call) -> int:
    """Split causal queries make the gradients of the keys that one run of them sees, and then add those to the rest."""
    (samples, _, queries, _), length = call.shape, call.operand(1)[2]
    if queries >= length:
        return 0
    keys = min((call.attrs.get("window") or length) + queries, length)
    made = 2 * work.operand_bytes(call, 1) * keys // length + work.operand_bytes(call, 0) // 2
    return made // max(samples, 1) if ITEMSIZE[call.dtype] == 2 else made


def block_workspace(call: Call) -> ExtraBytes:
    """What `runtime/ops/attention/blockwise.py` holds for one block of queries, were its segment the whole sequence."""
    reach, is_capped, has_sinks = Reach.of(call), bool(call.attrs.get("softcap")), has(call, SINKS)
    in_blocks = is_capped or lacks_tiled_kernel(call) or (reach.is_causal and has(call, MASK))
    is_short = reach.tokens <= BLOCK
    if call.attrs.get("unfused") or len(call.shape) != 4 or (is_short and (is_capped or not in_blocks)):
        return ExtraBytes()
    if not in_blocks:
        return ExtraBytes(backward_workspace=_tile_workspace(call)) if reach.is_causal else ExtraBytes()
    (samples, heads, queries, _), (_, key_heads, length, _) = call.shape, call.operand(1)
    window = (call.attrs.get("window") or reach.tokens) * (1 if reach.is_causal else 2)
    keys, itemsize = min(window + BLOCK - 1, reach.tokens) + length - reach.tokens, ITEMSIZE[call.dtype]
    entries, group = min(queries, BLOCK) * keys, max(heads // max(key_heads, 1), 1)
    visible = entries * (samples if has(call, SEGMENTS) or has(call, BLOCKS) else 1)
    mask = entries * samples if has(call, MASK) else visible
    seen = (work.operand_bytes(call, 1) + work.operand_bytes(call, 2)) * keys // length
    if is_capped:
        # The capped scores, the masked ones and their softmax; in backward, two gradients and two of those.
        scores = samples * heads * entries * itemsize
        forward = (3 + bool(call.attrs.get("dropout_p"))) * scores + mask + seen * group * (group > 1)
        return ExtraBytes(0, forward, forward + scores)
    bias = mask * group * itemsize  # a group's heads are rows of one head, each with its copy of the mask
    if is_short and queries == reach.tokens and not runs_groups_in_blocks(call):
        return ExtraBytes(bias, visible + mask)  # it is one call, which keeps its mask for backward
    rows = work.result_bytes(call) * min(queries, BLOCK) // max(queries, 1)
    widening = 1 + HEAD_ALIGNMENT * has_sinks / call.shape[-1]  # sinks are a key with a feature of its own
    seen, rows = int(seen * widening), int(rows * widening * (1 + has_sinks + (group > 1)))
    masks = (has(call, MASK) and (has_sinks or group == 1)) + has_sinks + group * (group > 1)
    forward = visible + masks * mask + bias + rows + has_sinks * seen
    return ExtraBytes(0, forward, max(forward, bias + rows + (1 + has_sinks) * seen))
