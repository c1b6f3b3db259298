"""A submitter's part in a run: seeing that a worker takes it, and following it to its end."""

import logging
import subprocess
import time
from collections.abc import Iterator

from vision_cli.errors import VisionError
from vision_cli.jobs import lifecycle, local
from vision_cli.jobs.leases import FOREGROUND
from vision_cli.jobs.slots import Slot
from vision_cli.jobs.workers import explain, live_workers
from vision_cli.settings import Settings
from vision_cli.store.database import DatabaseDown
from vision_cli.store.queries import Store
from vision_cli.store.records import Run, Status

log = logging.getLogger("vision")


class Dispatcher:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._started: list[subprocess.Popen[bytes]] = []

    def start(self, run_id: int) -> Run:
        """Get a run that has just been queued under way."""
        row = self._store.read_row(run_id)
        if row.queue.startswith(FOREGROUND):
            command = local.worker_command(Slot(**row.local["slots"][0]))
            self._started.append(subprocess.Popen(command, env=local.environment() | self._settings.environment()))
            return self._store.run(run_id)
        database = self._store.database
        started = local.start_workers(database, self._settings, row)
        self._started += started
        if row.local and not started and {bool(w.stop) for w in live_workers(database, self._settings)} == {True}:
            log.warning("The local worker is stopping. `vision-cli runs watch %d` will start another.", run_id)
        self._wake(row.queue, run_id)
        return self._store.run(run_id)

    def _wake(self, queue: str, run_id: int) -> None:
        from vision_cli.jobs import broker  # Celery is slow to import.

        try:
            broker.wake(self._settings, [queue])
        except broker.BrokerDown as error:
            log.warning("%s Run %d is queued all the same, and an idle worker will find it.", error, run_id)

    def follow(self, run_id: int) -> Iterator[tuple[Run, list[str]]]:
        last, looked_for_worker, warned, began = 0, 0.0, False, time.monotonic()
        while True:
            try:
                [current] = explain(self._store.database, self._settings, [self._store.run(run_id)])
                if current.finished:
                    self._await_last_output(run_id)
                entries = self._store.logs(run_id, last)
                if not current.finished and time.monotonic() - looked_for_worker > 1:
                    looked_for_worker = time.monotonic()
                    self._keep_a_worker_for(current)
            except DatabaseDown as error:
                if not warned:
                    log.warning("%s Waiting for it.", error)
                warned = True
            else:
                last, warned = entries[-1].id if entries else last, False
                yield current, [entry.text for entry in entries]
                if current.finished:
                    return
            # Short runs should end promptly, and on a CPU a long one should not share its cores with our questions.
            time.sleep(min(max((time.monotonic() - began) / 30, 0.1), 0.5))

    def _await_last_output(self, run_id: int) -> None:
        """The worker stores the job's last prints a moment after the job records its result."""
        for _ in range(50):
            row = self._store.read_row(run_id)
            if row.lease_until is None or row.status == Status.CANCELLED:
                return
            time.sleep(0.02)

    def _keep_a_worker_for(self, run: Run) -> None:
        codes = [process.poll() for process in self._started]
        if run.queue.startswith(FOREGROUND) and codes and None not in codes:
            lifecycle.cancel(self._store, run.id, force=True)
        elif any((code or 0) > 0 for code in codes):  # One that cannot start would be restarted for ever.
            self._started.clear()
            said = local.log_path(self._settings).read_text(errors="replace").strip().splitlines()[-5:]
            error = VisionError(f"The local worker stopped. Run {run.id} is kept. It said:")
            for line in said:
                error.add_note(line)
            raise error
        elif started := local.start_workers(self._store.database, self._settings, self._store.read_row(run.id)):
            self._started += started
            self._wake(run.queue, run.id)
