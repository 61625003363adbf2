"""Calls of autograd Functions are seen on the patching thread, and on no other."""

import pytest
import torch

from shardplan import InputError
from shardplan.compat import functions
from tests.compat.threads import elsewhere


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return -gradient


def gradient_through(apply):
    x = torch.ones((), requires_grad=True)
    apply(x).backward()
    return float(x.grad)


def written_out(x):
    return Reverse.apply(x)


def tripled(function, x):
    return 3 * functions.unpatched_apply(function, x)


def test_apply_is_intercepted_on_this_thread_alone():
    with functions.intercepting_functions(tripled, lambda: True):
        assert gradient_through(written_out) == -3
        assert elsewhere(lambda: gradient_through(written_out)) == -1


def test_an_earlier_alias_is_intercepted_or_refused():
    alias = Reverse.apply
    with functions.intercepting_functions(tripled, lambda: True):
        assert elsewhere(lambda: gradient_through(alias)) == -1
        if functions.APPLY_IS_C:
            with pytest.raises(InputError, match=r"Write `Reverse.apply\(...\)`"):
                gradient_through(alias)
        else:
            assert gradient_through(alias) == -3


def test_functions_are_checked_on_this_thread_alone():
    seen = []
    with functions.checking_functions(seen.append):
        assert elsewhere(lambda: gradient_through(written_out)) == -1 and not seen
        assert gradient_through(written_out) == -1 and seen == [Reverse]


def test_one_calls_backward_is_wrapped():
    def wrapped(x):
        result = Reverse.apply(x)
        functions.wrap_backward(result.grad_fn, Reverse, lambda backward: lambda *given: 5 * backward(*given))
        return result

    assert (gradient_through(wrapped), gradient_through(written_out)) == (-5, -1)
