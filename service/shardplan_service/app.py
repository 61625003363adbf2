"""The HTTP application. It checks requests, reads the cache and submits jobs; it never loads torch."""

from fastapi import Depends, FastAPI
from starlette.middleware.gzip import GZipMiddleware

from shardplan.request import planner_fingerprint
from shardplan.version import __version__
from shardplan_service import openapi, problems
from shardplan_service.access import Keys
from shardplan_service.bodies import Bodies
from shardplan_service.gate import Gate
from shardplan_service.metrics import Metrics
from shardplan_service.routes import (
    batches,
    dashboard,
    exports,
    health,
    jobs,
    names,
    plans,
    questions,
    reshard_paths,
    uploads,
    validations,
)
from shardplan_workers.settings import Settings
from shardplan_workers.store.job_store import Store


def create_app(settings: Settings | None = None) -> FastAPI:
    """Set `app.state.stopping` to end waits and event streams before a shutdown."""
    settings = settings or Settings.read()
    keys = Keys(settings.api_keys)
    # The interactive pages load scripts from another host, which a cluster may not reach.
    app = FastAPI(
        title="shardplan",
        version=f"{__version__}+{planner_fingerprint()}",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        dependencies=[Depends(openapi.check_query)],
    )
    app.state.store = Store.open(settings)
    app.state.metrics = Metrics(app.state.store)
    app.state.stopping = False
    app.add_middleware(GZipMiddleware, minimum_size=1024, compresslevel=3)
    app.add_middleware(Bodies, settings)
    app.add_middleware(Gate, settings, keys, app.state.metrics)
    problems.install(app)
    openapi.install(app, keyed=bool(keys))
    about_plans = (plans, questions, exports, jobs, validations, batches, names)
    for routes in (*about_plans, reshard_paths, uploads, health, dashboard):
        app.include_router(routes.router)
    return app
