"""Factor rules for users' own operators. A capture writes them into the graph, so they travel with it."""

from typing import Any

from shardplan.compat.names import qualified_name, result_counts
from shardplan.errors import InputError
from shardplan.graph.nodes import Node
from shardplan.graph.ops.factors import pattern

_REGISTERED: dict[str, tuple[str, str]] = {}


def register_rule(op: Any, factors: str, *, whole: str = "") -> None:
    """Says how an operator may be split. Call it before `capture`.

    `op` is a `torch.library.custom_op`, one of `torch.ops`, or a name such as `"mylib::scale"`. `factors` names
    the dimensions of each tensor argument and of the result, as in `"... k, n k -> ... n"`. A factor that the
    result lacks is summed over, unless it is among the `whole` ones, which are never split. Several
    results are separated by commas, as in `"... d -> ... d, ..."`.
    """
    name = qualified_name(op).replace("::", ".")
    if name.count(".") not in (1, 2) or not name.replace(".", "_").isidentifier():
        raise InputError(
            f"'{name}' is not an operator. Define it with torch.library.custom_op, so that a trace keeps it whole."
        )
    try:
        for text in _by_result(factors):
            pattern(text, whole=whole)
    except ValueError as error:
        raise InputError(f"Bad rule for {name}: {error}.") from error
    described, counts = len(_by_result(factors)), result_counts(name)
    if counts and described not in counts:
        raise InputError(
            f"The rule for {name} describes {described} of its results, but it has {min(counts)}. "
            "Name the dimensions of each after the '->', with commas between."
        )
    _REGISTERED[_kind(name)] = factors, whole


def registered_rule(op: str) -> tuple[str, str] | None:
    return _REGISTERED.get(_kind(op))


def rule_attrs(op: str, results: int) -> list[dict[str, Any]]:
    """For each result of a call, the attribute in which its node carries a registered rule."""
    if (rule := registered_rule(op)) is None or len(texts := _by_result(rule[0])) != results:
        return [{}] * results
    return [{"rule": (text, rule[1])} for text in texts]


def _by_result(factors: str) -> list[str]:
    operands, arrow, results = factors.partition("->")
    return [operands + arrow + result for result in results.split(",")]


def registered_rules() -> dict[str, tuple[str, str]]:
    return dict(_REGISTERED)


def _kind(op: str) -> str:
    return Node("", op, (), (), "").kind
