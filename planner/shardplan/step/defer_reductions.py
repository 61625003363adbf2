"""The pass that lets gradients travel beside the backward of the next FSDP group."""

from collections import Counter

from shardplan.step.ir import Body, BucketInstruction, Pack, ParameterBucket, Send, Wait


def defer_reductions(body: Body, distance: int) -> Body:
    """Moves each Wait of a reduction, with the instruction that follows it, to just before a later reduction.

    So a reduction gets one collective further at every `distance`-th group's edge. Those that are left end before the
    Send, or with the body.
    """
    moved: Body = []
    deferred: dict[ParameterBucket, Body] = {}
    ages = Counter[ParameterBucket]()

    def advance() -> None:
        for bucket, rest in list(deferred.items()):
            ages[bucket] += 1
            if ages[bucket] % distance:
                continue
            moved.extend(rest[:2])
            del rest[:2]
            if not rest:
                del deferred[bucket]

    for instruction in body:
        if isinstance(instruction, BucketInstruction) and not instruction.bucket.is_gather:
            bucket = instruction.bucket
            if isinstance(instruction, Pack):
                advance()
            elif bucket in deferred or (isinstance(instruction, Wait) and bucket.overlaps):
                deferred.setdefault(bucket, []).append(instruction)
                continue
        while isinstance(instruction, Send) and deferred:
            advance()
        moved.append(instruction)
    while deferred:
        advance()
    return moved
