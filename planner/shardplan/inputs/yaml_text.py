"""YAML read with every value left as text, so that `010` is not octal and `no` is not false."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from shardplan.errors import InputError
from shardplan.inputs.surrogates import SURROGATE_ESCAPE, check_unicode, join_pairs

MAX_DEPTH = 32
MAX_GROWTH = 50
"""With its aliases written out, a file may be this many times as long, and 100,000 characters more."""

# What word processors and web pages put in place of spaces and quotes.
_PASTED = str.maketrans("\u00a0\u202f\u201c\u201d\u2018\u2019", "  \"\"''", "\u200b\ufeff")
_PARSER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader


def parse_yaml(text: str, subject: str) -> Any:
    check_unicode(text, subject)
    try:
        documents = _documents(text.translate(_PASTED), subject)
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{subject} {_fault(error, text)}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{subject} is not valid YAML: {str(error).splitlines()[0]}.") from None
    except InputError:
        raise
    except (ValueError, OverflowError):  # from PyYAML, for \UFFFFFFFF or a tag like !%ED%A0%80
        raise InputError(f"{subject} has an escape that stands for no character. Remove it.") from None
    documents = [document for document in documents if document is not None]
    if len(documents) != 1:
        raise InputError(f"{subject} holds {len(documents)} YAML documents. It must hold one.")
    return documents[0]


def _documents(text: str, subject: str) -> list[Any]:
    """YAML forbids indenting with tabs, so try the widths that editors give them."""
    for width in (2, 4) if "\t" in text else ():
        with suppress(yaml.YAMLError):
            return _Builder(text.expandtabs(width), subject).documents()
    return _Builder(text.expandtabs(8), subject).documents()


def _fault(error: yaml.MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark
    if mark and mark.line < text.rstrip().count("\n") + 1 and "stream" not in (error.problem or ""):
        return (
            f"is not valid YAML at line {mark.line + 1}, column {mark.column + 1}: {error.problem}. "
            "Check the indentation and colons there."
        )
    opened = error.context_mark or mark
    place = f" at line {opened.line + 1}, column {opened.column + 1}" if opened else ""
    return f"is cut off{place}: a bracket or quote is still open, or a key has no colon."


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Builder:
    """Makes values from the parser's events, so that a limit stops the parser as soon as it is passed."""

    def __init__(self, text: str, subject: str) -> None:
        self.subject = subject
        # libyaml refuses even a whole pair of surrogate escapes, which is how JSON writes an emoji.
        parser = yaml.BaseLoader if SURROGATE_ESCAPE.search(text) else _PARSER
        self.events: Iterator[Any] = yaml.parse(text, parser)
        self.anchors: dict[str, tuple[Any, int, int]] = {}
        """Each with its value, size and levels."""
        self.deepest = 0
        self.size, self.most = 0, 100_000 + MAX_GROWTH * len(text)
        """The characters so far, with every alias written out."""

    def fault(self, reason: str) -> InputError:
        return InputError(f"{self.subject} {reason}")

    def documents(self) -> list[Any]:
        return [self.value(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent)]

    def value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self.alias(event, depth)
        start, deepest_before, self.deepest = self.size, self.deepest, 0
        self.grow(event, 1 + len(getattr(event, "value", "")), depth)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            value = None if event.value in ("", "~", "null") else event.value
            if value and not value.isascii():
                value = join_pairs(value, self.subject, _line(event))
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, depth + 1) for item in self.members()]
        else:
            value = self.mapping(depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = value, self.size - start, self.deepest - depth
        self.deepest = max(self.deepest, deepest_before)
        return value

    def alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self.anchors:
            raise self.fault(
                f"has the alias *{event.anchor[:60]} on line {_line(event)}, which is "
                "not defined above, or contains itself. Put quotes round a value that starts with *."
            )
        value, size, levels = self.anchors[event.anchor]
        self.grow(event, size, depth + levels)
        return value

    def grow(self, event: Any, size: int, depth: int) -> None:
        self.size, self.deepest, line = self.size + size, max(self.deepest, depth), _line(event)
        if depth > MAX_DEPTH:
            raise self.fault(f"nests too deeply on line {line}: the limit is {MAX_DEPTH} levels.")
        if self.size > self.most:
            raise self.fault(
                f"has aliases that make it over {MAX_GROWTH} times as long, by line {line}. "
                "Use fewer aliases within aliases."
            )

    def members(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for event in self.members():
            key, line = self.value(event, depth), _line(event)
            if isinstance(key, list | dict):
                raise self.fault(f"has a list or mapping as a key on line {line}. Use a plain word.")
            key = key or getattr(event, "value", "")
            if key in own:
                raise self.fault(f"gives the key '{key[:60]}' again on line {line}. Remove one.")
            own[key] = self.value(next(self.events), depth)
        sources = own["<<"] if isinstance(own.get("<<"), list) else [own.get("<<")]
        if not all(isinstance(source, dict) for source in sources):
            return own
        del own["<<"]
        return {key: item for source in (*reversed(sources), own) for key, item in source.items()}
