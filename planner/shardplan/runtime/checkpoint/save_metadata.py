"""Reads the `.metadata` of a distributed checkpoint, which is a pickle, without running code that it names."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata

METADATA = ".metadata"
_SHARD_FILE = re.compile(r"__\d+_\d+\.distcp")
# BytesStorageMetadata must stay out: a save has only tensors, and torch unpickles other items with no restriction.
_ALLOWED = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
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


class ForbiddenNameError(pickle.UnpicklingError):
    """The pickle names a function, a class or a file that no save has."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":  # where the save was first written, which nothing reads
            return lambda *parts: None
        if name not in _ALLOWED.get(module, ()):
            raise ForbiddenNameError(f"{module}.{name}")
        return super().find_class(module, name)


class SaveReader(FileSystemReader):
    """torch's reader, but for the metadata. torch itself reads each tensor with `weights_only`."""

    def __init__(self, save: Path) -> None:
        super().__init__(save)
        with open(save / METADATA, "rb") as file:
            self._metadata: Metadata = _Unpickler(file).load()
        self.extents: dict[str, list[tuple[int, int]]] = {}
        """For each shard file, the offset and the length of each tensor in it."""
        for item in self._metadata.storage_data.values():
            self.extents.setdefault(item.relative_path, []).append((item.offset, item.length))
        if odd := [name for name in self.extents if not _SHARD_FILE.fullmatch(name)]:
            raise ForbiddenNameError(odd[0])

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata
