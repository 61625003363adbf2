"""The race's own parts: its rivals train rightly, its count of memory is exact, and its tuning finds the best."""

import math
from dataclasses import replace
from functools import partial
from itertools import combinations

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from benchmarks.slow_network.contenders import EmbeddingSplit, Kind, Setting
from benchmarks.slow_network.live_bytes import counting_bytes
from benchmarks.slow_network.models import Job, llama, vision_transformer, wide_top
from benchmarks.slow_network.tuning import Measured, Tuning
from benchmarks.slow_network.turns import make_trainer
from tests.ranks import on_ranks

WIDE = Job(partial(wide_top, batch=4, seq=8, vocab=64, width=64, layers=1))
VIT = Job(partial(vision_transformer, batch=4, patches=4, width=64, layers=2))
RIVALS = [
    (WIDE, Setting(Kind.DDP, 2, checkpointed=1, zero=True)),
    (WIDE, Setting(Kind.FSDP, 2, one_group=True)),
    (WIDE, Setting(Kind.FSDP, 2, checkpointed=4, reshard_after_forward=True, reduce_each=True)),
    (WIDE, Setting(Kind.TP, embedding=EmbeddingSplit.WIDTH)),
    (WIDE, Setting(Kind.TP, 2, checkpointed=4, sequence_parallel=True, embedding=EmbeddingSplit.VOCABULARY)),
    (VIT, Setting(Kind.TP, sequence_parallel=True)),
    (WIDE, Setting(Kind.HYBRID, 2, data_blocks=4, embedding=EmbeddingSplit.WIDTH, zero=True)),
    (WIDE, Setting(Kind.HYBRID, data_blocks=1, embedding=EmbeddingSplit.VOCABULARY)),
    (VIT, Setting(Kind.HYBRID, 2, data_blocks=1)),
    (VIT, Setting(Kind.ONE_F_ONE_B, 2, cuts=(2,))),
    (WIDE, Setting(Kind.INTERLEAVED, 4, checkpointed=2, cuts=(0, 1, 4))),
    (WIDE, Setting(Kind.ZERO_BUBBLE, 2, cuts=(1,))),
    (WIDE, Setting(Kind.ZERO_BUBBLE, 4, checkpointed=3, cuts=(0, 2, 3))),
    (WIDE, Setting(Kind.ZBV, 2, cuts=(1, 2, 4))),
    (WIDE, Setting(Kind.DUALPIPE_V, 4, cuts=(0, 1, 3))),
]


def train_rivals():
    for job, setting in RIVALS:
        (plain, inputs), (model, _) = job.build(), job.build()
        (expected := plain(*inputs)).backward()
        dist.all_reduce(loss := torch.tensor(make_trainer(setting, model, inputs).accumulate()))
        torch.testing.assert_close(loss, expected.detach(), msg=f"{setting!r}: the loss")
        for name, parameter in plain.named_parameters():
            gradient = model.get_parameter(name).grad
            if setting.cuts:  # one stage has it
                dist.all_reduce(gradient := torch.zeros_like(parameter) if gradient is None else gradient)
            whole = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
            torch.testing.assert_close(whole, parameter.grad, msg=f"{setting!r}: {name}")


def count_bytes():
    older = torch.zeros(1 << 20)

    def call():
        for _ in range(20):  # gloo's thread drops these, and nothing else may be alive when the next is made
            dist.all_reduce(torch.zeros(100), async_op=True)
        dist.barrier()
        return torch.empty(500_000) + 1

    with counting_bytes() as peak_of:
        resident = torch.zeros(250_000)
        # That thread may drop them late. A drop that went uncounted would show in every call.
        assert min(peak_of(call) for _ in range(8)) == pytest.approx(5_000_000, abs=1000)
        del resident, older


def run():
    count_bytes()
    train_rivals()


def test_every_rival_gives_plain_gradients_and_live_bytes_are_exact():
    assert {setting.kind for _, setting in RIVALS} == set(Kind)
    on_ranks(run, 2)


@pytest.mark.parametrize("limit", [None, 70, 45])
def test_tuning_finds_what_trying_every_setting_finds_though_the_guesses_mislead(limit):
    job = Job(partial(llama, batch=16, seq=2, vocab=8, width=32), memory_limit=limit)

    def measure(setting):
        if setting.kind is not Kind.ONE_F_ONE_B:
            return Measured(30, 0)
        seconds = (
            10
            + abs(setting.cuts[0] - 4)
            + abs(math.log2(setting.micro_batches) - 2)
            + setting.checkpointed / 3
        )
        peak = 30 + 5 * setting.cuts[0] + (160 - 20 * setting.checkpointed) // setting.micro_batches
        return Measured(seconds, peak if limit else 0)

    plain = [
        Setting(Kind.ONE_F_ONE_B, n, 0, cuts) for n in (2, 4, 8, 16) for cuts in combinations(range(7), 1)
    ]
    every = [replace(each, checkpointed=blocks) for each in plain for blocks in range(7 if limit else 1)]
    tuning = Tuning(job, {each: (each.cuts[0] + each.micro_batches + each.checkpointed, 0) for each in every})
    tuning.measured = {setting: measure(setting) for setting in tuning.seeds()}
    while len(tuning.measured) < (80 if limit else 30):
        tuning.measured[setting] = measure(setting := tuning.next_setting())
    best = min(measure(each).seconds for each in every if measure(each).peak_bytes <= (limit or 0))
    assert measure(tuning.ranking()[0]).seconds == pytest.approx(best)
