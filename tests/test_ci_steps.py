"""A step of .ci/run that fails in the background fails the run."""

import subprocess

import pytest

from tests.models import ROOT


@pytest.mark.parametrize(
    ("script", "status", "printed"),
    [
        ("start /bin/echo a b; start true; step true; finish /bin/echo a b; finish_all", 0, "a b\n"),
        ("start bash -c 'echo why; exit 3'; start true; finish_all; echo went on", 3, "why\n"),
        ("both() { false; true; }; start both; finish both; echo went on", 1, "FAILED both"),
        ("start sleep 600; step false; echo went on", 1, "not finished: sleep 600"),
        ("start true", 1, "not finished: true"),
    ],
)
def test_a_run_passes_only_if_every_step_was_seen_to_pass(script, status, printed):
    command = ["bash", "-euo", "pipefail", "-c", f". .ci/steps.sh; {script}"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == status and printed in done.stdout and "went on" not in done.stdout
