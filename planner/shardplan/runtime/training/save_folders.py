"""A folder of numbered saves. A save gets its name by one rename, when all of it is on disk."""

import os
import re
import shutil
from pathlib import Path

RUN = "run.pt"
_SAVE = re.compile(r"save-(\d{6,})")
_UNFINISHED = ".unfinished"


def saves(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("save-*") if _SAVE.fullmatch(path.name)]
    return sorted(found, key=_number)


def newest(folder: Path) -> Path | None:
    """Of a folder of saves, or the save that `folder` itself is."""
    if (folder / RUN).is_file() and folder.suffix != _UNFINISHED:
        return folder
    return next(reversed(saves(folder)), None)


def begin(folder: Path) -> Path:
    """An empty folder for the next save, once those that crashes left are gone."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.glob(f"save-*{_UNFINISHED}"):
        if _SAVE.fullmatch(path.stem):
            shutil.rmtree(path)
    draft = folder / f"save-{max(map(_number, saves(folder)), default=0) + 1:06}{_UNFINISHED}"
    draft.mkdir()
    return draft


def finish(draft: Path, keep: int | None) -> None:
    flush(draft)
    draft.rename(finished(draft))
    flush(draft.parent)
    for old in saves(draft.parent)[:-keep] if keep else ():
        if (old / RUN).is_file() and not old.is_symlink():
            shutil.rmtree(old.rename(old.with_suffix(_UNFINISHED)))  # no half-deleted save keeps its name


def finished(draft: Path) -> Path:
    return draft.with_suffix("")


def flush(path: Path) -> None:
    """A file's content, or a folder's names, reaches the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _number(save: Path) -> int:
    return int(save.name.removeprefix("save-"))
