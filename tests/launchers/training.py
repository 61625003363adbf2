"""Runs exported scripts on real ranks, and trains the same model in plain PyTorch on one."""

import contextlib
import io
import os
import re
import runpy
import sys
from fnmatch import fnmatchcase

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import shardplan
from shardplan.frontend.huggingface.building import build_model
from shardplan.runtime.local_ranks import run_on_ranks
from tests.launchers.jobs import BATCH, CONFIGS, SEQ, planned

STEPS = 3
RATES = {"sgd": 0.3, "adamw": 0.01}
OWN = f"{__file__}:own_model"


def own_model():
    from examples.small_transformer import Transformer

    tokens = torch.randint(50, (BATCH, SEQ + 1), generator=torch.Generator().manual_seed(1), device="cpu")
    return Transformer(50, 16, 2, 2), (tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())


class Case:
    """One export, with the arguments that train it."""

    def __init__(self, folder, launcher, recipe, family="llama", **options):
        options = {"precision": "fp32", "optimizer": "sgd"} | options
        self.name = f"{launcher} {recipe} {family} {options}"
        self.launcher, self.family, self.options = launcher, family, options
        self.plan = planned(recipe, family, launcher=launcher, **options)
        self.folder = folder / f"export{len(list(folder.iterdir()))}"
        shardplan.export(self.plan, launcher).save(self.folder)
        self.clips = launcher != "torch" or (self.folder / "plan.json").exists()
        self.arguments = ["--steps", str(STEPS), "--lr", str(RATES[options["optimizer"]])]
        if family == OWN:
            self.arguments += ["--model", OWN]
            return
        self.weights, self.data = folder / family, folder / "tokens.npy"
        if not self.weights.exists():
            torch.manual_seed(0)
            build_model(CONFIGS[family], torch.float32).save_pretrained(self.weights)
        np.save(self.data, np.random.default_rng(0).integers(4, size=STEPS * BATCH * SEQ, dtype=np.uint16))
        self.arguments += ["--model", str(self.weights), "--data", str(self.data)]

    def check(self, output):
        """Trainer prints four digits. It also clips, which would hide a wrong scale, so its norms count too."""
        losses, norms = self.one_process()
        half = self.options["precision"] != "fp32"
        if self.launcher == "torch":
            printed = {r"loss ([\d.]+)": losses} | ({r"norm ([\d.]+)": norms} if self.clips else {})
        else:
            printed = {r"'loss': '?([\d.]+)": losses, r"'grad_norm': '?([\d.]+)": norms}
        tolerance = 2e-2 if half else 1e-5 if self.launcher == "torch" else 6e-4
        for pattern, expected in printed.items():
            got = [float(number) for number in re.findall(pattern, output)]
            assert got == pytest.approx(expected, rel=tolerance), f"{self.name}\n{output}"
        assert losses[-1] < 0.97 * losses[0]

    def one_process(self):
        if self.family == OWN:
            torch.manual_seed(0)
            model, inputs = own_model()
            losses_of = [lambda: model(*inputs)] * STEPS
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(self.weights).train()
            if "lora" in self.options:
                torch.manual_seed(0)
                model = peft.get_peft_model(
                    model, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
                )
            batches = torch.from_numpy(np.load(self.data).astype("int64")).view(STEPS, BATCH, SEQ)
            losses_of = [lambda ids=ids: model(input_ids=ids, labels=ids).loss for ids in batches]
        frozen = self.options.get("freeze", "")
        trained = [weight for name, weight in model.named_parameters() if not fnmatchcase(name, frozen)]
        trained = [weight for weight in trained if weight.requires_grad]
        rate, with_trainer = RATES[self.options["optimizer"]], self.launcher != "torch"
        if self.options["optimizer"] == "sgd":
            optimizer = torch.optim.SGD(trained, rate)
        else:
            optimizer = torch.optim.AdamW(trained, rate, weight_decay=0 if with_trainer else 0.01)
        losses, norms = [], []
        for loss_of in losses_of:
            (loss := loss_of()).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0 if self.clips else 1e9).item())
            optimizer.step()
            model.zero_grad()
            losses.append(loss.item())
        self.trained = model
        return losses, norms


def outputs_on_ranks(runs, run=None):
    """Rank 0's output of each folder's train.py with its arguments, all in one launch of four ranks."""
    preload = [
        (run or run_scripts).__module__,
        "torch._dynamo",
        "torch.distributed.fsdp",
        "transformers.trainer",
        "transformers.models.llama.modeling_llama",
    ]
    return run_on_ranks(run or run_scripts, 4, runs, timeout=900, preload=preload)[0]


def run_scripts(runs):
    rank, outputs = str(dist.get_rank()), []
    os.environ.update(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="4", LOCAL_WORLD_SIZE="4", MASTER_ADDR="127.0.0.1"
    )
    for folder, arguments in runs:
        os.chdir(folder)
        sys.argv = ["train.py", *arguments]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                runpy.run_path(str(folder / "train.py"))["main"]()
            except SystemExit as refusal:
                print(refusal)
        outputs.append(printed.getvalue())
        AcceleratorState._reset_state(reset_partial_state=True)
        unset_hf_deepspeed_config()
    return outputs
