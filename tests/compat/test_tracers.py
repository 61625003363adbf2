"""torch's expansions of operators, and a trace that other threads do not meet."""

import sys
import traceback

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from shardplan.compat import tracers
from shardplan.compat.dispatch import FakeTensorMode
from shardplan.compat.names import TRACING_MODULES
from tests.compat.threads import elsewhere

aten = torch.ops.aten


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.inner, self.function = nn.Linear(2, 2), function

    def forward(self, x):
        self.function()
        return self.inner(x)


def test_the_tables_expand_operators():
    x = torch.linspace(-4, 4, 9)
    for table in (tracers.core_aten_decompositions(), tracers.decomposition_table):
        assert torch.allclose(table[aten.hardsigmoid.default](x), nn.functional.hardsigmoid(x))


def test_assertions_and_remainders_are_recognised():
    class Checked(nn.Module):
        def forward(self, x):
            torch._assert_async(x.sum() > 0)
            return x.new_ones(x.shape[0] % 3 + 2)

    program = torch.export.export(Checked(), (torch.ones(7),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    checks = [node.target for node in program.graph.nodes if tracers.ASSERTIONS.match(str(node.target))]
    assert aten._assert_async.default in checks and aten.sum.default not in checks
    (result,) = program.graph.output_node().args[0]
    assert result.meta["val"].shape[0].node.expr.has(tracers.Mod)


def test_a_trace_loads_the_modules_that_are_listed_for_preloading():
    torch.export.export(nn.Tanh(), (torch.ones(1),))
    assert set(TRACING_MODULES) <= set(sys.modules)


def test_only_the_exporting_thread_is_told_that_it_is_compiled():
    def flags():
        return torch.compiler.is_compiling(), torch.compiler.is_exporting()

    seen = []
    with tracers.tracing_alone():
        torch.export.export(Calling(lambda: seen.extend([flags(), elsewhere(flags)])), (torch.ones(2),))
    assert seen == [(True, True), (False, False)] and flags() == (False, False)


def test_another_threads_modules_do_not_enter_the_tracer():
    def reaches_the_tracer():
        files = []
        module = Calling(lambda: files.extend(frame.filename for frame in traceback.extract_stack()))
        module(torch.ones(2))
        return any("_symbolic_trace" in file for file in files)

    seen = []
    with tracers.tracing_alone():
        program = torch.export.export(
            Calling(lambda: seen.append(elsewhere(reaches_the_tracer))), (torch.ones(2),)
        )
    (linear,) = program.graph.find_nodes(op="call_function", target=aten.linear.default)
    assert seen == [False] and [path for path, _ in linear.meta["nn_module_stack"].values()] == ["", "inner"]


def test_another_threads_compiled_function_runs_during_a_trace():
    compiled, seen = torch.compile(lambda x: x + 1, backend="eager"), []
    x = torch.zeros(())
    compiled(x)
    with tracers.tracing_alone(), FakeTensorMode():
        make_fx(lambda fake: seen.append(elsewhere(lambda: float(compiled(x)))) or fake.sin())(torch.ones(2))
    assert seen == [1]


def test_remembered_sizes_give_the_program_and_the_guards_of_a_plain_export():
    class Learning(nn.Module):
        """The same arithmetic comes before and after the trace learns that two sizes are equal."""

        def forward(self, x, y):
            before = y.reshape(-1)[: y.shape[0] * y.shape[1] // 2].sum() + x.T.contiguous().sum()
            total = x + y
            after = y.reshape(-1)[: y.shape[0] * y.shape[1] // 2].sum()
            return (total.view(-1, 2) if y.shape[1] % 2 == 0 else total) * before * after

    def exported():
        dims = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
        program = torch.export.export(
            Learning(), (torch.ones(3, 4), torch.ones(3, 4)), dynamic_shapes=(dims, dims)
        )
        values = [node.meta.get("val") for node in program.graph.nodes]
        sizes = [(value.shape, value.stride()) for value in values if isinstance(value, torch.Tensor)]
        guards = [guard.expr for guard in sizes[0][0][0].node.shape_env.guards]
        return str(program.graph), str(sizes), guards

    plain = exported()
    with tracers.tracing_alone():
        assert exported() == plain
