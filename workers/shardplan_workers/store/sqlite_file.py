"""The embedded store's file: private to its user, with a journal that suits its disk."""

import contextlib
import fcntl
import os
import sqlite3
from pathlib import Path

import psutil

from shardplan_workers.store.records import StoreUnavailableError

# The write-ahead log needs memory that all who open the file share, which two hosts do not have. Network and
# cluster file systems are too many to list, so these are the ones known to be local.
_LOCAL = frozenset(
    {"apfs", "bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs", "overlay", "tmpfs", "xfs", "zfs"}
)


def connect(file: Path, former: Path | None = None) -> sqlite3.Connection:
    """Opens the store. If there is none yet, one at `former` is moved here."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        folder = os.open(file.parent, os.O_RDONLY)  # unlike a lock file, all who share the store can open it
        stack.callback(os.close, folder)
        fcntl.flock(folder, fcntl.LOCK_EX)
        if former and former.exists():
            _make_private(former)
            if not file.exists():
                _move(former, file)
        if not file.exists():
            file.touch(0o600)  # SQLite gives its journals the same mode
        _make_private(file)
        database = sqlite3.connect(file, timeout=10, isolation_level=None)
        journal, synchronous = ("WAL", "NORMAL") if _is_local(file) else ("DELETE", "FULL")
        database.executescript(f"PRAGMA journal_mode = {journal}; PRAGMA synchronous = {synchronous};")
        return database


def _is_local(file: Path) -> bool:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[folder] for folder in file.resolve().parents if folder in kinds), "") in _LOCAL


def _make_private(file: Path) -> None:
    """A store that others may write to is shared on purpose, since SQLite makes none so."""
    for path in (file, Path(f"{file}-wal"), Path(f"{file}-shm")):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if (mode := path.stat().st_mode) & 0o044 and not mode & 0o022:
                path.chmod(0o600)


def _move(former: Path, file: Path) -> None:
    """The former file goes only when its copy is whole, and only if no other process has it open."""
    draft = Path(f"{file}.part")
    draft.unlink(missing_ok=True)
    draft.touch(0o600)
    try:
        with (
            contextlib.closing(sqlite3.connect(former, timeout=1, isolation_level=None)) as source,
            contextlib.closing(sqlite3.connect(draft)) as target,
        ):
            source.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = DELETE; BEGIN EXCLUSIVE; COMMIT;"
            )
            source.backup(target)
        draft.rename(file)
    except sqlite3.Error as error:
        draft.unlink()
        raise StoreUnavailableError(
            f"The store {former} cannot be moved to {file}: {error}. Stop any shardplan that still uses it, "
            "or set SHARDPLAN_HOME to its folder to leave it there."
        ) from error
    for suffix in ("", "-shm"):
        Path(f"{former}{suffix}").unlink(missing_ok=True)
