"""Stages on GPUs, where any action may synchronize its device and so wait for every transfer that has begun."""

from collections import defaultdict
from types import SimpleNamespace

import networkx as nx
import pytest

from shardplan.runtime.executor import step_run
from shardplan.runtime.executor.step_run import StepRun
from shardplan.step.schedules import BACKWARDS, FORWARDS, Timetable, schedule, sender
from tests.step.test_schedules import tables


class Recorded(StepRun):
    """The executor's order of sends, receives and work, with no model."""

    def __init__(self, table: Timetable, passes: int, stage: int, training: bool) -> None:
        self.events, self._queued, self._posted, self._place = [], [], set(), stage
        self._table, self._batches, self._actions = table, [None] * passes, schedule(table, passes, stage)
        self._training, self._defers_errors = training, False
        self._stage = SimpleNamespace(links=SimpleNamespace(wait_for_sends=self._synchronize))

    def _synchronize(self, *keys):
        self._start_receives([])
        self.events.append(("work", self._place, len(self.events)))

    def _start_receives(self, actions):
        self.events += self._queued
        self._queued = []
        for each in actions:
            if each not in self._posted and sender(self._table, each) != self._place:
                self._posted.add(each)
                self.events.append(("receive", each.phase in BACKWARDS, *each[1:]))

    def _run_action(self, action, later):
        flows, backward = action.phase in FORWARDS + BACKWARDS, action.phase in BACKWARDS
        self._start_receives([action] * flows + list(later))
        self._synchronize()
        target = action.chunk + (-1 if backward else 1)
        if flows and 0 <= target < self._table.chunk_count and self._table.stage_of(target) != self._place:
            self._queued.append(("send", backward, target, action.micro_batch))


@pytest.mark.parametrize("table", [*tables(), *tables(overlaps=True)], ids=str)
def test_no_stage_waits_for_ever_if_all_work_synchronizes_its_device(table):
    forward, backward = step_run._FORWARD_PHASES, step_run._BACKWARD_PHASES
    counts = sorted({1, 2, table.stages + 1, 2 * table.stages, 3 * table.stages + 1})
    runs = [(passes, phases) for passes in counts for phases in (forward, forward + backward)]
    for passes, phases in [*runs, (1, backward)]:
        graph, orders = nx.DiGraph(), {"send": defaultdict(list), "receive": defaultdict(list)}
        for stage in range(table.stages):
            run, other_ends = Recorded(table, passes, stage, phases != forward), []
            run._run_phases(*phases)
            nx.add_path(graph, run.events)
            for event in run.events:
                if event[0] == "work":
                    graph.add_edges_from((end, event) for end in other_ends)
                    other_ends = []
                    continue
                kind, back, chunk, _ = event
                other_ends.append(("send" if kind == "receive" else "receive", *event[1:]))
                link = table.stage_of(chunk + (1 if back else -1)), table.stage_of(chunk), back
                orders[kind][link].append(event[1:])
        assert orders["send"] == orders["receive"]
        assert nx.is_directed_acyclic_graph(graph), (passes, phases)
