"""The error of code that a graph cannot hold, which `capture` answers by making its module opaque."""

from shardplan.errors import InputError


class NoGraphError(InputError):
    """Some code of this module has no form in a graph."""

    def __init__(self, module: str, cause: str) -> None:
        super().__init__(f"Cannot trace '{module or 'forward'}': {cause}")
        self.module, self.cause = module, cause


class CannotRunError(InputError):
    """The model's own code fails on its example inputs."""
