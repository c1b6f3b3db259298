"""Watching over one attempt: renew its lease, keep its output, stop it when asked, and account for its end."""

import logging
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, select, update

from vision_cli.errors import VisionError
from vision_cli.jobs import cleanup, leases
from vision_cli.jobs.leases import Lease, LeaseLost
from vision_cli.settings import Settings
from vision_cli.store.database import DatabaseDown, patiently
from vision_cli.store.queries import Store
from vision_cli.store.records import Status
from vision_cli.store.tables import runs
from vision_workers.failures import CUT_OFF, INTERRUPTED, memory_advice
from vision_workers.launcher import Job, Launcher

log = logging.getLogger("vision")
# How long a job has to checkpoint before it is killed.
_CANCEL_SECONDS, _HANDBACK_SECONDS = 8, 45
_MOST_LOG_CHARACTERS = 20_000_000


class Supervisor:
    def __init__(self, store: Store, settings: Settings, launcher: Launcher, stopping: threading.Event) -> None:
        self._store, self._settings, self._launcher, self._stopping = store, settings, launcher, stopping

    def supervise(self, run: Row[Any]) -> str:
        """See an attempt through, and return the run's status afterwards."""
        lease, memory_kills = Lease(run.id, run.attempt), _memory_kills()
        self._unsaved, self._logged, self._hung, self._asked_to_stop = "", 0, False, False
        try:
            job = self._launcher.start(run)
        except OSError as error:
            self._unsaved, code = f"Cannot start the job: {error}\n", 1
        else:
            try:
                code = self._watch(job, lease)
            finally:
                self._unsaved += job.finish()
        out_of_memory = code == -signal.SIGKILL and _memory_kills() > memory_kills
        # Workers claim nothing while the artifacts are down. Any other fault would repeat at once, so it counts.
        outage = code == CUT_OFF and not patiently(self._store.reachable)
        status = self._store.database.persist(
            lambda connection: self._account(connection, lease, code, out_of_memory, outage), self._stopping.is_set
        )
        if status in (Status.SUCCEEDED, Status.PRUNED):
            try:
                cleanup.tidy(self._store, run.id)
            except VisionError as error:
                log.warning("Run %d keeps some spare files: %s", run.id, error)
        return status

    def _watch(self, job: Job, lease: Lease) -> int:
        settings, database = self._settings, self._store.database
        every = min(0.5, settings.lease_seconds / 8)
        renewed = looked = time.monotonic()
        deadline, progress, quiet = None, None, 0.0
        while (code := job.wait(every)) is None:
            now, grace = time.monotonic(), _HANDBACK_SECONDS if self._stopping.is_set() else None
            self._unsaved += job.take_output()
            try:
                if self._unsaved or now - renewed > settings.lease_seconds / 4:
                    with database.write() as connection:
                        leases.fence(connection, lease, lease_until=database.now + settings.lease_seconds)
                        self._save_output(connection, lease)
                    renewed, self._unsaved = now, ""
                with database.read() as connection:
                    row = leases.look(connection, lease)
                # A gap in our own attention, as after a pause or an outage, says nothing about the job.
                quiet = quiet + min(now - looked, 2 * every) if row.progress == progress else 0.0
                progress, looked = row.progress, now
                grace = _CANCEL_SECONDS if row.cancel_requested else grace
            except DatabaseDown:
                self._unsaved = self._unsaved[-_MOST_LOG_CHARACTERS:]
            except LeaseLost:
                job.send(signal.SIGKILL)
            if quiet > settings.hang_seconds and not self._launcher.attached and not self._hung:
                self._hung, deadline = True, now + 1
                job.send(signal.SIGUSR1)  # Prints where it is stuck.
            if grace and deadline is None:
                self._asked_to_stop, deadline = True, now + grace
                job.send(signal.SIGTERM)
            if deadline is not None and now > deadline:
                job.send(signal.SIGKILL)
        return code

    def _save_output(self, connection: Connection, lease: Lease) -> None:
        if self._unsaved.strip() and self._logged < _MOST_LOG_CHARACTERS:
            self._logged += len(self._unsaved)
            cut = "\nThe log is full, and later output is dropped." if self._logged >= _MOST_LOG_CHARACTERS else ""
            leases.log(connection, lease.run_id, self._unsaved[:_MOST_LOG_CHARACTERS].rstrip() + cut)

    def _account(self, connection: Connection, lease: Lease, code: int, out_of_memory: bool, outage: bool) -> str:
        """A job records its own success or failure. Any other end is dealt with here."""
        ours = (runs.c.id == lease.run_id) & (runs.c.attempt == lease.attempt)
        # Clearing the lease tells `runs logs -f` that the last of the output is in.
        released = connection.execute(update(runs).where(ours).values(lease_until=None).returning(runs.c.config))
        if (row := released.first()) is None:
            return "taken over by another attempt"
        self._save_output(connection, lease)
        with suppress(LeaseLost):
            leases.look(connection, lease)
            if self._hung:
                why = f"the job made no progress for {self._settings.hang_seconds:g} s (VISION_HANG_SECONDS)"
                leases.give_back(connection, lease, why, self._settings, strike=True)
            elif code == INTERRUPTED or self._stopping.is_set() or self._asked_to_stop:
                leases.give_back(connection, lease, "it was asked to stop", self._settings, strike=False)
            elif code == CUT_OFF:
                leases.give_back(connection, lease, "the storage could not be used", self._settings, strike=not outage)
            elif out_of_memory:
                leases.end(connection, lease.run_id, Status.FAILED, memory_advice(row.config))
            else:
                how = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"
                leases.give_back(connection, lease, f"the job {how}", self._settings, strike=True)
        return str(connection.scalar(select(runs.c.status).where(ours)))


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in signal.Signals else f"signal {number}"


def _memory_kills() -> int:
    """How many processes Linux has killed for memory. A rise tells such a SIGKILL from a person's."""
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
