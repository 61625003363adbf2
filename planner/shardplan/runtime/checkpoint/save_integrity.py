"""Whether a save's files still hold what was written. Its SHA256SUMS is in the format of `sha256sum`."""

import hashlib
import io
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from shardplan.runtime.checkpoint.save_metadata import METADATA, ForbiddenNameError, SaveReader

SUMS = "SHA256SUMS"
_LINE = re.compile(rb"([0-9a-f]{64})  ([\w.]+)")


class DamageError(Exception):
    """Says which file of a save is damaged, and how."""


def sha256(file: Path) -> str:
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_sums(save: Path, sums: Mapping[str, str]) -> None:
    (save / SUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in sorted(sums.items())), "ascii")


def check_sums(save: Path, names: Iterable[str]) -> None:
    lines = (save / SUMS).read_bytes().splitlines() if (save / SUMS).is_file() else []
    matches = [match for line in lines if (match := _LINE.fullmatch(line))]
    if not lines or len(matches) < len(lines):
        raise DamageError(f"its {SUMS} is missing or unreadable")
    sums = {match[2].decode(): match[1].decode() for match in matches}
    for name in names:
        if not (save / name).is_file():
            raise DamageError(f"its {name} is missing")
        if sums.get(name) != sha256(save / name):
            raise DamageError(f"{name} does not match its checksum in {SUMS}")


def check_archives(file: Path, extents: Sequence[tuple[int, int]]) -> None:
    """For a save from before SHA256SUMS. `torch.save` wrote zip archives, whose CRCs `torch.load` ignores."""
    with open(file, "rb") as stream:
        for offset, length in extents:
            stream.seek(offset)
            content = io.BytesIO(stream.read(length))
            try:
                with zipfile.ZipFile(content) as archive:
                    # `set_crc32_options(False)` leaves every CRC zero.
                    is_whole = not any(member.CRC for member in archive.infolist()) or not archive.testzip()
            except Exception:  # zipfile raises whatever the bytes lead to
                is_whole = False
            if not is_whole:
                raise DamageError(f"{file.name} does not match its checksums")


def open_save(save: Path) -> SaveReader:
    """A reader of the tensors, if the metadata is sound and every file that it lists is long enough."""
    try:
        reader = SaveReader(save)
        ends = {name: max(map(sum, extents)) for name, extents in reader.extents.items()}
    except ForbiddenNameError as error:
        raise DamageError(f"its {METADATA} names {str(error)[:100]!r}, which no save does") from error
    except Exception as error:  # unpickling raises whatever the bytes lead to
        raise DamageError(f"its {METADATA} is missing or unreadable") from error
    for name, end in ends.items():
        if not (save / name).is_file() or (save / name).stat().st_size < end:
            raise DamageError(f"{name} is missing or cut short")
    return reader
