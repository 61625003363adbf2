"""A rough estimate of every pipeline setting, which only decides the order in which tuning measures them."""

import time
from collections import deque
from dataclasses import dataclass
from itertools import combinations, pairwise, product

import torch
from torch import nn

from benchmarks.slow_network.contenders import Kind, Setting
from benchmarks.slow_network.pipeline_rivals import SCHEDULES, make_schedule, rank_of

STATE_COPIES = 4  # a weight, its gradient and AdamW's two moments
BACKWARD_SHARES = {
    "B": 1.0,
    "I": 0.55,
    "W": 0.45,
}  # the whole backward, that of the input, that of the weights


@dataclass(frozen=True)
class LayerCost:
    forward_seconds: float
    backward_seconds: float
    weights: int
    weight_bytes: int
    saved_bytes: int
    output_bytes: int


def guess_pipelines(job):
    """On the ranks: each setting's seconds and peak bytes, but for those whose state alone is over the limit."""
    guesses = {}
    for count in (count for count in range(2, job.batch + 1) if job.batch % count == 0):
        layers = _layer_costs(job, job.batch // count)
        for kind, (_, chunk_counts) in SCHEDULES.items():
            for chunks in chunk_counts:
                try:
                    actions = _in_sequence(_table(kind, chunks, count), chunks)
                except ValueError:
                    continue
                recomputed = range(job.blocks + 1) if job.memory_limit else [0]
                for cuts, blocks in product(combinations(range(job.blocks + 1), chunks - 1), recomputed):
                    setting = Setting(kind, count, blocks, cuts)
                    if guess := _play(job, setting, actions, layers):
                        guesses[setting] = guess
    return guesses


def _layer_costs(job, samples):
    """Times the first layer, each block and the top alone, on one micro-batch."""
    model, (x, labels) = job.build()
    x, costs, saved = x[:samples], [], {}
    weights = {each.data_ptr() for each in model.parameters()}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    for layer in (model.first, *model.blocks, model.top):
        for _ in range(2):  # the second run is warm, and adds to gradients as most micro-batches do
            saved.clear()
            started = time.perf_counter()
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                output = layer(x, labels[:samples]) if layer is model.top else layer(x)
            middle = time.perf_counter()
            output.backward(output.detach())
            seconds = middle - started, time.perf_counter() - middle
        sizes = [each.nbytes for each in layer.parameters()]
        costs.append(LayerCost(*seconds, len(sizes), sum(sizes), sum(saved.values()), output.nbytes))
        x = output.detach().requires_grad_()
    return costs


def _table(kind, chunks, count):
    """Each rank's (letter, chunk, micro-batch) actions. The table that Schedule1F1B shows is not what it runs."""
    if kind is Kind.ONE_F_ONE_B:
        first = [action for number in range(count) for action in (("F", 0, number + 1), ("B", 0, number))]
        last = [(letter, 1, number) for number in range(count) for letter in "FB"]
        return {0: [("F", 0, 0), *first[:-2], first[-1]], 1: last}
    return {
        rank: [
            (part.computation_type.value, part.stage_index, part.microbatch_index)
            for action in filter(None, row)
            for part in action.sub_actions or [action]
        ]
        for rank, row in make_schedule(kind, [nn.Identity()] * chunks, count).pipeline_order.items()
    }


def _in_sequence(table, chunks):
    """Both ranks' actions as (rank, chunk, letter, awaited name, own name), each after the one that it awaits."""
    queues = {rank: deque(row) for rank, row in table.items()}
    sequence, done = [], {None}
    while any(queues.values()):
        before = len(sequence)
        for rank, queue in queues.items():
            while queue:
                letter, chunk, number = queue[0]
                phase = "B" if letter == "I" else letter
                source = chunk - 1 if phase == "F" else chunk + 1
                awaited = (phase, source, number) if phase != "W" and 0 <= source < chunks else None
                if awaited not in done:
                    break
                sequence.append((rank, chunk, letter, awaited, (phase, chunk, number)))
                done.add((phase, chunk, number))
                queue.popleft()
        if len(sequence) == before:
            raise RuntimeError(f"This table has a deadlock: {table}")
    return sequence


def _play(job, setting, actions, layers):
    state, working, forward, backward, redone, saved, transfer = [0, 0], [0, 0], [], [], [], [], []
    for chunk, (start, stop) in enumerate(pairwise([0, *(cut + 1 for cut in setting.cuts), len(layers)])):
        own, rank = layers[start:stop], rank_of(setting.kind, chunk)
        again = layers[max(start, 1) : min(stop, setting.checkpointed + 1)]
        state[rank] += STATE_COPIES * sum(each.weight_bytes for each in own)
        working[rank] = max(working[rank], *(each.saved_bytes + each.weight_bytes for each in own))
        forward.append(sum(each.forward_seconds for each in own))
        backward.append(
            sum(each.backward_seconds for each in own) + sum(each.forward_seconds for each in again)
        )
        saved.append(
            sum(each.saved_bytes for each in own) - sum(e.saved_bytes - e.output_bytes for e in again)
        )
        # Past the first chunk, torch's split backward recomputes a block once more for each of its weights.
        redone.append(sum(each.weights * each.forward_seconds for each in again) if chunk else 0)
        crosses = rank != rank_of(setting.kind, chunk + 1)
        transfer.append(8e-6 * own[-1].output_bytes / job.megabits if crosses else 0)
    if job.memory_limit and max(state) > job.memory_limit:
        return None
    clocks, ends, live, most = [0.0, 0.0], {}, [0, 0], [0, 0]
    for rank, chunk, letter, awaited, name in actions:
        arrival = ends[awaited] + transfer[min(chunk, awaited[1])] if awaited else 0
        seconds = forward[chunk] if letter == "F" else BACKWARD_SHARES[letter] * backward[chunk]
        seconds += redone[chunk] if letter == "W" else 0
        ends[name] = clocks[rank] = max(clocks[rank], arrival) + seconds
        live[rank] += {"F": saved[chunk], "I": 0}.get(letter, -saved[chunk])
        most[rank] = max(most[rank], live[rank])
    return max(clocks), max(map(sum, zip(state, working, most, strict=True)))
