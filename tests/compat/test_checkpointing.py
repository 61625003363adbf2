"""torch's checkpoints and hooks on saved tensors are seen on the patching thread, and on no other."""

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.checkpoint import checkpoint

from shardplan.compat import checkpointing
from shardplan.compat.modules import forward_pre_hooks
from tests.compat.threads import elsewhere


def runs_in_a_step(call):
    """How often the checkpointed module runs: twice, if backward recomputes it."""
    module, runs = torch.nn.Tanh(), []
    module.forward = lambda x: runs.append(1) or x.sin()
    call(module, torch.ones((), requires_grad=True)).backward()
    return len(runs)


def test_checkpoints_are_intercepted_on_this_thread_alone():
    seen = []

    def call(plain, function, *args, **kwargs):
        seen.append(type(function))
        return plain(function, *args, **kwargs)

    def steps():
        return [
            runs_in_a_step(lambda module, x: checkpoint(module, x, use_reentrant=False)),
            runs_in_a_step(lambda module, x: composable_checkpoint(module)(x)),
        ]

    with checkpointing.intercepting_checkpoints(call, lambda *given, **named: (each for each in [None])):
        assert elsewhere(steps) == [2, 2] and not seen
        assert steps() == [1, 1] and seen == [torch.nn.Tanh]


def test_the_composable_checkpoint_is_known_by_its_hook():
    module = composable_checkpoint(torch.nn.Tanh())
    module.register_forward_pre_hook(lambda *given: None)
    hooks = forward_pre_hooks(module).values()
    assert list(map(checkpointing.is_composable_checkpoint, hooks)) == [True, False]


def test_pack_hooks_are_noticed_on_this_thread_alone():
    def hooked():
        with saved_tensors_hooks(torch.clone, torch.detach):
            return checkpointing.current_pack_hook()

    seen = []
    with checkpointing.noticing_pack_hooks(seen.append):
        assert elsewhere(hooked) is torch.clone and not seen
        assert hooked() is torch.clone and seen == [torch.clone]
    assert checkpointing.current_pack_hook() is None
