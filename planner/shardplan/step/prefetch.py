"""The pass that starts each gather ahead of the FSDP group that needs it."""

from shardplan.step.ir import Body, Layer, Pack, StartCollective


def prefetch(body: Body, distance: int) -> Body:
    """Moves each gather's Pack and first collectives to just before the Layer so many earlier. Its Wait stays."""
    before: list[Body] = [[]]
    """What comes before each Layer, and after the last."""
    layers, ahead = [], False
    for instruction in body:
        if isinstance(instruction, Layer):
            layers.append(instruction)
            before.append([])
            continue
        if isinstance(instruction, Pack):
            ahead = instruction.bucket.is_gather and instruction.bucket.overlaps
        elif not isinstance(instruction, StartCollective):
            ahead = False
        before[max(len(layers) - distance, 0) if ahead else -1].append(instruction)
    moved = [each for earlier, layer in zip(before, layers, strict=False) for each in (*earlier, layer)]
    return moved + before[-1]
