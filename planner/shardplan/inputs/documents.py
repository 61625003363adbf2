"""Reading text and JSON files as people really save them, and writing files atomically."""

import json
import os
import re
from pathlib import Path
from typing import Any

from shardplan.errors import InputError
from shardplan.inputs.surrogates import check_json_escapes, check_unicode

MAX_FILE_BYTES = 256 * 2**20
MAX_COMMENTS = 50_000

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")  # in a program's output that was sent to a file
_MARKDOWN_FENCE = re.compile(r"(\s*+)```\w* *(\n.*\n)```\s*", re.DOTALL)  # copied with a code block
# The closing quote is optional: otherwise each quote inside a string that is cut off would start a new scan.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
# Each takes all that stays, and then one thing to blank.
_COMMENT = re.compile(
    rf"""((?:[^"/#\u00a0\u202f]++|{_STRING}|/(?![/*]))*+)"""
    r"(//[^\n]*|#[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|[\u00a0\u202f]+|\Z)"
)
_TRAILING_COMMA = re.compile(rf"""((?:[^"\[{{,]++|{_STRING}|[\[{{]\s*+,?|,(?!\s*+[\]}}]))*+)(,|\Z)""")
_UNFINISHED_WORD = re.compile(r"[\w.+\-\\]*")


def read_text(path: str | os.PathLike[str], max_bytes: int = MAX_FILE_BYTES) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with `\\n` for every line end."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(max_bytes + 1)
    except FileNotFoundError:
        raise InputError(f"There is no file {path}. Check the name and the folder.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file in it.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes:,} bytes. Check that it is the right file.")
    return text_of(data, path)


def text_of(data: bytes, path: str | os.PathLike[str]) -> str:
    """As `read_text`, for bytes that are at hand. `path` only names them in messages."""
    try:
        # Unicode only: no byte tells one code page from another.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not {error.encoding.upper()} text: line {line} has the byte {error.object[error.start]:#04x}. "
            "It is in another encoding, such as a Windows code page, or is compressed or cut off. Save it as UTF-8."
        ) from None
    text = _COLOUR.sub("", text).lstrip("\ufeff").rstrip("\x1a")
    if _CONTROL.search(text):
        raise InputError(f"{path} holds binary data, not text. If it is compressed, unpack it first.")
    if not text.strip():
        raise InputError(f"{path} is empty. Check that it was saved in full.")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    fenced = _MARKDOWN_FENCE.fullmatch(text)
    return fenced[1] + fenced[2] if fenced else text


def read_json(path: str | os.PathLike[str], what: str, max_bytes: int = MAX_FILE_BYTES) -> Any:
    """The value in a JSON file. `what` names the file's role in messages, such as 'graph'."""
    return parse_json(read_text(path, max_bytes), f"{what} {path}")


def parse_json(text: str, what: str) -> Any:
    """JSON with comments and trailing commas allowed, and a key given twice refused."""
    subject = what[:1].upper() + what[1:] if what.lower().startswith("the ") else f"The {what}"

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            seen: set[str] = set()
            for key, _ in pairs:
                if key in seen:
                    raise InputError(f"{subject} gives the key '{key[:60]}' twice in one object. Remove one.")
                seen.add(key)
        return found

    check_unicode(text, subject)
    try:
        try:
            value = json.loads(text, object_pairs_hook=unique)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated"):
                raise
            for pattern in (_COMMENT, _TRAILING_COMMA):
                text, count = pattern.subn(_blank, text, MAX_COMMENTS + 3)  # the end matches twice
                if count > MAX_COMMENTS + 2:
                    raise InputError(
                        f"{subject} has over {MAX_COMMENTS:,} comments or trailing commas. Save it as plain JSON."
                    ) from None
            value = json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise InputError(f"{subject} {_fault(error)}") from None
    except RecursionError:
        raise InputError(f"{subject} nests too deeply to read. Check that it is the right file.") from None
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{subject} holds a number with thousands of digits. Shorten it.") from None
    check_json_escapes(text, subject)
    return value


def _blank(match: re.Match[str]) -> str:
    """Spaces in place of a comment or comma, so that lines and columns stay true."""
    return match[1] + "\n".join([" " * len(line) for line in match[2].split("\n")])


def _fault(error: json.JSONDecodeError) -> str:
    place = f"line {error.lineno}, column {error.colno}"
    rest = error.doc[error.pos :].strip()
    if not error.doc.strip():
        return "holds no value. Check that it was saved in full."
    unfinished = error.pos > 0 and error.msg != "Extra data" and _UNFINISHED_WORD.fullmatch(rest)
    if unfinished or error.msg.startswith("Unterminated"):
        return f"is cut off at {place}. Copy or save it again in full."
    advice = "Use straight double quotes." if rest[:1] in "'\u2018\u2019\u201c\u201d" else "Mend it there."
    cause = error.msg.removesuffix(" at").lower()
    return f"is not valid JSON at {place}, near {rest.partition(chr(10))[0][:24]!r}: {cause}. {advice}"


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8 so that a reader sees the old file or the new one, never a part."""
    named = Path(os.path.expanduser(path))
    try:
        if named.exists() and not named.is_file():
            named.write_text(text, encoding="utf-8")  # A pipe or /dev/stdout cannot be replaced.
            return
        target = Path(os.path.realpath(named))
        draft = target.with_name(f".{os.urandom(8).hex()}.part")
        try:
            draft.write_text(text, encoding="utf-8", newline="\n")
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except FileNotFoundError:
        raise InputError(f"Cannot write {path}: there is no folder {named.parent}. Make it first.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot write {path}: {cause}. Choose another file.") from None
