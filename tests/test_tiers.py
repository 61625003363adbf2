"""The choice of a tier, tried on a small suite with a table of its own."""

import re
import subprocess
import sys

import pytest

from tests.models import ROOT

CONFTEST = """
from tests import tiers
pytest_plugins = ["tests.tiers"]
tiers.TIERS = {"test_a.py": tiers.SLOW, "test_a.py::test_*[1]": tiers.QUICK}
tiers.LONGEST_FIRST = ["test_b.py"]
"""
CASES = "import pytest\n@pytest.mark.parametrize('n', [1, 2])\ndef test_it(n): pass\n"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "pytest.ini").write_text(f"[pytest]\npythonpath = '{ROOT}'\n")
    for name, text in {"conftest.py": CONFTEST, "test_a.py": CASES, "test_b.py": CASES}.items():
        (tmp_path / name).write_text(text)

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-rpE", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        passed = re.findall(r"^PASSED test_(\w)\.py::test_it\[(\d)", done.stdout, re.MULTILINE)
        return done, " ".join(map("".join, passed))

    return run


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--quick", "b1 b2 a1"),
        ("--quick --slow", "a2"),
        ("--quick test_a.py", "a1 a2"),
        ("--slow -k test_b", "b1 b2"),
    ],
)
def test_each_test_is_in_one_tier_and_a_named_one_runs_in_either(run, arguments, expected):
    done, passed = run(*arguments.split())
    assert (done.returncode, passed) == (0, expected), done.stdout + done.stderr


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_pattern_that_matches_nothing_fails_a_whole_run(run, tmp_path, workers):
    (tmp_path / "test_a.py").write_text("def test_renamed(): pass\n")
    done, _ = run("--quick", "-p", "xdist.plugin", "-n", workers)
    assert done.returncode and "tests/tiers.py: test_a.py::test_*[1]" in done.stdout, (
        done.stdout + done.stderr
    )
