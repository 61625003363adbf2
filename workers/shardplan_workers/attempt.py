"""One attempt at one piece of work: its process, its heartbeat and its end."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from shardplan.inputs.units import format_bytes
from shardplan.processes import CrashError, MemoryLimitError, TimeLimitError
from shardplan.search.progress import Update
from shardplan_workers import tasks
from shardplan_workers.kinds.validation_jobs import HostError, HostGroup, Order
from shardplan_workers.logs import log
from shardplan_workers.settings import variable
from shardplan_workers.store.job_model import Failure, JobResult
from shardplan_workers.store.leases import Lease
from shardplan_workers.store.payloads import unpack
from shardplan_workers.store.records import StoreUnavailableError

_PROGRESS_SECONDS = 0.25
_CANCEL_SECONDS = 1.0


class _AbandonedError(Exception):
    """The work was cancelled or given to another worker, or this worker must stop."""


def _over_limit(detail: str) -> JobResult:
    return JobResult(error=Failure(cause="over_limit", detail=detail))


class Attempt:
    def __init__(self, lease: Lease, address: str, abort: threading.Event) -> None:
        self.lease, self.address, self.abort = lease, address, abort
        self.settings = lease.store.settings
        self.progress = self.reported = lease.work.progress
        self.started = self.renewed = time.monotonic()
        self.host_group: HostGroup | None = None

    def run(self) -> None:
        work, lease = self.lease.work, self.lease
        log("job started", work=work.id, kind=work.kind, jobs=work.jobs[:10], attempt=self.progress.attempts)
        try:
            outcome = self._outcome()
        except (_AbandonedError, StoreUnavailableError):
            self._retry_report(lease.give_back)
            log("job left", work=work.id)
        except CrashError as error:
            crash = f"{error} on {self.progress.worker}, at the stage '{self.progress.stage}'"
            self._retry_report(lambda: lease.give_back(crash))
            log("job crashed", logging.WARNING, work=work.id, cause=crash)
        else:
            counted = self._retry_report(lambda: lease.finish(outcome))
            seconds, cause = round(time.monotonic() - self.started, 3), outcome.error and outcome.error.cause
            log("job ended" if counted else "job left", work=work.id, seconds=seconds, error=cause)

    def _outcome(self) -> JobResult:
        try:
            if self.lease.work.kind in ("plan", "inquiry"):
                return self._follow(self.lease.payload)
            order = Order.model_validate(unpack(self.lease.payload))
            if order.hosts > 1 and order.index == 0:
                return self._lead(order)
            return self._carry_out(order)
        except TimeLimitError:
            return _over_limit(
                f"The job ran past this server's limit of {self.settings.max_job_seconds:g} s "
                f"({variable('max_job_seconds')}). Ask for less, such as a shorter time_limit or a fixed mesh."
            )
        except MemoryLimitError:
            return _over_limit(
                f"The job took more than this server's limit of {format_bytes(self.settings.max_job_bytes)} of "
                f"memory ({variable('max_job_bytes')}). Ask for less, or run it on your own machine."
            )
        except HostError as error:
            return JobResult(error=error.failure)

    def _lead(self, order: Order) -> JobResult:
        self.host_group = host_group = HostGroup(self.lease, order, self.address)
        self._note(Update("Waiting for the other hosts"))
        seconds = self.settings.max_job_seconds
        if not self._await(lambda: all(job.state != "queued" for job in host_group.others()), seconds):
            return _over_limit(
                f"{order.hosts} workers were not free together within {seconds:g} s. "
                "Start more, or ask for fewer hosts."
            )
        outcome = self._carry_out(host_group.order)
        # If a host died, ours may fail before its lease runs out; only then is the real cause known.
        self._await(lambda: all(job.ended for job in host_group.others()), 2 * self.settings.lease_seconds)
        if outcome.report:
            outcome.report["workers"] = [self.progress.worker, *(job.worker for job in host_group.others())]
        return outcome

    def _carry_out(self, order: Order) -> JobResult:
        self._note(Update("Calibrating" if order.calibration else "Validating"))
        return self._follow(order)

    def _follow(self, payload: bytes | Order) -> JobResult:
        with tasks.started(tasks.run_job, self.settings, self.lease.work, payload) as child:
            messages = child.messages(self.settings.max_job_seconds, self.settings.max_job_bytes)
            while not isinstance(message := next(messages), JobResult):
                if isinstance(message, Update):
                    self._note(message)
                elif isinstance(message, str):
                    log("job fault", logging.ERROR, work=self.lease.work.id, traceback=message)
                self._heartbeat()
            return message

    def _await(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(StoreUnavailableError):
                if condition():
                    return True
            self._heartbeat()
            time.sleep(_PROGRESS_SECONDS)
        return False

    def _note(self, update: Update) -> None:
        best = {name: getattr(update, name) for name in ("best_seconds", "best_summary", "bound_seconds")}
        news = {"stage": update.stage, **(best if update.best_seconds else {})}
        self.progress = self.progress.model_copy(update=news)

    def _heartbeat(self) -> None:
        """Renews the lease, which is also how a cancel is noticed. While the store is unavailable the job goes on."""
        if self.abort.is_set():
            raise _AbandonedError
        due = _PROGRESS_SECONDS if self.progress != self.reported else _CANCEL_SECONDS
        if time.monotonic() - self.renewed < min(due, self.settings.heartbeat_seconds):
            return
        self.renewed = time.monotonic()
        with contextlib.suppress(StoreUnavailableError):
            if not self.lease.renew(self.progress):
                raise _AbandonedError
            self.reported = self.progress
            if self.host_group:
                self.host_group.others()

    def _retry_report(self, report: Callable[[], bool]) -> bool:
        while True:
            with contextlib.suppress(StoreUnavailableError):
                return report()
            if self.abort.wait(0.5):
                return False  # the lease will run out
