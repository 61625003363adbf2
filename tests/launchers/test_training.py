"""The scripts that are exported train on four real ranks as one process does."""

import numpy as np
from safetensors.torch import load_file, save_file

from tests.launchers.training import OWN, Case, outputs_on_ranks

CASES = [
    ("torch", "shard=2,tp=2,sp=1", "llama", {"recompute": "selective"}),
    ("torch", "replicate=2,shard=2,zero=1", "llama", {"recompute": "1", "freeze": "*embed*"}),
    ("torch", "shard=4,zero=2", OWN, {"optimizer": "adamw"}),
    ("transformers", "replicate=2,shard=2", "llama", {"recompute": "full"}),
    ("transformers", "shard=2,tp=2", "llama", {}),
    ("accelerate", "replicate=4", "llama", {"optimizer": "adamw"}),
]
REFUSALS = {
    "holed": "lacks 1 of the model's tensors, such as model.norm.weight",
    "other": "parameters, not",
    "floats": "token ids, as integers",
}


def test_each_export_has_the_losses_of_one_process_and_wrong_inputs_are_named_before_training(tmp_path):
    folder = tmp_path
    cases = [Case(folder, *given, **options) for *given, options in CASES]
    case = cases[-1]
    config, tensors = (
        (case.weights / "config.json").read_text(),
        load_file(case.weights / "model.safetensors"),
    )
    del tensors["model.norm.weight"]
    for name, text in (("holed", config), ("other", config.replace(": 48", ": 64"))):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(text)
        save_file(tensors, folder / name / "model.safetensors")
    np.save(folder / "floats.npy", np.zeros(1000))
    wrong = [
        ["--model", str(folder / "holed")],
        ["--model", str(folder / "other")],
        ["--data", f"{folder}/floats.npy"],
    ]
    runs = [(each.folder, each.arguments) for each in cases] + [(case.folder, given) for given in wrong]
    outputs = outputs_on_ranks(runs)
    for case, output in zip(cases, outputs, strict=False):
        case.check(output)
    for cause, output in zip(REFUSALS.values(), outputs[len(cases) :], strict=True):
        assert cause in output and "loss" not in output
