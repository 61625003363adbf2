"""The pass that gathers each FSDP group's parameters before its Layer, and reduces its gradients after it.

Tensors whose n-th collectives are alike share one. Each bucket is waited for at once; prefetch.py and
defer_reductions.py then move its parts apart.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Set

from shardplan.costs.collective_time import collective_seconds
from shardplan.pricing.parameter_moves import Movement
from shardplan.pricing.routes import Routes
from shardplan.resharding import LOCAL_KINDS, Step
from shardplan.step.autocast import autocasts
from shardplan.step.ir import (
    Body,
    BucketPurpose,
    Buffer,
    Category,
    CollectiveCall,
    Copy,
    Layer,
    Pack,
    ParameterBucket,
    Release,
    StartCollective,
    Unpack,
    Wait,
)
from shardplan.step.lower_operators import LoweredOperators


def collectives_of(path: Iterable[Step]) -> list[Step]:
    return [step for step in path if step.kind not in LOCAL_KINDS]


def path_of(move: Movement, purpose: BucketPurpose) -> tuple[Step, ...]:
    if purpose is BucketPurpose.GATHER:
        return move.gather
    if purpose is BucketPurpose.REDUCE:
        return move.each_pass + move.each_step
    return move.each_pass if purpose is BucketPurpose.ACCUMULATE else move.each_step


class Bucketing:
    """For one chunk. `earlier` and `later` are the parameters that such chunks of its stage read too.

    Of those chunks, the first gathers the copy that lasts for the step, and the last holds the gradient's sum.
    """

    def __init__(
        self, routes: Routes, operators: LoweredOperators, earlier: Set[int], later: Set[int]
    ) -> None:
        self._routes, self._operators, self._earlier, self._later = routes, operators, earlier, later
        self._parameters = routes.structure.group_parameters
        self._moves = {index: routes.movement(index) for index in operators.copies}
        self._accumulators = {
            index: Buffer(move.accumulator_bytes, Category.GRADIENTS)
            for index, move in self._moves.items()
            if routes.analysis.facts[index].needs_gradient
        }
        self._rounds: dict[Hashable, list[list[CollectiveCall]]] = {}

    def forward(self, *, first: bool) -> Body:
        """Copies below ZeRO-3 last for the step, so only its `first` forward gathers them."""
        body: Body = []
        for layer in self._operators.forward:
            if isinstance(layer, Layer):
                wanted = [i for i in self._parameters[layer.group] if first or self._moves[i].zero == 3]
                body += self._gather(layer.group, {index: self._operators.copies[index] for index in wanted})
            body.append(layer)
        return body

    def backward(self, purpose: BucketPurpose, *, accumulated: bool) -> Body:
        """With `accumulated`, earlier micro-batches have left their gradients."""
        body: Body = []
        copies: dict[int, Buffer] = {}
        are_saved = autocasts(self._routes.config)
        for layer in self._operators.backward:
            if not isinstance(layer, Layer):
                body.append(layer)
                continue
            wanted = {
                index: Buffer(0 if are_saved else move.copy_bytes, Category.GATHERED_WEIGHTS)
                for index in self._routes.needed_in_backward[layer.group]
                if (move := self._moves[index]).zero == 3 and move.copy_bytes
            }
            copies |= wanted
            body += (*self._gather(layer.group, wanted), layer)
            if done := [index for index in self._parameters[layer.group] if index in copies]:
                body.append(Release(done, frees=[copies.pop(index) for index in done]))
            body += self._reduce(layer.group, purpose, accumulated)
        return body

    def gather_for_step(self, group: int) -> Body:
        return list(self._gather(group, self._lasting_copies(group)))

    def release_for_step(self, group: int) -> Body:
        copies = {i: copy for i, copy in self._lasting_copies(group).items() if not self._moves[i].in_place}
        return [Release(list(copies), frees=list(copies.values()))]

    def reduce_for_step(self, group: int) -> Body:
        return list(self._reduce(group, BucketPurpose.FINISH, accumulated=True))

    def _lasting_copies(self, group: int) -> dict[int, Buffer]:
        own = (index for index in self._parameters[group] if index not in self._earlier)
        return {index: self._operators.copies[index] for index in own if self._moves[index].zero < 3}

    def _bucket(
        self, purpose: BucketPurpose, group: int, parameters: list[int]
    ) -> tuple[ParameterBucket, list[list[CollectiveCall]]]:
        """With its collectives, round by round."""
        routes, moves = self._routes, self._moves
        overlaps = routes.config.workload.profile.overlaps or any(moves[i].zero == 3 for i in parameters)
        bucket, decision_of = (
            ParameterBucket(purpose, group, parameters, overlaps),
            routes.structure.decision_of,
        )
        if (key := (purpose, *[decision_of[index] for index in parameters])) not in self._rounds:
            self._rounds[key] = self._shared_calls(bucket)
        return bucket, self._rounds[key]

    def _shared_calls(self, bucket: ParameterBucket) -> list[list[CollectiveCall]]:
        prices, shared = self._routes.prices, defaultdict[Hashable, dict[int, Step]](dict)
        itemsize = (
            prices.itemsize if bucket.purpose is BucketPurpose.GATHER else prices.workload.master_itemsize
        )
        paths = [collectives_of(path_of(self._moves[index], bucket.purpose)) for index in bucket.parameters]
        rounds: list[list[CollectiveCall]] = []
        for number in range(max(map(len, paths))):
            for member, (index, path) in enumerate(zip(bucket.parameters, paths, strict=True)):
                if number < len(path):  # a gather only copies bits, so tensors of several types can share one
                    step = path[number]
                    shared[step.kind, step.axes, step.kind == "all_gather" or itemsize(index)][member] = step
            rounds.append([])
            for steps in shared.values():
                step, nbytes = next(iter(steps.values())), sum(step.nbytes for step in steps.values())
                seconds = collective_seconds(prices.config.mesh, step.kind, step.axes, float(nbytes))
                rounds[-1].append(
                    CollectiveCall(bucket.payload, -1, step.kind, step.axes, nbytes, seconds, tuple(steps))
                )
            shared.clear()
        return rounds

    def _gather(
        self, group: int, copies: dict[int, Buffer]
    ) -> Iterator[Pack | StartCollective | Wait | Unpack]:
        """The shards are converted and packed into one buffer, and arrive in another."""
        if not copies:
            return
        bucket, rounds = self._bucket(BucketPurpose.GATHER, group, list(copies))
        moves = [self._moves[index] for index in copies]
        sent = [moves[member] for call in (rounds[0] if rounds else ()) for member in call.members]
        packed = [move for move in sent if not move.in_place]
        is_unpacked = len(packed) > 1 or any(step.temporary_bytes for move in packed for step in move.gather)
        outbox = Buffer(sum([move.shard_bytes for move in packed]))
        inbox = Buffer(sum([move.copy_bytes for move in packed]) if is_unpacked else 0)
        made = [copy for move, copy in zip(moves, copies.values(), strict=True) if not move.in_place]
        yield Pack(bucket, sum([move.cast_seconds for move in moves]), writes=[*made, outbox])
        for calls in rounds:
            yield StartCollective(bucket, calls)
            yield Wait(bucket)
        yield Unpack(bucket, writes=(inbox,), frees=(inbox, outbox))

    def _reduce(self, group: int, purpose: BucketPurpose, accumulated: bool) -> Body:
        """Gradients are converted, packed and sent while autograd still holds them."""
        arising = purpose is not BucketPurpose.FINISH
        trained = [
            i
            for i in self._parameters[group]
            if i in self._accumulators and (arising or i not in self._later)
        ]
        if not trained:
            return []
        bucket, rounds = self._bucket(purpose, group, trained)
        moves = {index: move for index in trained if not (move := self._moves[index]).in_place}
        paths = {index: path for index, move in moves.items() if (path := path_of(move, purpose))}
        summed = set(moves) if accumulated else self._later & moves.keys()
        # A gradient that stays where it arose is first added to the earlier sum, which may then leave in its place.
        added = {index for index in summed if not (arising and moves[index].each_pass)}
        leaving = added & paths.keys()
        converted = {
            i: move.gradient_bytes
            for i, move in moves.items()
            if arising and (move.converts or i not in paths)
        }
        early = Buffer(sum(converted.pop(index, 0) for index in added))
        late = Buffer(sum(converted.values()))
        seconds = sum(self._moves[index].gradient_seconds for index in trained) if arising else 0.0
        inputs = [late, *(self._accumulators[index] for index in leaving)]
        inputs += self._operators.gradients[group].frees if arising else ()

        lasting: list[list[Buffer]] = [[] for _ in range(len(rounds) + 1)]
        """The gradients that outlive the bucket, by the number of collectives that each takes."""
        for index in moves.keys() - (summed - leaving):
            finished = Buffer(moves[index].master_gradient_bytes, Category.GRADIENTS)
            gradient = self._accumulators[index] if purpose is BucketPurpose.ACCUMULATE else finished
            lasting[len(collectives_of(paths.get(index, ())))].append(gradient)

        first = [path[0] for path in paths.values()]
        outbox = Buffer(
            sum(moves[i].gradient_bytes if arising else moves[i].accumulator_bytes for i in paths)
        )
        held = outbox, _results(first)
        # A lone tensor is sent as it is, so its outbox only takes its place.
        is_packed = len(first) != 1 or first[0].kind == "all_reduce" or first[0].temporary_bytes > 0
        body: Body = [
            Pack(bucket, seconds, writes=(early, late), frees=(early,)),
            Copy(writes=held if is_packed else held[1:], frees=inputs),
            Copy(writes=lasting[0] if is_packed else [outbox, *lasting[0]]),
        ]
        for number, calls in enumerate(rounds):
            if number:
                going = [steps for path in paths.values() if len(steps := collectives_of(path)) > number]
                outbox = Buffer(sum(steps[number - 1].output_bytes for steps in going))
                held = outbox, _results(steps[number] for steps in going)
            body.append(StartCollective(bucket, calls, writes=[*held, *lasting[number]] if number else ()))
            body.append(Wait(bucket, frees=held))
        return [*body, Unpack(bucket, writes=lasting[-1]) if rounds else Unpack(bucket, frees=held)]


def _results(steps: Iterable[Step]) -> Buffer:
    """An all-reduce works in place."""
    return Buffer(sum(step.output_bytes for step in steps if step.kind != "all_reduce"))
