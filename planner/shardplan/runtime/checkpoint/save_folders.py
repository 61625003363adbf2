"""A folder of numbered saves. A save gets its name by one rename, when all of it is on disk."""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from shardplan.errors import InputError
from shardplan.runtime.checkpoint.save_integrity import METADATA, RUN, SUMS, sha256, write_sums

_SAVE = re.compile(r"save-(\d{6,})")
_UNFINISHED = ".unfinished"
_LIKE_A_SAVE = re.compile(r"save-\d+(\.unfinished)?")


def saves(folder: Path) -> list[Path]:
    """Returns the folder's finished saves, oldest first."""
    # Not glob, which would take an unreadable folder for an empty one.
    paths = folder.iterdir() if folder.exists() else ()
    return sorted((path for path in paths if _SAVE.fullmatch(path.name)), key=_number)


def newest(folder: Path) -> Path | None:
    """Returns the folder's newest save, or the folder if it is one. None means that a run may yet begin there."""
    for path in (folder, *folder.parents):
        if path.is_symlink() and not path.exists():
            raise InputError(f"{path} is a link to {path.readlink()}, which is not there.")
        if path.exists() and not path.is_dir():
            raise InputError(
                f"{path} is a file, not a folder of saves. For safetensors, use parallelize's weights."
            )
    if not _is_save(folder):
        return next(reversed(saves(folder)), None)
    if folder.suffix == _UNFINISHED or not folder.exists():
        raise InputError(f"There is no finished save {folder}. For the newest, load {folder.parent}.")
    return folder


def enclosing_save(folder: Path) -> Path | None:
    """Returns the save that a folder is or lies in. What is written there is never found, and goes with the save."""
    real = folder.resolve()
    numbered = [path for path in real.parents if _LIKE_A_SAVE.fullmatch(path.name)]
    return numbered[-1] if numbered else real if _is_save(real) or _is_save(folder) else None


def begin(folder: Path) -> Path:
    """Makes an empty folder for the next save. Other unfinished ones stay, since another run may be writing them."""
    folder.mkdir(parents=True, exist_ok=True)
    number = max(map(_number, saves(folder)), default=0)
    while True:
        number += 1
        draft = folder / f"save-{number:06}{_UNFINISHED}"
        with suppress(FileExistsError):
            draft.mkdir()
            if not finished(draft).exists():
                return draft
            draft.rmdir()  # another run has just finished a save of this number


def finish(draft: Path, run: bytes, shard_sums: dict[str, str]) -> None:
    """Adds run.pt and the checksums to a draft that holds its tensors, and gives it its final name."""
    (draft / RUN).write_bytes(run)
    write_sums(draft, shard_sums | {name: sha256(draft / name) for name in (RUN, METADATA)})
    for path in (draft / RUN, draft / SUMS, draft):
        flush(path)
    draft.rename(finished(draft))
    flush(draft.parent)


def identity(save: Path) -> str:
    """Returns a digest of the metadata, which holds a random id: another run's save may come to have this name."""
    return sha256(save / METADATA)


def prune(folder: Path, own: Mapping[Path, str], keep: int) -> None:
    """Deletes all but the last `keep` of a run's own saves in this folder. `own` has their identities."""
    named = [save for save in saves(folder.resolve()) if save in own and not save.is_symlink()]
    same = [save for save in named if (save / METADATA).is_file() and own[save] == identity(save)]
    for old in same[:-keep]:
        shutil.rmtree(old.rename(old.with_suffix(_UNFINISHED)))  # no half-deleted save keeps its name


def finished(draft: Path) -> Path:
    return draft.with_suffix("")


def flush(path: Path) -> None:
    """Waits until a file's content, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_save(folder: Path) -> bool:
    """Whether the folder is a save, by its name or, as it may have been renamed, by its files."""
    return bool(_LIKE_A_SAVE.fullmatch(folder.name)) or any((folder / f).is_file() for f in (RUN, METADATA))


def _number(save: Path) -> int:
    return int(save.name.removeprefix("save-"))
