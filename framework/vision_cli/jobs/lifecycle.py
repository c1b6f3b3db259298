"""What users do to runs after submitting them: cancel, resume, name, prune and delete."""

import re
import time
from collections.abc import Container
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Connection, Row, delete, or_, select, update

from vision_cli.errors import VisionError
from vision_cli.jobs import local
from vision_cli.jobs.leases import FOREGROUND, log, stop
from vision_cli.jobs.references import LATEST, model_of
from vision_cli.settings import Settings
from vision_cli.store.database import upsert
from vision_cli.store.queries import Store
from vision_cli.store.records import ACTIVE, Status
from vision_cli.store.tables import aliases, checkpoints, runs

RESUME_KINDS = ("resume", "resume-previous")
FEATURES, LOGITS = "features", "logits"  # What a parent hands to its folds, and what they hand back.


@dataclass(frozen=True)
class Freed:
    run: int
    bytes: int


def folder_of(run_id: int) -> str:
    return f"runs/{run_id}"


def _family(store: Store, connection: Connection, run_id: int) -> list[Row[Any]]:
    """A run and its children, locked. Children first, as when a child ends and wakes its parent."""
    children = select(runs).where(runs.c.parent_id == run_id).order_by(runs.c.id)
    return [
        *connection.execute(children.with_for_update(key_share=True)),
        store.row(connection, run_id, lock=True),
    ]


def cancel(store: Store, run_id: int, *, force: bool) -> None:
    def stop_all(connection: Connection) -> None:
        for row in reversed(_family(store, connection, run_id)):
            stop(connection, row.id, force=force)

    # Tried again for a moment, since it can deadlock with a parent that is failing.
    deadline = time.monotonic() + 3
    store.database.persist(stop_all, lambda: time.monotonic() > deadline)


def resume(store: Store, settings: Settings, run_id: int) -> None:
    with store.database.write() as connection:
        *children, row = _family(store, connection, run_id)
        if row.status not in (Status.FAILED, Status.CANCELLED):
            raise VisionError(f"Run {run_id} is {row.status}. Only a failed or cancelled run can be resumed.")
        if row.parent_id is not None:
            raise VisionError(f"Run {run_id} is part of run {row.parent_id}. Resume that one.")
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


def set_alias(store: Store, run_id: int, name: str) -> None:
    if name == LATEST or not re.fullmatch(r"[^\W\d][\w-]{0,99}", name):
        raise VisionError(f"'{name}' cannot be an alias. Start with a letter, and use letters, digits, - and _.")
    model_of(store, run_id)
    with store.database.write() as connection:
        upsert(connection, aliases, [{"name": name, "run_id": run_id}])


def remove_alias(store: Store, run_id: int, name: str) -> None:
    with store.database.write() as connection:
        if not connection.execute(delete(aliases).filter_by(name=name, run_id=run_id)).rowcount:
            raise VisionError(f"Run {run_id} has no alias '{name}'.")


def _in_use(connection: Connection, leaving: Container[int]) -> dict[int, str]:
    """The runs whose models must stay, with the reason. Those in `leaving` will never be resumed."""
    kept = {row.run_id: f"has the alias '{row.name}'" for row in connection.execute(select(aliases))}
    resumable = runs.c.id.in_(select(checkpoints.c.run_id).where(checkpoints.c.kind == "resume"))
    unfinished = runs.c.status.in_(ACTIVE) | (runs.c.status.in_([Status.FAILED, Status.CANCELLED]) & resumable)
    for row in connection.execute(select(runs.c.id, runs.c.parent_id, runs.c.kind, runs.c.request).where(unfinished)):
        needed = row.request.get("model" if row.kind == "eval" else "init")
        if needed and needed.isdecimal() and row.id not in leaving and row.parent_id not in leaving:
            kept[int(needed)] = f"is needed by run {row.id}, which is under way or could be resumed"
    return kept


def _deletable(store: Store, connection: Connection, run_id: int, kept: dict[int, str]) -> list[int]:
    """The run and its children, or the reason why they must stay."""
    family = _family(store, connection, run_id)
    if family[-1].parent_id is not None:
        raise VisionError(f"Run {run_id} is part of run {family[-1].parent_id}. Delete that one.")
    for row in reversed(family):
        if row.status in ACTIVE:
            raise VisionError(f"Run {row.id} is {row.status}. Cancel it first: `vision-cli runs cancel {run_id}`")
        if row.id in kept:
            cure = " Remove it first, with `runs alias --remove`." if "alias" in kept[row.id] else ""
            raise VisionError(f"Run {row.id} {kept[row.id]}.{cure}")
    return [row.id for row in family]


def delete_runs(store: Store, run_ids: list[int], dry_run: bool) -> list[int]:
    """All of them or none. Rows go first: a stray file is harmless, a row without its files is not."""
    with store.database.write() as connection:
        kept = _in_use(connection, run_ids)
        doomed = [member for run_id in run_ids for member in _deletable(store, connection, run_id, kept)]
        if dry_run:
            return doomed
        connection.execute(delete(runs).where(runs.c.id.in_(run_ids)))
    for run_id in doomed:
        store.artifacts.delete(folder_of(run_id))
    return doomed


def _drop_unnamed(store: Store, run_id: int, kinds: Any, *, dry_run: bool = False) -> int:
    """Forget some of a finished run's checkpoints, and delete each of its files that no row names."""
    files = store.artifacts.sizes(folder_of(run_id))
    with store.database.write() as connection:
        row = store.row(connection, run_id, lock=True)
        if row.status in ACTIVE:
            return 0
        mine = checkpoints.c.run_id == run_id
        named = {row.manifest, *connection.scalars(select(checkpoints.c.path).where(mine, ~kinds))}
        if not dry_run:
            connection.execute(delete(checkpoints).where(mine, kinds))
    unnamed = files.keys() - named
    for path in () if dry_run else unnamed:
        store.artifacts.delete(path)
    attempts = {path.rpartition("/")[0] for path in unnamed} - {p.rpartition("/")[0] for p in named if p}
    for folder in () if dry_run or store.artifacts.remote else attempts - {folder_of(run_id)}:
        store.artifacts.delete(folder)
    return sum(files[path] for path in unnamed)


def tidy(store: Store, run_id: int) -> None:
    """After success, the resume state and the leftovers of earlier attempts have no use."""
    _drop_unnamed(store, run_id, checkpoints.c.kind.in_([*RESUME_KINDS, FEATURES]))


def prune(store: Store, older_than: timedelta, dry_run: bool) -> list[Freed]:
    """Delete old runs' checkpoints. Their rows and metrics stay, and so does any model that is in use."""
    cutoff, parents = datetime.now(UTC) - older_than, runs.alias("parents")
    # A parent needs its children's files until it has ended, and may use one of them as its model.
    needed = select(parents.c.id).where(or_(parents.c.finished_at.is_(None), parents.c.finished_at >= cutoff))
    old = (runs.c.finished_at < cutoff) & or_(runs.c.parent_id.is_(None), runs.c.parent_id.not_in(needed))
    with store.database.read() as connection:
        candidates = list(
            connection.scalars(
                select(runs.c.id).where(old, runs.c.id.in_(select(checkpoints.c.run_id))).order_by(runs.c.id)
            )
        )
        kept = _in_use(connection, leaving=set(candidates))
        paths = list(
            connection.scalars(
                select(checkpoints.c.path).where(checkpoints.c.kind == "best", checkpoints.c.run_id.in_(kept))
            )
        )
    spare = checkpoints.c.path.not_in(paths)
    freed = [Freed(run_id, _drop_unnamed(store, run_id, spare, dry_run=dry_run)) for run_id in candidates]
    return [item for item in freed if item.bytes]
