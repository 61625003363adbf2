"""DTensor's insides, on a process group that needs no other process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from shardplan.compat import distributed
from shardplan.compat.distributed import DTensorWrapper, fake_process_group, local_shard
from shardplan.compat.patches import VersionError

aten = torch.ops.aten


@pytest.fixture
def mesh():
    with fake_process_group(1, 2):
        yield init_device_mesh("cpu", (2,))
    assert not dist.is_initialized()


@pytest.fixture
def own_handlers(monkeypatch):
    dispatcher = DTensor._op_dispatcher
    monkeypatch.setattr(dispatcher, "_custom_op_handlers", dict(dispatcher._custom_op_handlers))
    monkeypatch.setattr(distributed, "_HANDLED", dict(distributed._HANDLED))


def split(mesh, placement=None):
    return distribute_tensor(torch.arange(8.0), mesh, [placement or Shard(0)], src_data_rank=None)


def test_a_rank_has_its_shard_also_of_a_strided_split(mesh):
    assert (dist.get_rank(), dist.get_world_size()) == (1, 2)
    assert local_shard(split(mesh)).tolist() == [4, 5, 6, 7]
    assert local_shard(split(mesh, distributed.StridedShard(0, split_factor=2))).tolist() == [2, 3, 6, 7]
    assert local_shard(plain := torch.ones(2)) is plain


def test_torch_reads_a_wrapper_as_a_dtensor_and_a_parameter(mesh):
    class Weight(DTensorWrapper, is_parameter=True):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    class View(Weight):
        pass

    weight = Weight.around(inner := split(mesh))
    assert DTensor.to_local(weight).tolist() == local_shard(weight).tolist() == [4, 5, 6, 7]
    assert DTensor.placements.fget(weight) == (Shard(0),) and weight.shape == (8,)
    assert isinstance(weight, torch.nn.Parameter) and not isinstance(View.around(inner), torch.nn.Parameter)


def test_a_handler_is_bypassed_only_on_the_thread_that_asks(mesh, own_handlers):
    tensor, seen = split(mesh), []
    distributed.handle_operator(aten.neg.default, lambda operator, args, kwargs: args[0] * 10)
    assert local_shard(-tensor).tolist() == [40, 50, 60, 70]

    def meanwhile(operator, args, kwargs):
        with ThreadPoolExecutor(1) as pool:
            seen.append(local_shard(pool.submit(operator, tensor).result()).tolist())
        return operator(*args)

    assert local_shard(distributed.run_unhandled(aten.neg.default, [tensor], {})).tolist() == [-4, -5, -6, -7]
    DTensor._op_dispatcher._custom_op_handlers[aten.abs.default] = meanwhile  # as another library's
    for _ in range(2):
        distributed.handle_operator(aten.abs.default, lambda operator, args, kwargs: args[0] * 10)
    assert local_shard(distributed.run_unhandled(aten.abs.default, [tensor], {})).tolist() == [4, 5, 6, 7]
    assert seen == [[40, 50, 60, 70]] and local_shard(tensor.abs()).tolist() == [40, 50, 60, 70]


def test_item_and_random_fills_are_the_operators_named(mesh, own_handlers):
    distributed.handle_operator(distributed.ITEM, lambda operator, args, kwargs: 42.0)
    assert split(mesh).sum().item() == 42
    assert {aten.normal_.default, aten.uniform_.default} <= distributed.RANDOM_OPERATORS


def test_a_torch_without_the_table_of_handlers_is_named(monkeypatch):
    monkeypatch.delattr(DTensor._op_dispatcher, "_custom_op_handlers")
    with pytest.raises(VersionError, match=r"_custom_op_handlers does not exist in torch 2\."):
        distributed.handle_operator(aten.neg.default, print)
