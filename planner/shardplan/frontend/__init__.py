"""From PyTorch and Hugging Face models to Graphs. Only `models`, `configs` and `cache` load without torch."""
