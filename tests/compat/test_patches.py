"""A patch holds for one thread and one block, and names its target when a library has changed."""

import io
import pickle
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import pytest
import torch

from shardplan import ShardplanError
from shardplan.compat.patches import (
    VersionError,
    current_patches,
    intercepting_reads,
    original,
    patched,
    replaced,
)
from tests.compat.threads import elsewhere


class Base:
    def method(self):
        return "original"

    @classmethod
    def of_class(cls):
        return "original"

    def __neg__(self):
        return "original"


class Derived(Base):
    pass


library, shared = ModuleType("library"), Base()
library.function = lambda: "original"

TARGETS = {
    "function": (library, "function", lambda: "patched", lambda: library.function()),
    "method": (Base, "method", lambda self: "patched", lambda: Derived().method()),
    "inherited": (Derived, "method", lambda self: "patched", lambda: Derived().method()),
    "classmethod": (Base, "of_class", classmethod(lambda cls: "patched"), lambda: Derived.of_class()),
    "operator": (Base, "__neg__", lambda self: "patched", lambda: -Base()),
    "instance": (shared, "method", lambda: "patched", lambda: shared.method()),
}


@pytest.mark.parametrize("kind", TARGETS)
def test_only_the_patching_thread_meets_a_patch_and_nothing_stays(kind):
    owner, name, value, use = TARGETS[kind]
    before, unpatched = dict(vars(owner)), original(owner, name)
    with pytest.raises(KeyError), patched(owner, name, value):
        assert (use(), elsewhere(use)) == ("patched", "original")
        assert original(owner, name) == unpatched
        assert elsewhere(current_patches()()(use)) == "patched"
        raise KeyError
    assert use() == "original" and dict(vars(owner)) == before


def test_two_threads_patch_one_name_and_the_first_leaves_first():
    before, entered, left = library.function, threading.Event(), threading.Event()

    def second():
        with patched(library, "function", lambda: "second"):
            entered.set()
            assert left.wait(60)
            return library.function()

    with ThreadPoolExecutor(1) as pool:
        with patched(library, "function", lambda: "first"):
            seen = pool.submit(second)
            assert entered.wait(60) and library.function() == "first"
        assert library.function() == "original"
        left.set()
        assert seen.result() == "second"
    assert library.function is before


def test_the_innermost_patch_holds():
    with patched(library, "function", lambda: "outer"):
        with patched(library, "function", lambda: "inner"):
            assert library.function() == "inner"
        assert library.function() == "outer"


def test_an_objects_own_attribute_is_put_back():
    config = SimpleNamespace(use_cache=True)
    with replaced(config, "use_cache", False):
        assert config.use_cache is False
    assert config.use_cache is True


@pytest.mark.parametrize("patch", [patched, replaced])
def test_a_missing_target_is_named_with_the_version(patch):
    message = re.escape(f"torch.nn.modules.module.Module._gone does not exist in torch {torch.__version__}")
    with pytest.raises(VersionError, match=message) as raised, patch(torch.nn.Module, "_gone", print):
        pass
    copy = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, ShardplanError) and str(copy) == str(raised.value)


def test_a_target_with_other_parameters_is_named_with_the_version():
    assert original(torch.nn.Module, "train", parameters="self mode") is torch.nn.Module.train
    message = re.escape(f"Module.train takes (self mode) and not (self mod) in torch {torch.__version__}")
    with (
        pytest.raises(VersionError, match=message),
        patched(torch.nn.Module, "train", print, parameters="self mod"),
    ):
        pass


def test_only_this_threads_reads_are_watched():
    class Layer:
        index = 0

    own, plain, reads = Layer(), Layer(), []
    with intercepting_reads(Layer, "index", lambda value: reads.append(value) or -value):
        own.index = 3
        assert elsewhere(lambda: (own.index, plain.index)) == (3, 0) and not reads
        assert own.index == -3 and reads == [3]
    assert (Layer.index, own.index) == (0, 3)


def test_a_print_on_another_thread_outlives_the_patch_of_its_stream(capsys):
    """`print` only borrows `sys.stdout` in Python 3.11, so it crashes if that is freed between two of its writes."""
    printing, left = threading.Event(), threading.Event()

    class Slow:
        def __str__(self):
            printing.set()
            assert left.wait(60)
            return "first"

    with ThreadPoolExecutor(1) as pool:
        with patched(sys, "stdout", io.StringIO()):
            stream, printed = weakref.ref(sys.stdout), pool.submit(print, Slow(), "second")
            assert printing.wait(60)
        with patched(sys, "stdout", io.StringIO()):
            pass
        is_alive = stream() is not None
        left.set()
        printed.result()
    assert is_alive and capsys.readouterr().out == "first second\n"
