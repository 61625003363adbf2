"""The wheel must carry the presets, and work away from the checkout."""

import json
import os
import re
import subprocess
import sys
import tomllib

from packaging.requirements import Requirement
from packaging.version import Version

from tests.models import ROOT


def test_the_installed_wheel_plans_gpt2_outside_the_checkout(tmp_path):
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--target", tmp_path / "site", ROOT], check=True)
    script = (
        "import shardplan, shardplan_service.cli.main as cli; assert 'site' in shardplan.__file__; cli.main()"
    )
    command = [sys.executable, "-c", script, "plan", "gpt2", "--cluster", "h100:2", "--json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, check=True)
    assert json.loads(done.stdout)["workload"]["parameter_count"] == 124_439_808


def test_the_cuda_image_has_the_c_compiler_that_triton_calls_and_runs_as_no_root():
    stage = (ROOT / "docker/Dockerfile").read_text().partition("AS worker-cuda\n")[2].partition("\nFROM")[0]
    (packages,) = re.findall(r"apt-get install ([^&\n]*)", stage)
    assert {"gcc", "libc6-dev"} <= set(packages.split())
    assert re.findall(r"^USER (\S+)", stage, re.MULTILINE) == ["root", "10001"]


def test_only_the_tested_series_of_torch_and_transformers_are_admitted():
    """We use their private names. The tests run on the lock's versions, and `.ci/newest-torch` on its own."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    admitted = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    pins = (ROOT / "requirements.lock").read_text() + (ROOT / ".ci/newest-torch").read_text()
    for name in ("torch", "transformers"):
        tested = [Version(text) for text in re.findall(rf"\b{name}==(\d[\d.]+)", pins)]
        assert tested and all(version in admitted[name] for version in tested)
        series = {
            (major, minor)
            for major in range(8)
            for minor in range(60)
            if f"{major}.{minor}.9" in admitted[name]
        }
        assert series == {version.release[:2] for version in tested}
