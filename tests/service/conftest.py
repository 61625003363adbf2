from tests.workers.fixtures import backend, service, stack  # noqa: F401
