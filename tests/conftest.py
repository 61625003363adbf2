import os
import runpy
from pathlib import Path

import pytest

pytest_plugins = ["tests.tiers"]

# With every core busy, torch's threads spin while they wait for each other: a test of 2 s took 13.
os.environ.setdefault("OMP_NUM_THREADS", "1")

STARTUP = Path(__file__).parent / "startup"
runpy.run_path(str(STARTUP / "sitecustomize.py"))


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Caches go to a folder of the test run, never the user's. The run's workers share its captured graphs."""
    home, run = tmp_path_factory.mktemp("home"), tmp_path_factory.getbasetemp()
    graphs = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "graphs"
    graphs.mkdir(exist_ok=True)
    (home / "graphs").symlink_to(graphs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDPLAN_HOME", str(home))
        patch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)
        yield
