"""One worker: a Celery task that claims runs, and a thread that keeps house."""

import logging
import os
import shutil
import signal
import socket
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from sqlalchemy import delete, select

from vision_cli.errors import VisionError, plural
from vision_cli.jobs import broker, leases
from vision_cli.jobs.local import slot_lock
from vision_cli.jobs.locks import lock_path, try_lock
from vision_cli.jobs.slots import Slot
from vision_cli.jobs.workers import life_lock
from vision_cli.paths import exists
from vision_cli.registry import discovery
from vision_cli.settings import Settings
from vision_cli.store.artifacts import Artifacts
from vision_cli.store.database import DatabaseDown, open_database, upsert
from vision_cli.store.queries import Store
from vision_cli.store.records import ACTIVE
from vision_cli.store.tables import SCHEMA, runs, workers
from vision_workers.launcher import Launcher
from vision_workers.reaper import Reaper
from vision_workers.supervisor import Supervisor

log = logging.getLogger("vision")


class Worker:
    def __init__(self, settings: Settings, slot: Slot, slot_lock: int | None, attached: bool) -> None:
        self.settings, self.slot, self._slot_lock = settings, slot, slot_lock
        self.name = f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:4]}"
        self._launcher = Launcher(slot, attached)
        self._launcher.warm_up()
        self.store = Store(open_database(settings), Artifacts(settings))
        self.database = self.store.database
        if not settings.embedded:
            self.store.checked(mark=True)
        self._busy = threading.Lock()  # Held while claiming and supervising.
        self._stopping = threading.Event()  # Hand back the current run, then exit.
        self._draining = False  # Finish the current run, then exit.
        self._supervisor = Supervisor(self.store, settings, self._launcher, self._stopping)
        self._idle_since = time.monotonic()
        self._problem: str | None = None
        self._stop_on(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
        self._life = try_lock(settings, life_lock(self.name))
        self._announce()

    def serve(self) -> None:
        try:
            broker.wake(self.settings, self.slot.queues, times=0)
        except broker.BrokerDown as error:
            log.warning("%s Runs will still start, within %g s.", error, self.settings.sweep_seconds)
        threads, queues = plural(self.slot.threads, "thread"), ", ".join(self.slot.queues)
        log.info("Worker %s is ready: %s, %s, queues %s", self.name, self.slot.label, threads, queues)
        keeper = threading.Thread(target=self._keep_house)
        keeper.start()
        try:
            broker.listen(self.settings, self.name, self.slot.queues, lambda: self.work("a Celery message"))
        except Exception:
            log.exception("Celery stopped. This worker goes on by sweeping the queue.")
        keeper.join()

    def serve_one(self) -> None:
        """Run the one job of a private queue, attached to the terminal."""
        threading.Thread(target=self._keep_house, daemon=True).start()
        self.work("its terminal")
        # No one else serves this queue, so whatever is left in it would wait for ever.
        left = select(runs.c.id).where(runs.c.queue.in_(self.slot.queues), runs.c.status.in_(ACTIVE))
        with self.database.write() as connection:
            for run_id in connection.scalars(left.order_by(runs.c.id)).all():
                leases.stop(connection, run_id, force=True)
        self._leave()
        if self._problem:
            raise VisionError(f"Cannot start: this machine is {self._problem}. `vision-cli doctor` says what to do.")

    def _stop_on(self, *signals: signal.Signals) -> None:
        for number in signals:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: self._stopping.set())

    def work(self, woken_by: str) -> None:
        """Claim and supervise runs until there is none left for this slot."""
        with self._busy:
            try:
                while not (self._stopping.is_set() or self._draining) and self._take_one(woken_by):
                    woken_by, self._idle_since = "the end of the last run", time.monotonic()
                    self._launcher.warm_up()
            except DatabaseDown as error:
                log.warning("%s", error)
            broker.prune(self.settings)

    def _take_one(self, woken_by: str) -> bool:
        if self._check_storage(claiming=True):
            return False
        with ExitStack() as held:
            # Slots of different sizes may overlap, and a GPU takes one job at a time.
            for gpu in () if self._launcher.attached else self.slot.gpus:
                if (lock := try_lock(self.settings, f"gpu {gpu}")) is None:
                    self._idle_since = time.monotonic()
                    return False
                held.callback(os.close, lock)
            self._offered = _offered()
            run = leases.claim(self.database, self.name, self.slot, self._offered, self.settings.lease_seconds)
            if run is not None:
                log.info("Run %d, attempt %d: claimed after %s", run.id, run.attempt, woken_by)
                log.info("Run %d: %s", run.id, self._supervisor.supervise(run))
        return run is not None

    def _check_storage(self, *, claiming: bool) -> str | None:
        """A full disk or lost storage would fail one run after another, so leave them in the queue."""
        disks = (shutil.disk_usage(self.settings.home).free, self.store.artifacts.free_bytes())
        low = any(free is not None and free < self.settings.min_free_gb * 1e9 for free in disks)
        problem = f"low on disk (under {self.settings.min_free_gb:g} GB free)" if low else None
        if claiming and not problem and not self.settings.embedded and not self.store.reachable():
            problem = "cut off from the artifacts"
        if problem != self._problem:
            self._problem = problem
            log.warning("%s", f"Not claiming runs: {problem}" if problem else "Claiming runs again")
            self._announce()
        return problem

    def _announce(self) -> None:
        self._offered = _offered()
        row: dict[str, Any] = {"name": self.name, "host": socket.gethostname(), "pid": os.getpid()}
        row |= {"version": version("vision-cli-framework"), "schema": SCHEMA, "slot": asdict(self.slot)}
        with self.database.write() as connection:
            until = connection.execute(select(self.database.now)).scalar_one() + self.settings.lease_seconds
            upsert(
                connection, workers, [row | {"plugins": self._offered, "live_until": until, "problem": self._problem}]
            )
            connection.execute(delete(workers).where(workers.c.live_until < until - 7 * 86400))
        self._announced = time.monotonic()

    def _keep_house(self) -> None:
        settings = self.settings
        tick = min(0.5, settings.lease_seconds / 8, settings.sweep_seconds)
        reaper, swept = Reaper(self.database, settings), time.monotonic()
        while not self._done():
            try:
                self._obey()
                if (reaper.reap() or time.monotonic() - swept > settings.sweep_seconds) and not self._busy.locked():
                    swept = time.monotonic()
                    if not self._check_storage(claiming=bool(self._problem)) and leases.anything_for(
                        self.database, self.slot, self._offered
                    ):
                        threading.Thread(target=self.work, args=["a sweep of the queue"]).start()
            except DatabaseDown:
                reaper.lost_contact()
            except Exception:
                log.exception("Housekeeping failed")
            time.sleep(0.05 if self._stopping.is_set() else tick)
        self._leave()
        os._exit(0)

    def _obey(self) -> None:
        with self.database.read() as connection:
            order = connection.scalar(select(workers.c.stop).where(workers.c.name == self.name))
        self._draining = self._draining or order == "drain"
        if order == "now":
            self._stopping.set()
        if time.monotonic() - self._announced > self.settings.lease_seconds / 4:
            self._announce()
            if self.database.revision() != SCHEMA:
                log.warning("The database has been upgraded past this worker, which will now exit.")
                self._stopping.set()

    def _done(self) -> bool:
        """Whether to exit. If so the slot is left locked, so that no message can start another run."""
        if self._home_is_deleted():
            self._stopping.set()
        leaving = self._stopping.is_set() or self._draining
        idle = self._slot_lock is not None and time.monotonic() - self._idle_since > self.settings.idle_seconds
        if not (leaving or idle) or not self._busy.acquire(blocking=False):
            return False
        if leaving or not self._stay():
            return True
        self._idle_since = time.monotonic()
        self._busy.release()
        return False

    def _home_is_deleted(self) -> bool:
        try:
            return not exists(self.settings.home)
        except VisionError:  # An I/O error may pass.
            return False

    def _stay(self) -> bool:
        """Let go of the slot before the last look at the queue; `submit` does the same in reverse."""
        self._release_slot()
        with suppress(DatabaseDown):
            if leases.anything_for(self.database, self.slot, self._offered):
                self._slot_lock = try_lock(self.settings, slot_lock(self.slot))
        return self._slot_lock is not None

    def _release_slot(self) -> None:
        if self._slot_lock is not None:
            os.close(self._slot_lock)
            self._slot_lock = None

    def _leave(self) -> None:
        self._launcher.close()
        self._release_slot()
        if not self._home_is_deleted():
            with suppress(DatabaseDown), self.database.write() as connection:
                connection.execute(delete(workers).where(workers.c.name == self.name))
            lock_path(self.settings, life_lock(self.name)).unlink(missing_ok=True)
        log.info("Worker %s has stopped", self.name)


def _offered() -> dict[str, list[str]]:
    return {kind: discovery.names(kind) for kind in discovery.KINDS}
