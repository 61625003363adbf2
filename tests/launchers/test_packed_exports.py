"""A plan for packed documents is exported only where they stay apart, and its script keeps them so."""

import runpy

import pytest
import torch

import shardplan
from tests import zoo


def test_only_launchers_that_skip_the_scores_between_documents_take_the_plan(tmp_path):
    options = {"batch": 2, "seq": 8, "document_length": 3, "recompute": "none"}
    plan = shardplan.estimate(zoo.CONFIGS["llama"], "h100:2", recipe="shard=2", **options)
    assert "varlen" in shardplan.export(plan, "torchtitan").config
    for launcher in ("megatron", "accelerate", "transformers", "deepspeed"):
        with pytest.raises(shardplan.ShardplanError, match="no counterpart of --document-length") as refusal:
            shardplan.export(plan, launcher)
        assert "--document-length 3" not in str(refusal.value)

    shardplan.export(plan, "torch").save(tmp_path)
    packed = runpy.run_path(str(tmp_path / "train.py"))["packed"]
    tokens = torch.tensor([[5, 2, 6, 7, 2, 8, 9, 2]])  # 2 ends a document
    inputs = packed({"input_ids": tokens, "labels": tokens}, is_random=False)
    assert inputs["position_ids"].tolist() == [[0, 1, 0, 1, 2, 0, 1, 2]]
    assert inputs["labels"].tolist() == [[-100, 2, -100, 7, 2, -100, 9, 2]]
    assert packed(inputs, is_random=True)["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2, 0, 1]]
