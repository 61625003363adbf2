"""What backward runs again instead of keeping."""

import re
from dataclasses import dataclass
from typing import Any, Self

from shardplan.errors import InputError
from shardplan.graph.analysis.analyzed_graph import AnalyzedGraph

WORDS = ("none", "selective", "full", "auto")


def parse_recompute(given: Any) -> str:
    """One of the words, or a number of layers spelled as `12 blocks`."""
    text = str(given).strip().lower()
    if text in WORDS:
        return text
    if match := re.fullmatch(r"([0-9]{1,6})[ -]?(blocks?|layers?)?", text):
        return _blocks(int(match[1]))
    raise InputError(f"The recompute must be one of {', '.join(WORDS)} or a number of blocks, not '{given}'.")


def _blocks(count: int) -> str:
    return f"{count} block{'s' * (count > 1)}" if count else "none"


@dataclass(frozen=True, slots=True, order=True)
class Recompute:
    blocks: int = 0
    """The first so many. The last ones are kept, since backward needs them first."""
    selective: bool = False
    """Attention, experts and every second product keep their results, so only the rest runs again."""

    @classmethod
    def read(cls, text: str, total: int) -> Self:
        """`total` is the model's number of blocks."""
        text = parse_recompute(text)
        if text in WORDS:
            return cls(total * (text in ("selective", "full")), text == "selective" and total > 0)
        if (count := int(text.split()[0])) > total:
            raise InputError(f"The model has {total} blocks, so {count} cannot be recomputed.")
        return cls(count)

    def spell(self, total: int) -> str:
        return "selective" if self.selective else "full" if self.blocks == total > 0 else _blocks(self.blocks)


@dataclass(frozen=True)
class Replays:
    """Which nodes a Recompute concerns."""

    recomputed: dict[int, range]
    """For each node of a recomputed block, that block."""
    replayed: frozenset[int]
    """The nodes whose operands are made twice. A block's replay stops once it has all that backward needs."""
    spared: frozenset[int]
    """Those of them that do not compute again."""
    held: frozenset[int]
    """The spared nodes whose result stays in memory until the replay."""


def replays(analysis: AnalyzedGraph, blocks: list[range], recompute: Recompute) -> Replays:
    facts, rows = analysis.facts, analysis.rows

    def keeps(i: int) -> bool:
        return bool(facts[i].saved or facts[i].saves_output or (rows[i].random and facts[i].needs_gradient))

    replayed: set[int] = set()
    spared: set[int] = set()
    for block in blocks[: recompute.blocks]:
        again = range(block.start, next(filter(keeps, reversed(block)), -1) + 1)
        replayed.update(again)
        if recompute.selective:
            products = [i for i in again if rows[i].kernel == "matmul" and not rows[i].is_routed]
            # A head that is fused with its loss has no result to keep.
            spared.update(i for i in products[::2] if not (fusion := rows[i].fusion) or fusion.written)
            spared.update(i for i in again if rows[i].kernel == "attention" or rows[i].is_routed)
    recomputed = {index: block for block in blocks[: recompute.blocks] for index in block}
    held = {
        index
        for index in spared
        if facts[index].saves_output
        or any(reader in replayed and reader in recomputed[index] for reader, _ in analysis.readers[index])
    }
    return Replays(recomputed, frozenset(replayed), frozenset(spared), frozenset(held))
