"""Deleting runs, and the files that they no longer need."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import batched
from posixpath import dirname
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, delete, or_, select

from vision_cli.errors import VisionError
from vision_cli.jobs.lifecycle import locked_family
from vision_cli.store.queries import Store
from vision_cli.store.records import ACTIVE, Status
from vision_cli.store.tables import aliases, checkpoints, runs

RESUME_KINDS = ("resume", "resume-previous")
UPLOADS = "uploads/"  # Copies of the model files that were submitted.
FEATURES, LOGITS = "features", "logits"  # What a parent hands to its folds, and what they hand back.
_BATCH = 1000
Choice = Callable[[Connection], ColumnElement[bool]]  # Picks the checkpoints to forget.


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
        needed = _needed_model(row)
        if needed and needed.isdecimal() and row.id not in leaving and row.parent_id not in leaving:
            kept[int(needed)] = (
                f"is needed by run {row.id}, which is under way or could be resumed. Finish or delete that first."
            )
    return kept


def _needed_model(run: Row[*tuple[Any, ...]]) -> str | None:
    needed: str | None = run.request.get("model" if run.kind == "eval" else "init")
    return needed


def _deletable(family: list[Row[Any]], kept: dict[int, str]) -> list[int]:
    """The run and its children, or the reason why they must stay."""
    run_id = family[-1].id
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
        families = [locked_family(store, connection, run_id) for run_id in run_ids]
        kept = _in_use(connection, run_ids)  # Read under the locks, which whoever adds an alias needs too.
        doomed = [member for family in families for member in _deletable(family, kept)]
        if dry_run:
            return doomed
        connection.execute(delete(runs).where(runs.c.id.in_(run_ids)))
        uploads = {name for family in families if str(name := _needed_model(family[-1])).startswith(UPLOADS)}
        for key in ("model", "init") if uploads else ():
            named = runs.c.request[key].as_string()
            uploads -= set(connection.scalars(select(named).where(named.in_(uploads))))
    for path in [*map(folder_of, doomed), *map(str, uploads)]:
        store.artifacts.delete(path)
    return doomed


def _drop_unnamed(store: Store, run_ids: Sequence[int], choose: Choice, *, dry_run: bool = False) -> list[Freed]:
    """Forget some checkpoints of finished runs, and delete each of their files that no row names."""
    files = {run_id: store.artifacts.sizes(folder_of(run_id)) for run_id in run_ids}
    with store.database.read() if dry_run else store.database.write() as connection:
        rows = select(runs.c.id, runs.c.status, runs.c.manifest).where(runs.c.id.in_(run_ids)).order_by(runs.c.id)
        finished = [r for r in connection.execute(rows.with_for_update(key_share=True)) if r.status not in ACTIVE]
        theirs, spare = checkpoints.c.run_id.in_([row.id for row in finished]), choose(connection)
        named = {row.manifest for row in finished if row.manifest}
        named |= set(connection.scalars(select(checkpoints.c.path).where(theirs, ~spare)))
        if not dry_run:
            connection.execute(delete(checkpoints).where(theirs, spare))
    unnamed = {row.id: files[row.id].keys() - named for row in finished}
    if not dry_run:
        paths = {path for each in unnamed.values() for path in each}
        emptied = set(map(dirname, paths)) - set(map(dirname, named)) - set(map(folder_of, run_ids))
        for path in [*paths, *([] if store.artifacts.remote else emptied)]:
            store.artifacts.delete(path)
    return [Freed(run_id, sum(files[run_id][path] for path in paths)) for run_id, paths in unnamed.items()]


def tidy(store: Store, run_id: int) -> None:
    """After success, the resume state and the leftovers of earlier attempts have no use."""
    _drop_unnamed(store, [run_id], lambda _: checkpoints.c.kind.in_([*RESUME_KINDS, FEATURES]))


def prune(store: Store, older_than: timedelta, dry_run: bool) -> list[Freed]:
    """Delete old runs' checkpoints. Their rows and metrics stay, and so does any model that is in use."""
    cutoff, parents = datetime.now(UTC) - older_than, runs.alias("parents")
    # A parent needs its children's files until it has ended, and may use one of them as its model.
    needed = select(parents.c.id).where(or_(parents.c.finished_at.is_(None), parents.c.finished_at >= cutoff))
    old = (runs.c.finished_at < cutoff) & or_(runs.c.parent_id.is_(None), runs.c.parent_id.not_in(needed))
    with store.database.read() as connection:
        query = select(runs.c.id).where(old, runs.c.id.in_(select(checkpoints.c.run_id))).order_by(runs.c.id)
        candidates = list(connection.scalars(query))
    leaving = set(candidates)

    def spare(connection: Connection) -> ColumnElement[bool]:
        """Asked again under each batch's locks, because a run may have gained an alias meanwhile."""
        models = select(checkpoints.c.path).filter_by(kind="best")
        in_use = connection.scalars(models.where(checkpoints.c.run_id.in_(_in_use(connection, leaving))))
        return checkpoints.c.path.not_in(list(in_use))

    batches = batched(candidates, _BATCH, strict=False)
    return [item for batch in batches for item in _drop_unnamed(store, batch, spare, dry_run=dry_run) if item.bytes]
