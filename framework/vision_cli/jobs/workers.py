"""The list of live workers, and what it says about why a run waits."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import func, select, true, update

from vision_cli.errors import VisionError, plural, some
from vision_cli.jobs.leases import FOREGROUND, needs
from vision_cli.jobs.locks import is_held
from vision_cli.jobs.slots import Slot
from vision_cli.settings import Settings
from vision_cli.store.database import Database
from vision_cli.store.records import Run, Status
from vision_cli.store.tables import runs, workers

_STOP_SECONDS = 90


@dataclass(frozen=True)
class Worker:
    name: str
    host: str
    pid: int
    version: str
    schema: str
    slot: Slot
    plugins: dict[str, list[str]]
    run: int | None
    stop: str | None
    problem: str | None

    @property
    def state(self) -> str:
        stopping = {"now": "stopping", "drain": "draining"}.get(self.stop or "")
        return stopping or self.problem or ("idle" if self.run is None else "busy")

    def as_dict(self) -> dict[str, Any]:
        names = ("name", "host", "pid", "run", "state", "version", "plugins")
        slot = {"device": self.slot.label, "queues": self.slot.queues, "threads": self.slot.threads}
        return {name: getattr(self, name) for name in names} | slot


def life_lock(worker: str) -> str:
    """In the home folder each worker holds this lock, so its death shows at once, without a lease's wait."""
    return f"worker {worker}"


def live_workers(database: Database, settings: Settings) -> list[Worker]:
    held = select(func.max(runs.c.id)).where(runs.c.status == Status.RUNNING, runs.c.worker == workers.c.name)
    query = select(workers, held.scalar_subquery().label("run")).order_by(workers.c.name)
    with database.read() as connection:
        rows = connection.execute(
            query if settings.embedded else query.where(workers.c.live_until > database.now)
        ).all()
    return [
        Worker(r.name, r.host, r.pid, r.version, r.schema, Slot(**r.slot), r.plugins, r.run, r.stop, r.problem)
        for r in rows
        if not settings.embedded or is_held(settings, life_lock(r.name))
    ]


def stop_workers(database: Database, settings: Settings, names: Sequence[str], drain: bool, wait: bool) -> list[Worker]:
    """Ask the named workers, or all of them, to hand back or finish their runs and exit."""
    live = live_workers(database, settings)
    if unknown := sorted(set(names) - {worker.name for worker in live}):
        raise VisionError(f"No live worker is named {some(unknown)}. See `vision-cli workers list`.")
    chosen = [worker for worker in live if worker.name in names or not names]
    asked = {worker.name for worker in chosen}
    # "All" takes in those that an outage or a pause has kept from announcing themselves.
    order = update(workers).where(workers.c.name.in_(asked) if names else true())
    with database.write() as connection:
        connection.execute(order.values(stop="drain" if drain else "now"))
    deadline = time.monotonic() + _STOP_SECONDS
    while wait and (left := asked & {worker.name for worker in live_workers(database, settings)}):
        if not drain and time.monotonic() > deadline:
            raise VisionError(f"{some(sorted(left))} did not stop in {_STOP_SECONDS} s. End the process by its pid.")
        time.sleep(0.1)
    return chosen


def unmet_needs(database: Database, live: list[Worker], run_ids: list[int]) -> dict[int, str | None]:
    """For each run, the first of queue, plugin and device that rules out every worker, or None."""
    order = ["queue", "plugin", "device", None]
    furthest = dict.fromkeys(run_ids, 0)
    with database.read() as connection:
        for worker in live:
            conditions = needs(worker.slot, worker.plugins).values()
            for run_id, *met in connection.execute(select(runs.c.id, *conditions).where(runs.c.id.in_(run_ids))):
                furthest[run_id] = max(furthest[run_id], [*map(bool, met), False].index(False))
    return {run_id: order[index] for run_id, index in furthest.items()}


def explain(database: Database, settings: Settings, listed: list[Run]) -> list[Run]:
    """Add why each queued run waits, and mark those whose worker is gone."""
    if all(run.status not in (Status.QUEUED, Status.RUNNING) for run in listed):
        return listed
    live = live_workers(database, settings)
    queued = [run.id for run in listed if run.status == Status.QUEUED][:10_000]
    unmet = unmet_needs(database, [worker for worker in live if not worker.stop and not worker.problem], queued)
    places = _places(database, [run_id for run_id in queued if unmet[run_id] is None])
    problems = {queue: worker.problem for worker in live if worker.problem for queue in worker.slot.queues}
    names = {worker.name for worker in live}

    def explained(run: Run) -> Run:
        if run.id not in unmet:
            gone = settings.embedded and run.status == Status.RUNNING and run.worker not in names
            return replace(run, stalled=True) if gone else run
        if run.queue.startswith(FOREGROUND) and run.queue not in problems:
            return replace(run, waiting_for="its terminal is starting it")
        need = "health" if unmet[run.id] and run.queue in problems else unmet[run.id]
        reasons = {
            "queue": f"no worker on queue '{run.queue}'",
            "plugin": f"no worker with plugin {' and '.join(filter(None, (run.plugin, run.dataset)))}",
            "device": f"no worker with {plural(run.gpus, 'GPU') if run.device == 'cuda' else 'its device'}",
            "health": f"its worker is paused: {problems.get(run.queue)}",
            None: f"number {places.get(run.id, 1)} in line",
        }
        return replace(run, waiting_for=reasons[need], unmet=need)

    return list(map(explained, listed))


def _places(database: Database, queued: list[int]) -> dict[int, int]:
    if not queued:
        return {}
    place = (
        func.row_number().over(partition_by=runs.c.queue, order_by=(runs.c.priority.desc(), runs.c.id)).label("place")
    )
    line = select(runs.c.id, place).where(runs.c.status == Status.QUEUED).subquery()
    with database.read() as connection:
        return {row.id: row.place for row in connection.execute(select(line).where(line.c.id.in_(queued)))}
