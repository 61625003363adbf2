"""How much memory a rank takes while pretrained weights are loaded into a model on the meta device.

python benchmarks/loading.py [HUGGING_FACE_ID]

It needs Linux and the Hub. The figure is the growth of the peak resident set, mapped files included.
"""

import re
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import shardplan
from shardplan.runtime import run_on_ranks

RANKS = 4


def status_bytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def hollow(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def load(name, config, plan, tokens, export):
    model = hollow(config)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts from here
    before = status_bytes("VmRSS")
    model = shardplan.parallelize(model, plan, weights=name)
    growth = status_bytes("VmHWM") - before
    shardplan.save_weights(export, model)
    return growth, shardplan.accumulate(model, {"input_ids": tokens, "labels": tokens}).item()


def main() -> int:
    name = sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2"
    plain, tokens = AutoModelForCausalLM.from_pretrained(name), torch.arange(32).view(4, 8) * 7
    whole = sum(parameter.nbytes for parameter in plain.parameters())
    config = AutoConfig.from_pretrained(name)
    config.update({key: 0.0 for key in config.to_dict() if key.endswith(("pdrop", "dropout"))})
    plan = shardplan.estimate(
        config.to_diff_dict(), f"cpu:{RANKS}", recipe=f"shard={RANKS}", batch=4, seq=8, precision="fp32"
    )
    with tempfile.TemporaryDirectory() as folder:
        preload = ["shardplan.runtime.checkpoint.weight_export", type(plain).__module__]
        found = run_on_ranks(load, RANKS, name, config, plan, tokens, folder, timeout=900, preload=preload)
        exported = AutoModelForCausalLM.from_pretrained(folder).state_dict()
        same = all(torch.equal(tensor, exported[key]) for key, tensor in plain.state_dict().items())
    growth = max(nbytes for nbytes, _ in found)
    apart = abs(found[0][1] - plain(input_ids=tokens, labels=tokens).loss.item())
    print(
        f"The model has {whole / 2**20:.0f} MiB. The fullest of {RANKS} ranks grew by {growth / 2**20:.0f} MiB."
    )
    print(
        f"The loss is within {apart:.1e} of from_pretrained's. The export {'equals' if same else 'differs from'} it."
    )
    return growth >= whole or apart > 1e-4 or not same


if __name__ == "__main__":
    sys.exit(main())
