"""The dashboard's own files, and the script that plotly's package carries."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from shardplan.errors import ShardplanError

PLOTLY = "plotly.min.js"
_HERE = Path(__file__).parent


@cache
def files(folder: str) -> dict[str, str]:
    """The text of each file, by its path from this package."""
    found = sorted(path for path in (_HERE / folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(_HERE).as_posix(): path.read_text("utf-8") for path in found}


@cache
def plotly_script() -> str:
    """Found without importing plotly, which is slow and of no use here."""
    if (spec := find_spec("plotly")) is None or spec.origin is None:
        raise ShardplanError("The dashboard's charts need plotly. Run: pip install plotly")
    return (Path(spec.origin).parent / "package_data" / PLOTLY).read_text("utf-8")


@cache
def unwanted_style_ids() -> list[str]:
    """Plotly adds a style sheet for maps, which the policy would refuse, unless an element has its id."""
    return re.findall(r'!document\.getElementById\("([0-9a-f]{64})"\)', plotly_script())
