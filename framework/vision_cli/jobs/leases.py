"""Claiming a run, holding it and letting it go. Every write by a holder is fenced by its attempt number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, and_, func, insert, literal, or_, select, true, update

from vision_cli.errors import redact
from vision_cli.jobs.slots import Slot
from vision_cli.settings import Settings
from vision_cli.store.database import Database
from vision_cli.store.records import ACTIVE, Status
from vision_cli.store.tables import logs, runs

FOREGROUND = "foreground:"  # Starts the name of a queue that only one terminal's own worker serves.
Offered = Mapping[str, Sequence[str]]  # Plugin names by kind.


@dataclass(frozen=True)
class Lease:
    run_id: int
    attempt: int


class LeaseLost(BaseException):
    """The run has ended or belongs to another attempt. Not an Exception, so that no plugin swallows it."""


def needs(slot: Slot, offered: Offered) -> dict[str, ColumnElement[bool]]:
    """What a run asks of a worker, as conditions on its row."""
    on_gpu = and_(runs.c.device == "cuda", runs.c.gpus <= len(slot.gpus))
    device = or_(runs.c.device.in_(["auto", "cpu", slot.kind]) & (runs.c.device != "cuda"), on_gpu)
    if slot.local and len(slot.gpus) > 1:  # It would leave the other GPUs idle.
        device = on_gpu & (runs.c.gpus > 1)
    seen = [runs.c.local_devices.contains(name) for name in (slot.devices if slot.local else slot.gpus)]
    has_plugins = [
        or_(column.is_(None), column.in_(offered[kind]))
        for kind, column in (("model", runs.c.plugin), ("dataset", runs.c.dataset))
    ]
    return {
        "queue": runs.c.queue.in_(slot.queues),
        # A local run brings its own interpreter, and with it its plugins.
        "plugin": or_(runs.c.local.is_not(None), and_(*has_plugins)),
        "device": device & or_(runs.c.local_devices.is_(None), and_(true(), *seen)),
    }


def _line(slot: Slot, offered: Offered) -> Any:
    waiting = select(runs.c.id).where(runs.c.status == Status.QUEUED, *needs(slot, offered).values())
    return waiting.order_by(runs.c.priority.desc(), runs.c.id).limit(1)


def anything_for(database: Database, slot: Slot, offered: Offered) -> bool:
    with database.read() as connection:
        return connection.scalar(_line(slot, offered)) is not None


def claim(database: Database, worker: str, slot: Slot, offered: Offered, seconds: float) -> Row[Any] | None:
    """Take the first run in line that this worker can do, and return its row."""
    first = _line(slot, offered).with_for_update(skip_locked=True, key_share=True)
    with database.write() as connection:
        if (run_id := connection.scalar(first)) is None:
            return None
        taken = update(runs).where(runs.c.id == run_id)
        taken = taken.values(
            status=Status.RUNNING,
            attempt=runs.c.attempt + 1,
            worker=worker,
            lease_until=database.now + seconds,
            started_at=func.coalesce(runs.c.started_at, literal(datetime.now(UTC), runs.c.started_at.type)),
            progress={"phase": "starting", "done": 0, "total": 0},
        )
        return connection.execute(taken.returning(*runs.c)).one()


def _held(lease: Lease) -> ColumnElement[bool]:
    return and_(runs.c.id == lease.run_id, runs.c.attempt == lease.attempt, runs.c.status == Status.RUNNING)


def fence(connection: Connection, lease: Lease, **values: Any) -> None:
    """Update the run if it is still ours. The row stays locked, which fences the rest of the transaction."""
    if not connection.execute(update(runs).where(_held(lease)).values(attempt=lease.attempt, **values)).rowcount:
        raise LeaseLost


def look(connection: Connection, lease: Lease, *, lock: bool = False) -> Row[*tuple[Any, ...]]:
    columns = (runs.c.id, runs.c.queue, runs.c.strikes, runs.c.cancel_requested, runs.c.progress)
    query = select(*columns).where(_held(lease))
    row = connection.execute(query.with_for_update(key_share=True) if lock else query).first()
    if row is None:
        raise LeaseLost
    return row


def log(connection: Connection, run_id: int, text: str) -> None:
    connection.execute(insert(logs).values(run_id=run_id, at=datetime.now(UTC), text=redact(text)))


def end(connection: Connection, run_id: int, status: Status, error: str | None = None, **values: Any) -> None:
    """Finish a run whose row this transaction has locked."""
    values |= {"status": status, "error": error and redact(error), "finished_at": datetime.now(UTC)}
    ended = update(runs).where(runs.c.id == run_id).values(progress=None, cancel_requested=False, **values)
    parent = connection.scalar(ended.returning(runs.c.parent_id))
    if parent is not None:
        # Locked before it is read: a parent that is about to wait either sees this end or is seen waiting.
        state = connection.scalar(select(runs.c.status).where(runs.c.id == parent).with_for_update(key_share=True))
        if state == Status.WAITING:
            connection.execute(update(runs).where(runs.c.id == parent).values(status=Status.QUEUED))
    elif status != Status.SUCCEEDED:
        for child in connection.execute(
            select(runs.c.id).where(runs.c.parent_id == run_id, runs.c.status.in_(ACTIVE))
        ).all():
            stop(connection, child.id, force=False)


def stop(connection: Connection, run_id: int, *, force: bool) -> None:
    """Cancel a run. A running job is asked to checkpoint first, unless `force` fences it out at once."""
    row = connection.execute(
        select(runs.c.status, runs.c.parent_id).where(runs.c.id == run_id).with_for_update(key_share=True)
    ).one()
    if row.status == Status.RUNNING and not force:
        connection.execute(update(runs).where(runs.c.id == run_id).values(cancel_requested=True))
    elif row.status in ACTIVE:
        log(
            connection,
            run_id,
            f"Cancelled.{'' if row.parent_id else f' To continue: `vision-cli runs resume {run_id}`'}",
        )
        end(connection, run_id, Status.CANCELLED)


def give_back(connection: Connection, lease: Lease, why: str, settings: Settings, *, strike: bool) -> None:
    """An attempt ended with no result: queue the run again, unless it was cancelled or has run out of tries."""
    row = look(connection, lease, lock=True)
    strikes, again = row.strikes + strike, f"`vision-cli runs resume {row.id}`"
    if row.cancel_requested or (row.queue.startswith(FOREGROUND) and not strike):
        stop(connection, row.id, force=True)
    elif strikes >= settings.max_attempts or row.queue.startswith(FOREGROUND):
        log(connection, row.id, f"Attempt {lease.attempt} ended: {why}.")
        error = f"Gave up after attempt {lease.attempt}: {why}. See `vision-cli runs logs {row.id}`; {again} retries."
        end(connection, row.id, Status.FAILED, error)
    else:
        log(connection, row.id, f"Attempt {lease.attempt} ended: {why}. The run is back in the queue.")
        fence(connection, lease, status=Status.QUEUED, strikes=strikes, worker=None, lease_until=None, progress=None)


def reap(database: Database, settings: Settings, lost: ColumnElement[bool], why: str) -> int:
    """Take back the running runs that a condition picks out."""
    query = select(runs.c.id, runs.c.attempt).where(runs.c.status == Status.RUNNING, lost)
    with database.read() as connection:
        if connection.execute(query).first() is None:
            return 0
    with database.write() as connection:
        rows = connection.execute(query.with_for_update(skip_locked=True, key_share=True)).all()
        for row in rows:
            give_back(connection, Lease(*row), why, settings, strike=True)
    return len(rows)
