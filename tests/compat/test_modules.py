"""A module's private tables are those that torch's public methods read and write."""

import pytest
import torch
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize

from shardplan.compat import modules
from tests.compat.threads import elsewhere


def hook(*given):
    return None


def test_placed_tensors_are_the_modules_own_whatever_their_names():
    root, weight, count = nn.Module(), nn.Parameter(torch.ones(1)), torch.zeros(1)
    modules.place_tensor(root, "type.weight", weight)
    modules.place_tensor(root, "type.count", count)
    assert dict(root.named_parameters()) == {"type.weight": weight}
    assert dict(root.named_buffers()) == {"type.count": count}
    child = modules.child_table(root)["type"]
    assert modules.tensor_tables(child) == ({"weight": weight}, {"count": count})
    assert [vars(child)[name] for name in modules.TABLE_NAMES] == [{"weight": weight}, {"count": count}, {}]


def test_forward_hooks_are_listed():
    module = nn.Identity()
    for register, table in [
        (module.register_forward_hook, modules.forward_hooks(module)),
        (module.register_forward_pre_hook, modules.forward_pre_hooks(module)),
        (every_module.register_module_forward_hook, modules.forward_hooks(None)),
        (every_module.register_module_forward_pre_hook, modules.forward_pre_hooks(None)),
    ]:
        with register(hook):
            assert hook in table.values()
        assert hook not in table.values()


@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook"])
def test_backward_hooks_are_noticed(kind, monkeypatch):
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)  # torch never resets it
    module = nn.Identity()
    for register in (getattr(module, f"register_{kind}"), getattr(every_module, f"register_module_{kind}")):
        with register(hook):
            assert modules.has_backward_hooks(module)
        assert not modules.has_backward_hooks(module)


def test_a_state_dict_hook_is_wrapped():
    module = nn.Identity()
    handle = module.register_load_state_dict_pre_hook(hook)
    wrapper = handle.hooks_dict_ref()[handle.id]
    assert isinstance(wrapper, modules.HookWrapper) and wrapper.hook is hook


def test_a_cached_parametrization_lies_in_the_named_globals():
    module = parametrize.register_parametrization(nn.Linear(1, 1), "weight", nn.Tanh())
    owner, names = modules.PARAMETRIZE_CACHE
    with parametrize.cached():
        weight = module.weight
        cache, enabled = (getattr(owner, name) for name in names)
        assert enabled and [id(each) for each in cache.values()] == [id(weight)]


def test_calls_and_backward_hooks_are_intercepted_on_this_thread_alone():
    module, seen = nn.Tanh(), []
    module.register_full_backward_pre_hook(lambda *given: seen.append("pre-hook"))
    module.register_full_backward_hook(lambda *given: seen.append("hook"))

    def call(module, *args):
        seen.append("call")
        return modules.call_with_hooks(module, *args)

    def listed(hooks):
        return ([], []) if isinstance(hooks, tuple) else []

    def step():
        seen.clear()
        module(torch.ones(1, requires_grad=True)).backward()
        return list(seen)

    with modules.intercepting_calls(call, listed):
        assert (step(), elsewhere(step)) == (["call"], ["pre-hook", "hook"])


def test_a_class_can_take_over_its_call_and_still_be_intercepted():
    def own(self, x):
        return modules.call_as_module(self, x) + 1

    module = type("Own", (nn.Identity,), {modules.CALL_METHOD: own})()
    module.register_forward_hook(lambda module, args, result: result * 10)
    assert module(1) == 11
    with modules.intercepting_calls(lambda module, x: -x, list):
        assert module(5) == -4


def test_the_empty_tables_of_hooks_are_recognised():
    module = nn.Identity()
    module.register_forward_hook(hook)
    tables = {name: value for name, value in vars(module).items() if isinstance(value, dict)}
    others = {name for name, value in tables.items() if not modules.is_empty_hook_table(name, value)}
    assert others == {*modules.TABLE_NAMES, "_forward_hooks"}
