"""The HTTP application. It checks requests and never loads torch."""

from fastapi import FastAPI

from shardplan.version import __version__
from shardplan_service import problems
from shardplan_service.limits import BodyLimit
from shardplan_service.routes import plans, reshard


def create_app() -> FastAPI:
    # The interactive pages load scripts from another host, which a cluster may not reach.
    app = FastAPI(title="shardplan", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(BodyLimit)
    problems.install(app)
    app.include_router(plans.router)
    app.include_router(reshard.router)

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app
