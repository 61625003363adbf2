"""The wheel must carry the presets, and work away from the checkout."""

import json
import os
import subprocess
import sys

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
