"""Finds calls of any operator in the table by trying stock operands and attributes on plain PyTorch."""

import itertools

import torch

from shardplan import InputError
from shardplan.graph.nodes import Call, Node
from shardplan.graph.ops.operators import OPERATORS, factoring_of
from shardplan.graph.ops.scan_ops import SCANS
from shardplan.runtime.ops.interpreter import _overload, run_operator

CPU = torch.device("cpu")


def stock_operands(a, b, c, d):
    def real(*shape):  # few levels, so that maxima tie; within (0, 1), where every function is defined
        return torch.randint(1, 8, shape).double() / 8

    def flags(*shape):
        return torch.rand(shape) < 0.7

    def picks(high, *shape):
        return torch.randint(high, shape)

    x, heads = real(a, b, c), (real(a, 2 * b, 2 * c, 3), real(a, b, 2 * c, 3), real(a, b, 2 * c, 2))
    yield [x, picks(b, a, c).masked_fill(~flags(a, c), -100)]
    yield [x * (torch.rand(a, b, c) > 0.1)]  # with zeros, if the operator can take them
    yield from ([x], [x, real(b, 1)], [x, real(a, b, c)], [x, real(a, 1, c), real(c)])
    yield from ([x, real(d, c), real(d)], [x, real(a, c, d)], [real(b, c), real(c, d)], [x, real(c)])
    yield from ([x, real(c), real(c)], [x, real(b), real(b)], [x, flags(b, c)], [flags(b, 1), x, real(c)])
    yield from ([flags(a, b, c)], [flags(a, b, c), flags(b, 1)], [], [x, real(a, 2, c)])
    yield from ([x, picks(b, a, d, c)], [x, picks(b, d)])
    yield from ([x, None, picks(b, d, a)], [real(c + 1, d), picks(c + 1, a, b)])
    yield from ([*heads], [*heads, real(1, 2 * b, 2 * c, 2 * c)], [*heads, real(a, 1, 1, 2 * c)])
    for dims in (1, 2, 3):
        image, kernel = real(a, b, *[4] * dims), [2] * dims
        yield from ([image], [image, real(c, b, *kernel), real(c)], [image, real(b, c, *kernel), real(c)])


def stock_attrs(operands):
    """Values by parameter name; the n-th variant of a call takes the n-th of each."""
    shape = tuple(operands[0].shape) if operands else ()
    spatial = (2,) * (len(shape) - 2)
    required = {
        "dim": [1, (0, 1)],
        "dims": [(1, 2, 0), (1,)],
        "shifts": [(1,)],
        "index": [1],
        "pad": [(1, 2)],
        "repeats": [(1, 2, 1)],
        "equation": ["abc,acd->adb"],
        "normalized_shape": [shape[-1:]],
        "num_groups": [1],
        "kernel_size": [spatial],
        "output_size": [(3,) * len(spatial)],
        "p": [1e-12],
        "end": [3 if operands else 5],
        "start": [1],
        "reduction": [1, 0, 2],
        "keepdim": [False, True],
        "padding_idx": [2],
        "is_causal": [False, True, True],
        "window": [None, None, 3],
        "softcap": [None, None, 0.5],
        "min": [0.3],
        "max": [0.6],
    }
    return required | {name: [True] for name in ("train", "training")}


def variants(op, operands):
    namespace, name = op.split(".")
    values = stock_attrs(operands)
    packet = getattr(getattr(torch.ops, namespace), name)
    for overload, number in itertools.product(packet.overloads(), range(3)):
        attrs = {}
        for parameter in getattr(packet, overload)._schema.arguments:
            kind = str(parameter.type)
            if "Tensor" not in kind and parameter.name in values:
                value = values[parameter.name][number % len(values[parameter.name])]
                attrs[parameter.name] = (value,) if "List" in kind and isinstance(value, int) else value
            elif "Tensor" not in kind and not parameter.has_default_value():
                attrs[parameter.name] = {"bool": False, "float": 0.1, "number": 0.5}.get(kind)
        yield attrs


def scan_calls(scan, a, b, c, d):
    """One with all its data and packed documents, and one that gives the final state from an initial one."""
    sizes = {"b": a, "s": 5, "g": b, "h": 3 * b, "p": 2, "n": d, "w": d - 1}
    *data, initial, _ = (torch.rand([sizes[dim] for dim in dims]).double() - 0.7 for dims in scan.operands)
    result, documents = tuple(sizes[dim] for dim in scan.result), torch.randint(2, (a, 5)).cumsum(1)
    return [([*data, None, documents], {}, result), ([*data, initial], {"output": 1}, tuple(initial.shape))]


def bag_calls(a, b, c, d):
    """Bags of one length in each mode, and ragged ones with weights."""
    table, ids, lengths = torch.rand(b, c).double(), torch.randint(b, (a, d)), torch.randint(1, 3, (a,))
    usual, listed = {"padding_idx": 1, "sparse": False}, torch.randint(b, (int(lengths.sum()),))
    ragged = [table, listed, torch.rand(len(listed)).double(), lengths.cumsum(0) - lengths, lengths]
    calls = [(ragged, "sum"), *(([table, ids], mode) for mode in ("mean", "max"))]
    return [(operands, usual | {"mode": mode}, (a, c)) for operands, mode in calls]


def shaped(a, b, c, d):
    """The operators whose result is whatever shape or type their node says."""
    x, same = torch.rand(a, b, c).double(), (a, b, c)
    views = [([x], {}, (a * b, c)), ([x.view(a, b * c)], {}, same), ([x], {}, (c, 1, b * a))]
    chosen, weights = torch.rand(a, b, c).topk(2).indices, torch.rand(a, b, 2).double()
    up, down = torch.rand(c, d, c).double(), torch.rand(c, c, d).double()
    each = {"dim": 1, "output": 0}
    return {
        **{kind: scan_calls(scan, a, b, c, d) for kind, scan in SCANS.items()},
        **{kind: [([x], each, (a, c))] for kind in ("median", "nanmedian", "mode", "aminmax")},
        **{kind: [([x], each, same)] for kind in ("cummax", "cummin")},
        **{
            kind: [([x], {"dim": (1,), "output": n}, (a, c)) for n in (0, 1)]
            for kind in ("var_mean", "std_mean")
        },
        "unfold": [([x], {"dimension": 1, "size": 2, "step": 1}, (a, b - 1, c, 2))],
        "kthvalue": [([x], each | {"k": 2}, (a, c))],
        "experts": [([x, chosen, weights, up, down], {"activation": "silu"}, same)],
        "ranking": [([x], {"dim": 2, "k": 2}, (a, b, 2)), ([x], {"dim": 1}, same)],
        "bag_lookup": bag_calls(a, b, c, d),
        "take_rows": [([x, torch.randint(b, (a, d))], {}, (a, d, c))],
        "put_along": [
            ([x, chosen, weights], {"dim": 2, "add": True}, same),
            ([x, chosen], {"dim": 2, "value": 1}, same),
        ],
        "view": views,
        "expand": [([x[:, :1]], {}, (d, a, b, c))],
        "full": [([], {"fill_value": 3}, same)],
        **{kind: [([], {}, same)] for kind in ("rand", "randn")},
        **{kind: [([x], {}, same)] for kind in ("to", "fan_out", "result")},
    }


def examples(kind, sizes, most):
    """Each is a node, its operands and what plain PyTorch gives."""
    torch.manual_seed(0)
    own = kind in (
        "scaled_dot_product_attention",
        "experts",
        "ranking",
        "put_along",
        "take_rows",
        "bag_lookup",
        *SCANS,
    )
    op = f"{'shardplan' if own else 'aten'}.{kind}"
    tries = shaped(*sizes).get(kind) or (
        (operands, attrs, None) for operands in stock_operands(*sizes) for attrs in variants(op, operands)
    )
    found = {}
    for operands, attrs, shape in tries:
        kinds = [operand is not None and operand.is_floating_point() for operand in operands]
        if (
            OPERATORS[kind].promotes
            and not all(kinds[OPERATORS[kind].promotes])
            and any(kinds[OPERATORS[kind].promotes])
        ):
            continue  # the passes leave no mixed types
        if OPERATORS[kind].is_loss and all(kinds) and len({operand.shape for operand in operands}) > 1:
            continue  # torch broadcasts a loss's operands before it calls the operator
        key = (str(kinds), str(attrs))
        if len(found) < most and key not in found and (example := attempt(op, operands, attrs, shape)):
            found[key] = example
    return list(found.values())


def attempt(op, operands, attrs, shape):
    names = tuple(None if operand is None else f"x{slot}" for slot, operand in enumerate(operands))
    shapes = tuple(None if operand is None else tuple(operand.shape) for operand in operands)
    dtypes = tuple(None if operand is None else str(operand.dtype)[6:] for operand in operands)
    try:
        if shape is None:
            overload, slots = _overload(op, len(operands), (), frozenset(attrs))
            result = overload(
                **{key: None if slot is None else operands[slot] for key, slot in slots.items()} | attrs
            )
            node = Node("y", op, names, tuple(result.shape), str(result.dtype)[6:], attrs)
        else:
            node = Node("y", op, names, shape, "int64" if op.endswith("ranking") else "float64", attrs)
        call = Call(shapes, dtypes, node.shape, node.dtype, attrs)
        factoring_of(node, call)
        leaves = [x if x is None else x.clone().requires_grad_(x.is_floating_point()) for x in operands]
        ours = run_operator(node, call, leaves, CPU)
        if ours.requires_grad:
            ours.sum().backward()
    except (RuntimeError, IndexError, TypeError, ValueError, AttributeError, AssertionError, InputError):
        return None
    results = [ours, *(leaf.grad for leaf in leaves if leaf is not None and leaf.grad is not None)]
    return (node, operands) if all(result.isfinite().all() for result in results) else None
