"""`/v1/plans` and `/v1/estimates`."""

import os
import re
import threading
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import Field

from shardplan.cluster import load_cluster
from shardplan.errors import InputError
from shardplan.frontend.models import Config, from_config, preset
from shardplan.graph.graph import Graph
from shardplan.home import home
from shardplan.plans.options import Options
from shardplan.plans.plan import Plan
from shardplan.request import Request
from shardplan_workers.isolation import plan_in_process

router = APIRouter(tags=["plans"])
_processes = threading.Semaphore(os.cpu_count() or 1)

Wait = Annotated[
    float | None, Query(ge=0, description="Accepted for later use; the reply always waits for the plan")
]


class PlanRequest(Options):
    model: str | dict[str, Any] = Field(
        description='A preset, {"config": {...}} or {"graph": {...}}', examples=["gpt2"]
    )
    cluster: str | dict[str, Any] = Field(
        description="A name, or a cluster file's content", examples=["h100:8x8"]
    )

    def checked(self, *, estimate: bool) -> Request:
        """A request is data: no name in it is taken as a path, a URL or code."""
        options = Options.read({name: getattr(self, name) for name in Options.model_fields})
        return Request(self._model(), load_cluster(self.cluster, allow_files=False), options, estimate)

    def _model(self) -> Graph | Config:
        if isinstance(self.model, str):
            return preset(self.model, 'or {"config": {...}} or {"graph": {...}}')
        if self.model.keys() == {"config"}:
            return from_config(self.model["config"])
        if self.model.keys() == {"graph"}:
            return Graph.from_dict(self.model["graph"])
        raise InputError('The model must be a preset\'s name, {"config": {...}} or {"graph": {...}}.')


@router.post("/v1/plans", response_model=Plan)
def create_plan(body: PlanRequest, wait: Wait = None) -> Response:
    """The fastest sharding that fits; 422 if there is none."""
    return _planned(body.checked(estimate=False))


@router.post("/v1/estimates", response_model=Plan)
def create_estimate(body: PlanRequest, wait: Wait = None) -> Response:
    """The plan of one recipe, whether or not it fits."""
    return _planned(body.checked(estimate=True))


@router.get("/v1/plans/{id}", response_model=Plan)
def read_plan(id: str) -> Response:
    if not re.fullmatch(r"[0-9a-f]{32}", id) or not _file(id).is_file():
        raise HTTPException(404, "There is no plan with this id.")
    return Response(
        _file(id).read_bytes(), media_type="application/json", headers={"Location": f"/v1/plans/{id}"}
    )


def _planned(request: Request) -> Response:
    file = _file(request.id)
    if not file.is_file():
        with _processes:
            plan = plan_in_process(request)
        file.parent.mkdir(parents=True, exist_ok=True)
        plan.save(file)
    return read_plan(request.id)


def _file(identity: str) -> Path:
    return home() / "plans" / f"{identity}.json"
