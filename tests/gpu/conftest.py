import pytest

from shardplan.runtime.devices import usable_gpus


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not usable_gpus():
        pytest.skip("needs a GPU")
