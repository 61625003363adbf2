"""A typed client of the HTTP service. It loads neither FastAPI nor, unless it must capture a model, torch.

with Client("http://localhost:8000") as client:
    plan = client.plan("llama3-8b", "h100:8x8", batch=512, name="run-42")
"""

import contextlib
import logging
import os
import random
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self
from urllib.parse import quote

import httpx

from shardplan.cluster import load_cluster
from shardplan.cluster.loading import ClusterSpec, names_preset
from shardplan.errors import InputError, NoFitError, ShardplanError
from shardplan.frontend.huggingface.configs import preset_config
from shardplan.frontend.models import Model, find_model
from shardplan.launchers import Export, launcher_named
from shardplan.plans.plan import Plan
from shardplan.search.progress import Progress, Update, silent
from shardplan.sharding.options import Options
from shardplan_workers.kinds.batch_jobs import Batch
from shardplan_workers.store.job_model import Job
from shardplan_workers.store.named_records import NAME_PATTERN, SAVED
from shardplan_workers.store.payloads import model_document, pack

__all__ = ["Batch", "Client", "DeadlineError", "Job", "ServiceError"]


_logger = logging.getLogger(__name__)
_RETRIED = (429, 502, 503, 504)
_REPLY_SECONDS = 60


class ServiceError(ShardplanError):
    """The server refused for some other reason than bad input."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class DeadlineError(ServiceError):
    """Time ran out. A job that had started goes on, so a later call finds its plan."""


class Client:
    """`deadline` is the seconds that one call may take, with all its retries. `key` defaults to SHARDPLAN_API_KEY."""

    def __init__(self, url: str, key: str | None = None, *, deadline: float = 900) -> None:
        key = (key or os.environ.get("SHARDPLAN_API_KEY", "")).strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise InputError("The API key must be ASCII with no spaces. Check SHARDPLAN_API_KEY.")
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError(f"The server '{url}' is not a URL. Write it like http://localhost:8000.")
        self.deadline = deadline
        self._name = str(address.copy_with(username=None, password=None))
        self._http = httpx.Client(base_url=address, headers={"Authorization": f"Bearer {key}"} if key else {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def plan(
        self,
        model: Model,
        cluster: ClusterSpec,
        *,
        name: str | None = None,
        progress: Progress = silent,
        **options: Any,
    ) -> Plan:
        """As `shardplan.plan`. With `name`, the plan saved under it; if there is none yet, this one becomes it.

        Raises InputError if the saved plan is for another model, cluster or workload.
        """
        return self._planned("plans", model, cluster, options, name, progress)

    def estimate(
        self,
        model: Model,
        cluster: ClusterSpec,
        *,
        name: str | None = None,
        progress: Progress = silent,
        **options: Any,
    ) -> Plan:
        return self._planned("estimates", model, cluster, options, name, progress)

    def named_plan(self, name: str) -> Plan | None:
        """The plan saved under the name, whatever it was made for."""
        with _unless(404):
            return Plan.from_dict(self._send("GET", _name_path("plans", name), self._end()).json())
        return None

    def save_cluster(self, name: str, cluster: ClusterSpec, *, replace: bool = False) -> str:
        """Saves the cluster on the server, and returns the `saved:NAME` by which requests ask for it."""
        path = f"{_name_path('clusters', name)}?replace={replace}"
        self._send("PUT", path, self._end(), {"cluster": cluster_spec(cluster)})
        return SAVED + name

    def validate(self, plan: Plan | str, *, progress: Progress = silent, **options: Any) -> dict[str, Any]:
        """The report on a plan of this server's. Options: dry_run, steps, devices, hosts and ranks."""
        end, plan_id = self._end(), plan if isinstance(plan, str) else plan.id
        reply = self._send("POST", f"/v1/plans/{quote(plan_id, safe='')}/validations", end, options)
        return self._finished(Job.model_validate(reply.json()), end, progress).report or {}

    def export(self, plan: Plan | str, launcher: str) -> Export:
        """As `shardplan.export`, for a plan of this server's."""
        plan_id = quote(plan if isinstance(plan, str) else plan.id, safe="")
        path = f"/v1/plans/{plan_id}/export/{launcher_named(launcher).name}?format=json"
        return Export.model_validate(self._send("GET", path, self._end()).json())

    def job(self, job_id: str) -> Job:
        return self._job("GET", job_id, self._end())

    def cancel(self, job_id: str) -> Job:
        return self._job("DELETE", job_id, self._end())

    def submit_batch(self, body: Mapping[str, Any]) -> Batch:
        """Starts the batch, or resumes it. `body` is that of `POST /v1/batches`."""
        return Batch.model_validate(self._send("POST", "/v1/batches", self._end(), body).json())

    def batch(self, batch_id: str, *, follower: str | None = None) -> Batch:
        """`follower` is any name for a caller that polls until the batch ends."""
        return self._batch("GET", batch_id, follower)

    def cancel_batch(self, batch_id: str, *, follower: str | None = None) -> Batch:
        """With `follower`, the batch goes on while another follower polls it."""
        return self._batch("DELETE", batch_id, follower)

    def _batch(self, method: str, batch_id: str, follower: str | None) -> Batch:
        path = f"/v1/batches/{quote(batch_id, safe='')}"
        return Batch.model_validate(self._send(method, path, self._end(), follower=follower).json())

    def _job(self, method: str, job_id: str, end: float, query: str = "") -> Job:
        return Job.model_validate(self._send(method, f"/v1/jobs/{quote(job_id, safe='')}{query}", end).json())

    def _end(self) -> float:
        return time.monotonic() + self.deadline

    def _planned(
        self,
        route: str,
        model: Model,
        cluster: ClusterSpec,
        options: Mapping[str, Any],
        name: str | None,
        progress: Progress,
    ) -> Plan:
        end = self._end()
        path = None if name is None else _name_path("plans", name)
        body = Options.read(options).model_dump(mode="json", exclude_defaults=True)
        body |= {"cluster": cluster_spec(cluster), "model": model_spec(model)}
        if path is None:
            return self._made(route, body, end, progress)
        while True:
            with _unless(404):
                reply = self._send("POST", f"{path}?estimate={route == 'estimates'}", end, body)
                return Plan.from_dict(reply.json())
            plan = self._made(route, body, end, progress)
            # Another launcher may name its plan first, and all must run the same one. Or the store lost the plan.
            with _unless(409, 404):
                self._send("PUT", path, end, {"plan_id": plan.id})
            if time.monotonic() > end:
                raise DeadlineError(f"The plan was not named within {self.deadline:g} s. Ask again later.")

    def _made(self, route: str, body: Mapping[str, Any], end: float, progress: Progress) -> Plan:
        while (reply := self._send("POST", f"/v1/{route}", end, body)).status_code == 202:
            with _unless(404):  # the store has lost it, so ask again
                job = self._finished(Job.model_validate(reply.json()), end, progress)
                reply = self._send("GET", f"/v1/plans/{job.plan_id}", end)
                break
        return Plan.from_dict(reply.json())

    def _finished(self, job: Job, end: float, progress: Progress) -> Job:
        try:
            while not job.ended:
                stage = job.stage or "Waiting for a worker"
                progress(Update(stage, job.best_seconds, job.best_summary, job.bound_seconds))
                if (left := end - time.monotonic()) <= 0:
                    raise DeadlineError(
                        f"The job {job.id} is still {job.state} after {self.deadline:g} s. Ask again later."
                    )
                wait = min(left, 20 if progress is silent else 0.5)
                job = self._job("GET", job.id, end + 1, f"?wait={wait:.2f}")
        except KeyboardInterrupt:
            with contextlib.suppress(ServiceError):
                self._job("DELETE", job.id, time.monotonic() + 2)
            raise
        if job.error:
            raise job.error.error()
        if job.state == "cancelled":
            raise ServiceError(f"The job {job.id} was cancelled. Send the request again.")
        return job

    def _send(
        self, method: str, path: str, end: float, body: Any = None, follower: str | None = None
    ) -> httpx.Response:
        """Every request is safe to repeat: its key leads the server to the job that it made before."""
        content = None if body is None else pack(body)
        headers = {} if body is None else {"Content-Type": "application/json", "Content-Encoding": "gzip"}
        headers["Idempotency-Key"] = secrets.token_hex(16)
        if follower:
            headers["Batch-Follower"] = follower
        pause = 0.1
        while True:
            seconds = min(max(end - time.monotonic(), 0.1), _REPLY_SECONDS)
            try:
                reply = self._http.request(method, path, content=content, headers=headers, timeout=seconds)
            except httpx.TransportError as error:
                cause, asked = str(error) or type(error).__name__, ""
            else:
                if reply.is_success and "json" in reply.headers.get("content-type", ""):
                    return reply
                if reply.status_code not in _RETRIED:
                    raise self._error(reply)
                cause, asked = str(self._error(reply)), reply.headers.get("retry-after", "")
            delay = (int(asked) if asked.isdecimal() else 0) + random.uniform(pause / 2, pause)
            if time.monotonic() + delay >= end:
                raise DeadlineError(
                    f"The server {self._name} gave no answer within {self.deadline:g} s: {cause.rstrip('.')}. "
                    "Check the address, or allow more time."
                )
            if pause == 0.8:  # once, and not for a hiccup
                _logger.warning("No answer yet from %s (%s); trying again.", self._name, cause)
            time.sleep(delay)
            pause = min(2 * pause, 5)

    def _error(self, reply: httpx.Response) -> ShardplanError:
        if reply.headers.get("content-type") != "application/problem+json":
            return ServiceError(
                f"{self._name} answered {reply.status_code}, and not as shardplan does. Check the address."
            )
        problem = reply.json()
        if problem["title"] == "Nothing fits":
            return NoFitError(problem["detail"])
        if reply.status_code == 401:
            return InputError(f"{self._name} needs an API key that it knows. Put yours in SHARDPLAN_API_KEY.")
        if reply.status_code in (400, 413, 422):
            return InputError(problem["detail"])
        return ServiceError(problem["detail"], reply.status_code)


def model_spec(model: Model) -> str | dict[str, Any]:
    """Files, Hub ids and the user's code are read here, since the server reads none."""
    if isinstance(model, str) and (found := preset_config(model.strip())):
        return found[0]
    if isinstance(model, Mapping) and model.keys() - {"name"} in ({"config"}, {"graph"}):
        return dict(model)
    return model_document(find_model(model))


def cluster_spec(cluster: ClusterSpec) -> str | dict[str, Any]:
    """A preset goes by name, so that the server's tables give its numbers."""
    if isinstance(cluster, str) and cluster.startswith(SAVED):
        return cluster
    loaded = load_cluster(cluster)
    return loaded.name if names_preset(cluster) else loaded.to_dict()


def _name_path(shelf: str, name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(
            f"The name '{name}' must be up to 128 letters, digits and . _ -, starting with a letter or digit."
        )
    return f"/v1/names/{shelf}/{name}"


@contextlib.contextmanager
def _unless(*statuses: int) -> Iterator[None]:
    try:
        yield
    except ServiceError as error:
        if error.status not in statuses:
            raise
