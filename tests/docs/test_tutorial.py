"""The tutorial's commands, on two ranks, with a small GPT-2 in a folder of the pretrained model's name."""

import re

import tokenizers
import torch
import transformers

from shardplan.frontend.huggingface.building import build_model
from tests import zoo
from tests.docs.pages import run_page


def test_the_tutorial_goes_from_a_plan_to_weights_that_have_learned(tmp_path):
    folder = tmp_path / "distilbert" / "distilgpt2"
    torch.manual_seed(0)
    build_model(zoo.CONFIGS["gpt2"] | {"vocab_size": 300}, torch.float32).save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: number for number, token in enumerate(["<|endoftext|>", *letters])}
    transformers.GPT2Tokenizer(vocab=vocab, merges=[]).save_pretrained(folder)

    smaller = {"cpu:4": "cpu:2", "node 4": "node 2", ":.2f": ":.5f"}
    _, explained, validated, trained, used = run_page("tutorial.md", tmp_path, smaller)
    assert "mlp.c_fc.weight" in explained and validated.startswith("Passed")
    assert re.findall(r"step +(\d+):", trained) == list("12345") and "of one process's" in trained
    before, after = map(float, re.findall(r"loss (\S+)", used))
    assert after < before
