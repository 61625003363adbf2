"""Questions about a plan, which workers answer."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from shardplan.reports.diff import Comparison
from shardplan.reports.explain import Explanation
from shardplan.reports.replay import Replay
from shardplan_service.routes.asking import REPLIES, ask
from shardplan_service.routes.calls import NOT_MODIFIED, Call, Wait
from shardplan_workers.kinds.query_jobs import Inquiry

router = APIRouter(tags=["plans"], responses=REPLIES | NOT_MODIFIED)


@router.get("/v1/plans/{id}/replay", response_model=Replay)
async def read_replay(call: Call, id: str, wait: Wait = 0) -> Response:
    """The simulated step: its timeline, memory over it, and the paths of its reshards."""
    return await ask(call, Inquiry(topic="replay", plan_ids=[id]), wait)


@router.get("/v1/plans/{id}/explanation", response_model=Explanation)
async def read_explanation(
    call: Call, id: str, module: Annotated[str, Query(min_length=1, max_length=1000)], wait: Wait = 0
) -> Response:
    """Why a module's or a parameter's layouts won, and what the next best would cost."""
    return await ask(call, Inquiry(topic="explanation", plan_ids=[id], arguments={"module": module}), wait)


@router.get("/v1/plans/{id}/comparison/{other}", response_model=Comparison)
async def read_comparison(call: Call, id: str, other: str, wait: Wait = 0) -> Response:
    """The two plans' figures side by side, and the parameters whose layouts differ."""
    return await ask(call, Inquiry(topic="comparison", plan_ids=[id, other]), wait)


@router.get("/v1/plans/{id}/exports", response_model=list[dict[str, Any]])
async def read_exports(call: Call, id: str, wait: Wait = 0) -> Response:
    """For each launcher, its export, or as `refusal` why it cannot take the plan.

    `plannable` says whether it can run the model and workload at all.
    """
    return await ask(call, Inquiry(topic="exports", plan_ids=[id]), wait)
