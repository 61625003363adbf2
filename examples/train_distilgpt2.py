"""Fine-tunes pretrained distilgpt2 under a plan, with gradient accumulation and clipping.

    torchrun --nproc-per-node 4 examples/train_distilgpt2.py [--plan plan.json] [--export FOLDER] [--compare]

Without --plan, it plans for the ranks that it runs on. With --compare, rank 0 then trains the same model
alone and checks that the loss curves agree.
"""

import argparse
import inspect
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardplan

NAME, BATCH, SEQ = "distilbert/distilgpt2", 8, 32


def load_model():
    # Without dropout, so that two runs can be compared.
    return AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).train()


def load_batches(steps):
    """Lines of Python's own source, padded, so that micro-batches count different numbers of tokens."""
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    lines = [line.strip() for line in inspect.getsource(argparse).splitlines() if len(line.split()) > 4]
    for step in range(steps):
        text = [lines[(step * BATCH + row) % len(lines)] for row in range(BATCH)]
        batch = dict(
            tokenizer(text, padding="max_length", truncation=True, max_length=SEQ, return_tensors="pt")
        )
        yield batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def train(model, batches, backward):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for batch in batches:
        loss = backward(batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def make_plan(model, example, cluster):
    """One rank plans for all, since a search that meets its time limit need not end alike everywhere."""
    plans = [None]
    if dist.get_rank() == 0:
        graph = shardplan.capture(model, example)
        plans = [shardplan.plan(graph, cluster, micro_batch=1, precision="fp32", time_limit=10)]
    dist.broadcast_object_list(plans)
    return plans[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--plan", help=f"A saved plan, for --batch {BATCH} --seq {SEQ}")
    parser.add_argument("--cluster", help="To plan for, without --plan. Default: cpu and the number of ranks")
    parser.add_argument("--export", help="A new folder for the trained weights")
    parser.add_argument("--compare", action="store_true")
    options = parser.parse_args()
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    rank, model, batches = dist.get_rank(), load_model(), list(load_batches(options.steps))

    if options.plan:
        plan = shardplan.Plan.load(options.plan)
    else:
        plan = make_plan(model, batches[0], options.cluster or f"cpu:{dist.get_world_size()}")
    if rank == 0:
        print(f"{plan.summary}; micro-batches in a step: {plan.passes}")
    model = shardplan.parallelize(model, plan)
    index, count = plan.data_shard(rank)

    def backward(batch):
        mine = {name: tensor[index::count] for name, tensor in batch.items()}  # as this rank's loader would
        return shardplan.accumulate(model, model.shard_inputs(mine))

    losses = []
    for step, loss in enumerate(train(model, batches, backward)):
        losses.append(loss)
        if rank == 0:
            print(f"step {step + 1:2}: loss {loss:.5f}", flush=True)
    if options.export:
        shardplan.save_weights(options.export, model)
    dist.destroy_process_group()
    if options.compare and rank == 0:
        compare(losses, batches)


def compare(losses, batches):
    model = load_model()

    def backward(batch):
        loss = model(**batch).loss
        loss.backward()
        return loss

    apart = max(
        abs(ours - alone) for ours, alone in zip(losses, train(model, batches, backward), strict=True)
    )
    print(f"The loss is within {apart:.1e} of one process's at every step.")
    sys.exit(apart > 1e-3)


if __name__ == "__main__":
    main()
