"""Deleting runs, and the files that they no longer need."""

from collections.abc import Container
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Connection, delete, or_, select

from vision_cli.errors import VisionError
from vision_cli.jobs.lifecycle import locked_family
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


def _in_use(connection: Connection, leaving: Container[int]) -> dict[int, str]:
    """The runs whose models must stay, with the reason. Those in `leaving` will never be resumed."""
    kept = {
        row.run_id: f"has an alias. Remove that first: `vision-cli runs alias {row.run_id} {row.name} --remove`"
        for row in connection.execute(select(aliases))
    }
    resumable = runs.c.id.in_(select(checkpoints.c.run_id).where(checkpoints.c.kind == "resume"))
    unfinished = runs.c.status.in_(ACTIVE) | (runs.c.status.in_([Status.FAILED, Status.CANCELLED]) & resumable)
    for row in connection.execute(select(runs.c.id, runs.c.parent_id, runs.c.kind, runs.c.request).where(unfinished)):
        needed = row.request.get("model" if row.kind == "eval" else "init")
        if needed and needed.isdecimal() and row.id not in leaving and row.parent_id not in leaving:
            kept[int(needed)] = (
                f"is needed by run {row.id}, which is under way or could be resumed. Finish or delete that first."
            )
    return kept


def _deletable(store: Store, connection: Connection, run_id: int, kept: dict[int, str]) -> list[int]:
    """The run and its children, or the reason why they must stay."""
    family = locked_family(store, connection, run_id)
    if family[-1].parent_id is not None:
        raise VisionError(f"Run {run_id} is part of run {family[-1].parent_id}. Delete that one.")
    for row in reversed(family):
        if row.status in ACTIVE:
            raise VisionError(f"Run {row.id} is {row.status}. Cancel it first: `vision-cli runs cancel {run_id}`")
        if row.id in kept:
            raise VisionError(f"Run {row.id} {kept[row.id]}")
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
