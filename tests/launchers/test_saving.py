"""An export that trains on data saves its result, and never over another run's."""

import os
import runpy

import pytest
import torch
import torch.distributed.checkpoint
import transformers

import shardplan
from tests.launchers.jobs import launch, planned
from tests.launchers.training import Case, outputs_on_ranks


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def saved_weights(case, folder):
    if not (folder / ".metadata").exists():
        return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    weights = {name: torch.zeros_like(weight) for name, weight in case.trained.state_dict().items()}
    torch.distributed.checkpoint.load(weights, checkpoint_id=folder, no_dist=True)
    return weights


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_each_script_saves_what_it_learns_from_data_in_a_new_folder(tmp_path):
    given = [("torch", "shard=2,tp=2"), ("torch", "pp=2,shard=2"), ("transformers", "shard=4")]
    cases = [
        Case(tmp_path, *pair) for pair in (*given, ("transformers", "tp=4"), ("accelerate", "replicate=4"))
    ]
    for case in cases:
        (case.folder / "output" / "run-1").mkdir(parents=True)
        (case.folder / "output" / "run-1" / "model.safetensors").write_text("another run's")
    earlier = contents(tmp_path)
    plain, staged, trainer = cases[:3]
    taken = [(case.folder, [*case.arguments, "--save", "output/run-1"]) for case in (plain, staged, trainer)]
    unsaved = [(plain.folder, ["--steps", "1"]), (plain.folder, [*plain.arguments, "--no-save"])]
    checkpointing = (
        staged.folder,
        [*staged.arguments, "--no-save", "--checkpoints", "saves", "--every", "1"],
    )
    outputs = outputs_on_ranks(
        [(case.folder, case.arguments) for case in cases] + taken + unsaved + [checkpointing]
    )

    assert earlier.items() <= contents(tmp_path).items()
    for case, output in zip(cases, outputs, strict=False):
        case.check(output)
        folder = case.folder / "output" / "run-2"
        assert str(folder) in output and sorted(os.listdir(folder.parent)) == ["run-1", "run-2"]
        torch.testing.assert_close(saved_weights(case, folder), case.trained.state_dict(), atol=1e-4, rtol=0)
    for output in outputs[len(cases) :][: len(taken)]:
        assert "output/run-1: it has files" in output and "loss" not in output
    assert sum(entry.is_dir() for entry in (staged.folder / "saves").iterdir()) == 3


def test_a_run_that_finds_its_folder_used_at_the_end_saves_beside_it(tmp_path):
    shardplan.export(planned("shard=4"), "torch").save(tmp_path)
    script, folder = runpy.run_path(str(tmp_path / "train.py")), str(tmp_path / "weights")
    assert script["still_unused"](script["empty_folder"](folder)) == folder
    (tmp_path / "weights" / "model.safetensors").touch()
    assert script["still_unused"](folder) == f"{folder}-1"


def test_megatron_saves_in_a_new_folder_and_returns_to_a_used_one_only_to_resume(tmp_path):
    def saves_in(*arguments, **variables):
        words = launch(tmp_path, *arguments, **variables).stdout.splitlines()
        return [words[number + 1] for number, word in enumerate(words) if word == "--save"]

    shardplan.export(planned("shard=4"), "megatron").save(tmp_path)
    used = tmp_path / "output" / "7-1"
    assert saves_in("--data-path", "corpus", SLURM_JOB_ID="7") == ["output/7-1"]
    used.mkdir(parents=True)
    (used / "latest_checkpointed_iteration.txt").write_text("500")
    assert saves_in("--data-path", "corpus", SLURM_JOB_ID="7") == ["output/7-2"]
    assert saves_in("--mock-data") == []
    assert saves_in("--save", "my run") == ["my run"]
    assert saves_in("--save", "output/7-1", "--load", str(used)) == ["output/7-1"]
    for more in ([], ["--load", "other"], ["--load", str(used), "--finetune"]):
        refused = launch(tmp_path, f"--save={used}", *more)
        assert (refused.returncode, refused.stdout) == (2, "") and "holds an earlier run" in refused.stderr
