import json

import pytest

from shardplan import InputError
from shardplan_service.batch_files import read_batch_file
from shardplan_service.forms import BatchRequest


def rows(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    sent = json.loads(json.dumps(read_batch_file(folder / name)))
    return list(BatchRequest.model_validate(sent).rows())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.csv",
            "model;cluster;batch;imbalance;compile;fused-loss;inference;padded;seq\n"
            "gpt2;NVIDIA H100:8;4M tokens;1,5;TRUE;yes;0;no;1,024\n",
        ),
        (
            "a.yaml",
            "- model: gpt2\n  cluster: h100:8\n  batch: 4M tokens\n  imbalance: 1,5\n  compile: true\n"
            "  fused_loss: on\n  inference: false\n  padded: off\n  seq: 1.024e3\n",
        ),
    ],
)
def test_flags_tokens_and_decimal_commas_are_read(tmp_path, name, text):
    flags = {"compile": True, "fused_loss": True, "inference": False, "padded": False}
    numbers = {"batch_tokens": 4 << 20, "imbalance": 1.5, "seq": 1024}
    assert rows(tmp_path, name, text) == [{"model": "gpt2", "cluster": "h100:8"} | flags | numbers]


def test_a_rows_batch_replaces_the_default_in_either_unit(tmp_path):
    text = "defaults: {model: gpt2, cluster: h100:8, batch: %s}\nrequests: [{batch: %s}]"
    same = {"model": "gpt2", "cluster": "h100:8"}
    assert rows(tmp_path, "a.yaml", text % (8, "1k tokens")) == [same | {"batch_tokens": 1024}]
    assert rows(tmp_path, "a.yaml", text % ("1k tokens", 8)) == [same | {"batch": 8}]


def test_a_quoted_cell_may_span_lines_or_have_spaces_after_it(tmp_path):
    text = 'model,cluster,label\ngpt2,h100:8,"one,\ntwo"\n"gpt2" ,h100:8,19" rack\n'
    assert [row["label"] for row in rows(tmp_path, "a.csv", text)] == ["one,\ntwo", '19" rack']


@pytest.mark.parametrize(
    "rest",
    [
        '"first\ngpt2,h100:4,second\ngpt2,h100:2,third\n',
        '"first\ngpt2,h100:4,"second"\n',
        '"first\ngpt2,h100:4,second"\n',
        '"first\n' + "gpt2,h100:4,more\n" * 10_000,
        '"last',
    ],
    ids=["never closed", "closed by the next opening", "closed by a stray", "long", "in the last row"],
)
def test_an_unclosed_quote_never_swallows_rows(tmp_path, rest):
    with pytest.raises(InputError, match=r"Line 3 .* opens a quote that is not closed"):
        rows(tmp_path, "a.csv", f"model,cluster,label\ngpt2,h100:8,fine\ngpt2,h100:8,{rest}")


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("batch", "1.000", "Line 2 .* may mark thousands"),
        ("for", "megatron", "Did you mean 'launcher'"),
        ("compile", "maybe", "'compile' must be true or false"),
    ],
)
def test_a_doubtful_cell_is_refused(tmp_path, column, cell, cause):
    with pytest.raises(InputError, match=cause):
        rows(tmp_path, "a.csv", f"model,cluster,{column}\ngpt2,h100:8,{cell}\n")
