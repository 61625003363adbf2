"""Checks that a config's sizes reach the model.

transformers keeps a key that it does not know and uses its default instead, so `ffn_dim` in a Llama's config would
plan another model without a word.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from difflib import get_close_matches
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from shardplan.errors import InputError
from shardplan.frontend.huggingface.configs import EXPERT_COUNT

# The usual spellings of each size, in transformers and in other code bases.
_SPELLINGS = {
    "width": r"hidden_size|d_model|n_embe?d|model_dim|dim",
    "MLP": r"intermediate_(size|dim)|(ffn?|mlp)_(hidden_)?(dim|size)|d_(ffn?|mlp)|n_inner|dim_feedforward",
    "layers": r"(num|n)_(hidden_)?layers?|layers|depth",
    "heads": r"(num|n)_(attention_|attn_|q_|query_)?heads?|(attention_)?heads",
    "KV heads": r"(num_|n_)?(key_value|kv)_heads?|n_heads?_kv|num_query_groups|multi_query_group_num",
    "head width": r"(attention_)?head_(dim|size)|d_(kv|head)|dim_head|kv_channels",
    "vocabulary": r"vocab(ulary)?(_size)?|n_vocab",
    "experts": EXPERT_COUNT.pattern,
    "chosen experts": r"(num_)?experts_per_tok(en)?|moe_(top_?)?k|num_selected_experts",
    "context": r"max_position_embeddings|n_positions|n_ctx|(max_)?seq(uence)?_len(gth)?|context_length|block_size",
    "window": r"sliding_window(_size)?|window_size",
}
_LENGTHS = ("context", "window")
"""Published configs state several of these, which need not agree."""
_MAIN = ("width", "MLP", "layers", "heads", "vocabulary", "experts")
_SIZE = re.compile(r"(num|n|d)_\w+|\w+_(sizes?|dim|rank|heads|layers|experts|channels|ratio)|depths?")
_LIKE_A_SIZE = re.compile(r"dim|size|width|hidden|head|ff|mlp|inner|channel|ratio|layer")
_NO_SIZE = re.compile(
    r"^_|(token|_id|_ids|index|version|seed|length|_len|_steps?|eps|epsilon|theta|_freq)$|drop|prob|batch|parallel"
    r"|(^|_)(tp|pp|ep|dp)(_|$)|beam|ngram|^top_[kp]$|^pooler_|^max_window_layers$|nextn|mtp|^num_(labels|return_sequences)$"
)
_TIES = re.compile(r"(tied?|shared?)_\w*embed\w*|weight_tying|tie_weights")
_OF_EXPERTS = re.compile(r"moe|expert|^n_group$")


class _Default(NamedTuple):
    used: Any
    is_fixed: bool
    """Otherwise it follows from other sizes, as a head's width does."""


def check_sizes(given: Mapping[str, Any], config: Any, path: str = "") -> list[str]:
    """Raises if `config`, as transformers made it from `given`, lost a size. Gives the main sizes that are defaults."""
    kind = type(config)
    subject = f"The config's {path[:-1]}" if path else f"The {kind.model_type} config"
    kept = {*vars(config), "top_k"}  # transformers drops that one as a setting for generation
    unread = {key: value for key, value in given.items() if key in kept and not _is_read(key, kind)}
    _check_given_once(given, unread, config, subject)
    defaults, assumed, in_parts = _defaults_used(given, config), [], dict[str, _Default]()
    moved = {
        key: value for key, value in given.items() if key not in vars(config)
    }  # from a flat config to a part
    for name in kind.sub_configs:
        part = getattr(config, name, None)
        if isinstance(given.get(name), Mapping) and part is not None:
            assumed += check_sizes(given[name], part, f"{path}{name}.")
            left = _defaults_used(given[name], part)
            in_parts |= {f"{name}.{key}": default for key, default in left.items() if default.is_fixed}
        elif part is not None:
            its_own = moved if name == "text_config" else {}
            defaults |= {f"{name}.{key}": value for key, value in _defaults_used(its_own, part).items()}
    _check_sections(given, unread, kind, subject)
    candidates = _left_open(given, unread, defaults)
    for key, value in unread.items():
        if _repeats(key, value, config, unread):
            continue
        if left_out := _meant_for(key, value, candidates | in_parts):
            raise InputError(
                f"{subject} has no key '{key[:60]}'. Did you mean '{left_out}'? That is left out, so transformers "
                f"would take its default. Give it, or remove '{key[:60]}'."
            )
        if not _respells(key, value, config, unread) and (doubtful := _may_be_meant(key, value, candidates)):
            raise InputError(
                f"{subject} has no key '{key[:60]}', and leaves sizes such as '{doubtful}' to transformers' "
                f"defaults. Use the model's own name for what you mean, or remove '{key[:60]}'."
            )
        size = _size_named(key) if _is_count(value) else ""
        if size == "KV heads" and _lacks_grouped_heads(config, value):
            lacking = "grouped heads"
        elif size == "experts" and value > 1 and not _has_experts(kind):
            lacking = "experts"
        else:
            continue
        raise InputError(f"{subject} gives '{key}', but that model has no {lacking}. Check its model_type.")
    main = [key for key, default in candidates.items() if default.is_fixed and _size_named(key) in _MAIN]
    return assumed + [f"{path}{key} = {candidates[key].used}" for key in main]


def _defaults_used(given: Mapping[str, Any], config: Any) -> dict[str, _Default]:
    aliases = config.attribute_map
    named = {aliases.get(key, key) for key in given}
    kind: Any = type(config)
    stated = dict.fromkeys({"head_dim"} & _names_read(kind))  # some models read it without declaring it
    stated |= {field.name: field.default for field in fields(config)}
    found = {}
    for name, default in stated.items():
        used = vars(config).get(aliases.get(name, name), default)
        if aliases.get(name, name) not in named and default in (None, used):
            found[name] = _Default(used, default is not None)
    return found


def _left_open(
    given: Mapping[str, Any], unread: Mapping[str, Any], defaults: Mapping[str, _Default]
) -> dict[str, _Default]:
    """The defaults but for those that an unread key agrees with, and those of a hybrid's experts if it has none."""
    agreed = [(_size_named(key), value) for key, value in unread.items() if _size_named(key)]
    is_dense = not any(map(_OF_EXPERTS.search, given))
    return {
        name: default
        for name, default in defaults.items()
        if (_size_named(name), default.used) not in agreed and not (is_dense and _OF_EXPERTS.search(name))
    }


def _check_sections(given: Mapping[str, Any], unread: Mapping[str, Any], kind: Any, subject: str) -> None:
    left_out = [name for name in kind.sub_configs if name not in given]
    for key, value in unread.items():
        if isinstance(value, Mapping) and (meant := get_close_matches(key, left_out, 1, 0.8)):
            raise InputError(
                f"{subject} has no section '{key[:60]}'. Did you mean '{meant[0]}'? That is left out, so "
                "transformers would take its defaults."
            )


def _check_given_once(given: Mapping[str, Any], unread: Mapping[str, Any], config: Any, subject: str) -> None:
    sizes = {k: v for k, v in given.items() if _is_count(v) and _size_named(k) not in _LENGTHS}
    for key, value in sizes.items():
        conflicts: dict[str, Any] = {}
        if key in unread:
            same = {k: v for k, v in sizes.items() if k not in unread and _size_named(k) == _size_named(key)}
            conflicts = same if _size_named(key) and value not in same.values() else {}
        elif _size_named(key) or key in config.attribute_map or key == "num_labels":
            used = _value(config, key)
            conflicts = dict.fromkeys(_sources(given, config, key, used), used) if used != value else {}
        for other, used in conflicts.items():
            raise InputError(
                f"{subject} gives one size twice: '{key}' says {value}, and '{other}' says {used}. "
                "Remove one, or make them agree."
            )


def _value(config: Any, key: str) -> Any:
    name = config.attribute_map.get(key, key)
    if name in vars(config):  # getattr refuses a size that differs between layers
        return vars(config)[name]
    if isinstance(getattr(type(config), name, None), property):
        return getattr(config, name)
    # An older spelling, which the config's class turns into the present one.
    return next((v for k, v in vars(config).items() if _size_named(k) == _size_named(key)), None)


def _sources(given: Mapping[str, Any], config: Any, key: str, used: Any) -> Iterator[str]:
    """The other keys from which transformers may have taken `used` for `key`: another spelling, or a list."""
    aliases = config.attribute_map
    for other, value in given.items():
        is_alias = aliases.get(other, other) == aliases.get(key, key)
        is_same = is_alias or _size_named(other) == _size_named(key) != ""
        is_listing = isinstance(value, list | Mapping) or (isinstance(value, str) and "pattern" in other)
        if other != key and ((is_same and value == used) or (is_listing and value and len(value) == used)):
            yield other


def _meant_for(key: str, value: Any, defaults: Mapping[str, _Default]) -> str | None:
    """The field that is left out for which this key, which nothing reads, may stand."""
    main = [name for name in defaults if _size_named(name) or name == "tie_word_embeddings"]
    if typo := get_close_matches(key, main, 1, 0.9):
        return typo[0]
    tied = defaults.get("tie_word_embeddings")
    if tied and _TIES.fullmatch(key) and isinstance(value, bool) and value != tied.used:
        return "tie_word_embeddings"
    size = "chosen experts" if key == "top_k" else _size_named(key)
    same = (name for name in defaults if _size_named(name) == size)
    return next(same, None) if size and _holds_sizes(key, value) else None


def _may_be_meant(key: str, value: Any, defaults: Mapping[str, _Default]) -> str | None:
    """A size that is left out, if this key holds one of no known kind."""
    if not _holds_sizes(key, value) or _size_named(key) in _LENGTHS or _NO_SIZE.search(key):
        return None
    sizes = [name for name, default in defaults.items() if _may_stand_for(key, name, default)]
    return next(iter(get_close_matches(key, sizes, 1, 0)), None)


def _may_stand_for(key: str, name: str, default: _Default) -> bool:
    size = _size_named(name)
    if size in _LENGTHS or _NO_SIZE.search(name) or isinstance(default.used, bool):
        return False
    if not size and not _SIZE.fullmatch(name):
        return False
    if size == "KV heads" or default.is_fixed:
        return True
    # Most published configs leave some derived size out, so only a key that sounds like a size casts doubt on one.
    is_width = bool(size) or name.endswith(("_size", "_dim", "_rank"))
    return is_width and not _size_named(key) and bool(_LIKE_A_SIZE.search(key))


def _holds_sizes(key: str, value: Any) -> bool:
    if isinstance(value, float):
        return bool(re.search("mlp|ff|expan", key) and re.search("ratio|mult|factor", key))
    return bool(value) and all(map(_is_count, value if isinstance(value, list) else [value]))


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


@lru_cache(maxsize=4096)
def _size_named(key: str) -> str:
    name = key.rpartition(".")[2]
    return next((size for size, spellings in _SPELLINGS.items() if re.fullmatch(spellings, name)), "")


def _has_experts(kind: Any) -> bool:
    return any(_OF_EXPERTS.search(field.name) for field in fields(kind)) or bool(kind.sub_configs)


def _lacks_grouped_heads(config: Any, kv_heads: int) -> bool:
    names = _names_read(config.__class__)
    if config.sub_configs or "multi_query" in names or any(_size_named(name) == "KV heads" for name in names):
        return False
    return bool(kv_heads != getattr(config, "num_attention_heads", kv_heads))


def _repeats(key: str, value: Any, config: Any, unread: Mapping[str, Any]) -> bool:
    """Whether it only says again a size that the model has."""
    parts = filter(None, (config, *(getattr(config, name, None) for name in config.sub_configs)))
    return bool(_size_named(key)) and any(
        used == value and _size_named(name) == _size_named(key) and not (part is config and name in unread)
        for part in parts
        for name, used in vars(part).items()
    )


def _respells(key: str, value: Any, config: Any, unread: Mapping[str, Any]) -> bool:
    """Whether a size of a similar name has this value, as `in_channels` has that of `in_chans`."""
    similar = get_close_matches(key, vars(config).keys() - unread.keys(), cutoff=0.7)
    return not _size_named(key) and any(vars(config)[name] == value for name in similar)


def _is_read(key: str, kind: Any) -> bool:
    if kind.sub_configs and _size_named(key):  # its source reads these, but from the configs of its parts
        return key in _names_declared(kind)
    is_tower = kind.base_config_key in ("vision_config", "audio_config")
    if is_tower and _size_named(key) in ("width", "MLP", "layers", "heads"):  # its source reads the text's
        return key in _names_declared(kind) or key in kind.attribute_map.values()
    return key in _names_read(kind)


def _names_declared(kind: Any) -> set[str]:
    return {*dir(kind), *kind.attribute_map, *(field.name for field in fields(kind))}


@cache
def _names_read(kind: Any) -> frozenset[str]:
    """The config's fields, and what else its model's source asks it for, as `getattr(config, "head_dim")` does."""
    names = _names_declared(kind) | set(kind.attribute_map.values())
    folder = Path(inspect.getfile(kind)).parent
    for files, owner in (("configuration_*.py", "self"), ("modeling_*.py", "config")):
        for file in folder.glob(files):
            found = re.findall(rf"""["'](\w+)["']|{owner}\.(\w+)""", file.read_text("utf-8"))
            names |= {quoted or dotted for quoted, dotted in found}
    return frozenset(names)
