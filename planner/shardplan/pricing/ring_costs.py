"""What ring attention costs: the kernels of gathered attention cut into steps, which hide the transfers."""

from itertools import pairwise

from shardplan.cluster import Mesh
from shardplan.costs.kernel_time import ATTENTION_LAUNCHES
from shardplan.graph.nodes import Call
from shardplan.graph.ops import work
from shardplan.graph.ops.ring_steps import Ring, RingLoad, step_shares
from shardplan.graph.ops.visibility import Reach
from shardplan.pricing.operator_cost import OperatorCost, PricedCollective, beside
from shardplan.pricing.operator_kernels import NOTHING, Kernels, Run, Runs, total

MERGING_CALLS = 7
"""The kernels that add one result to the others by their log-sum-exps."""
PACKING_CALLS = 10
"""Those that fill the buffers that travel, and start the sums."""

_Direction = tuple[Run, tuple[PricedCollective, ...]]


def ring_cost(
    kernels: Kernels,
    mesh: Mesh,
    axes: tuple[int, ...],
    load: RingLoad,
    reach: Reach,
    gathered: Runs,
    needs: tuple[bool, ...],
) -> OperatorCost:
    """`gathered` is what the member's queries would take against all keys at once, were there no segments."""
    steps = _Steps(kernels, mesh, axes, load, reach)
    forward, there = steps.forward(gathered[0])
    backward, back = steps.backward(gathered[1]) if any(needs) else (NOTHING, ())
    return OperatorCost(
        forward.seconds,
        backward.seconds,
        there,
        back,
        load.query_bytes,
        load.stash_bytes,
        load.backward_workspace_bytes() if any(needs) else 0,
        tuple(work.operand_bytes(load.call, slot) if need else None for slot, need in enumerate(needs)),
        forward.calls * kernels.host_seconds,
        backward.calls * kernels.host_seconds,
        load.forward_workspace_bytes(),
    )


def least_exposed_bytes(call: Call, trains: bool, slowdown: float) -> tuple[float, float]:
    """The bytes of permutes for which a ring of any size waits, and the further ones for each member after the first.

    However much compute runs beside a transfer, it loses a share `slowdown` of the transfer's time.
    """
    load = RingLoad(call, Ring(2, bool(call.attrs.get("is_causal"))))
    swaps = [load.forward_swaps, load.backward_swaps][: 1 + trains] if load.ring.is_causal else []
    fixed = (
        sum(slowdown * before + after for before, after in swaps) + (1 - slowdown) * load.key_bytes * trains
    )
    return fixed, slowdown * load.key_bytes * (1 + 2 * trains)


def _times(count: int, run: Run) -> Run:
    return Run(count * run.seconds, count * run.calls)


class _Steps:
    """All members wait for each other after a step, so each takes as long as on its busiest member."""

    def __init__(
        self, kernels: Kernels, mesh: Mesh, axes: tuple[int, ...], load: RingLoad, reach: Reach
    ) -> None:
        self._kernels, self._mesh, self._axes, self._load, self._ring = kernels, mesh, axes, load, load.ring
        self._parts = 1 + load.ring.is_causal
        self._shares = step_shares(load.ring, reach) if reach.segment < reach.tokens else None
        self._passing = self._permute(load.key_bytes)

    def forward(self, gathered: Run) -> _Direction:
        load, moving = self._load, self._kernels.moving
        merging = moving((4 * load.sum_bytes + load.query_bytes) / self._parts, MERGING_CALLS)
        runs, transfers = self._steps(gathered, merging, NOTHING, gradients=False)
        runs.append(moving(2 * (load.key_bytes + load.sum_bytes) + load.query_bytes, PACKING_CALLS))
        if self._ring.is_causal:
            self._with_swaps(runs, transfers, gathered, load.forward_swaps, _times(3, merging))
        return total(runs), tuple(transfers)

    def backward(self, gathered: Run) -> _Direction:
        load, moving = self._load, self._kernels.moving
        adding = moving((2 * load.sum_bytes + load.query_bytes + 3 * load.key_bytes) / self._parts, 3)
        runs, transfers = self._steps(gathered, adding, moving(4 * load.key_bytes, 2), gradients=True)
        transfers.append(self._passing)  # the last gradients go home with nothing beside them
        runs.append(moving(2 * (load.key_bytes + load.sum_bytes) + load.query_bytes, PACKING_CALLS))
        if self._ring.is_causal:
            self._with_swaps(runs, transfers, gathered, load.backward_swaps, _times(2, adding))
        return total(runs), tuple(transfers)

    def _pairs(self, step: int, gathered: Run, adding: Run, startup: float) -> Run:
        """A kernel for each part of the queries and of the keys that meet, unless they share no segment."""
        count = self._ring.most_pairs(step)
        share = count if self._shares is None else self._shares.steps[step]
        launch = Run(ATTENTION_LAUNCHES * self._kernels.streaming.launch_seconds + startup, gathered.calls)
        scores = Run(share * gathered.seconds / (self._parts * self._ring.members), 0)
        return total([scores, _times(count, total([launch, adding]))]) if share else NOTHING

    def _steps(
        self, gathered: Run, adding: Run, each: Run, *, gradients: bool
    ) -> tuple[list[Run], list[PricedCollective]]:
        """Keys travel beside every step but the last, and their gradients beside all but the first two."""
        members, runs, transfers = self._ring.members, [], list[PricedCollective]()
        startup = self._kernels.ring_startup_seconds(self._load.call, backward=gradients) / self._parts
        changes = {0, 1, 2, members // 2, members // 2 + 1, members - 1, members}
        if shares := self._shares:
            changes |= {step for step in range(1, members) if shares.steps[step] != shares.steps[step - 1]}
        for step, stop in pairwise(sorted(changes)):  # the steps between are alike
            pairs = self._pairs(step, gathered, adding, startup)
            count = (step < members - 1) + (gradients and step > 1)
            runs.append(_times(stop - step, total([pairs, each])))
            transfers += beside([self._passing] * count, pairs.seconds, self._mesh) * (stop - step)
        return runs, transfers

    def _with_swaps(
        self,
        runs: list[Run],
        transfers: list[PricedCollective],
        gathered: Run,
        swaps: tuple[int, int],
        adding: Run,
    ) -> None:
        """The member's own block, as much work as two pairs, hides the first swap. Nothing hides the second."""
        share = 1 if self._shares is None else self._shares.own
        own = Run(share * gathered.seconds / self._ring.members, gathered.calls)
        runs += own, adding, self._kernels.moving(2 * sum(swaps), PACKING_CALLS)
        transfers[:0] = beside([self._permute(swaps[0])], own.seconds, self._mesh)
        transfers.append(self._permute(swaps[1]))

    def _permute(self, nbytes: int) -> PricedCollective:
        return PricedCollective.on(self._mesh, "permute", self._axes, nbytes)
