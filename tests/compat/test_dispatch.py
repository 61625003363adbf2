"""The private names of torch's dispatcher do what shardplan relies on."""

import weakref

import torch

from shardplan.compat import dispatch
from shardplan.compat.names import qualified_name

aten = torch.ops.aten


class Noting(dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


def test_a_mode_sees_operators_unless_modes_are_off():
    x = torch.ones(2)
    with Noting() as mode:
        x.sin()
        with dispatch.without_dispatch_modes():
            x.cos()
    assert mode.seen == [aten.sin.default] and isinstance(mode.seen[0], dispatch.OpOverload)


def test_fake_tensors_have_shapes_and_a_mode_but_no_memory():
    with dispatch.FakeTensorMode() as mode:
        huge = torch.empty(1 << 25, 1 << 25).sum(0)
    assert isinstance(huge, dispatch.FakeTensor) and huge.shape == (1 << 25,)
    assert dispatch.detect_fake_mode([huge]) is mode
    assert dispatch.detect_fake_mode([torch.ones(1)]) is None


def test_a_schema_names_the_arguments_and_tells_what_is_written():
    assert dispatch.name_of(aten.add_.Tensor) == "add_"
    assert dispatch.schema_of(aten.add_.Tensor).is_mutable
    assert not dispatch.schema_of(aten.add.Tensor).is_mutable
    named = dispatch.named_arguments(aten.add.Tensor, (1, 2), {"alpha": 3})
    assert named == {"self": 1, "other": 2, "alpha": 3}


def test_the_cpu_kernel_runs_past_autograd():
    x = torch.ones(2, requires_grad=True)
    result = aten.neg.default.redispatch(dispatch.CPU_KERNELS, x)
    assert result.tolist() == [-1, -1] and not result.requires_grad


def test_a_transform_is_noticed():
    seen = [dispatch.in_functorch_transform()]
    torch.vmap(lambda x: seen.append(dispatch.in_functorch_transform()) or x)(torch.ones(2))
    assert seen == [False, True]


def test_swapped_tensors_keep_their_identity():
    first, second = torch.zeros(1), torch.ones(2)
    reference = weakref.ref(first)
    dispatch.swap_contents(first, second)
    assert reference().tolist() == [1, 1] and second.tolist() == [0]


def test_the_private_products_are_those_behind_the_public_functions():
    x, half = torch.ones(30, 2), torch.ones(2, 8, 8, dtype=torch.bfloat16)
    with Noting() as mode:
        torch.cdist(x[:2], x[:2])
        torch.nn.functional.bilinear(x, x, torch.ones(1, 2, 2))
        torch.nn.functional.grouped_mm(half, half)
    products = {dispatch.CDIST, dispatch.TRILINEAR, dispatch.GROUPED_MM}
    assert products <= {function.overloadpacket for function in mode.seen}


def test_a_function_mode_sees_the_private_names_that_are_listed():
    names, x = set(), torch.ones(1)

    class Naming(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            owner = function.__self__ if function.__name__ == "__get__" else function
            names.add(owner.__name__.partition(".")[0])
            return function(*args, **(kwargs or {}))

    with Naming(), torch.no_grad(), torch.profiler.record_function("span"):
        assert [getattr(x, name) for name in dispatch.AUTOGRAD_ATTRIBUTES] == [0, None]
    assert names == {*dispatch.BOOKKEEPING_CALLS, *dispatch.AUTOGRAD_ATTRIBUTES}


def test_operators_say_their_names():
    @torch.library.custom_op("compat_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert qualified_name(twice) == "compat_test::twice"
    assert qualified_name(torch.ops.compat_test.twice) == "compat_test.twice"
    assert torch.ops.compat_test.twice.default.__module__.startswith(dispatch.OPERATORS_HOME)
