from tests.workers.fixtures import backend, stack  # noqa: F401
