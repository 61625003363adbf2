import json
import re

import pytest

import shardplan
from shardplan import InputError
from shardplan.api import graph_of
from shardplan.frontend import config_capture
from shardplan.frontend.huggingface import building as huggingface
from shardplan.frontend.huggingface.configs import model_presets, preset_config
from shardplan.frontend.models import find_model
from shardplan.sharding.sample import Sample
from tests import multimodal_zoo
from tests.frontend.test_presets import PUBLISHED
from tests.models import ROOT, SHARED, llama_config

CONFIG = llama_config(1, 64)
TEXT = json.dumps(CONFIG, indent=2)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + TEXT.encode(),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.upper().encode(),
        TEXT.replace(": 4096", ': "4,096"').replace(": 64", ": 64.0").replace(": 256", ": 2.56e2").encode(),
        TEXT.replace(": 4096", ": 4096, // the vocabulary").encode(),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    assert find_model(tmp_path).settings == find_model(str(tmp_path / "config.json")).settings == CONFIG


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "lama"}, "Did you mean 'llama'"),
        ({"model_type": None}, "no 'model_type'"),
        ({"hidden_size": 64.5}, "'hidden_size' must be a whole number"),
        ({"hidden_size": "wide"}, "'hidden_size' must be a whole number"),
        ({"Hidden_Size": 128}, "gives 'hidden_size' twice"),
        ({"num_hidden_layers": 0}, "at least 1"),
        ({"num_hidden_layers": 10**400}, "the limit is 1,024 layers"),
        ({"vocab_size": "32.000"}, "could mean two things"),
        ({"num_key_value_heads": 3}, "must be a multiple of num_key_value_heads"),
        (
            {"num_attention_heads": 7, "num_key_value_heads": 7},
            "cannot build LlamaForCausalLM.*not a multiple",
        ),
        ({"tie_word_embedings": True}, "Did you mean 'tie_word_embeddings'"),
    ],
)
def test_a_bad_config_names_the_cause(change, message):
    with pytest.raises(InputError, match=message):
        graph_of(CONFIG | change)


def test_a_capture_is_cached_on_its_whole_config_and_survives_damage(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDPLAN_HOME", str(tmp_path))
    captures = []
    real = config_capture.capture_config
    monkeypatch.setattr(
        config_capture,
        "capture_config",
        lambda *given, **more: captures.append(given) or real(*given, **more),
    )
    first = graph_of(CONFIG, seq=16)
    assert graph_of(CONFIG, seq=32).nodes == first.nodes
    assert len(captures) == 1
    next(tmp_path.glob("graphs/*")).write_text("{")
    assert graph_of(CONFIG).nodes == first.nodes
    assert graph_of(CONFIG | {"rms_norm_eps": 0.5}).nodes != first.nodes
    assert len(captures) == 3


def test_a_config_cannot_name_code_to_load():
    named = {"auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.LlamaForCausalLM"}}
    named |= {"_attn_implementation": "someone/kernel"}
    assert graph_of(CONFIG | named).nodes == graph_of(CONFIG).nodes


def test_learned_positions_limit_the_sequence():
    config = {"model_type": "gpt2", "n_layer": 1, "n_positions": 64}
    with pytest.raises(InputError, match="at most 64 tokens, not 65"):
        shardplan.plan(config, "cpu:1", seq=65)


def test_a_function_in_a_file_is_built_without_weights(tmp_path, capsys):
    (tmp_path / "huge.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x).sum()\n"
        "def build():\n"
        "    print('building')\n"
        "    return Model(2**20, 2**20, bias=False), (torch.zeros(2, 2**20),)\n"
        "def broken():\n"
        "    return 1 / 0\n"
    )
    assert graph_of(f"{tmp_path}/huge.py:build").parameter_count == 2**40
    assert capsys.readouterr().out == ""
    with pytest.raises(InputError, match=r"ZeroDivisionError(.|\n)*huge.py, line 8"):
        graph_of(f"{tmp_path}/huge.py:broken")
    with pytest.raises(InputError, match="Did you mean 'build'"):
        graph_of(f"{tmp_path}/huge.py:biuld")


def test_a_hub_id_is_read_through_the_hub_client(monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text(TEXT)
    (tmp_path / "old.json").write_text(json.dumps(CONFIG | {"vocab_size": 99}))
    files = {None: tmp_path / "config.json", "refs/pr/1": tmp_path / "old.json"}
    hub = {("someone/tiny", "config.json", revision): file for revision, file in files.items()}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *key, revision: hub[*key, revision])
    assert find_model("someone/tiny").settings == CONFIG
    old = find_model("someone/tiny@refs/pr/1")
    assert (old.name, old.settings["vocab_size"]) == ("someone/tiny@refs/pr/1", 99)
    with pytest.raises(InputError, match="'someone/tiny@v9' is not a file"):
        find_model("someone/tiny@v9")
    with pytest.raises(InputError, match="Did you mean 'llama3-8b'"):
        find_model("someone/llama-3-8b")


@pytest.mark.parametrize(
    ("saved_from", "name"),
    [
        (None, "llama-1x64"),
        ("someone/tiny", "someone/tiny"),
        ("/data/me/runs/tiny-sft/", "tiny-sft"),
        ("C:\\runs\\tiny-sft", "tiny-sft"),
        ("/cache/hub/models--someone--tiny/snapshots/0a1b", "someone/tiny"),
    ],
)
def test_a_config_is_named_after_its_model(saved_from, name):
    assert find_model(CONFIG | {"_name_or_path": saved_from}).name == name


def test_a_folder_in_the_hubs_cache_is_named_after_its_model(tmp_path):
    snapshot = tmp_path / "models--someone--tiny" / "snapshots" / "0a1b"
    snapshot.mkdir(parents=True)
    (tmp_path / "blob").write_text(TEXT)
    (snapshot / "config.json").symlink_to(tmp_path / "blob")
    assert find_model(snapshot).name == find_model(snapshot / "config.json").name == "someone/tiny"


def test_a_makers_own_model_type_is_read_as_that_of_the_class_it_names():
    graph = graph_of(CONFIG | {"model_type": "acme", "architectures": ["LlamaForCausalLM"]})
    assert graph.nodes == graph_of(CONFIG).nodes
    assert graph.warnings == ("transformers has no model type 'acme'. The config was read as llama's.",)


@pytest.mark.parametrize("option", [{"images": 2}, {"image_size": "64x48"}, {"latent_size": 32}])
def test_a_sample_that_the_model_cannot_read_is_refused(option):
    with pytest.raises(InputError, match=rf"no such input, so --{next(iter(option)).replace('_', '-')} \d"):
        graph_of(CONFIG, **option)


def test_the_graph_of_one_sample_is_not_planned_for_another():
    config, options = multimodal_zoo.CONFIGS["qwen2_5_vl"], {"recipe": "shard=2"}
    graph = find_model(config).graph(32, Sample(images=2, image_size=(9, 8)))
    for size in ("9x8", "8x8"):  # as asked, and as the tower rounds it
        assert shardplan.estimate(graph, "cpu:2", images=2, image_size=size, **options).fits
    for other, message in [({"images": 1}, "with --images 2"), ({"image_size": 16}, "with --image-size 8x8")]:
        with pytest.raises(InputError, match=f"captured {message}"):
            shardplan.estimate(graph, "cpu:2", **options, **other)


def test_the_presets_are_listed_in_the_docs():
    assert all(f"`{name}`" in (ROOT / "docs" / "models.md").read_text() for name in model_presets())


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the published configs in ../shared")
def test_the_presets_have_the_published_parameter_counts():
    import torch

    table = (SHARED / "model-configs" / "ORIGINS.md").read_text()
    published = {int(count.replace(",", "")) for count in re.findall(r"json` \| ([\d,]+)", table)}
    published |= {30_532_122_624, 671_026_404_352}  # Qwen3-30B-A3B, and DeepSeek-V3's main layers
    published |= {20_914_757_184, 116_829_156_672}  # GPT-OSS
    for name in PUBLISHED.keys() - {"deepseek-v4-flash", "nemotron3-nano"}:
        with torch.device("meta"):
            model = huggingface.build_model(preset_config(name)[1], torch.bfloat16)
        assert sum(parameter.numel() for parameter in model.parameters()) in published, name
