"""The operator table. Everything that the planner knows of an operator is its row here."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal

from shardplan.errors import InputError
from shardplan.graph.nodes import Call, Node
from shardplan.graph.ops import bag_op as bags
from shardplan.graph.ops import experts_op as experts
from shardplan.graph.ops import opaque_op as calls
from shardplan.graph.ops import shape_rules as shapes
from shardplan.graph.ops import work
from shardplan.graph.ops.factors import Factoring, Rule, along, broadcast, elementwise, opaque, pattern
from shardplan.graph.ops.scan_ops import SCANS, Scan
from shardplan.graph.ops.work import OUTPUT, everything, inputs, only, other_factor


@dataclass(frozen=True, slots=True)
class Fusion:
    """A node's part in a kernel that it shares with its neighbours."""

    written: bool
    """Its result reaches memory."""
    at_hand: tuple[int, ...]
    """The operands that the kernel has made or read already."""
    saved: tuple[int, ...]
    """The operands (or OUTPUT) from which backward works out the rest again."""
    chunks: int = 1
    """It runs on so many parts of the tokens in turn, each forward and backward."""
    in_place: bool = False
    """Its operand's gradient is written over the operand, which the product that made it keeps."""

    def adjusted(self, row: "Operator") -> "Operator":
        """The marked node's row, with whatever else a special kernel changes."""
        return row


@dataclass(frozen=True, slots=True, eq=False)
class Operator:
    factors: Rule
    saves: work.Saves = lambda needs: ()
    kernel: Literal["matmul", "attention", "memory", "view"] = "memory"
    flops: Callable[[Call], float] = work.zero
    moved_bytes: Callable[[Call], int] = work.all_bytes
    stash_bytes: Callable[[Call], int] = work.zero
    """What it keeps for backward besides operands and result, such as dropout's mask."""
    workspace_bytes: Callable[[Call, Sequence[bool]], int] = lambda call, needs: 0
    """What its backward allocates and frees again."""
    exchanges: Callable[[Call], list[work.InnerCollective]] = lambda call: []
    linear: Literal["all", "either", "first", None] = None
    """A pending sum passes through all operands together, through either one, or through the first."""
    promotes: slice | None = None
    """The operands that torch converts to a common type."""
    hands_back: bool = False
    """An operand that was not broadcast gets the result's gradient itself, or a view of it."""
    is_loss: bool = False
    is_routed: bool = False
    """Each token goes through a few of its weights, so its costs depend on where the tokens are sent."""
    random: bool = False
    fuses: bool = False
    """A compiler can put it in one kernel with others of its kind."""
    fusion: Fusion | None = None
    is_counted: bool = False
    """Nothing is known of its kernels but a count of their arithmetic, which is priced as products."""
    has_results: bool = False
    """The row holds for each of several results. A node makes the one that its attribute `output` numbers."""
    scan: Scan | None = None


OPERATORS: dict[str, Operator] = {}
NO_RULE = Operator(opaque, saves=everything, flops=calls.flops_without_rule, is_counted=True)
ALL, NOT_FIRST = slice(None), slice(1, None)


def rule(names: str, factors: Rule | str, **columns: Any) -> None:
    row = Operator(pattern(factors) if isinstance(factors, str) else factors, **columns)
    OPERATORS.update(dict.fromkeys(names.split(), row))


def operator_of(node: Node) -> Operator:
    row = _users_row(node.attrs["rule"]) if "rule" in node.attrs else OPERATORS.get(node.kind, NO_RULE)
    if "output" in node.attrs and not row.has_results:
        return NO_RULE
    fusion = node.attrs.get("fusion")
    return _marked_row(row, fusion) if isinstance(fusion, Fusion) else row


@lru_cache(maxsize=1024)
def _marked_row(row: Operator, fusion: Fusion) -> Operator:
    return fusion.adjusted(_fused_row(row, fusion))


def _fused_row(row: Operator, fusion: Fusion) -> Operator:
    if row.kernel == "matmul":
        return replace(row, saves=lambda needs: (*row.saves(needs), *fusion.saved), fusion=fusion)
    fused = replace(row, saves=only(*fusion.saved), workspace_bytes=lambda call, needs: 0, fusion=fusion)
    return replace(fused, stash_bytes=work.zero) if row.is_loss else fused


@lru_cache(maxsize=1024)
def _users_row(written: Any) -> Operator:
    """The row of a node that carries its own rule: the factors, and those that stay whole."""
    try:
        text, whole = written
        factors = pattern(text, whole=whole)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"A node's rule must be [FACTORS, WHOLE], not {written}: {error}.") from error
    flops = partial(work.pattern_flops, factors)
    *operands, result = (set(re.findall(r"\w+", part)) for part in re.split(",|->", text))
    is_product = len(operands) > 1 and bool(set().union(*operands) - result)
    return Operator(factors, inputs, "matmul" if is_product else "memory", flops, has_results=True)


def has_rule(node: Node) -> bool:
    return node.is_source or operator_of(node) is not NO_RULE


def factoring_of(node: Node, call: Call) -> Factoring:
    row = operator_of(node)
    try:
        factoring = broadcast(call) if node.is_source else row.factors(call)
        row.flops(call)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"it lacks the attribute {error}" if isinstance(error, KeyError) else str(error)
        given = ", ".join(str(list(shape)) for shape in call.shapes if shape is not None) or "nothing"
        raise InputError(
            f"Node '{node.name}' ({node.op}) cannot make {list(call.shape)} from {given}: {cause}."
        ) from error
    return factoring


# Products
product = partial(rule, kernel="matmul", flops=work.matmul_flops, saves=other_factor, promotes=ALL)
product("linear", "... k, n k, n -> ... n")
product("matmul mm bmm", shapes.matmul)
product("einsum", shapes.einsum, flops=work.einsum_flops, saves=work.other_factors)
product("conv1d conv2d conv3d", shapes.convolution, flops=work.convolution_flops, saves=only(0, 1))
product(
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    partial(shapes.convolution, transposed=True),
    flops=work.transposed_convolution_flops,
    saves=only(0, 1),
)
routed = partial(product, promotes=None, is_routed=True)
routed("experts", experts.factors, flops=experts.flops, saves=only(*experts.MATRICES))
rule(
    "scaled_dot_product_attention",
    shapes.attention,
    kernel="attention",
    flops=work.attention_flops,
    moved_bytes=work.attention_bytes,
    saves=everything,
    stash_bytes=work.attention_stash,
    workspace_bytes=lambda call, needs: work.attention_workspace(call),
    exchanges=work.attention_exchanges,
    promotes=slice(3),
)

# State-space and linear-attention layers. Their scans are sharded and recomputed as attention is.
for _kind, _scan in SCANS.items():
    rule(
        _kind,
        _scan.factors,
        kernel="attention" if _scan.has_heads else "memory",
        flops=_scan.flops,
        moved_bytes=_scan.moved_bytes,
        saves=everything if _scan.saves_result else inputs,
        stash_bytes=_scan.stash_bytes,
        workspace_bytes=_scan.workspace_bytes,
        has_results=True,
        scan=_scan,
    )

# Calls that run the model's own Python
rule(
    "opaque",
    calls.factors,
    saves=everything,
    flops=calls.counted,
    moved_bytes=calls.moved_bytes,
    stash_bytes=calls.saved_bytes,
    is_counted=True,
)
rule("opaque_result", calls.factors, moved_bytes=work.zero)

# Lookups
lookup = partial(rule, moved_bytes=work.lookup_bytes, saves=lambda needs: range(1, len(needs)))
lookup("embedding", "v d, ... -> ... d")
rule(
    bags.BAG_LOOKUP,
    bags.factors,
    saves=bags.saves,
    moved_bytes=bags.moved_bytes,
    stash_bytes=bags.stash_bytes,
    workspace_bytes=bags.workspace_bytes,
)
lookup("gather", shapes.gather)
lookup("index_select", shapes.index_select)
lookup("index", shapes.index)
lookup("take_rows", pattern("b m d, b k -> b k d", whole="m"))

# Routers
rule("ranking", along())
rule("put_along", shapes.put_along, saves=only(1))

# Elementwise
pointwise = partial(rule, factors=elementwise, promotes=ALL, fuses=True)
pointwise("add", linear="all", hands_back=True)
pointwise("sub", linear="all")
pointwise("neg", linear="first")
pointwise("mul", saves=other_factor, linear="either", workspace_bytes=work.before_unbroadcast)
pointwise("div", saves=work.quotient, workspace_bytes=work.before_unbroadcast)
pointwise("pow square", saves=inputs, workspace_bytes=lambda call, needs: 2 * work.result_bytes(call))
pointwise("rsub floor ceil round trunc sign floor_divide remainder fmod")
pointwise("exp exp2 expm1 tanh tan sigmoid relu sqrt rsqrt reciprocal", saves=only(OUTPUT))
pointwise(
    "abs log log2 log10 log1p sin cos atan atan2 erf silu gelu mish softplus elu selu leaky_relu "
    "relu6 hardtanh hardswish hardsigmoid log_sigmoid clamp clamp_min clamp_max maximum minimum nan_to_num lerp",
    saves=inputs,
)
pointwise("eq ne lt le gt ge isnan isinf isfinite")
pointwise("bitwise_and bitwise_or bitwise_xor bitwise_not __and__ __or__ __xor__")
pointwise("logical_and logical_or logical_xor logical_not", promotes=None)
pointwise("where", saves=only(0), promotes=NOT_FIRST)
pointwise("masked_fill", saves=only(1), promotes=None)
rule("to clone", elementwise, linear="first", hands_back=True, fuses=True)
rule("dropout", elementwise, stash_bytes=work.elements, random=True, fuses=True)
rule("feature_dropout", lambda call: shapes.spatial_whole(call, len(call.shape) - 2), random=True)

# Views
view = partial(rule, kernel="view", linear="first", hands_back=True)
view("view", shapes.view)
view("permute", shapes.permute)
view("expand", broadcast)
view("slice", along(default=0))
view("select", shapes.select)
view("unfold", shapes.unfold, hands_back=False)
view("alias detach fan_out result", elementwise)

# Copies and new tensors
rule("cat", along(default=0), promotes=ALL, hands_back=True, fuses=True)
rule("slice_scatter", along(default=0))
rule("pad constant_pad_nd", shapes.pad, fuses=True)
rule("repeat", shapes.repeat, fuses=True)
rule("flip roll", along("dims"))
rule("tril triu", partial(shapes.spatial_whole, dims=2))
rule("full", broadcast)
rule("rand randn", broadcast, random=True)
rule("arange", opaque)

# Reductions and scans
rule("sum mean", shapes.reduction, fuses=True)
rule("amax amin prod", partial(shapes.reduction, inner=True), saves=everything)
unsplit_reduction = partial(rule, factors=partial(shapes.reduction, whole=True), saves=everything)
unsplit_reduction("var std logsumexp linalg_vector_norm", fuses=True)
unsplit_reduction("argmax argmin any all")
unsplit_reduction("var_mean std_mean aminmax kthvalue median nanmedian mode", has_results=True)
rule("cumsum", along())
rule("cummax cummin", along(), saves=everything, has_results=True)
rule("diff", along(default=-1))
rule("softmax log_softmax _softmax _log_softmax", along(), saves=only(OUTPUT), fuses=True)

# Normalisation, pooling and resizing
norm = partial(rule, saves=inputs, promotes=ALL)
norm("layer_norm rms_norm", shapes.normalization, stash_bytes=work.row_statistics, fuses=True)
norm("group_norm", lambda call: shapes.spatial_whole(call, len(call.shape) - 1))
rule("batch_norm", shapes.batch_norm, saves=only(0, 1), exchanges=work.batch_norm_exchanges)
for _dims in (1, 2, 3):
    _spatial = partial(shapes.spatial_whole, dims=_dims)
    rule(f"max_pool{_dims}d", _spatial, saves=inputs, stash_bytes=lambda call: 8 * work.elements(call))
    rule(f"avg_pool{_dims}d adaptive_avg_pool{_dims}d", _spatial, saves=inputs)
    rule(f"upsample_nearest{_dims}d upsample_{('', 'bi', 'tri')[_dims - 1]}linear{_dims}d", _spatial)

# Losses
loss = partial(rule, is_loss=True, saves=inputs)
loss(
    "cross_entropy_loss",
    shapes.class_loss,
    saves=only(1, 2),
    moved_bytes=lambda call: 2 * work.first_operand_bytes(call),
    stash_bytes=work.first_operand_bytes,  # the log-probabilities
    workspace_bytes=lambda call, needs: work.first_operand_bytes(call),  # their gradient
    exchanges=work.class_loss_exchanges,
)
loss("nll_loss_nd", shapes.nll_loss, exchanges=work.class_loss_exchanges)
loss(
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits",
    shapes.elementwise_loss,
    promotes=ALL,
)
