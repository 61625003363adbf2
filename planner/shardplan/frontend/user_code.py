"""Models given as `file.py:function`."""

import contextlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch

from shardplan.errors import InputError, ShardplanError, suggestion
from shardplan.frontend.recording.discovery import capture_any
from shardplan.frontend.recording.script import OUTSIDE
from shardplan.frontend.sibling_modules import imports_beside
from shardplan.frontend.tracebacks import describe_failure
from shardplan.graph.graph import Graph


def capture_function(file: Path, name: str) -> Graph:
    """Builds the model on the meta device, so that it takes no memory, or for real if it needs values."""
    label = f"{file.name}:{name}"
    # The user's prints must not end up in --json.
    with contextlib.redirect_stdout(sys.stderr), imports_beside(file):
        function = _load(file, name)
        try:
            with torch.device("meta"):
                built = _build(function, label)
        except InputError:
            pass
        else:
            graph = capture_any(*built, label)
            if not any(node.name.startswith(OUTSIDE) for node in graph.sources("input")):
                return graph
        return capture_any(*_build(function, label), label)


def build_function(file: Path, name: str) -> tuple[torch.nn.Module, Any]:
    """The model with its real weights, and its example inputs. Its `forward` may still import siblings."""
    with contextlib.redirect_stdout(sys.stderr), imports_beside(file, until_next=True):
        return _build(_load(file, name), f"{file.name}:{name}")


def _load(file: Path, name: str) -> Any:
    if not file.is_file():
        raise InputError(f"There is no file '{file}'.")
    spec = importlib.util.spec_from_file_location(f"shardplan_model_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except SyntaxError as error:
        raise InputError(f"Cannot load {error.filename}, line {error.lineno}: {error.msg}.") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {file}: {describe_failure(error)}") from error
    if not callable(getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{file} has no function '{name}'.{suggestion(name, functions)}")
    return getattr(module, name)


def _build(function: Any, label: str) -> tuple[torch.nn.Module, Any]:
    try:
        built = function()
    except ShardplanError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{label} failed: {describe_failure(error)}") from error
    if not isinstance(built, tuple | list) or len(built) != 2 or not isinstance(built[0], torch.nn.Module):
        raise InputError(f"{label} must return (model, example_inputs), not {type(built).__name__}.")
    return built[0], built[1]
