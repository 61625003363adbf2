"""What `save` may delete, and the damaged or hostile saves that `load` refuses, on real ranks."""

import io
import os
import pickle
import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex

import shardplan
from shardplan import InputError, ShardplanError
from tests.ranks import on_ranks
from tests.training.oracle import recipe_plan, whole_tensors
from tests.training.saves import released_run
from tests.training.saves.released_run import STEPS, Tiny, batch, make_optimizer, train

FILES = [".metadata", "__0_0.distcp", "__1_0.distcp", "run.pt"]
RELEASED = released_run.FOLDER / "save-000001"


class Wide(Tiny):
    """Its tensors are long enough that 4 KiB of a file can lie within one's values."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.arange(1.0, 8193))

    def forward(self, x):
        return super().forward(x) + self.table.mean()


def plan_for(kind, recipe="shard=2"):
    pins = {"table": "S0"} if kind is Wide else {}
    return recipe_plan(shardplan.capture(kind(), batch(0)), recipe, precision="fp32", pins=pins)


def numbers(folder):
    dist.barrier()
    names = sorted(name.removeprefix("save-").lstrip("0") for name in os.listdir(folder))
    dist.barrier()
    return names


def on_first_rank(action, *args):
    dist.barrier()
    if dist.get_rank() == 0:
        action(*args)
    dist.barrier()


def share_a_folder(folder, plan):
    first, second, third = (shardplan.parallelize(Tiny(), plan) for _ in range(3))
    for _ in range(3):
        shardplan.save(folder, first)
    assert numbers(folder) == ["1", "2", "3"], "nothing is deleted unless asked"
    on_first_rank(os.mkdir, folder / "save-000004.unfinished")  # another run is writing it
    for _ in range(2):
        shardplan.save(folder, second, keep=1)
    assert numbers(folder) == ["1", "2", "3", "4.unfinished", "6"]
    shardplan.load(folder / "save-000002", third)
    shardplan.save(folder, third, keep=2)
    assert numbers(folder) == ["1", "2", "3", "4.unfinished", "6", "7"], "others' saves do not count"
    shardplan.save(folder, third, keep=2)
    assert numbers(folder) == ["1", "3", "4.unfinished", "6", "7", "8"]

    on_first_rank(shutil.rmtree, folder)
    shardplan.save(folder, second)  # under a name that a save of `first` had
    shardplan.save(folder, first, keep=1)
    assert numbers(folder) == ["1", "2"]
    shardplan.save(folder.with_name("best"), first, keep=1)
    assert numbers(folder) == ["1", "2"], "keep is about one folder"
    full = patch.object(Path, "write_bytes", side_effect=OSError("No space left"))
    with full, pytest.raises(ShardplanError, match="No space left"):
        shardplan.save(folder, first, keep=1)
    assert numbers(folder) == ["1", "2"], "a failed save deletes its own draft and nothing else"


def test_a_run_deletes_only_when_asked_and_only_saves_that_it_wrote_or_resumed_from(tmp_path):
    on_ranks(share_a_folder, 2, tmp_path / "run", plan_for(Tiny))


def write_two(folder, plan):
    model = shardplan.parallelize(Wide(), plan)
    optimizer, scheduler = make_optimizer(model)
    for step in range(2):
        train(model, optimizer, scheduler, [step])
        save = shardplan.save(folder, model, optimizer, extra={"seen": torch.arange(1.0, 4097)})
    return save


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    plan = plan_for(Wide)
    return plan, on_ranks(write_two, 2, tmp_path_factory.mktemp("wide"), plan)[0]


def refusals(kind, plan, saves):
    """Each save's error. None may change the model or the optimizer."""
    model = shardplan.parallelize(kind(), plan)
    optimizer, _ = make_optimizer(model)
    messages = []
    for save in saves:
        with pytest.raises(InputError) as caught:
            shardplan.load(save, model, optimizer)
        messages.append(str(caught.value))
        torch.testing.assert_close(whole_tensors(model), dict(kind().named_parameters()), atol=0, rtol=0)
        assert not optimizer.state
    return messages


def assert_refused_by_name(kind, plan, damaged):
    for messages in on_ranks(refusals, 2, kind, plan, list(damaged)):
        for (save, name), message in zip(damaged.items(), messages, strict=True):
            assert f"{save} is damaged" in message and name in message, message


def zeroed(save, name, start, size, copy):
    content = (shutil.copytree(save, copy) / name).read_bytes()
    (copy / name).write_bytes(content[:start] + bytes(len(content[start:][:size])) + content[start + size :])
    return copy


def test_a_save_with_any_4_kib_zeroed_is_refused_by_the_files_name(wide, tmp_path):
    plan, save = wide
    damaged = {}
    for name in os.listdir(save):
        for start in range(0, (save / name).stat().st_size, 4096):
            damaged[zeroed(save, name, start, 4096, tmp_path / str(len(damaged)))] = name
    assert set(damaged.values()) >= set(FILES)
    assert_refused_by_name(Wide, plan, damaged)


def test_a_file_that_is_missing_or_from_another_save_is_refused(wide, tmp_path):
    plan, save = wide
    damaged = {}
    for name in os.listdir(save):
        mixed, short = (shutil.copytree(save, tmp_path / f"{how}{len(damaged)}") for how in "ms")
        shutil.copy(save.with_name("save-000001") / name, mixed)
        (short / name).unlink()
        damaged |= {mixed: name, short: name}
    assert_refused_by_name(Wide, plan, damaged)


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs sha256sum")
def test_sha256sum_checks_a_save(wide):
    done = subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=wide[1], capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"{name}: OK" for name in FILES]


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_load_runs_no_code_from_a_save(tmp_path):
    """A save with no SHA256SUMS, so that no checksum stands in the way: its author could have made those too."""
    marker = tmp_path / "ran"
    saves = {how: shutil.copytree(RELEASED, tmp_path / how) for how in ("meta", "item", "run", "outside")}
    (saves["meta"] / ".metadata").write_bytes(pickle.dumps(MakesAFolder(marker)))
    torch.save({"format": 2, "extra": MakesAFolder(marker)}, saves["run"] / "run.pt")

    torch.save(MakesAFolder(marker), payload := io.BytesIO())
    (saves["item"] / "__2_0.distcp").write_bytes(payload.getvalue())
    metadata = pickle.loads((RELEASED / ".metadata").read_bytes())
    place = type(next(iter(metadata.storage_data.values())))
    metadata.state_dict_metadata["model.gain"] = BytesStorageMetadata()
    metadata.storage_data[MetadataIndex("model.gain")] = place("__2_0.distcp", 0, len(payload.getvalue()))
    (saves["item"] / ".metadata").write_bytes(pickle.dumps(metadata))

    metadata = pickle.loads((RELEASED / ".metadata").read_bytes())
    for item in metadata.storage_data.values():
        item.relative_path = f"../meta/{item.relative_path}"
    (saves["outside"] / ".metadata").write_bytes(pickle.dumps(metadata))
    names = ["mkdir", "BytesStorageMetadata", "run.pt", "../meta"]
    try:
        assert_refused_by_name(Tiny, plan_for(Tiny), dict(zip(saves.values(), names, strict=True)))
    finally:
        assert not marker.exists()


def resume_released(plan):
    model, plain = Tiny(), Tiny()
    model.gain.zero_()
    model = shardplan.parallelize(model, plan)
    optimizer, scheduler = make_optimizer(model)
    extra = shardplan.load(released_run.FOLDER, model, optimizer)
    assert extra["step"] == STEPS and extra["seen"].tolist() == [3, 1, 4]
    scheduler.load_state_dict(extra["scheduler"])
    train(model, optimizer, scheduler, range(STEPS, STEPS + 2))
    train(plain, *make_optimizer(plain), range(STEPS + 2))
    torch.testing.assert_close(whole_tensors(model), dict(plain.named_parameters()))


@pytest.mark.parametrize(("recipe", "ranks"), [("shard=2", 2), ("replicate=1", 1)])
def test_a_save_of_the_release_resumes_as_an_unbroken_run(recipe, ranks):
    assert torch.load(RELEASED / "run.pt")["format"] == 2
    on_ranks(resume_released, ranks, plan_for(Tiny, recipe))


def test_a_damaged_save_of_the_release_is_refused_too(tmp_path):
    values = {"__1_0.distcp": Tiny().gain, "run.pt": torch.tensor([3, 1, 4])}
    damaged = {
        zeroed(
            RELEASED, name, (RELEASED / name).read_bytes().index(t.numpy().tobytes()), 4, tmp_path / name
        ): name
        for name, t in values.items()
    }
    damaged[zeroed(RELEASED, ".metadata", 1000, 4096, tmp_path / "metadata")] = ".metadata"
    assert_refused_by_name(Tiny, plan_for(Tiny), damaged)


def export_counting_sends(folder, plan):
    model = shardplan.parallelize(Wide(), plan)
    way = "recv" if dist.get_rank() == 0 else "send"
    with (
        patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batched,
        patch.object(dist, way, wraps=getattr(dist, way)) as plain,
    ):
        shardplan.save_weights(folder, model)
    assert batched.called and not plain.called
    assert all(op.group is dist.group.WORLD for call in batched.call_args_list for op in call.args[0])


def test_an_export_sends_in_batches_for_which_nccl_opens_no_communicator(wide, tmp_path):
    on_ranks(export_counting_sends, 2, tmp_path / "weights", wide[0])
    torch.testing.assert_close(load_file(tmp_path / "weights/model.safetensors"), Wide().state_dict())
