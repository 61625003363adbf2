"""How many GPUs this process can use."""

import torch


def usable_gpus() -> int:
    """`device_count` alone asks NVML, which also counts GPUs whose driver is too old for torch's CUDA."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0
