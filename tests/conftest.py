import pytest


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Caches go to a folder of the test run, never the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDPLAN_HOME", str(tmp_path_factory.mktemp("home")))
        yield
