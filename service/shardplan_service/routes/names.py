"""`/v1/names`: plans and clusters that last."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Query, Response
from pydantic import BaseModel

from shardplan.errors import InputError
from shardplan.plans.plan import Plan
from shardplan_service.bodies import ParsingRoute
from shardplan_service.forms import Checker, ClusterSpec, PlanRequest, Text
from shardplan_service.openapi import problems
from shardplan_service.routes.calls import NOT_MODIFIED, After, Call, Limit, found
from shardplan_workers.kinds import mismatches
from shardplan_workers.store import named_records as names
from shardplan_workers.store.listings import Page, page
from shardplan_workers.store.named_records import Named, Shelf

router = APIRouter(tags=["names"], route_class=ParsingRoute)

Name = Annotated[str, Path(pattern=names.NAME_PATTERN)]
Replace = Annotated[bool, Query(description="Let the name mean something else than it does")]
Estimate = Annotated[bool, Query(description="The request is one for /v1/estimates")]


class PlanToName(BaseModel, extra="forbid"):
    plan_id: Text


class ClusterToName(BaseModel, extra="forbid"):
    cluster: ClusterSpec


@router.put("/v1/names/plans/{name}", responses=problems(403, 409))
def name_plan(call: Call, name: Name, body: PlanToName, replace: Replace = False) -> Named:
    """The plan and its reports no longer expire."""
    named = Named(name=name, owner=call.caller, plan_id=found(body.plan_id or None, "plan"))
    return found(names.save(call.store, "plans", named, replace=replace), "plan")


@router.put("/v1/names/clusters/{name}", responses=problems(403, 409))
def name_cluster(call: Call, name: Name, body: ClusterToName, replace: Replace = False) -> Named:
    """Saved with every number spelled out. Requests then call it `saved:NAME`."""
    named = Named(name=name, owner=call.caller, cluster=Checker(call.store).cluster(body.cluster).to_dict())
    return found(names.save(call.store, "clusters", named, replace=replace), "cluster")


@router.get("/v1/names/plans/{name}", response_model=Plan, responses=NOT_MODIFIED)
def read_named_plan(call: Call, name: Name) -> Response:
    plan_id = _known(names.find(call.store, "plans", name), name).plan_id or ""
    return call.plan(plan_id, found(call.store.plan(plan_id), "plan"))


@router.post("/v1/names/plans/{name}", response_model=Plan)
def read_named_plan_for(call: Call, name: Name, body: PlanRequest, estimate: Estimate = False) -> Response:
    """The named plan, if it answers this request; else 422 and what differs. Nothing is planned or saved."""
    asked = Checker(call.store).request(body.given(), estimate=estimate)
    plan_id = _known(names.find(call.store, "plans", name), name).plan_id or ""
    packed = found(call.store.plan(plan_id), "plan")
    if differences := mismatches.between(asked, plan_id, packed, call.store.request(plan_id)):
        raise InputError(
            f"The plan named '{name}' is for another request: {'; '.join(differences)}. "
            "Ask for what it was made for, or choose another name."
        )
    return call.plan(plan_id, packed)


@router.get("/v1/names/clusters/{name}")
def read_named_cluster(call: Call, name: Name) -> Named:
    return _known(names.find(call.store, "clusters", name), name)


@router.get("/v1/names/{shelf}")
def list_names(call: Call, shelf: Shelf, after: After = "", limit: Limit = 100) -> Page[Named]:
    """The caller's names of plans, or every key's names of clusters."""
    keep = call.owns if shelf == "plans" else None
    return page(call.store.records, f"names:{shelf}", Named, after, limit, keep)


@router.delete("/v1/names/plans/{name}", responses=problems(403))
def unname_plan(call: Call, name: Name) -> Named:
    """With its last name gone, the plan expires like any other."""
    return _known(names.remove(call.store, "plans", name, call.caller), name)


@router.delete("/v1/names/clusters/{name}", responses=problems(403))
def unname_cluster(call: Call, name: Name) -> Named:
    return _known(names.remove(call.store, "clusters", name, call.caller), name)


def _known(named: Named | None, name: str) -> Named:
    if named is None:
        raise HTTPException(404, f"Nothing is saved as '{name}'. PUT to this address saves it.")
    return named
