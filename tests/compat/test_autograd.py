"""What a hook can learn of the backward pass that runs it."""

import torch

from shardplan.compat.autograd import after_backward, current_backward_id, is_plain_backward, keeps_graph


def watched(hook):
    leaf = torch.ones((), requires_grad=True)
    middle = leaf + 1
    middle.register_hook(lambda _: hook())
    return leaf, middle + 1


def test_each_backward_pass_has_an_id_and_says_what_kind_it_is():
    seen = []
    leaf, loss = watched(lambda: seen.append((current_backward_id(), keeps_graph(), is_plain_backward())))
    torch.autograd.grad(loss, leaf, retain_graph=True)
    loss.backward(inputs=[leaf], retain_graph=True)
    loss.backward()
    ids, keeps, plain = zip(*seen, strict=True)
    assert len(set(ids)) == 3 and min(ids) >= 0 and current_backward_id() == -1
    assert keeps == (True, True, False) and keeps_graph()
    assert plain == (False, False, True)


def test_a_callback_runs_once_the_gradients_are_in():
    seen = []
    leaf, loss = watched(lambda: after_backward(lambda: seen.append(leaf.grad)))
    loss.backward()
    assert seen == [torch.ones(())]
