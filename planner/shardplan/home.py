"""Where caches and the embedded store live, and the fingerprint that keeps caches from going stale."""

import hashlib
import os
from functools import cache
from pathlib import Path

import platformdirs


def home() -> Path:
    """For caches, which may be deleted at any time."""
    return Path(os.environ.get("SHARDPLAN_HOME") or platformdirs.user_cache_dir("shardplan")).expanduser()


def data_home() -> Path:
    """For what must last, such as named plans."""
    return Path(os.environ.get("SHARDPLAN_HOME") or platformdirs.user_data_dir("shardplan")).expanduser()


@cache
def code_digest() -> str:
    """A hash of the planner's code and data, so that no change to them can be forgotten in a version number."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parent.rglob("*")):
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
