"""The marked operators that shardplan's runtime really runs as one kernel, given the reshards between them."""

from shardplan.graph.analysis.fanout import FAN_OUT
from shardplan.graph.analysis.pooling import reads_batch_size
from shardplan.pricing.routes import Routes


def fused_kernels(routes: Routes) -> dict[int, tuple[int, ...]]:
    """By the last operator of each kernel, the earlier ones, whose results never reach memory."""
    analysis, deferred = routes.analysis, set[int]()
    if not any(row.fusion for row in analysis.rows):
        return {}
    for index in reversed(analysis.operators):
        if _is_unwritten(routes, index) and all(
            _joins(routes, index, reader, slot)
            and (reader in deferred or analysis.rows[reader].kernel != "view")
            for reader, slot in analysis.readers[index]
        ):
            deferred.add(index)
    members: dict[int, set[int]] = {}
    for index in analysis.operators:
        if inside := [source for source in analysis.sources[index] if source in deferred]:
            members[index] = set(inside).union(*(members.get(source, ()) for source in inside))
    return {index: tuple(sorted(found)) for index, found in members.items() if index not in deferred}


def _may_fuse(routes: Routes, index: int) -> bool:
    """Not so an operator that needs the counts of the whole step, unless it is the loss."""
    node, row = routes.analysis.nodes[index], routes.analysis.rows[index]
    pooling = routes.config.workload.pooling
    is_pooled = index in pooling.totals or index in pooling.shares or reads_batch_size(node)
    return node.op == FAN_OUT or (row.fusion is not None and (row.is_loss or not is_pooled))


def _is_unwritten(routes: Routes, index: int) -> bool:
    analysis, row = routes.analysis, routes.analysis.rows[index]
    if not (analysis.readers[index] and _may_fuse(routes, index)):
        return False
    if row.kernel != "view":
        return row.fusion is not None and not row.fusion.written
    # What backward gathers again is known by its tensor, so a view of that must be one too.
    while analysis.rows[index].kernel == "view":
        route = routes.into(index)[0]
        if route.regathered or analysis.is_parameter(route.source):
            return False
        index = route.source
    return True


def _joins(routes: Routes, index: int, reader: int, slot: int) -> bool:
    """Whether nothing happens between the two, and they run and run again together."""
    route = next(each for each in routes.into(reader) if each.slot == slot)
    config, group_of = routes.config, routes.structure.group_of
    places = {
        (group_of[each], each in config.replayed and config.recomputed[each]) for each in (index, reader)
    }
    return _may_fuse(routes, reader) and not (route.forward or route.backward) and len(places) == 1
