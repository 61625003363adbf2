"""Weights from files and from seeds, saves and resumes, and exports, on real ranks."""

import copy
import json
import os
import shutil
import warnings
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint import FileSystemReader

import shardplan
from shardplan import InputError, ShardplanError
from shardplan.frontend.huggingface.building import build_model
from shardplan.runtime import RankError
from shardplan.runtime.parameters.checksums import checksum, total
from shardplan.runtime.weights.initialisation import Initialiser
from shardplan.runtime.weights.tensor_names import persistent_state, stored_names
from shardplan.runtime.weights.weight_files import stored_tensors
from tests import zoo
from tests.ranks import on_ranks
from tests.training.oracle import recipe_plan

FP32 = {"precision": "fp32", "recompute": "none"}
TIED = {"tie_word_embeddings": True}
LORA = {"r": 4, "target_modules": "all-linear", "modules_to_save": ["norm"]}


def hollow(name="llama", **changes):
    with torch.device("meta"):
        return build_model(zoo.CONFIGS[name] | (TIED if name == "llama" else {}) | changes, torch.float32)


def wholes(model):
    state = {name: p.detach().full_tensor() for name, p in model.named_parameters()}
    return state | dict(model.named_buffers())


def state_of(model):
    return {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def assert_equal(got, want):
    torch.testing.assert_close(got, want, atol=0, rtol=0)


def initialised(model, seed=0):
    initialiser = Initialiser(model, seed, torch.device("cpu"))
    empty = [(n, t) for n, t in (*model.named_parameters(), *model.named_buffers()) if t.is_meta]
    with initialiser.hiding():
        return {name: initialiser.whole(name, tensor) for name, tensor in empty}


@pytest.mark.parametrize("name", zoo.CONFIGS)
def test_seeded_weights_have_transformers_own_distributions_and_its_files_are_understood(name, tmp_path):
    torch.manual_seed(0)
    model = hollow(name)
    real, ours = build_model(model.config.to_diff_dict(), torch.float32), initialised(model)
    for key, want in state_of(real).items():
        if key in dict(real.named_buffers()) or want.std() == 0 or "encoder.embed_positions" in key:
            assert_equal(ours[key], want)
        else:
            assert float(ours[key].std() / want.std()) == pytest.approx(1, abs=5 / want.numel() ** 0.5), key
            assert torch.equal(ours[key] == 0, want == 0), key
    real.save_pretrained(tmp_path)
    stored = stored_tensors(tmp_path)
    keys = stored_names(model, stored)
    for key, want in persistent_state(real).items():
        whole = [(0, size) for size in want.shape]
        assert_equal(stored[keys[key][0]].read(whole, want.dtype, want.device), want.detach())


class Own(nn.Module):
    """Its table and its gain exist only in its constructor."""

    def __init__(self):
        super().__init__()
        self.fc, self.gain = nn.Linear(7, 5), nn.Parameter(torch.full((5,), 3.0))
        self.register_buffer("table", torch.arange(5.0).cos(), persistent=False)

    def forward(self, x):
        return nn.functional.dropout(self.fc(x) * self.gain + self.table).square().mean()


def test_what_only_a_constructor_knows_is_kept_or_refused():
    with torch.device("meta"), pytest.raises(InputError, match=r"'gain' is on the meta.*without_weights"):
        initialised(Own())
    with torch.device("meta"):
        masked = nn.Module()
        masked.register_buffer("mask", torch.ones(3, 3, dtype=torch.bool).tril())
    with pytest.raises(InputError, match="'mask' is on the meta"):
        initialised(masked)
    with shardplan.without_weights():
        model = Own()
    assert list(initialised(model)) == ["fc.weight", "fc.bias"]
    assert not torch.equal(initialised(model)["fc.bias"], initialised(model, seed=1)["fc.bias"])
    nn.init.zeros_(model.fc.weight)
    with pytest.raises(InputError, match=r"'fc\.weight' was initialised"):
        initialised(model)
    model.__class__ = type("Own", (Own,), {"init_weights": lambda self: nn.init.zeros_(self.fc.weight)})
    with warnings.catch_warnings(action="error"):
        assert not initialised(model)["fc.weight"].any()


class ThroughData(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)
        self.fc.weight.data.normal_(0, 0.02)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.head.weight, std=0.02)


class Applied(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)
        self.apply(self.start)

    def start(self, module):
        if isinstance(module, nn.Linear):
            module.bias.data.zero_()


@pytest.mark.parametrize("kind", [ThroughData, Tied, Applied])
def test_initialisation_that_the_meta_device_lost_is_an_error(kind):
    with torch.device("meta"):
        model = kind()
    with pytest.raises(InputError, match="init_weights"):
        initialised(model)


def make_optimizer(model):
    groups = [
        {"params": [p for p in model.parameters() if p.requires_grad and min(p.dim(), 2) == n]}
        for n in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-4)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def train(model, optimizer, scheduler, steps):
    losses = []
    for step in steps:
        inputs = zoo.inputs("llama", 8, seed=step)
        if hasattr(model, "shard_inputs"):
            loss = shardplan.accumulate(model, inputs)
        else:
            (loss := model(**inputs).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses


def own_model(plan, seed):
    with shardplan.without_weights():
        model = Own()
    return shardplan.parallelize(model, plan, seed=seed, check=False)


def with_adapters(model):
    return peft.get_peft_model(model, peft.LoraConfig(**LORA))


def first_run(folder, plans, real):
    found, expected = {}, state_of(real)
    for plan, place in zip(plans["four"], ("bare", "parts/model.safetensors.index.json"), strict=True):
        assert_equal(wholes(shardplan.parallelize(hollow(), plan, weights=folder / place)), expected)
    on_first = copy.deepcopy(real) if dist.get_rank() == 0 else hollow()
    assert_equal(wholes(shardplan.parallelize(on_first, plan)), expected)
    found["seeded"] = [wholes(shardplan.parallelize(hollow(), plan, seed=5)) for plan in plans["four"]]

    model = shardplan.parallelize(hollow(), plans["four"][1], weights=folder / "parts")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    optimizer, scheduler = make_optimizer(model)
    found["losses"] = []
    for step in range(3):
        found["losses"] += train(model, optimizer, scheduler, [step])
        shardplan.save(
            folder / "run", model, optimizer, extra={"step": step + 1, "lr": scheduler.state_dict()}, keep=2
        )
    found["saved"] = wholes(model)
    tuned = shardplan.parallelize(with_adapters(hollow()), plans["lora on four"], weights=folder / "bare")
    shardplan.save(folder / "from four", tuned, frozen=False)
    shardplan.save_weights(folder / "export", model, file_size="20 kB")
    return found


def other_models(folder, plans):
    found = {}
    own, x = own_model(plans["own"], 1), torch.ones(8, 7)
    assert_equal(own.table, Own().table)
    assert_equal(own.gain.full_tensor(), Own().gain)
    own(x)
    shardplan.save(folder / "own", own)
    shardplan.load(folder / "own", again := own_model(plans["own"], 2))
    assert own(x) == again(x) != own(x), "dropout goes on where it was"

    tuned = shardplan.parallelize(with_adapters(hollow()), plans["lora"], weights=folder / "bare")
    optimizer, scheduler = make_optimizer(tuned)
    found["tuning"] = train(tuned, optimizer, scheduler, [0, 1])
    shardplan.save(folder / "tuning", tuned, optimizer, frozen=False)
    shardplan.save_weights(folder / "adapter", tuned)
    found["tuned"] = wholes(tuned)
    both = shardplan.parallelize(
        with_adapters(hollow()), plans["lora"], weights=[folder / "whole", folder / "adapter"]
    )
    assert_equal(wholes(both), found["tuned"])
    resumed = shardplan.parallelize(with_adapters(hollow()), plans["lora"], weights=folder / "whole")
    shardplan.load(folder / "from four", resumed)  # another mesh, and frozen weights in another type
    assert not any("embed_tokens" in name for name in written(folder / "from four/save-000001"))
    shardplan.load(folder / "tuning", resumed)
    assert_equal(wholes(resumed), found["tuned"])
    with pytest.raises(InputError, match="needs the same weights"):
        shardplan.load(folder / "tuning", shardplan.parallelize(with_adapters(hollow()), plans["lora"]))
    other = shardplan.parallelize(with_adapters(hollow()), plans["lora"], weights=folder / "export")
    before = copy.deepcopy(wholes(other))
    for run in ("tuning", "from four"):
        with pytest.raises(InputError, match=r"embed_tokens.*values differ.*needs the same weights"):
            shardplan.load(folder / run, other)
    assert_equal(wholes(other), before)
    adapters_lose_nothing(folder, tuned, other)
    frozen_parameters_survive(folder, plans["own"])
    return found


def written(save):
    return {key.removeprefix("model.") for key in FileSystemReader(save).read_metadata().state_dict_metadata}


def adapters_lose_nothing(folder, tuned, other):
    def refused(model):
        with pytest.raises(
            InputError, match=r"would lack '[^']*embed_tokens.weight', which.*modules_to_save"
        ):
            shardplan.save_weights(folder / "lossy", model)
        assert not (folder / "lossy").exists()

    shardplan.load(shardplan.save(folder / "all", tuned), other)
    shardplan.save_weights(folder / "same adapter", other)  # restoring the base does not count as training it
    weight = tuned.get_input_embeddings().weight.requires_grad_(True)
    refused(tuned)
    weight.requires_grad_(False).to_local().data.add_(dist.get_rank())
    refused(tuned)
    shardplan.load(shardplan.save(folder / "all", tuned, frozen=False), other)
    refused(other)


def frozen_parameters_survive(folder, plan):
    def build(seed=1, frozen=True):
        with shardplan.without_weights():
            model = Own()
        model.gain.data.normal_()
        return shardplan.parallelize(model.requires_grad_(not frozen), plan, seed=seed, check=False)

    def resumes(model, names):
        save = shardplan.save(folder / "frozen", model, frozen=False, keep=1)
        assert written(save) == names
        shardplan.load(folder / "frozen", again := build())
        assert_equal(wholes(again), wholes(model))
        return again

    model = resumes(build(), {"gain"})  # it came from rank 0
    with pytest.raises(InputError, match=r"'fc.weight', 'fc.bias', whose.*needs seed=1"):
        shardplan.load(folder / "frozen", build(seed=2))
    if len(bias := model.fc.bias.to_local()) == 5 or dist.get_rank() == 1:  # the last value's holders
        bias.data[-1] += 1
    resumes(resumes(model, {"gain", "fc.bias"}), {"gain", "fc.bias"})

    trained, everything = build(frozen=False), {"gain", "fc.weight", "fc.bias"}
    shardplan.accumulate(trained, (torch.ones(8, 7),))
    torch.optim.SGD(trained.parameters(), lr=0.1).step()
    second_stage = resumes(trained.requires_grad_(False), everything)
    resumes(second_stage, everything)


def refusals(folder, plans, model, optimizer):
    """Each is raised on every rank, also where one rank alone has the cause."""
    plan, odd = plans["two"], dist.get_rank() == 1
    for weights, words in [
        ("lacking.safetensors", "lack 'model.norm.weight'"),
        ("misshapen.safetensors", r"'model.norm.weight' has the shape \[31\], not \[32\]"),
        ("quantized.safetensors", "quantized"),
        ("untied.safetensors", "they differ"),
        ("cut.safetensors", "cut short"),
        ("run", "use shardplan.load"),
        ("absent" if odd else "whole", "no file or folder"),
        ("bare" if odd else "whole", "different files"),
    ]:
        untouched = hollow()
        with pytest.raises(InputError, match=words):
            shardplan.parallelize(untouched, plan, weights=folder / weights)
        assert all(parameter.is_meta for parameter in untouched.parameters())
    partly = shardplan.parallelize(hollow(), plan, weights=folder / "lacking.safetensors", fresh=["*.norm.*"])
    assert_equal(partly.model.norm.weight.full_tensor(), torch.ones(32))
    for given, other, words in [
        (plans["four"][0], hollow(), "has 4 devices, but the process group has 2"),
        (folder / "absent.json" if odd else plan, hollow(), "absent.json"),
        (plan, hollow(intermediate_size=40) if odd else hollow(), "not for this model"),
    ]:
        with pytest.raises(InputError, match=words):
            shardplan.parallelize(other, given, weights=folder / "whole")
    for call, words in [
        (lambda: shardplan.load(folder / "absent", model), "no finished save"),
        (
            lambda: shardplan.load(folder / ("absent" if odd else "run"), model, missing_ok=True),
            "same folder",
        ),
        (lambda: shardplan.load(folder / "run", own_model(plans["own"], 0)), "it lacks 'gain'"),
        (
            lambda: shardplan.load(folder / "run", model, torch.optim.SGD(model.parameters())),
            "AdamW, not of SGD",
        ),
        (
            lambda: shardplan.load(folder / "run", model, torch.optim.AdamW(model.parameters())),
            "was in group 1",
        ),
        (lambda: shardplan.save(folder / "run", model, extra={"path": Path()}), "state_dict"),
        (lambda: shardplan.save(folder / "run", partly, optimizer), "not the model's"),
        (lambda: shardplan.save(folder / "cut.safetensors", model), "Cannot save"),
        (lambda: shardplan.save(folder / "run/save-000005", model), r"is one save.*Save to \S*run\.$"),
        (lambda: shardplan.save(folder / "run/save-000005/more", model), r"Save to \S*run\.$"),
        (lambda: shardplan.save(folder / "renamed", model), "is one save"),
        (lambda: shardplan.save_weights(folder / "run/save-000005/weights", model), "deleted with the save"),
        (lambda: shardplan.save_weights(folder / "whole", model), "there already"),
    ]:
        with pytest.raises(ShardplanError, match=words):
            call()
    for place, words in [
        ("run/save-000007", "no finished save"),
        ("run/save-3", "no finished save"),
        ("run/save-000004.unfinished", "no finished save"),
        ("cut.safetensors", "is a file"),
        ("cut.safetensors/run", "is a file"),
        ("unmounted/run", "is a link to"),
        ("renamed", "run.pt is missing"),
    ]:
        with pytest.raises(InputError, match=words):
            shardplan.load(folder / place, model, missing_ok=True)


def crash_in_a_save(folder, plan):
    model = shardplan.parallelize(hollow(), plan, seed=9)
    with patch.object(os, "fsync", lambda descriptor: None if dist.get_rank() else os._exit(9)):
        shardplan.save(folder / "run", model, keep=1)


def second_run(folder, plans):
    model = shardplan.parallelize(hollow(), plans["two"], seed=5)
    found = {"seeded": copy.deepcopy(wholes(model))}
    optimizer, scheduler = make_optimizer(model)
    assert shardplan.load(folder / "new", model, optimizer, missing_ok=True) == {}
    with pytest.raises(
        InputError, match=r"damaged: __1_0.distcp is missing or cut short. Move it out.*save-000002"
    ):
        shardplan.load(folder / "damaged", model, optimizer)
    with pytest.raises(InputError, match=r"has the shape \[48, 32\] there, and \[40, 32\] here"):
        shardplan.load(folder / "run", shardplan.parallelize(hollow(intermediate_size=40), plans["narrow"]))
    extra = shardplan.load(folder / "run", model, optimizer)
    scheduler.load_state_dict(extra["lr"])
    found["loaded"] = copy.deepcopy(wholes(model))
    found["losses"] = train(model, optimizer, scheduler, range(extra["step"], 7))
    found["left"] = sorted(os.listdir(folder / "run"))
    shardplan.save(folder / "run", model, optimizer)
    refusals(folder, plans, model, optimizer)
    return found | other_models(folder, plans)


def write_files(folder, real):
    real.save_pretrained(folder / "whole")
    real.save_pretrained(folder / "parts", max_shard_size="20KB")
    real.model.save_pretrained(folder / "bare")  # without the prefix, as many on the Hub are
    good, norm = load_file(folder / "whole/model.safetensors"), "model.norm.weight"
    untied = good["model.embed_tokens.weight"].clone()
    untied[-1, -1] += 1
    for name, tensors in {
        "lacking": {key: tensor for key, tensor in good.items() if key != norm},
        "misshapen": good | {norm: torch.ones(31)},
        "quantized": good | {norm: good[norm].to(torch.int8)},
        "untied": good | {"lm_head.weight": untied},
    }.items():
        save_file(tensors, folder / f"{name}.safetensors")
    (folder / "cut.safetensors").write_bytes((folder / "whole/model.safetensors").read_bytes()[:-9])


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """Four ranks train and save, two crash in a save, and two resume."""
    folder, real = tmp_path_factory.mktemp("story"), zoo.model("llama", **TIED)
    write_files(folder, real)
    graph = shardplan.capture(hollow(), zoo.inputs("llama", 8))
    nested = {"*embed*": "S10,R", "*mlp*": "R,S10", "*.k_proj.*": "S1,S0"}
    plans = {
        "four": [
            recipe_plan(graph, "shard=4", **FP32),
            recipe_plan(graph, "shard=2,tp=2", pins=nested, **FP32),
        ],
        "two": recipe_plan(graph, "tp=2", micro_batch=8, **FP32),
        "narrow": recipe_plan(
            shardplan.capture(hollow(intermediate_size=40), zoo.inputs("llama")), "shard=2"
        ),
        "lora": recipe_plan(graph, "shard=2", lora=LORA, **FP32),
        "lora on four": recipe_plan(graph, "shard=2,tp=2", lora=LORA, precision="bf16", recompute="none"),
        "own": recipe_plan(shardplan.capture(Own(), (torch.ones(8, 7),)), "shard=2", **FP32),
    }
    first = on_ranks(first_run, 4, folder, plans, real)[0]
    shutil.copytree(folder / "run", folder / "damaged")
    os.truncate(folder / "damaged/save-000003/__1_0.distcp", 100)
    shutil.copytree(folder / "run/save-000003", folder / "renamed", ignore=shutil.ignore_patterns("run.pt"))
    (folder / "unmounted").symlink_to(folder / "absent")
    with pytest.raises(RankError, match="status 9"):
        on_ranks(crash_in_a_save, 2, folder, plans["two"])
    return folder, real, first, on_ranks(second_run, 2, folder, plans)[0]


def test_a_run_saved_on_four_ranks_and_resumed_on_two_follows_an_unbroken_one(story):
    _, real, first, second = story
    assert_equal(second["loaded"], first["saved"])
    plain = copy.deepcopy(real)
    assert first["losses"] + second["losses"] == pytest.approx(
        train(plain, *make_optimizer(plain), range(7)), abs=2e-5
    )


def test_a_crash_leaves_the_earlier_saves_and_the_next_save_goes_beside_its_leftover(story):
    folder, _, _, second = story
    assert second["left"] == ["save-000002", "save-000003", "save-000004.unfinished"]
    assert sorted(os.listdir(folder / "run")) == [*second["left"], "save-000005"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_a_checksum_ignores_the_cut_but_no_value_or_place(dtype):
    whole = torch.randn(5, 1100, 3, generator=torch.Generator().manual_seed(0)).to(dtype)
    want = checksum(whole, [0, 0, 0], dtype)
    for dim, at in [(0, 0), (0, 2), (1, 1030), (2, 1)]:
        left, right = whole.tensor_split([at], dim)
        starts = [at * (d == dim) for d in range(3)]
        assert total([checksum(left, [0, 0, 0], dtype), checksum(right, starts, dtype)]) == want
    with patch("shardplan.runtime.parameters.checksums._PIECE_ELEMENTS", 1000):
        assert checksum(whole, [0, 0, 0], dtype) == want
    nudged = whole.clone()
    nudged.view(torch.uint8)[4, 1099, 0] ^= 1
    for other in (nudged, -whole, whole.flip(0), whole.roll(1024, 1), whole.flip(2)):
        assert checksum(other, [0, 0, 0], dtype) != want


def test_a_seed_gives_the_same_weights_on_any_mesh(story):
    _, _, first, second = story
    for found in (*first["seeded"], second["seeded"]):
        assert_equal(found, initialised(hollow(), seed=5))


def test_exports_load_in_plain_transformers_and_peft(story):
    folder, real, first, second = story
    assert len(list(folder.glob("export/*.safetensors"))) > 1
    assert_equal(
        state_of(transformers.AutoModelForCausalLM.from_pretrained(folder / "export")), first["saved"]
    )
    tuned = peft.PeftModel.from_pretrained(copy.deepcopy(real), folder / "adapter")
    assert_equal(state_of(tuned), second["tuned"])
    assert second["tuning"][0] == pytest.approx(first["losses"][0], abs=1e-6), "new adapters change nothing"
    assert all(tensor.any() for name, tensor in second["tuned"].items() if "lora_" in name)


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ({}, "no 'weight_map'"),
        ({"weight_map": {"a": "../b"}}, "outside"),
        ({"weight_map": {"a": "b"}}, "not there"),
    ],
)
def test_a_bad_index_is_named(tmp_path, index, words):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=words):
        stored_tensors(tmp_path)
