"""Parents and their children. A parent takes a short step, then waits with no worker until a child ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Row, func, select, update

from vision_cli.jobs import leases
from vision_cli.jobs.submit import insert_run
from vision_cli.spec import SweepOptions, divide_sweep, length_of
from vision_cli.store.records import ACTIVE, Status
from vision_cli.store.tables import epoch_metrics, runs

_INHERITED = ("user", "queue", "priority", "device", "gpus", "dataset", "local", "local_devices")
# Trials are compared after these shares of their epochs, and those outside the best third stop there.
_RUNGS, _SURVIVING_SHARE, _LEAST_RIVALS = (1 / 8, 1 / 4, 1 / 2), 1 / 3, 3


@dataclass(frozen=True)
class Child:
    name: str
    request: dict[str, Any]


def wait(
    connection: Connection,
    parent: Row[Any],
    new: Sequence[Child],
    ended: int,
    total: int,
    results: Mapping[str, Any] | None = None,
) -> None:
    """Add children and let go of the worker. `ended` is how many children this step saw finished.

    The parent's row must be fenced, and so locked, by this transaction.
    """
    inherited = {name: getattr(parent, name) for name in _INHERITED}
    for child in new:
        values = {"kind": "train", "parent_id": parent.id, "name": child.name, "request": child.request}
        insert_run(connection, inherited | values | {"plugin": child.request["plugin"]}, [])
    finished = select(func.count()).where(runs.c.parent_id == parent.id, runs.c.status.not_in(ACTIVE))
    status = Status.WAITING if connection.scalar(finished) == ended else Status.QUEUED
    progress = {"phase": "trials" if parent.kind == "sweep" else "folds", "done": ended, "total": total}
    waiting = update(runs).where(runs.c.id == parent.id).values(status=status, worker=None, strikes=0)
    if connection.scalar(waiting.values(progress=progress, results=results).returning(runs.c.cancel_requested)):
        leases.stop(connection, parent.id, force=True)


def out_of_time(sweep: Row[Any], options: SweepOptions) -> bool:
    return options.time_limit is not None and datetime.now(UTC) - sweep.started_at > length_of(options.time_limit)


def why_prune(connection: Connection, trial: Row[Any], config: Mapping[str, Any], epoch: int) -> str | None:
    """Whether a sweep's trial should stop after this epoch, by asynchronous successive halving."""
    sweep = connection.execute(select(runs).where(runs.c.id == trial.parent_id)).one()
    epochs = config.get("epochs", 0)
    if sweep.kind != "sweep" or not 0 < epoch < epochs:
        return None
    options, siblings = divide_sweep(sweep.request)[0], runs.c.parent_id == sweep.id
    # Some trial must be left to win.
    if connection.scalar(select(func.count()).where(siblings, runs.c.status == Status.SUCCEEDED)) == 0:
        return None
    if out_of_time(sweep, options):
        return "the sweep reached its time limit"
    rung = next((share for share in reversed(_RUNGS) if _epoch_at(share, epochs) == epoch), None)
    if rung is None or not options.prune:
        return None
    metric = config["best_metric"]
    query = select(runs.c.id, runs.c.config["epochs"].as_integer(), epoch_metrics.c.epoch, epoch_metrics.c.value)
    rows = connection.execute(query.join(epoch_metrics).where(siblings, epoch_metrics.c.name == f"val_{metric}"))
    values = {
        run: -value if metric == "loss" else value
        for run, length, at, value in rows
        if length and at == _epoch_at(rung, length)
    }
    ahead = sum(value > values[trial.id] for value in values.values())
    if len(values) > _LEAST_RIVALS and ahead >= max(2, _SURVIVING_SHARE * len(values)):
        return f"{ahead} of the {len(values) - 1} other trials were ahead at this point"
    return None


def _epoch_at(share: float, epochs: int) -> int:
    return max(1, round(share * epochs))
