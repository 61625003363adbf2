"""LoRA-tunes a Hugging Face language model under a saved plan, on the lines of a text file.

    torchrun --nproc-per-node 4 examples/finetune_lora.py plan.json Qwen/Qwen2.5-7B-Instruct corpus.txt adapter

The plan must have been made with --lora r=16,targets=all-linear.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardplan


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("plan", "model", "text", "adapter"):
        parser.add_argument(name)
    options = parser.parse_args()
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    plan, rank = shardplan.Plan.load(options.plan), dist.get_rank()

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model))
        config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, config)
    model = shardplan.parallelize(model, plan, weights=options.model, seed=0)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4, fused=True)

    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = [line for line in Path(options.text).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    size, seq = plan.workload.batch, plan.workload.seq
    for step, start in enumerate(range(0, len(lines), size), 1):
        text = lines[start : start + size]
        batch = tokenizer(text, padding=True, truncation=True, max_length=seq, return_tensors="pt")
        tokens, mask = batch["input_ids"], batch["attention_mask"]
        inputs = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
        loss = shardplan.accumulate(model, inputs)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    shardplan.save_weights(options.adapter, model)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
