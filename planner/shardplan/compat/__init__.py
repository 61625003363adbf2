"""Every private name of torch, transformers and peft that shardplan uses.

Each has a test in tests/compat, which is where to start when admitting a new version of one of them.
"""

import logging

_TORCHAO_NOISE = {"torchao": "Failed to load ", "torch.utils._pytree": "Calling register_constant() on Enum"}


def quiet_torchao() -> None:
    """transformers imports torchao if it is installed, and that logs warnings about parts that we do not use."""
    for name, text in _TORCHAO_NOISE.items():
        logging.getLogger(name).addFilter(_Without(text))


class _Without(logging.Filter):
    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text

    def filter(self, record: logging.LogRecord) -> bool:
        return self._text not in record.getMessage()
