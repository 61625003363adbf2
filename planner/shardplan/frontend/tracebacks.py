"""Finds the model's own code in a stack, so that an error or a warning can name its module and line."""

import sysconfig
import traceback
from functools import cache
from pathlib import Path

import torch

_NOT_THE_MODEL = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


def innermost_module(model: torch.nn.Module, error: BaseException) -> str:
    """The path of the last of the model's modules whose own code led to the error."""
    # export's proxies share `vars` with their modules.
    paths = {id(vars(module)): path for path, module in model.named_modules()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    owners = [f.f_locals.get("self") for f in frames if not f.f_code.co_filename.startswith(_NOT_THE_MODEL)]
    found = [paths.get(id(vars(owner))) for owner in owners if isinstance(owner, torch.nn.Module)]
    return next((path for path in reversed(found) if path is not None), "")


def describe_failure(error: BaseException) -> str:
    """The cause, and the last line of the model's own code on the way to it."""
    cause = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:300]}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_the_models(frame.filename)]
    if not frames:
        return cause
    return f"{cause}\n  at {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}"


def model_line() -> str:
    """The line of the model's own code that is running."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((f"{Path(file).name}, line {line}" for file, line in frames if _is_the_models(file)), "")


@cache
def _is_the_models(file: str) -> bool:
    standard, installed = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
    is_python = file.startswith((standard, "<frozen")) and not file.startswith(installed)
    return not (is_python or file.startswith((*_NOT_THE_MODEL, "<eval")))
