"""YAML read with every value left as text, so that `010` is not octal and `no` is not false."""

from contextlib import suppress
from typing import Any

import yaml

from shardplan.errors import InputError

# What word processors and web pages put in place of spaces and quotes.
_PASTED = str.maketrans("\u00a0\u202f\u201c\u201d\u2018\u2019", "  \"\"''", "\u200b\ufeff")


def parse_yaml(text: str, subject: str) -> Any:
    try:
        documents = [_value(node, subject, {}) for node in _compose(text.translate(_PASTED))]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        if "stream" in (error.problem or ""):
            raise InputError(f"{subject} is cut off{place}: a bracket or quote is still open.") from None
        raise InputError(
            f"{subject} is not valid YAML{place}: {error.problem}. Check the indentation and colons there."
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{subject} is not valid YAML: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise InputError(f"{subject} nests too deeply, or contains itself. Write it out plainly.") from None
    documents = [document for document in documents if document is not None]
    if len(documents) != 1:
        raise InputError(f"{subject} holds {len(documents)} YAML documents. It must hold one.")
    return documents[0]


def _compose(text: str) -> list[yaml.Node]:
    """YAML forbids indenting with tabs, so try the widths that editors give them."""
    for width in (2, 4) if "\t" in text else ():
        with suppress(yaml.YAMLError):
            return list(yaml.compose_all(text.expandtabs(width), yaml.BaseLoader))
    return list(yaml.compose_all(text.expandtabs(8), yaml.BaseLoader))


def _value(node: yaml.Node, subject: str, seen: dict[int, Any]) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.value in ("", "~", "null") else node.value
    if id(node) not in seen:  # An alias is read once, however often it is used.
        if isinstance(node, yaml.SequenceNode):
            seen[id(node)] = [_value(item, subject, seen) for item in node.value]
        else:
            seen[id(node)] = _mapping(node, subject, seen)
    return seen[id(node)]


def _mapping(node: yaml.Node, subject: str, seen: dict[int, Any]) -> dict[str, Any]:
    own: dict[str, Any] = {}
    for key, item in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{subject} has a list or mapping as a key on line {line}. Use a plain word.")
        if key.value in own:
            raise InputError(f"{subject} gives the key '{key.value}' again on line {line}. Remove one.")
        own[key.value] = _value(item, subject, seen)
    merged: dict[str, Any] = own.pop("<<") if isinstance(own.get("<<"), dict) else {}
    return merged | own
