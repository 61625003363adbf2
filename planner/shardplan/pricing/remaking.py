"""Which tensors backward makes again under one sharding. The lowering, the runtime and the search all ask here."""

from shardplan.pricing.routes import Route, Routes


def can_compute_again(routes: Routes, index: int) -> bool:
    """An operator with collectives of its own keeps its result, and so does a layer whose sum leaves in pieces."""
    analysis = routes.analysis
    if analysis.rows[index].kernel == "view" or routes.cost(index).forward_collectives:
        return False
    leaving = (route for reader, _ in analysis.readers[index] for route in routes.into(reader))
    return not any(route.pieces and route.pieces.linear == route.source == index for route in leaving)


def can_gather_again(routes: Routes, index: int, route: Route) -> bool:
    """A view makes nothing but the operand that it gathers."""
    is_gathered = bool(route.forward) and all(step.kind == "all_gather" for step in route.forward)
    return is_gathered and routes.analysis.rows[index].kernel == "view"


def is_computed_again(routes: Routes, index: int) -> bool:
    return index in routes.outline.fates.remade and can_compute_again(routes, index)


def is_resharded_again(routes: Routes, index: int, route: Route) -> bool:
    return route.regathered or (
        index in routes.outline.fates.remade and can_gather_again(routes, index, route)
    )
