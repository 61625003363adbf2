"""Which models a request may bring. A validation runs their operators, and `aten.from_file` reads files."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from shardplan.errors import InputError
from shardplan.frontend.huggingface.configs import clean_config
from shardplan.graph.graph import Graph
from shardplan.graph.nodes import Node
from shardplan.graph.ops.operators import OPERATORS
from shardplan.graph.passes.spelling import SPELLINGS
from shardplan_workers.settings import Settings

# These have no rule, so they run replicated, but they only compute on their operands.
_HARMLESS = """
acos asin cosh sinh argsort sort topk cumprod cummax logcumsumexp scatter scatter_add scatter_reduce index_add
index_put index_copy masked_scatter one_hot bucketize searchsorted stack split split_with_sizes chunk unbind
narrow diagonal diag_embed eye linspace outer repeat_interleave unfold im2col pixel_shuffle pixel_unshuffle
glu prelu instance_norm native_layer_norm native_group_norm native_dropout convolution var_mean median kl_div
cosine_similarity upsample_bicubic2d polar view_as_real view_as_complex histc bincount _grouped_mm
"""
ALLOWED = frozenset({*OPERATORS, *SPELLINGS, *_HARMLESS.split()})

_SPELLED = re.compile(r"(aten|shardplan)\.\w+(\.[A-Za-z]\w*)?", re.ASCII)
_LAYERS = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|\w+coder_layers|depths?|block_(sizes|repeats)")
_PART = r"(experts|heads?|groups?|codebooks|quantizers|stages)"
_LOOPS = (
    ("max_layers", "layers", _LAYERS),
    ("max_labels", "labels", re.compile(r"_?num_(\w+_)?(labels|classes)")),
    ("max_parts", "parts", re.compile(rf"(\w+_)?(num|n)_(\w+_)?{_PART}|\w+_attention_heads|inner_group_num")),
)
"""Counts for which transformers runs a Python loop, even with no weights: the limit, the noun and the keys."""
_LABEL_TABLES = ("id2label", "label2id")
_MOST_CONFIG_VALUES = 20_000


def is_allowed(node: Node) -> bool:
    """Only the operator's name counts; no attribute can vouch for it."""
    return node.is_source or (_SPELLED.fullmatch(node.op) is not None and node.kind in ALLOWED)


def checked_graph(document: Any, settings: Settings) -> Graph:
    if isinstance(document, Mapping):
        lists = [document.get(key) for key in ("inputs", "parameters", "buffers", "constants", "nodes")]
        count = sum(len(listed) for listed in lists if isinstance(listed, list))
        settings.check("max_nodes", count, f"The graph has {count:,} nodes")
    graph = Graph.from_dict(document)
    if node := next((node for node in graph.nodes if not is_allowed(node)), None):
        raise InputError(
            f"The graph's node '{node.name}' uses the operator {node.op}, which is not on the server's "
            "allow-list. Plan and validate this model on your own machine."
        )
    if graph.origin.get("config") is not None:  # a validation builds this model to compare with
        check_config_length(graph.origin["config"], settings)
        check_config(clean_config(graph.origin["config"]), settings)
    return graph


def check_config_length(document: Any, settings: Settings) -> None:
    """Refuses a huge config before the slow work of reading it. Labels have a limit of their own."""
    level, count = [document], 0
    while level := [item for value in level for item in _values_in(value, settings)]:
        if (count := count + len(level)) > _MOST_CONFIG_VALUES:
            raise InputError(f"The config holds over {_MOST_CONFIG_VALUES:,} values, which is the limit.")


def _values_in(value: Any, settings: Settings) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key in _LABEL_TABLES and isinstance(item, Mapping | list):
                settings.check("max_labels", len(item), f"The config's '{key}' has {len(item):,} labels")
                labels = item.values() if isinstance(item, Mapping) else item
                yield from (label for label in labels if isinstance(label, dict | list))
            else:
                yield item


def check_config(config: Mapping[str, Any], settings: Settings) -> None:
    for key, count in _counts(config):
        for limit, what, keys in _LOOPS:
            if keys.fullmatch(key):
                settings.check(limit, count, f"The config's '{key}' asks for {count:,} {what}")


def _counts(value: Any, key: str = "") -> Iterator[tuple[str, int | float]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            if name not in _LABEL_TABLES:
                yield from _counts(item, str(name)[-100:])
    elif isinstance(value, list | tuple):
        if _LAYERS.fullmatch(key):  # one number for each stage of the model
            yield key, sum(item for item in value if isinstance(item, int) and item > 0)
        for item in value:
            yield from _counts(item, key)
    elif isinstance(value, int | float):
        yield key, value
