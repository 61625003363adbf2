"""Numbers of tokens as people say them, and a batch that is given in tokens."""

import re
from typing import Any

from shardplan.errors import InputError
from shardplan.inputs.units import parse_count, parse_ratio

_POWERS = {"k": 1, "thousand": 1, "m": 2, "million": 2, "b": 3, "g": 3, "billion": 3, "t": 4, "trillion": 4}
_NOUN = r"\s*tok(?:ens?)?"


def names_tokens(value: Any) -> bool:
    return isinstance(value, str) and bool(re.search(rf"{_NOUN}$", value[-20:].strip().lower()))


def parse_tokens(value: Any, what: str, base: int = 1000) -> int:
    """`2T`, `1.4 trillion tokens`, `300B` or `2e12`. K, M, B and T are powers of `base`; Ki and Mi, of 1024."""
    subject, text = what.capitalize(), str(value).strip().lower()
    text = re.sub(rf"{_NOUN}$", "", text) if len(text) <= 80 else ""
    found = re.fullmatch(rf"(.*?[\d.])\s*({'|'.join(_POWERS)})(i?)", text)
    if found:
        scale = (1024 if found[3] else base) ** _POWERS[found[2]]
        count: int = round(parse_ratio(found[1], what) * scale)
    elif re.search(r"\d$", text):
        count = parse_count(text, what)
    else:
        raise InputError(f"{subject} is '{str(value)[:60]}', which is no count like 4M, 300B or 2T.")
    if count < 1:
        raise InputError(f"{subject} must be at least one token.")
    return count


def samples_in(tokens: int, seq: int | None, model: str) -> int:
    if not seq:
        raise InputError(f"{model} has no sequence, so give its batch in samples, with --batch.")
    samples, left = divmod(tokens, seq)
    if left:
        near = " or ".join(f"{n * seq:,} ({n:,} samples)" for n in (samples, samples + 1) if n)
        raise InputError(
            f"A batch of {tokens:,} tokens is no whole number of sequences of {seq:,}. Give {near}."
        )
    return samples
