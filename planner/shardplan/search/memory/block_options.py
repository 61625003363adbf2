"""What each block may choose: a policy for its saved tensors, and a ZeRO stage for its parameters."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from shardplan.pricing.routes import Routes
from shardplan.resharding import Step
from shardplan.search.memory.block_policies import BlockTensors, Policy, forward_seconds
from shardplan.sharding.config import ParallelConfig
from shardplan.sharding.storage import Storage

OFFLOAD_PRICE = 0.01
"""A hidden copy counts for this share of its time, so that nothing is offloaded for no gain."""
PINNED_ROUNDING = 2
"""Torch rounds each pinned allocation up to a power of two, so it may take up to twice its bytes."""


@dataclass(frozen=True, slots=True)
class Option:
    policy: Policy
    zero: int | None
    """None leaves each parameter's as it was solved."""
    seconds: float
    """The block's part in a step."""
    lasting_bytes: int
    """Of its gathered weights and its gradients' sums."""


def may_offload(config: ParallelConfig) -> bool:
    return config.workload.options.offload != "none" and config.host_limit_bytes > 0


def own_parameters(routes: Routes, block: range) -> list[int]:
    """One that several blocks share belongs to the first."""
    analysis = routes.analysis
    return [source for index in block for source in analysis.sources[index] if analysis.is_parameter(source)]


class BlockOptions:
    """For one sharding. Like blocks get the same list, which starts with what the sharding itself does."""

    def __init__(self, routes: Routes) -> None:
        self._routes, self._config, options = routes, routes.config, routes.config.workload.options
        self._recomputes = options.recompute == "auto"
        stages = (3, 2, 1) if self._config.passes > 1 else (3, 2)
        self._by_zero: dict[int | None, Routes] = {None: routes}
        if self._recomputes and options.recipe is None:
            self._by_zero |= {zero: self._at_zero(zero) for zero in stages}
        self._kinds: dict[Hashable, tuple[BlockTensors, list[Policy]]] = {}
        self._known: dict[Hashable, list[Option]] = {}
        self._forward: dict[Hashable, float] = {}

    def of(
        self, block: range, following: range | None, *, holds_inputs: bool, is_whole: bool, host_bytes: float
    ) -> list[Option]:
        """Copies to the host hide behind the `following` block. `is_whole` says that it must run again as a whole."""
        kind, most_bytes = (self._likeness(block), holds_inputs, is_whole), 0.0
        if following and may_offload(self._config):
            hidden = self._forward_seconds(following) * self._routes.prices.device.host_bytes_per_second
            most_bytes = min(hidden, host_bytes / PINNED_ROUNDING)
        if kind not in self._kinds:
            tensors = BlockTensors(self._routes, block, holds_inputs=holds_inputs)
            given = tensors.whole() if is_whole else tensors.keeping_all()
            self._kinds[kind] = (
                tensors,
                [*tensors.corners(), tensors.whole()] if self._recomputes else [given],
            )
        if (kind, most_bytes) not in self._known:
            tensors, policies = self._kinds[kind]
            offloading = (tensors.offloading(policy, most_bytes) for policy in policies if most_bytes)
            policies = [*policies, *(policy for policy in offloading if policy.offloaded)]
            self._known[kind, most_bytes] = list(self._options(block, policies))
        return self._known[kind, most_bytes]

    def _likeness(self, block: range) -> Hashable:
        """Its decision nodes, and the way by which its activations come to it."""
        analysis, decision_of = self._routes.analysis, self._routes.structure.decision_of
        outside = (
            s for i in block for s in analysis.sources[i] if s < block.start and analysis.facts[s].batch[-1]
        )
        near = (
            s for s in outside if not analysis.facts[s].is_table and analysis.readers[s][-1][0] < block.stop
        )
        ways = ((block.start - each, decision_of[each]) for s in near for each in (s, analysis.roots[s]))
        return *decision_of[block.start : block.stop], *ways

    def _forward_seconds(self, block: range) -> float:
        if (key := tuple(self._routes.structure.decision_of[block.start : block.stop])) not in self._forward:
            self._forward[key] = sum(forward_seconds(self._routes, index) for index in block)
        return self._forward[key]

    def _at_zero(self, zero: int) -> Routes:
        sharding = self._routes.sharding
        choices = [
            replace(each, zero=zero) if isinstance(each, Storage) else each for each in sharding.choices
        ]
        return Routes(self._routes.prices, replace(sharding, choices=choices))

    def _options(self, block: range, policies: Sequence[Policy]) -> Iterator[Option]:
        routes, passes, device = self._routes, self._config.passes, self._routes.prices.device
        forward, parameters, seen = self._forward_seconds(block), own_parameters(routes, block), []
        backward = sum(routes.cost(index).backward_seconds for index in block)
        backward += sum(
            _seconds(route.backward) - route.hidden_seconds for i in block for route in routes.into(i)
        )

        def beside(compute: float, traffic: float) -> float:
            return max(traffic, compute + device.overlap_slowdown * traffic)

        for zero, at_zero in self._by_zero.items():
            moves = [at_zero.movement(index) for index in parameters]
            if (stages := [move.zero for move in moves]) in seen:
                continue
            seen.append(stages)
            first = sum(_seconds(move.gather) for move in moves)
            each = sum(_seconds(move.gather) for move in moves if move.zero == 3)
            back = each + sum(_seconds(move.each_pass) for move in moves)
            last = back + sum(_seconds(move.each_step) for move in moves)
            local = sum(
                m.cast_seconds * (2 * passes if m.zero == 3 else 1) + passes * m.gradient_seconds
                for m in moves
            )
            forwards = beside(forward, first) + (passes - 1) * beside(forward, each)
            lasting = sum(m.copy_bytes * (m.zero < 3) + m.accumulator_bytes * (passes > 1) for m in moves)
            for policy in policies:
                compute = backward + policy.seconds
                seconds = local + forwards + beside(compute, last) + (passes - 1) * beside(compute, back)
                if policy.offloaded:
                    seconds += OFFLOAD_PRICE * passes * policy.offloaded_bytes / device.host_bytes_per_second
                yield Option(policy, zero, seconds, lasting)


def _seconds(steps: Sequence[Step]) -> float:
    return sum(step.seconds for step in steps)
