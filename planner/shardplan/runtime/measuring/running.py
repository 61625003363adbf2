"""A calibration on the ranks of the user's torchrun, or on ranks that are started for it."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import median_low
from typing import TypeVar

import torch
import torch.distributed as dist

from shardplan.calibration import Calibration, Evidence, calibrate
from shardplan.calibration.levels import units_of
from shardplan.calibration.timings import CollectiveTiming, KernelTiming, Machine, Measurements
from shardplan.errors import InputError
from shardplan.runtime.comm.groups import Groups
from shardplan.runtime.comm.together import gathered
from shardplan.runtime.consensus import first_differing
from shardplan.runtime.devices import local_device, usable_gpus
from shardplan.runtime.local_ranks import Rendezvous, run_on_ranks
from shardplan.runtime.measuring.stopwatch import Stopwatch
from shardplan.runtime.measuring.time_kernels import time_kernels, time_launch
from shardplan.runtime.measuring.time_links import time_collectives, time_overlap

ROUND_SECONDS = 0.04
QUICK_ROUND_SECONDS = 0.004
CPU_RANKS = 2
SWEEPS = 3
"""Everything is timed so many times, seconds apart, since whatever disturbs a timing often lasts that long."""
Timing = TypeVar("Timing", KernelTiming, CollectiveTiming)


def calibrate_here(evidence: Evidence, *, quick: bool = False) -> Calibration | None:
    """Calibrates on the ranks of a torchrun, which must all call it. Rank 0 gets the result."""
    dist.init_process_group(_backend(evidence))
    try:
        return _on_rank(evidence, quick)
    finally:
        dist.destroy_process_group()


def calibrate_on_ranks(
    evidence: Evidence,
    ranks: int | None = None,
    *,
    quick: bool = False,
    timeout: float = 1800,
    rendezvous: Rendezvous | None = None,
) -> Calibration | None:
    """Starts `ranks` on this host, by default one for each GPU. Of several hosts, the first gets the result."""
    backend, gpus = _backend(evidence), usable_gpus()
    if backend == "nccl" and ranks and ranks > gpus:
        raise InputError(f"This host has {gpus} GPUs, too few for {ranks} ranks.")
    ranks = ranks or (gpus if backend == "nccl" else CPU_RANKS)
    run = partial(run_on_ranks, backend=backend, timeout=timeout, preload=[__name__], rendezvous=rendezvous)
    result = run(_answer, ranks, evidence, quick)[0]
    if isinstance(result, InputError):
        raise result
    return result


def _backend(evidence: Evidence) -> str:
    asked = evidence.cluster or evidence.preset
    return "nccl" if usable_gpus() and not (asked and asked.device.name == "cpu") else "gloo"


def _answer(evidence: Evidence, quick: bool) -> Calibration | InputError | None:
    try:
        return _on_rank(evidence, quick)
    except InputError as error:  # the user's mistake, and no failure of a rank
        return error


def _on_rank(evidence: Evidence, quick: bool) -> Calibration | None:
    watch = Stopwatch(local_device(), QUICK_ROUND_SECONDS if quick else ROUND_SECONDS)
    machine = _machine(watch.device)
    start = evidence.start(machine, [])
    evidence.timings(start, [])  # whatever is wrong with the logs is said before the measuring
    groups = Groups.of(units_of(start, machine.nodes, machine.per_node))
    measured = _medians([_measure(watch, machine, groups) for _ in range(1 if quick else SWEEPS)])
    try:
        return calibrate(evidence, measured) if groups.rank == 0 else None
    finally:
        dist.barrier()


def _measure(watch: Stopwatch, machine: Machine, groups: Groups) -> Measurements:
    kernels, collectives = tuple(time_kernels(watch)), list(time_collectives(watch, groups))
    return Measurements(
        machine,
        kernels,
        tuple(collectives),
        launch_seconds=time_launch(watch) if machine.device == "cpu" else None,
        overlap_slowdown=time_overlap(watch, groups, collectives) if collectives else None,
    )


def _medians(sweeps: Sequence[Measurements]) -> Measurements:
    def median(values: Iterable[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return median_low(known) if known else None

    return Measurements(
        sweeps[0].machine,
        _median_timings([each.kernels for each in sweeps]),
        _median_timings([each.collectives for each in sweeps]),
        launch_seconds=median(each.launch_seconds for each in sweeps),
        overlap_slowdown=median(each.overlap_slowdown for each in sweeps),
    )


def _median_timings(sweeps: Sequence[Sequence[Timing]]) -> tuple[Timing, ...]:
    """Of the sizes that most sweeps reached."""
    alike = defaultdict[Timing, list[float]](list)
    for timing in chain.from_iterable(sweeps):
        alike[replace(timing, seconds=0)].append(timing.seconds)
    usual = (each for each in alike if 2 * len(alike[each]) > len(sweeps))
    return tuple(replace(each, seconds=median_low(alike[each])) for each in usual)


def _machine(device: torch.device) -> Machine:
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    ranks = dist.get_world_size()
    own = (gpu.name if gpu else "cpu", int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
    kinds, memories = zip(*gathered((own, gpu and gpu.total_memory)), strict=True)
    name, per_node = kinds[0]
    if odd := first_differing(kinds):
        raise InputError(
            f"Rank 0 is one of {per_node} on {name}, but rank {odd} is one of {kinds[odd][1]} on {kinds[odd][0]}. "
            "A cluster has one kind of node, so measure each kind apart."
        )
    return Machine(name, ranks // per_node, per_node, memories[0])
