"""Fixtures that run a test once on each back end."""

import pytest

from tests.workers.stack import QUICK, Stack, has_redis

needs_redis = pytest.mark.skipif(not has_redis(), reason="redis-server is not installed")
BACKENDS = ["sqlite", pytest.param("redis", marks=needs_redis)]
any_backend = pytest.mark.parametrize("backend", BACKENDS[:1], indirect=True, scope="module")
"""For a slow test of a job's insides or of a client, which see nothing of the back end."""


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def stack(backend, tmp_path):
    """With nothing started but its store."""
    with Stack(tmp_path, backend, **QUICK) as fresh:
        yield fresh


@pytest.fixture(scope="module")
def service(backend, tmp_path_factory):
    """Running, and shared by a module's tests."""
    with Stack(tmp_path_factory.mktemp(backend), backend, **QUICK | {"lease_seconds": 30}) as shared:
        yield shared.start()
