"""The worker loop: slots that take work from queues, and a heartbeat that also cleans up the store."""

import contextlib
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from shardplan import processes
from shardplan.compat.names import TRACING_MODULES
from shardplan.version import __version__
from shardplan_workers import tasks
from shardplan_workers.attempt import Attempt
from shardplan_workers.kinds import batch_jobs as batches
from shardplan_workers.kinds.validation_jobs import queues_for
from shardplan_workers.logs import log
from shardplan_workers.store import leases, listings, plan_records
from shardplan_workers.store.job_model import BATCH_QUEUE, PLAN_QUEUE, QUERY_QUEUE, WorkerCard
from shardplan_workers.store.job_store import Store
from shardplan_workers.store.records import Change, StoreUnavailableError

_ALWAYS = ("shardplan_workers.tasks", "highspy")
_WITH_TORCH = ("shardplan.frontend.config_capture", *TRACING_MODULES)
_WARM_UP_SECONDS = 600


class Worker:
    """`jobs` slots take single requests, then batches. One more takes only single requests, and one query jobs."""

    def __init__(
        self,
        store: Store,
        *,
        jobs: int = 1,
        validates: bool = True,
        address: str | None = None,
        preload: Sequence[str] = (),
        alive_file: Path | None = None,
    ) -> None:
        self.store, self.settings, self.alive_file = store, store.settings, alive_file
        self.card = WorkerCard(
            id=f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}",
            address=address or socket.gethostname(),
            version=f"{__version__}+{tasks.PLANNER}",
            jobs=jobs,
            validates=validates,
            cpus=os.cpu_count() or 1,
            gpus=[],
        )
        self.preload = [*preload, *_ALWAYS, *(_WITH_TORCH if self.settings.preload_torch else ())]
        if self.settings.redis_url:
            self.preload.append("shardplan_workers.store.redis_records")
        self.stopping, self._abort = threading.Event(), threading.Event()
        self.drain_seconds = self.settings.drain_seconds
        self._pruned, self._dropped, self._sweep_after = "", "", 0.0

    def run(self) -> None:
        """Until `stopping` is set. Jobs then get `drain_seconds` to end, and go back to the queue if they do not."""
        self._warm_up()
        queues = [[PLAN_QUEUE, BATCH_QUEUE]] * self.card.jobs
        if self.card.jobs:
            queues += [[PLAN_QUEUE], [QUERY_QUEUE]]
        if self.card.validates:  # one at a time, since it takes all the GPUs
            queues.append(queues_for(self.card))
        slots = [threading.Thread(target=self._serve, args=(each,), daemon=True) for each in queues]
        while not self._maintain() and not self.stopping.wait(0.5):
            pass  # no work is taken until the store's format is known
        log("worker ready", **self.card.model_dump())
        for slot in slots:
            slot.start()
        try:
            while not self.stopping.wait(self.settings.heartbeat_seconds):
                self._maintain()
        finally:
            self.stopping.set()
            self._withdraw(slots)

    def _warm_up(self) -> None:
        os.environ["HF_HUB_OFFLINE"] = "1"  # whatever a config names, transformers fetches nothing
        processes.preload(self.preload)
        look = self.card.validates and self.settings.preload_torch
        with tasks.started(tasks.name_gpus, look) as child:
            found = next(message for message in child.messages(_WARM_UP_SECONDS) if message is not None)
        if isinstance(found, str):
            log("GPUs unusable; offering none", logging.WARNING, cause=found)
        else:
            self.card.gpus = found

    def _withdraw(self, slots: list[threading.Thread]) -> None:
        with contextlib.suppress(StoreUnavailableError):
            self.store.records.change(lambda change: change.delete(f"worker:{self.card.id}"))
        since = time.monotonic()
        while any(slot.is_alive() for slot in slots):
            if time.monotonic() - since >= self.drain_seconds:
                self._abort.set()
            time.sleep(0.05)
        log("worker stopped", id=self.card.id)

    def _serve(self, queues: list[str]) -> None:
        while not self.stopping.is_set():
            try:
                delivery = self.store.records.receive(queues)
                if delivery and (lease := leases.claim(self.store, delivery, self.card.id)):
                    if self.stopping.is_set():
                        lease.give_back()
                    else:
                        Attempt(lease, self.card.address, self._abort).run()
            except StoreUnavailableError:
                self.stopping.wait(0.5)
            except Exception:  # the slot must outlive it; the lease runs out and counts a crash
                log("worker fault", logging.ERROR, trace=True)
                self.stopping.wait(1)

    def _maintain(self) -> bool:
        """The worker's heartbeat. Returns whether the store was available."""

        def announce(change: Change) -> None:
            change.put(f"worker:{self.card.id}", self.card, self.settings.lease_seconds)
            listings.enlist(change, "workers", "", f"worker:{self.card.id}")

        if self.alive_file:
            self.alive_file.touch()
        try:
            self.store.check_format()
            # These come before any write, since they are what frees a full store.
            self.store.records.drop_expired()
            self._dropped = plan_records.drop_orphans(self.store.records, self._dropped)
            self.store.records.change(announce)
            plan_records.split_shared_list(self.store.records)
            if time.monotonic() >= self._sweep_after:
                leases.sweep(self.store)
            batches.close_finished(self.store)
            self._pruned = listings.prune(self.store.records, self._pruned)
        except StoreUnavailableError as error:
            # No worker could renew its lease meanwhile, so give them time before taking their work.
            self._sweep_after = time.monotonic() + self.settings.lease_seconds / 2
            log("store unavailable", logging.WARNING, cause=str(error))
            return False
        return True

    @contextlib.contextmanager
    def in_background(self) -> Iterator[Callable[[], bool]]:
        """Runs the worker in a thread, and gives a function that says if it lives. Leaving stops its jobs at once."""
        thread = threading.Thread(target=self.run, daemon=True)
        thread.start()
        try:
            yield thread.is_alive
        finally:
            self.drain_seconds = 0
            self.stopping.set()
            thread.join()
