"""`save` and `load`: a run's state as one of torch's distributed checkpoints, which any other plan can read."""

import io
import os
import pickle
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.optim import Optimizer

from shardplan.errors import InputError, ShardplanError
from shardplan.runtime.checkpoint import optimizer_state, save_folders
from shardplan.runtime.checkpoint.save_integrity import FORMAT, DamageError, SaveReader, open_verified, sha256
from shardplan.runtime.comm.together import gathered, together
from shardplan.runtime.consensus import first_differing
from shardplan.runtime.module.parallelized import Runner, runner_of
from shardplan.runtime.weights.filling import listed

Place = str | os.PathLike[str]


def save(
    folder: Place,
    model: torch.nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
    keep: int | None = None,
    frozen: bool = True,
) -> Path:
    """On every rank: adds a save to a folder that all ranks share, and gives its path. A crash harms no earlier one.

    `extra` is rank 0's plain values and tensors, such as the step or a scheduler's state. With `keep`, only so many
    stay of the folder's saves that this model wrote or resumed from. Without `frozen`, frozen parameters that
    `weights` or the seed gives again are left out.
    """
    root, runner, first = place(folder, "save"), runner_of(model, "save"), dist.get_rank() == 0
    changed, sources = runner.origins.changed(), runner.origins.sources
    left_out = [n for n in runner.shards.layouts if not frozen and n in sources and n not in changed]
    checksums = runner.origins.fingerprints(left_out)
    with together():
        if keep is not None and (not isinstance(keep, int) or keep < 1):
            raise InputError(f"keep is a number of saves, at least 1, or None for all; not {keep!r}.")
        shards, settings = optimizer_state.split(runner.shards, optimizer)
    stages: list[Any] = gathered(settings, runner.groups.across()) if runner.groups.stages > 1 else [settings]
    with together():
        run = _serialised(
            {
                "format": FORMAT,
                "shapes": _shapes(runner),
                "left_out": {name: sources[name] for name in left_out},
                "checksums": checksums,
                "changed": sorted(changed),
                "optimizer": optimizer_state.joined_settings(stages) if any(stages) else None,
                "random": (runner.seed, runner.calls),
                "extra": dict(extra or {}),
                "modules": {path: module.get_extra_state() for path, module in _stateful(model).items()},
            }
        )
    draft, failure = None, f"Cannot save to {root}"
    with together(), file_errors(failure):
        if first and (outer := save_folders.enclosing_save(root)):
            raise InputError(
                f"{failure}: {outer} is one save, not a folder of saves. Save to {outer.parent}."
            )
        draft = save_folders.begin(root) if first else None
    draft = Path(gathered(draft)[0])
    state = {"model": _without(runner.shards.state(), left_out), "optimizer": shards}
    try:
        _write(draft, state, run, failure)
    except Exception:
        if first:
            shutil.rmtree(draft, ignore_errors=True)
        raise
    done = save_folders.finished(draft)
    with together(), file_errors(f"Saved {done}, but cannot delete the older saves"):
        if first:
            runner.saves[done.resolve()] = save_folders.identity(done)
            if keep:
                save_folders.prune(root, runner.saves, keep)
    return done


def _write(draft: Path, state: dict[str, Any], run: bytes, failure: str) -> None:
    """On every rank: fills the draft, and gives it its final name."""
    with file_errors(failure):
        dcp.save(state, checkpoint_id=draft)  # type: ignore[attr-defined]
    with together(), file_errors(failure):
        own = {file.name: sha256(file) for file in draft.glob(f"__{dist.get_rank()}_*.distcp")}
    sums = {name: digest for part in gathered(own) for name, digest in part.items()}
    with together(), file_errors(failure):
        if dist.get_rank() == 0:
            try:
                SaveReader(draft)
            except DamageError as error:
                raise ShardplanError(f"{failure}: {error}. Every rank must see the same folder.") from error
            save_folders.finish(draft, run, sums)


def load(
    folder: Place, model: torch.nn.Module, optimizer: Optimizer | None = None, *, missing_ok: bool = False
) -> dict[str, Any]:
    """On every rank: restores the folder's newest save, or the one named, under the model's present plan.

    Gives the save's `extra`. With `missing_ok`, a folder with no save yet changes nothing and gives an empty dict.
    """
    root, runner = place(folder, "load"), runner_of(model, "load")
    with together(), file_errors(f"Cannot read {root}"):
        found = save_folders.newest(root)
    names = gathered(found and found.name)
    if odd := first_differing(names):
        raise InputError(
            f"In {root}, rank 0 finds {names[0] or 'no save'} and rank {odd} {names[odd] or 'no save'}. "
            "Every rank must see the same folder."
        )
    if found is None:
        if missing_ok:
            return {}
        raise InputError(f"There is no finished save in {root}. For safetensors, use parallelize's weights.")
    with together(), file_errors(f"Cannot read {found}"):
        run, reader = _verified(found)
    with together():
        tensors, shapes = runner.shards.state(), _shapes(runner)
        settings = run["optimizer"] and optimizer_state.stage_settings(run["optimizer"], tensors)
        try:
            _check(run, shapes)
            if optimizer is not None and settings is None:
                raise InputError("it was saved with no optimizer")
            shards = {} if optimizer is None else optimizer_state.empty(runner.shards, optimizer, settings)
        except InputError as error:
            raise InputError(f"{found} does not suit this run: {str(error).rstrip('.')}.") from error
    _check_left_out(found, run, runner)
    state = {"model": _without(tensors, list(run["left_out"])), "optimizer": shards}
    with file_errors(f"Cannot load {found}"):
        dcp.load(state, storage_reader=reader)  # type: ignore[attr-defined]
    if optimizer is not None:
        optimizer_state.restore(runner.shards, optimizer, settings, shards)
    for path, module in _stateful(model).items():
        if path in run.get("modules", ()):  # an earlier release did not save these
            module.set_extra_state(run["modules"][path])
    runner.seed, runner.calls = run["random"]
    runner.origins.restored(shapes.keys() - run["left_out"].keys(), set(run.get("changed", ())))
    with together(), file_errors(f"Cannot read {found}"):
        if dist.get_rank() == 0:
            runner.saves[found.resolve()] = save_folders.identity(found)
    return dict(run["extra"])


def place(folder: object, caller: str) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise InputError(f"{caller} takes a folder first, then the model.")
    return Path(folder).expanduser()


@contextmanager
def file_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardplanError(f"{failure}: {error}.") from error
    except CheckpointException as error:  # torch raises it on every rank, if any fails
        rank, (cause, _) = min(error.failures.items())
        raise ShardplanError(f"{failure}: on rank {rank}, {type(cause).__name__}: {cause}") from error


def _stateful(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Returns the modules that have extra state."""
    stock = torch.nn.Module.get_extra_state
    return {path: part for path, part in model.named_modules() if type(part).get_extra_state is not stock}


def _shapes(runner: Runner) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in runner.shards.state(all_stages=True).items()}


def _without(tensors: Mapping[str, Tensor], names: list[str]) -> dict[str, Tensor]:
    return {name: tensors[name].detach() for name in sorted(tensors.keys() - names)}


def _serialised(run: Mapping[str, Any]) -> bytes:
    """Returns the bytes of run.pt. What could not be read back is refused now, not at the resume."""
    file = io.BytesIO()
    try:
        torch.save(run, file)
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise InputError(
            "extra, the modules' extra state and the optimizer's settings may hold only numbers, texts, tensors, and "
            "lists and dicts of them. For a scheduler or a loader, pass its state_dict()."
        ) from error
    return file.getvalue()


def _verified(save: Path) -> tuple[dict[str, Any], SaveReader]:
    try:
        return open_verified(save)
    except DamageError as error:
        advice = ""
        if earlier := [other for other in save_folders.saves(save.parent) if other.name < save.name]:
            advice = f" Move it out of {save.parent} and load that folder to resume from {earlier[-1].name}."
        raise InputError(f"{save} is damaged: {error}.{advice}") from error


def _check(run: Mapping[str, Any], ours: Mapping[str, tuple[int, ...]]) -> None:
    shapes = run["shapes"]
    if missing := [name for name in ours if name not in shapes]:
        raise InputError(f"it lacks {listed(missing)}")
    if unknown := [name for name in shapes if name not in ours]:
        raise InputError(f"the model has no {listed(unknown)}")
    for name, shape in ours.items():
        if shapes[name] != shape:
            raise InputError(f"'{name}' has the shape {list(shapes[name])} there, and {list(shape)} here")


def _check_left_out(save: Path, run: Mapping[str, Any], runner: Runner) -> None:
    """A collective: raises on every rank if the frozen parameters that the save leaves out have other values here."""

    def needs(names: list[str]) -> str:
        seeds = {run["left_out"][name] for name in names}
        sources = sorted("the same weights" if seed is None else f"seed={seed}" for seed in seeds)
        return f"parallelize needs {' and '.join(sources)}"

    if "checksums" not in run:  # format 1
        if names := list(run["left_out"]):
            warnings.warn(
                f"{save} leaves out {listed(names)} with no checksums, so they cannot be checked: {needs(names)}.",
                stacklevel=3,
            )
    elif names := runner.origins.differing(run["checksums"]):
        raise InputError(
            f"{save} does not suit this run: it leaves out the frozen {listed(names)}, whose values differ here, "
            f"so {needs(names)}, as in the run that saved it."
        )
