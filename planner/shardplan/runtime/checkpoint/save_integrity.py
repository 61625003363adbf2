"""Opens a save without running code from it, and checks that its files still hold what was written."""

import hashlib
import io
import pickle
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata

from shardplan.compat.stored_weights import METADATA_NAMES
from shardplan.errors import InputError

RUN, METADATA, SUMS = "run.pt", ".metadata", "SHA256SUMS"
FORMAT, _FIRST_WITH_SUMS = 3, 3
_SHARD_FILE = re.compile(r"__\d+_\d+\.distcp")
_LINE = re.compile(rb"([0-9a-f]{64})  ([\w.]+)")  # as `sha256sum` writes it


class DamageError(Exception):
    """Says which file of a save is damaged, and how."""


def sha256(file: Path) -> str:
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_sums(save: Path, sums: Mapping[str, str]) -> None:
    (save / SUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in sorted(sums.items())), "ascii")


def _check_sums(save: Path, names: Iterable[str]) -> None:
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


def _check_archives(file: Path, extents: Sequence[tuple[int, int]]) -> None:
    """Checks a save from before SHA256SUMS by the CRCs in its zip archives, which `torch.load` ignores."""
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


def _forbidden(name: str) -> DamageError:
    return DamageError(f"its {METADATA} names {name[:100]!r}, which no save does")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # where the save was first written, which nothing reads
            return lambda *parts: None
        if name not in METADATA_NAMES.get(module, ()):
            raise _forbidden(f"{module}.{name}")
        return super().find_class(module, name)


class SaveReader(FileSystemReader):
    """torch's reader, with a guard on the pickled metadata. torch itself reads each tensor with `weights_only`."""

    def __init__(self, save: Path) -> None:
        """Raises DamageError unless the metadata is sound and every file that it lists is long enough."""
        super().__init__(save)
        self.extents: dict[str, list[tuple[int, int]]] = {}
        """For each shard file, the offset and the length of each tensor in it."""
        try:
            self._metadata: Metadata = _Unpickler(io.BytesIO((save / METADATA).read_bytes())).load()
            for item in self._metadata.storage_data.values():
                if not _SHARD_FILE.fullmatch(item.relative_path):
                    raise _forbidden(item.relative_path)
                self.extents.setdefault(item.relative_path, []).append((item.offset, item.length))
            ends = {name: max(map(sum, extents)) for name, extents in self.extents.items()}
        except DamageError:
            raise
        except Exception as error:  # unpickling raises whatever the bytes lead to
            raise DamageError(f"its {METADATA} is missing or unreadable") from error
        for name, end in ends.items():
            if not (save / name).is_file() or (save / name).stat().st_size < end:
                raise DamageError(f"{name} is missing or cut short")

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata


def open_verified(save: Path) -> tuple[dict[str, Any], SaveReader]:
    """Returns the save's run.pt and a reader of its tensors, once this rank has checked its share of the files."""
    try:
        run: dict[str, Any] = torch.load(save / RUN, map_location="cpu", weights_only=True)
        version = int(run["format"])
    except Exception as error:  # unpickling raises whatever the bytes lead to
        raise DamageError(f"its {RUN} is missing or unreadable") from error
    if version > FORMAT:
        raise InputError(f"{save} is in format {version}; upgrade shardplan, which reads format {FORMAT}.")
    has_sums = version >= _FIRST_WITH_SUMS or (save / SUMS).exists()
    if has_sums:
        _check_sums(save, [RUN, METADATA])
    else:
        _check_archives(save / RUN, [(0, (save / RUN).stat().st_size)])
    reader = SaveReader(save)
    share = sorted(reader.extents)[dist.get_rank() :: dist.get_world_size()]
    if has_sums:
        _check_sums(save, share)
    else:
        for name in share:
            _check_archives(save / name, reader.extents[name])
    return run, reader
