"""Factor rules that one line of notation cannot give, because they depend on ranks or attributes."""

import math
from dataclasses import replace

from shardplan.graph.nodes import Call
from shardplan.graph.ops.factors import (
    KEYS,
    QUERIES,
    Dims,
    Factoring,
    chosen_dims,
    except_dims,
    measure,
    opaque,
    pattern,
)
from shardplan.graph.ops.ring_steps import ring_length


def _named(rank: int) -> Dims:
    """A factor for each dimension."""
    return tuple((f"d{dim}",) for dim in range(rank))


def view(call: Call) -> Factoring:
    """[4096] to [32, 128] has the factors 32 and 128. [6, 4] to [4, 6] shares only a leading 2."""
    shapes = call.operand(0), call.shape
    if math.prod(shapes[0]) != math.prod(shapes[1]):
        raise ValueError("the result has another number of elements")
    if 0 in call.shape:
        return opaque(call)
    names: list[list[list[str]]] = [[[] for _ in shape] for shape in shapes]
    left = [[[dim, size] for dim, size in enumerate(shape) if size > 1] for shape in shapes]
    sizes: dict[str, int] = {}
    whole: set[str] = set()

    def take(size: int, *sides: int) -> str:
        factor = f"f{len(sizes)}"
        sizes[factor] = size
        for side in sides:
            names[side][left[side][0][0]].append(factor)
            left[side][0][1] //= size
            if left[side][0][1] == 1:
                left[side].pop(0)
        return factor

    while left[0]:
        common = math.gcd(left[0][0][1], left[1][0][1])
        if common > 1:
            take(common, 0, 1)
            continue
        taken = [1, 1]
        while taken[0] == 1 or taken[0] != taken[1]:  # until the two sides end a dimension together
            side = int(taken[1] < taken[0])
            taken[side] *= left[side][0][1]
            whole.add(take(left[side][0][1], side))
    source, result = (tuple(tuple(factors) for factors in side) for side in names)
    return Factoring((source,), result, sizes, frozenset(whole))


def permute(call: Call) -> Factoring:
    source = _named(len(call.operand(0)))
    return measure(call, [source], tuple(source[dim] for dim in call.attrs["dims"]))


def select(call: Call) -> Factoring:
    (dim,) = chosen_dims(call)
    result = _named(len(call.shape))
    return measure(call, [(*result[:dim], (), *result[dim:])], result)


def unfold(call: Call) -> Factoring:
    """Windows along one dimension, which stays whole. Their elements are a new last one."""
    (along,) = chosen_dims(call, "dimension")
    source = tuple(() if dim == along else name for dim, name in enumerate(_named(len(call.operand(0)))))
    return measure(call, [source], (*source, ()))


def pad(call: Call) -> Factoring:
    padded = {len(call.shape) - 1 - index // 2 for index, amount in enumerate(call.attrs["pad"]) if amount}
    return except_dims(call, padded)


def repeat(call: Call) -> Factoring:
    if len(call.operand(0)) != len(call.shape):
        return opaque(call)
    return except_dims(call, [dim for dim, size in enumerate(call.operand(0)) if size != call.shape[dim]])


def reduction(call: Call, *, inner: bool = False, whole: bool = False) -> Factoring:
    """Reduces over `dim`: to a pending sum, by a collective of its own (`inner`), or not if split."""
    source, dims = _named(len(call.operand(0))), chosen_dims(call)
    kept = len(call.shape) == len(source)
    result = tuple(() if dim in dims else name for dim, name in enumerate(source) if kept or dim not in dims)
    reduced = [f"d{dim}" for dim in dims]
    return measure(call, [source], result, inner=reduced if inner else (), whole=reduced if whole else ())


def spatial_whole(call: Call, dims: int) -> Factoring:
    return except_dims(call, range(len(call.shape) - dims, len(call.shape)))


def matmul(call: Call) -> Factoring:
    vectors = len(call.operand(0)) == 1, len(call.operand(1)) == 1
    return {
        (False, False): pattern("... m k, ... k n -> ... m n"),
        (False, True): pattern("... k, k -> ..."),
        (True, False): pattern("k, ... k n -> ... n"),
        (True, True): pattern("k, k ->"),
    }[vectors](call)


def einsum(call: Call) -> Factoring:
    equation = call.attrs["equation"].replace(" ", "")
    operands, arrow, result = equation.partition("->")
    terms = [term.replace("...", "") for term in operands.split(",")]
    if any(len(set(term)) < len(term) for term in terms):
        return opaque(call)  # a diagonal
    if not arrow:
        letters = "".join(terms)
        result = "..." * ("..." in operands) + "".join(sorted(c for c in letters if letters.count(c) == 1))
    spaced = [" ".join(side.replace("...", "*")).replace("*", "...") for side in (operands, result)]
    return pattern(" -> ".join(spaced))(call)


def normalization(call: Call) -> Factoring:
    return spatial_whole(call, len(call.attrs.get("normalized_shape", [0])))


def batch_norm(call: Call) -> Factoring:
    """Channels stay whole; the statistics of the other dimensions are summed inside the operator."""
    return except_dims(call, [1])


def convolution(call: Call, *, transposed: bool = False) -> Factoring:
    spatial: Dims = ((),) * (len(call.operand(1)) - 2)
    batch: Dims = (("b",),) * (len(call.shape) - len(spatial) - 1)
    k, n = (("k",), ("n",)) if call.attrs.get("groups", 1) == 1 else ((), ())
    weight = (k, n, *spatial) if transposed else (n, k, *spatial)
    operands = [(*batch, k, *spatial), weight, (n,)]
    return measure(call, operands[: len(call.shapes)], (*batch, n, *spatial))


def attention(call: Call) -> Factoring:
    """Queries have `g` heads for each of the `h` heads of the keys; only a ring splits the keys' positions."""
    if any(len(call.operand(index)) != 4 for index in range(3)):
        return pattern("... s d, ... t d, ... t e, ... s t -> ... s e", whole="t d e")(call)
    query = (("b",), ("h", "g"), (QUERIES,), ())
    key = (("b",), ("h",), (KEYS,), ())
    mask = [query[4 - len(shape or ()) :] for shape in call.shapes[3:4]]
    sinks, by_token = (query[1],), (query[0], ())
    operands = [query, key, key, *mask, sinks, by_token, by_token]
    factoring = measure(call, operands[: len(call.shapes)], query, whole=[KEYS])
    return replace(factoring, loose=frozenset("g"), ring_length=ring_length(call))


def class_loss(call: Call) -> Factoring:
    """Cross-entropy and its kin: classes in dimension 1, and one label for each other position."""
    logits, target = call.operand(0), call.operand(1)
    if len(logits) == 1:
        return opaque(call)
    rest = _named(len(logits) - 2)
    scores, labels = (("b",), ("v",), *rest), (("b",), *rest)
    operands = [scores, scores if len(target) == len(logits) else labels, ((),)]
    # Classes are split only in the plain case, which is the one that large vocabularies use.
    plain = len(target) < len(logits) and not any(call.shapes[2:]) and not call.attrs.get("label_smoothing")
    result = labels if call.shape else ()
    return measure(call, operands[: len(call.shapes)], result, inner="v", whole="" if plain else "v")


def nll_loss(call: Call) -> Factoring:
    return replace(class_loss(call), whole=frozenset("v"))


def elementwise_loss(call: Call) -> Factoring:
    operands = ", ".join(["..."] * len(call.shapes))
    return pattern(f"{operands} -> {'...' if call.shape else ''}")(call)


def gather(call: Call) -> Factoring:
    source, index = call.operand(0), call.operand(1)
    (along,) = chosen_dims(call)
    # The index may be shorter than the source in any dimension; such a dimension stays whole.
    result = tuple(
        (f"d{dim}",) if dim == along or size == source[dim] else () for dim, size in enumerate(index)
    )
    return measure(call, [(*result[:along], (), *result[along + 1 :]), result], result)


def put_along(call: Call) -> Factoring:
    """A scatter. Its index may be shorter than the other operands in any dimension, which then stays whole."""
    shapes = [shape for shape in call.shapes if shape is not None]
    unequal = [dim for dim, size in enumerate(call.shape) if any(shape[dim] != size for shape in shapes)]
    return except_dims(call, [*chosen_dims(call), *unequal])


def index_select(call: Call) -> Factoring:
    (along,) = chosen_dims(call)
    result = _named(len(call.shape))
    source = (*result[:along], (), *result[along + 1 :])
    return measure(call, [source, (result[along],) * len(call.operand(1))], result)


def index(call: Call) -> Factoring:
    """`x[:, i, j]` with integer tensors in neighbouring dimensions, which stay whole in `x`."""
    used = [dim for dim, shape in enumerate(call.shapes[1:]) if shape is not None]
    if "bool" in call.dtypes[1:] or used != list(range(used[0], used[-1] + 1)):
        return opaque(call)
    result = _named(len(call.shape))
    end = used[0] + len(call.shape) - len(call.operand(0)) + len(used)
    source = (*result[: used[0]], *((),) * len(used), *result[end:])
    indices = [None if shape is None else result[end - len(shape) : end] for shape in call.shapes[1:]]
    return measure(call, [source, *indices], result)
