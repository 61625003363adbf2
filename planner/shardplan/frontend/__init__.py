"""From PyTorch and Hugging Face models to Graphs. Only `models`, `configs` and `cache` load without torch."""

from shardplan.compat import quiet_torchao

quiet_torchao()
