"""Runs the commands of a page under docs/, as a reader would.

Each `sh` and `python` block runs in order, in one folder that has a copy of examples/. A block that needs a GPU, a
cluster or the network is marked in the page, on the line before it: `<!-- not run: it needs Slurm -->`.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.models import ROOT

_BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```(sh|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page):
    """The language and the text of each block that runs."""
    found = _BLOCK.findall((ROOT / "docs" / page).read_text())
    return [(kind, text) for skipped, kind, text in found if not skipped]


def run_page(page, folder, smaller=None, timeout=600):
    """The stdout of each block. `smaller` maps words of the page, such as a model's name, to what runs instead."""
    found, smaller = blocks(page), smaller or {}
    assert found, f"{page} has no commands"
    assert [old for old in smaller if not any(old in text for _, text in found)] == []
    shutil.copytree(ROOT / "examples", folder / "examples", dirs_exist_ok=True)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    outputs = []
    for kind, text in found:
        for old, new in {"./run ": "shardplan ", **smaller}.items():
            text = text.replace(old, str(new))
        command = (
            [sys.executable, "-c", text] if kind == "python" else ["bash", "-euo", "pipefail", "-c", text]
        )
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == 0, f"{text}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
        outputs.append(done.stdout)
    return outputs
