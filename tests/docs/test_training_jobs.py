"""The commands of the pages on fine-tuning and checkpoints, on fewer ranks: each one takes seconds to start."""

import re
import runpy

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from shardplan.frontend.huggingface.building import build_model
from tests import zoo
from tests.docs.pages import run_page
from tests.models import ROOT


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}


def test_the_fine_tuning_page_trains_an_adapter_on_padded_lines(tmp_path):
    model = build_model(zoo.GROUPED | {"model_type": "qwen2", "vocab_size": 300}, torch.float32)
    model.save_pretrained(tmp_path / "qwen")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: number for number, token in enumerate(["<|endoftext|>", *letters])}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocab, merges=[])
    tokenizer.save_pretrained(tmp_path / "qwen")
    lines = ["la" * (2 + number % 7) for number in range(70)]
    (tmp_path / "corpus.txt").write_text("\n".join(lines))
    smaller = {"Qwen/Qwen2.5-7B-Instruct": "qwen", "l40s:4": "l40s:1", "node 4": "node 1", "2048": "16"}
    found = losses(run_page("finetuning.md", tmp_path, smaller)[0])

    batch = tokenizer(lines[:32], padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    before = model(**batch, labels=labels).loss.item()
    assert list(found) == [1, 2, 3] and found[1] == pytest.approx(before, abs=2e-3)
    tuned = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert tuned(**batch, labels=labels).loss.item() < before - 2e-3


def test_the_checkpoints_page_resumes_and_exports(tmp_path):
    smaller = {"cpu:2": "cpu:1", "node 2": "node 1", "cpu:4": "cpu:2", "node 4": "node 2"}
    output = run_page("checkpoints.md", tmp_path, smaller)[0]
    assert re.findall(r"step (\d+):", output) == [str(step) for step in range(1, 11)]
    example = runpy.run_path(str(ROOT / "examples/train_resumable.py"))
    model = example["Model"]()
    model.load_state_dict(load_file(tmp_path / "weights/model.safetensors"))
    assert model(*example["batch"](11)).item() < losses(output)[10] < losses(output)[6] < losses(output)[5]
