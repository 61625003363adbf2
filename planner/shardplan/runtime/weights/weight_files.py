"""Safetensors files, from which a rank reads just its slices."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shardplan.errors import InputError
from shardplan.inputs.documents import read_json
from shardplan.inputs.hub_ids import HubId
from shardplan.runtime.dtensors import as_index

Weights = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

SINGLE, INDEX, ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"
FLOATS = ("F16", "BF16", "F32", "F64")


@dataclass(frozen=True)
class Stored:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, ranges: Sequence[tuple[int, int]], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Reads one slice. The file is mapped for this slice alone, so its pages do not add up in the process."""
        part = torch.empty([end - start for start, end in ranges], dtype=dtype, device=device)
        if part.numel():
            with _opened(self.file) as file:
                values = file.get_slice(self.key)[as_index(ranges)] if ranges else file.get_tensor(self.key)
                part.copy_(values)
        return part


def stored_tensors(weights: Weights) -> dict[str, Stored]:
    """Lists the tensors from the files' headers. Of several places, a later one wins."""
    places: Sequence[Any] = weights if isinstance(weights, list | tuple) else [weights]
    if not all(isinstance(place, str | os.PathLike) and place for place in places):
        raise InputError("weights is a safetensors file, a folder or a Hugging Face id, or a list of them.")
    found: dict[str, Stored] = {}
    for place in places:
        here: dict[str, Stored] = {}
        for path in _files(os.fspath(place)):
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118 - it is no mapping
                    if key in here:
                        raise InputError(
                            f"Both {here[key].file} and {path} hold '{key}'. Name one file, or an index."
                        )
                    header = file.get_slice(key)
                    here[key] = Stored(path, key, tuple(header.get_shape()), header.get_dtype())
        found |= here
    return found


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"Cannot read {path} as safetensors ({error}). It may be cut short, a Git LFS pointer, or another format."
        ) from error


def _files(place: str) -> list[Path]:
    path = Path(place).expanduser()
    if path.is_dir():
        if known := next((path / name for name in (SINGLE, INDEX, ADAPTER) if (path / name).is_file()), None):
            return _files(str(known))
        if files := sorted(path.glob("*.safetensors")):
            return files
        raise InputError(
            f"There is no safetensors file in {path}. For a folder from shardplan.save, use shardplan.load; "
            "convert a pytorch_model.bin with transformers' save_pretrained."
        )
    if path.is_file():
        files = [path.parent / name for name in _listed(path)] if path.suffix == ".json" else [path]
        if absent := next((file for file in files if not file.is_file()), None):
            raise InputError(f"{path} lists {absent.name}, which is not there.")
        return files
    if (hub_id := HubId.parse(place)) and path.suffix not in (".safetensors", ".json"):
        return _downloaded(hub_id)
    raise InputError(f"There is no file or folder '{place}' to read weights from.")


def _listed(index: Path) -> list[str]:
    document = read_json(index, "index")
    files = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise InputError(f"{index} is not a safetensors index: it has no 'weight_map' of file names.")
    if outside := next((n for n in files.values() if Path(n).is_absolute() or ".." in Path(n).parts), None):
        raise InputError(f"{index} lists '{outside}', which is outside its folder.")
    return sorted(set(files.values()))


def _downloaded(name: HubId) -> list[Path]:
    """Fetches from the Hub. A host's ranks share its cache, whose locks let one of them download."""
    from huggingface_hub.errors import EntryNotFoundError

    reason = ""
    for wanted in (SINGLE, INDEX, ADAPTER):
        try:
            path = name.download(wanted)
            return [name.download(file) for file in _listed(path)] if wanted == INDEX else [path]
        except Exception as error:  # the Hub's client raises its own errors, and those of its HTTP library
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
            if not isinstance(error, EntryNotFoundError):
                break
    raise InputError(
        f"'{name}' is not a file or a folder, and the Hugging Face Hub gave no safetensors for it ({reason})."
    )
