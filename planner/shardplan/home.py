"""Where caches live, and the fingerprint that keeps them from going stale."""

import hashlib
import os
from functools import cache
from pathlib import Path

import platformdirs


def home() -> Path:
    return Path(os.environ.get("SHARDPLAN_HOME") or platformdirs.user_cache_dir("shardplan")).expanduser()


@cache
def code_digest(*rooms: str) -> str:
    """A hash of these rooms' code and data, so that no change to them can be forgotten in a version number."""
    digest = hashlib.sha256()
    for room in rooms:
        for file in sorted((Path(__file__).parent / room).iterdir()):
            if file.is_file():
                digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
