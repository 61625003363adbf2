"""The receives that a stage on a GPU must begin early, because a neighbour could otherwise wait for ever.

An action may synchronize its device, and so wait until the stage's sends have been received. Where chunks go round the
stages or back up them, two stages can both be in such an action, each before the receive that the other needs.
"""

from collections import defaultdict
from functools import lru_cache

from shardplan.step.schedules import (
    BACKWARDS,
    FORWARDS,
    Action,
    Phase,
    Timetable,
    early_receives,
    schedule,
    sender,
)

Transfer = tuple[bool, int, int]
"""Whether it goes backward, the chunk that receives it, and its micro-batch."""
_FLOWS = (*FORWARDS, *BACKWARDS)


@lru_cache(maxsize=128)
def unblocking_receives(
    table: Timetable, micro_batches: int, phases: tuple[Phase, ...] = tuple(Phase)
) -> dict[Action, list[Action]]:
    """By action, the later ones whose receives begin with it, after those of `early_receives`.

    The stages run only `phases`, but wait for their sends at a backward that they leave out.
    """
    if not table.synchronizes or table.interleave == 1:
        return {}
    taken = {*phases, *BACKWARDS} - {Phase.TIED, Phase.OPTIMIZER}
    steps = [
        [action for action in schedule(table, micro_batches, stage) if action.phase in taken]
        for stage in range(table.stages)
    ]
    receivers = {
        _arriving(action): (stage, place)
        for stage, actions in enumerate(steps)
        for place, action in enumerate(actions)
        if action.phase in _FLOWS and action.phase in phases and sender(table, action) != stage
    }
    early, found = early_receives(table, micro_batches), defaultdict[Action, list[Action]](list)
    sent, posted = set[Transfer](), set[Transfer]()
    places, unmatched = [0] * table.stages, [set[Transfer]() for _ in steps]

    def advance(stage: int) -> None:
        """Through every action before which both ends have begun all of the stage's transfers."""
        for action in steps[stage][places[stage] :]:
            runs = action.phase in phases
            starting = (action, early.get(action)) if runs else ()
            receives = {_arriving(each) for each in starting if each and each.phase in _FLOWS}
            receives = set(filter(receivers.__contains__, receives))
            posted.update(receives)
            unmatched[stage] = {t for t in unmatched[stage] | receives if t not in sent or t not in posted}
            if unmatched[stage]:
                return
            if runs and action.phase in _FLOWS and (transfer := _leaving(action)) in receivers:
                sent.add(transfer)
                unmatched[stage].add(transfer)
            places[stage] += 1

    while places != list(map(len, steps)):
        before = sum(places), len(posted)
        for stage in range(table.stages):
            advance(stage)
        if (sum(places), len(posted)) == before:
            # Of the sends that wait, take the one that is needed soonest.
            waiting = ((*receivers[transfer], transfer) for transfer in sent - posted)
            stage, place, transfer = min(waiting, key=lambda each: (each[1] - places[each[0]], each[0]))
            posted.add(transfer)
            found[steps[stage][places[stage]]].append(steps[stage][place])
    return dict(found)


def _arriving(action: Action) -> Transfer:
    return action.phase in BACKWARDS, action.chunk, action.micro_batch


def _leaving(action: Action) -> Transfer:
    backward = action.phase in BACKWARDS
    return backward, action.chunk + (-1 if backward else 1), action.micro_batch
