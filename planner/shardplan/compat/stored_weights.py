"""How torch and transformers initialise, name and store a model's tensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

RESET_METHODS = ("reset_parameters", "_reset_parameters")
"""With these, one of torch's modules initialises its own tensors."""
INIT_EACH_METHOD = "_init_weights"
"""With this, a transformers model initialises the module that it is given."""
METADATA_NAMES = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    # BytesStorageMetadata must stay out: torch unpickles the items that it describes with no restriction.
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}
"""By module, all that the pickled metadata of a distributed checkpoint of tensors names."""


def is_persistent(module: Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def ignorable_keys(module: Module) -> Iterable[str]:
    """Returns the patterns of the stored names that a transformers model has no use for."""
    return vars(module).get("_keys_to_ignore_on_load_unexpected") or ()


def load_conversions(model: Module) -> tuple[list[Any], list[Any]]:
    """Returns the renamings and the converters that transformers applies to the model's stored tensors."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    mapping = get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    return renamings, [each for each in mapping if isinstance(each, WeightConverter)]
