"""What users do to runs after submitting them: cancel, resume and name."""

import re
import time
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Row, delete, select, update

from vision_cli.errors import VisionError
from vision_cli.jobs import local
from vision_cli.jobs.leases import FOREGROUND, log, stop
from vision_cli.jobs.references import LATEST, model_of
from vision_cli.settings import Settings
from vision_cli.store.database import upsert
from vision_cli.store.queries import Store
from vision_cli.store.records import Status
from vision_cli.store.tables import aliases, checkpoints, runs


def locked_family(store: Store, connection: Connection, run_id: int) -> list[Row[Any]]:
    """A run and its children, locked. Children first, as when a child ends and wakes its parent."""
    children = select(runs).where(runs.c.parent_id == run_id).order_by(runs.c.id)
    return [*connection.execute(children.with_for_update(key_share=True)), store.row(connection, run_id, lock=True)]


def cancel(store: Store, run_id: int, *, force: bool) -> None:
    def stop_all(connection: Connection) -> None:
        for row in reversed(locked_family(store, connection, run_id)):
            stop(connection, row.id, force=force)

    # Tried again for a moment, since it can deadlock with a parent that is failing.
    deadline = time.monotonic() + 3
    store.database.persist(stop_all, lambda: time.monotonic() > deadline)


def resume(store: Store, settings: Settings, run_id: int) -> None:
    local.retire_stale(store.database, settings)
    with store.database.write() as connection:
        *children, row = locked_family(store, connection, run_id)
        if row.status not in (Status.FAILED, Status.CANCELLED):
            raise VisionError(f"Run {run_id} is {row.status}. Only a failed or cancelled run can be resumed.")
        if row.parent_id is not None:
            raise VisionError(f"Run {run_id} is part of run {row.parent_id}. Resume that one.")
        _refuse_pruned(connection, row, children)
        queue = local.DEFAULT_QUEUE if row.queue.startswith(FOREGROUND) else row.queue
        values: dict[str, Any] = {"status": Status.QUEUED, "queue": queue, "strikes": 0, "local": None}
        values |= dict.fromkeys(("error", "traceback", "finished_at", "worker", "lease_until", "local_devices"))
        if settings.embedded and row.local is not None:
            values |= local.describe_submitter(local.local_slots(row.device, row.gpus, queue))
        # A sweep that was cancelled goes on from where it was: its failed trials stay failed.
        again = [Status.CANCELLED, *[Status.FAILED] * (row.status == Status.FAILED)]
        returning = [child for child in children if child.status in again]
        if row.kind == "sweep" and row.results:
            reported = [child for child in row.results["reported"] if child not in {c.id for c in returning}]
            # The time spent stopped does not count against the time limit.
            clock = {"started_at": row.started_at + (datetime.now(UTC) - row.finished_at)}
            connection.execute(
                update(runs).where(runs.c.id == run_id).values(results=row.results | {"reported": reported}, **clock)
            )
        for member in [row, *returning]:
            saved = connection.scalar(select(checkpoints.c.kind).filter_by(run_id=member.id).limit(1))
            # With nothing trained yet, a mended plugin or dataset is welcome.
            unpinned = {} if saved or (member.id == run_id and children) else {"config": None}
            connection.execute(update(runs).where(runs.c.id == member.id).values(**values, **unpinned))
            log(connection, member.id, "Resumed.")


def _refuse_pruned(connection: Connection, run: Row[Any], children: list[Row[Any]]) -> None:
    """Starting over is fine, unless finished children have lost their results or a named model would be replaced."""
    family = [member.id for member in (run, *children)]
    kept = {
        (row.run_id, row.kind)
        for row in connection.execute(select(checkpoints).where(checkpoints.c.run_id.in_(family)))
    }
    if any(child.status == Status.SUCCEEDED and (child.id, "best") not in kept for child in children):
        raise VisionError(
            f"The files of run {run.id}'s finished parts were pruned, so it cannot go on. Submit it again."
        )
    name = connection.scalar(select(aliases.c.name).filter_by(run_id=run.id).limit(1))
    if name and (run.id, "resume") not in kept:
        raise VisionError(
            f"Run {run.id} has no saved state, so it would start over and replace the model named '{name}'. "
            f"Submit a new run, or first `vision-cli runs alias {run.id} {name} --remove`."
        )


def set_alias(store: Store, run_id: int, name: str) -> None:
    if name == LATEST or not re.fullmatch(r"[^\W\d][\w-]{0,99}", name):
        raise VisionError(f"'{name}' cannot be an alias. Start with a letter, and use letters, digits, - and _.")
    trained_by = model_of(store, run_id).run.id
    with store.database.write() as connection:
        for holder in sorted({run_id, trained_by}):  # Under its lock, no prune can be taking the model away.
            store.row(connection, holder, lock=True)
            if connection.scalar(select(checkpoints.c.path).filter_by(run_id=holder, kind="best")) is None:
                raise VisionError(f"Run {run_id} has no model: its files were pruned.")
        upsert(connection, aliases, [{"name": name, "run_id": run_id}])


def remove_alias(store: Store, run_id: int, name: str) -> None:
    with store.database.write() as connection:
        if not connection.execute(delete(aliases).filter_by(name=name, run_id=run_id)).rowcount:
            raise VisionError(f"Run {run_id} has no alias '{name}'.")
