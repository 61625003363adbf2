"""Which keys attention's queries see, as far as a graph tells, and how many scores that leaves to compute.

The operator's operands are the query, the key and the value, and then the optional ones numbered here.
`frontend/ops/attention.py` says what each means.
"""

from dataclasses import dataclass

from shardplan.graph.nodes import Call

MASK, SINKS, SEGMENTS, BLOCKS = range(3, 7)
BLOCK = 512
"""The most queries at a time, where a kernel needs a mask with a row for each."""
DOCUMENT_LENGTH = "document_length"
"""The attribute of attention over packed documents: how long they are taken to be, or 0 if that is not known."""
SEGMENT_LENGTHS = "segment_length", DOCUMENT_LENGTH
"""The attributes that only the price reads."""


def has(call: Call, slot: int) -> bool:
    return slot < len(call.shapes) and call.shapes[slot] is not None


def has_patterns(call: Call) -> bool:
    """Whether it has sinks, segments, blocks, extra keys or a window both ways, which a plan announces."""
    is_two_way = call.attrs.get("window") and not call.attrs.get("is_causal")
    return bool(is_two_way or extra_keys(call)) or any(call.shapes[SINKS:])


def extra_keys(call: Call) -> int:
    """The number of keys that follow the sequence's own, such as summaries of it."""
    return call.operand(MASK)[-1] if call.attrs.get("extra_keys") else 0


@dataclass(frozen=True, slots=True)
class Reach:
    """A sequence of equal documents, each cut into equal segments. Counts are areas: a causal square is half."""

    is_causal: bool
    tokens: int
    document: int
    segment: int
    window: int

    @staticmethod
    def of(call: Call) -> "Reach":
        tokens = max(call.operand(1)[-2] - extra_keys(call), 1)
        document = min(call.attrs.get(DOCUMENT_LENGTH) or tokens, tokens)
        segment = min(call.attrs.get("segment_length") or document, document)
        window = min(call.attrs.get("window") or segment, segment)
        return Reach(bool(call.attrs.get("is_causal")), tokens, document, segment, window)

    def scores(self, start: int, stop: int) -> float:
        """Of the queries in this range."""
        return self._before(stop) - self._before(start)

    def segment_at(self, position: int) -> range:
        document = position - position % self.document
        start = position - (position - document) % self.segment
        return range(start, min(start + self.segment, document + self.document, self.tokens))

    def _before(self, position: int) -> float:
        if position <= 0:
            return 0.0
        last = self.segment_at(position - 1)
        documents, rest = divmod(last.start, self.document)
        whole = documents * self._of_document(self.document) + self._of_document(rest)
        return whole + self._of_segment(len(last), position - last.start)

    def _of_document(self, length: int) -> float:
        count, rest = divmod(length, self.segment)
        return count * self._of_segment(self.segment, self.segment) + self._of_segment(rest, rest)

    def _of_segment(self, length: int, queries: int) -> float:
        """Of its first queries."""
        ahead = 0 if self.is_causal else self._behind(length) - self._behind(length - queries)
        return self._behind(queries) + ahead

    def _behind(self, queries: int) -> float:
        return (queries**2 - max(queries - self.window, 0) ** 2) / 2
