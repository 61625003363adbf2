"""Refusing half a surrogate pair, which a Python string can hold but UTF-8, pydantic and files cannot."""

import re
from collections.abc import Mapping

from shardplan.errors import InputError

SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")
# A whole pair and an escaped backslash are matched only to be stepped over.
_ESCAPE = re.compile(r"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|u([dD][89a-fA-F]..))")


def check_unicode(value: object, subject: str, levels: int = 4) -> None:
    """Refuse a surrogate in a string, or in the keys and items of containers that nest up to `levels` deep."""
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise _half_pair(subject, ord(value[error.start])) from None
    elif levels and isinstance(value, Mapping | list | tuple):
        for item in (*value, *value.values()) if isinstance(value, Mapping) else value:
            check_unicode(item, subject, levels - 1)


def check_json_escapes(text: str, subject: str) -> None:
    """Refuse an escape of half a pair in valid JSON. Scanning the text is far quicker than walking its values."""
    if SURROGATE_ESCAPE.search(text):
        for escape in _ESCAPE.finditer(text):
            if escape[1]:
                raise _half_pair(subject, int(escape[1], 16), text.count("\n", 0, escape.start()) + 1)


def join_pairs(text: str, subject: str, line: int) -> str:
    """Replace each surrogate pair by the character that it encodes, and refuse half a pair."""
    try:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le")
    except UnicodeDecodeError as error:
        code = int.from_bytes(error.object[error.start : error.start + 2], "little")
        raise _half_pair(subject, code, line) from None


def _half_pair(subject: str, code: int, line: int = 1) -> InputError:
    place = f" on line {line}" if line > 1 else ""  # A row of JSON Lines is parsed alone, as line 1.
    return InputError(
        f"{subject} has \\u{code:04x}{place}, which is no character: it is half of a surrogate pair, or stands "
        "for a byte that is not UTF-8. Write the whole character, in UTF-8."
    )
