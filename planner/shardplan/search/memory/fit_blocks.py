"""Given a sharding, picks every block's option: a knapsack for each stage, which the simulator checks and corrects."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardplan.cluster import Mesh
from shardplan.pricing.chunking import chunk_routes
from shardplan.pricing.prices import Prices
from shardplan.search.memory.block_options import BlockOptions, Option, own_parameters
from shardplan.search.memory.knapsack import Item, Knapsack
from shardplan.search.searcher import GAP
from shardplan.sharding.config import ParallelConfig, Sharding
from shardplan.sharding.recompute import Recompute
from shardplan.sharding.saved_tensors import SavedTensors
from shardplan.sharding.storage import Storage
from shardplan.sharding.workload import Workload
from shardplan.simulator.simulation import Simulation, simulate

MOST_SIMULATIONS = 6
DOUBT = 0.04
"""By how much a step may turn out shorter than the knapsacks, or an earlier try, say."""


@dataclass(frozen=True)
class _Slot:
    """One block in its stage."""

    block: int
    chunk: int
    options: list[Option]
    item: Item


class BlockFit:
    """`base` recomputes only what the request fixes, and need not fit."""

    def __init__(self, base: Simulation, budget: int) -> None:
        self.base, config, by_mesh = base, base.config, dict[Mesh, BlockOptions]()
        self._budgets = [int(budget / weight) for weight in config.memory_weights]
        self._stages: list[list[_Slot]] = []
        for stage in range(len(base.peaks)):
            routes = base.routes
            if config.pipeline and config.mesh.is_mixed:
                routes = chunk_routes(routes, config.pipeline.chunks_of(stage)[0]).whole
            by_mesh[routes.config.mesh] = by_mesh.get(routes.config.mesh) or BlockOptions(routes)
            self._stages.append(_slots(config, by_mesh[routes.config.mesh], stage))
        each = zip(self._stages, self._budgets, strict=True)
        self._knapsacks = [Knapsack([slot.item for slot in slots], most) for slots, most in each]
        self._workloads: dict[tuple[int, ...], Workload] = {}

    def fastest(self, cutoff: float = math.inf) -> Simulation | None:
        """What the blocks do not account for is measured again at each try. A stage never returns to a misfit."""
        points = self._points(
            self.base, [sum(slot.item.nbytes[0] for slot in slots) for slots in self._stages]
        )
        if self._estimate(points) * (1 - DOUBT) >= cutoff:
            return None
        best, tried = None, set[tuple[int, ...]]()
        ceilings = [len(knapsack.nbytes) - 1 for knapsack in self._knapsacks]
        while tuple(points) not in tried and len(tried) < MOST_SIMULATIONS:
            tried.add(tuple(points))
            run = self._simulated(points)
            over = [stage for stage in range(len(points)) if self._spare(run, stage) < 0]
            if not over and run.host_bytes <= run.config.host_limit_bytes and run.step_seconds < cutoff:
                best, cutoff = run, run.step_seconds
            for stage in over:
                ceilings[stage] = points[stage] - 1
            if min(ceilings) < 0 or run.step_seconds * (1 - DOUBT) >= cutoff:
                break
            taken = [float(knapsack.nbytes[n]) for knapsack, n in zip(self._knapsacks, points, strict=True)]
            # Near the last try, a misfit is corrected by more than it measured, since the peak may lie elsewhere.
            boldness = 1 if best else 2 ** max(len(tried) - 2, 0)
            before, points = points, list(map(min, self._points(run, taken, boldness), ceilings))
            gains = (
                each.seconds[a] - each.seconds[b]
                for each, a, b in zip(self._knapsacks, before, points, strict=True)
            )
            if run is best and max(gains) < GAP * run.step_seconds:
                break
        return best

    def _estimate(self, points: Sequence[int]) -> float:
        """The base's step, with what the stage adds that adds most."""
        each = zip(self._stages, self._knapsacks, points, strict=True)
        added = (
            float(knapsack.seconds[n]) - sum(slot.options[0].seconds for slot in slots)
            for slots, knapsack, n in each
        )
        return self.base.step_seconds + max(added)

    def _spare(self, run: Simulation, stage: int) -> float:
        return self._budgets[stage] - run.peaks[stage].nbytes

    def _points(self, run: Simulation, taken: Sequence[float], boldness: int = 1) -> list[int]:
        spares = (self._spare(run, stage) for stage in range(len(taken)))
        each = zip(self._knapsacks, taken, spares, strict=True)
        return [knapsack.within(nbytes + min(spare, boldness * spare)) for knapsack, nbytes, spare in each]

    def _simulated(self, points: Sequence[int]) -> Simulation:
        chosen: dict[int, Option] = {}
        for slots, knapsack, point in zip(self._stages, self._knapsacks, points, strict=True):
            chosen |= _in_runs(slots, knapsack.options(point))
        routes, zeros = self.base.routes, dict[int, int]()
        for number, option in chosen.items():
            if option.zero is not None:
                zeros |= dict.fromkeys(own_parameters(routes, routes.structure.blocks[number]), option.zero)
        sharding = self._with_zeros(_with_policies(routes.config, chosen), zeros)
        return simulate(Prices(sharding.config, routes.prices.tables), sharding)

    def _with_zeros(self, config: ParallelConfig, zeros: Mapping[int, int]) -> Sharding:
        """Like parameters at different ZeRO stages get decision nodes of their own, and are no recipe's any more."""
        old, structure = self.base.routes.sharding, self.base.routes.structure
        zeros = {index: zero for index, zero in zeros.items() if zero != old.storage(index).zero}
        if not zeros:
            return replace(old, config=config)
        numbers: dict[tuple[int, int | None], int] = {}
        keys = ((decision, zeros.get(index)) for index, decision in enumerate(structure.decision_of))
        decision_of = tuple(numbers.setdefault(key, len(numbers)) for key in keys)
        if len(numbers) == len(structure.decisions):
            numbers = dict.fromkeys(sorted(numbers, key=lambda key: key[0]), 0)
        else:
            if decision_of not in self._workloads:
                firsts = np.unique(decision_of, return_index=True)[1].tolist()
                split = replace(structure, decision_of=list(decision_of), decisions=firsts)
                self._workloads[decision_of] = replace(config.workload, structure=split)
            config = replace(config, workload=self._workloads[decision_of])
        choices = [
            replace(choice, zero=zero) if zero and isinstance(choice, Storage) else choice
            for decision, zero in numbers
            for choice in [old.choices[decision]]
        ]
        return Sharding(replace(config, recipe=None), choices)


def _slots(config: ParallelConfig, options: BlockOptions, stage: int) -> list[_Slot]:
    blocks, pipeline = config.workload.structure.blocks, config.pipeline
    chunks = [(0, range(len(blocks)), config.recompute, 1)]
    if pipeline:
        flying = zip(
            pipeline.chunks_of(stage), pipeline.held_at_first_backward(config.passes, stage), strict=True
        )
        chunks = [(n, pipeline.spans[n], pipeline.recomputes[n], max(count, 1)) for n, count in flying]
    # A chunk's last block offloads nothing, since no forward follows that could hide the copy.
    copies = sum(count * (len(span) - 1) for _, span, _, count in chunks if span)
    host_bytes, slots = config.host_limit_bytes / copies if copies else math.inf, []
    for chunk, span, recompute, count in chunks:
        for place, number in enumerate(span):
            found = options.of(
                blocks[number],
                blocks[number + 1] if number + 1 in span else None,
                holds_inputs=chunk > 0 and place == 0,
                is_whole=place < recompute.blocks,
                host_bytes=host_bytes,
            )
            item = Item(
                np.array([count * each.policy.nbytes + each.lasting_bytes for each in found], float),
                np.array([each.seconds for each in found]),
                np.array([each.policy.is_whole for each in found]),
                starts_run=place == 0,
            )
            slots.append(_Slot(number, chunk, found, item))
    return slots


def _in_runs(slots: Sequence[_Slot], taken: Sequence[int]) -> dict[int, Option]:
    """Like blocks may swap options. In runs they are quicker to price, and the fullest are the first to be freed."""
    alike = defaultdict[tuple[int, int], list[tuple[int, Option]]](list)
    for slot, number in zip(slots, taken, strict=True):
        alike[slot.chunk, id(slot.options)].append((slot.block, slot.options[number]))
    chosen: dict[int, Option] = {}
    for pairs in alike.values():
        ordered = sorted(
            (option for _, option in pairs),
            key=lambda each: (not each.policy.is_whole, each.lasting_bytes, each.policy.nbytes),
        )
        chosen.update(zip((block for block, _ in pairs), ordered, strict=True))
    return chosen


def _with_policies(config: ParallelConfig, chosen: Mapping[int, Option]) -> ParallelConfig:
    nodes, blocks = config.workload.analysis.nodes, config.workload.structure.blocks
    starts = [(blocks[number].start, option.policy) for number, option in chosen.items()]
    saved = SavedTensors(
        frozenset(nodes[start + node].name for start, policy in starts for node in policy.remade),
        frozenset(nodes[start + node].name for start, policy in starts for node in policy.offloaded),
    )
    if config.workload.options.recompute != "auto":
        return replace(config, saved=saved)
    spans = config.pipeline.spans if config.pipeline else [range(len(blocks))]
    each = tuple(Recompute(sum(chosen[number].policy.is_whole for number in span)) for span in spans)
    if config.pipeline is None:
        return replace(config, saved=saved, recompute=each[0])
    return replace(
        config, saved=saved, pipeline=replace(config.pipeline, recompute=max(each), recomputes=each)
    )
