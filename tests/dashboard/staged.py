"""A small mixture of experts, and a request that puts it in an interleaved pipeline; and one that offloads."""

from functools import cache

import shardplan
from shardplan.api import graph_of
from tests.models import cluster, llama, llama_config

OPTIONS = {
    "recipe": "pp=2,shard=2,ep=2,tp=2,zero=1,sp=0",
    "interleave": 2,
    "schedule": "1f1b",
    "imbalance": 1.5,
    "batch": 8,
    "micro_batch": 1,
    "seq": 256,
    "recompute": "none",
}
CLUSTER = cluster(2, 4)


@cache
def mixture():
    experts = {"model_type": "mixtral", "num_local_experts": 6, "num_experts_per_tok": 2}
    return graph_of(llama_config(8, 256) | experts | {"tie_word_embeddings": True})


@cache
def offloading():
    """A model, and a request for it that fits only if it offloads."""
    asked = {
        "cluster": "h100:2",
        "recipe": "shard=2",
        "batch": 2,
        "seq": 65536,
        "recompute": "full",
        "fused_loss": True,
    }
    memory = shardplan.estimate(llama(16), **asked).memory
    return llama(16), asked | {
        "offload": "activations",
        "memory_limit": memory.peak_bytes + memory.reserve_bytes - 2**30,
    }
