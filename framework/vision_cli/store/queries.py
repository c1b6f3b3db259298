"""Reading runs and what they recorded."""

import os
import socket
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime, timedelta
from itertools import batched, groupby
from operator import itemgetter
from typing import Any, Self

from sqlalchemy import ColumnElement, Connection, Row, Select, Table, exists, func, insert, select
from sqlalchemy.exc import IntegrityError

from vision_cli.errors import VisionError, did_you_mean, redact
from vision_cli.store import tables
from vision_cli.store.artifacts import Artifacts
from vision_cli.store.database import Database, DatabaseDown
from vision_cli.store.records import LogEntry, Run, Status, cross_validated
from vision_cli.store.tables import metrics, runs

MAX_ID = 2**31 - 1
MOST_SKIPPED_SHOWN = 1000
_HEADLINES = [f"{split}_{name}" for split in ("val", "test") for name in ("accuracy", "balanced_accuracy", "loss")]
_PLAIN = [f.name for f in fields(Run) if f.name in runs.c and f.name != "results"]
_CHUNK = 500


def _within_ids(number: int) -> int:
    """The database refuses a number that its column cannot hold, so ask for one that no run has."""
    return number if 0 < number <= MAX_ID else 0


@dataclass(frozen=True)
class Filter:
    """Which runs to list. Children are left out unless `parent` or `children` asks for them."""

    status: Sequence[str] = ()
    plugin: str | None = None
    dataset: str | None = None
    tag: Sequence[str] = ()
    user: str | None = None
    since: timedelta | None = None
    older_than: timedelta | None = None
    parent: int | None = None
    children: bool = False

    def conditions(self) -> list[ColumnElement[bool]]:
        for status in set(self.status) - set(Status):
            hint = "A stalled run's status is running." if status == "stalled" else f"Use one of: {', '.join(Status)}."
            raise VisionError(f"'{status}' is not a status. {hint}")
        found = [runs.c[name] == value for name in ("plugin", "user") if (value := getattr(self, name))]
        if self.dataset:  # The plugin, the data's path, or the last part of that path.
            data = runs.c.request["data"].as_string()
            paths = (data == os.path.abspath(self.dataset)) | data.endswith(f"/{self.dataset}", autoescape=True)
            found.append((runs.c.dataset == self.dataset) | paths)
        found += [runs.c.id.in_(select(tables.tags.c.run_id).where(tables.tags.c.tag == tag)) for tag in self.tag]
        if self.status:
            found.append(runs.c.status.in_(self.status))
        if self.since is not None:
            found.append(runs.c.created_at >= datetime.now(UTC) - self.since)
        if self.older_than is not None:
            found.append(runs.c.created_at < datetime.now(UTC) - self.older_than)
        if self.parent is not None or not self.children:
            found.append(runs.c.parent_id == (self.parent and _within_ids(self.parent)))
        return found


class Store:
    """The database and the artifacts, which together are the record of every run."""

    def __init__(self, database: Database, artifacts: Artifacts) -> None:
        self.database, self.artifacts = database, artifacts

    def checked(self, *, mark: bool = False) -> Self:
        """Refuse storage that is not this database's own. The first worker leaves a marker that all must see."""
        named = select(tables.facts.c.value).where(tables.facts.c.name == "artifacts")
        if mark and not self._rows(named):
            mine = f"markers/{uuid.uuid4().hex}"
            self.artifacts.write(mine, b"Workers look for this file, to prove that they share this storage.\n")
            with suppress(IntegrityError), self.database.write() as connection:  # Another worker was first.
                connection.execute(insert(tables.facts).values(name="artifacts", value=mine))
        for (marker,) in self._rows(named):
            if not self.artifacts.exists(marker):
                raise VisionError(
                    f"On {socket.gethostname()}, {redact(self.artifacts.root)} is not the storage that this "
                    f"database's workers use: {marker} is not in it. Point VISION_ARTIFACTS_URL at theirs."
                )
        return self

    def reachable(self) -> bool:
        """Whether the artifacts answer, and are this database's own."""
        try:
            self.checked()
        except DatabaseDown:
            raise
        except VisionError:
            return False
        return True

    def id_of(self, reference: int | str) -> int:
        """The id that a number or an alias names."""
        if isinstance(reference, int) or reference.isdecimal():
            return int(reference)
        with self.database.read() as connection:
            known = {row.name: int(row.run_id) for row in connection.execute(select(tables.aliases))}
        if str(reference) not in known:
            hint = did_you_mean(str(reference), [*known, "latest"])
            raise VisionError(f"'{reference}' is neither a run's id nor an alias.{hint} See `vision-cli runs list`.")
        return known[str(reference)]

    def row(self, connection: Connection, run_id: int, *, lock: bool = False) -> Row[Any]:
        query = select(runs).where(runs.c.id == _within_ids(run_id))
        found = connection.execute(query.with_for_update(key_share=True) if lock else query).first()
        if found is None:
            raise VisionError(f"There is no run {run_id}. See `vision-cli runs list`.")
        return found

    def read_row(self, run_id: int) -> Row[Any]:
        with self.database.read() as connection:
            return self.row(connection, run_id)

    def run(self, run_id: int) -> Run:
        with self.database.read() as connection:
            results = self.row(connection, run_id).results or {}
            [run] = self._load(connection, [run_id])
            left_out = select(tables.skipped.c.path, tables.skipped.c.reason).filter_by(run_id=run_id)
            shown = connection.execute(left_out.order_by(tables.skipped.c.position).limit(MOST_SKIPPED_SHOWN))
            return replace(run, results=results, skipped=[dict(item) for item in shown.mappings()])

    def runs(
        self, which: Filter, sort: str | None = None, reverse: bool = False, limit: int | None = None, offset: int = 0
    ) -> list[Run]:
        return [run for page in self.pages(which, sort, reverse, limit, offset) for run in page]

    def pages(
        self, which: Filter, sort: str | None, reverse: bool, limit: int | None, offset: int
    ) -> Iterator[list[Run]]:
        """Newest first, or best first by a metric. Runs without that metric come last."""
        query, limit = select(runs.c.id).where(*which.conditions()), limit and min(limit, MAX_ID - offset)
        with self.database.read() as connection:
            if sort in (None, "id"):
                ordered = query.order_by(runs.c.id if reverse else runs.c.id.desc())
                ids = list(connection.scalars(ordered.limit(limit).offset(offset)))
            else:
                ids = self._ranked(connection, query, str(sort), reverse, limit and limit + offset)[offset:]
        for chunk in batched(ids, _CHUNK, strict=False):
            with self.database.read() as connection:  # Not held while the caller works: it may write to a slow pipe.
                page = self._load(connection, chunk)
            yield page

    def _ranked(
        self, connection: Connection, query: Select[Any], name: str, reverse: bool, most: int | None
    ) -> list[int]:
        if name not in _HEADLINES and not connection.scalar(select(exists().where(metrics.c.name == name))):
            known = sorted({*_HEADLINES, *connection.scalars(select(metrics.c.name).distinct())})
            hint = did_you_mean(name, known) or f" The metrics are: {', '.join(known)}."
            raise VisionError(f"No run has a metric named '{name}'.{hint}")
        descending = name.endswith(("loss", "error", "std")) == reverse
        order = [column.desc() if descending else column for column in (metrics.c.value, metrics.c.run_id)]
        # Written from the metric's side, so that the database walks its index and stops at the limit.
        scored = select(metrics.c.value, metrics.c.run_id).where(query.where(runs.c.id == metrics.c.run_id).exists())
        names = {name, cross_validated(name)}
        ranked = (scored.where(metrics.c.name == each).order_by(*order).limit(most) for each in names)
        rows = sorted((tuple(row) for each in ranked for row in connection.execute(each)), reverse=descending)
        ids = [run_id for _, run_id in rows[:most]]
        if most is None or len(ids) < most:
            unscored = query.where(~exists().where(metrics.c.run_id == runs.c.id, metrics.c.name.in_(names)))
            ids += connection.scalars(unscored.order_by(runs.c.id.desc()).limit(most and most - len(ids)))
        return ids

    def _load(self, connection: Connection, ids: Sequence[int]) -> list[Run]:
        def by_run(table: Table, *columns: str, key: str = "run_id") -> dict[int, list[Any]]:
            query = select(table.c[key], *(table.c[name] for name in columns)).where(table.c[key].in_(ids))
            rows = connection.execute(query.order_by(table.c[key], table.c[columns[0]])).all()
            values = itemgetter(*range(1, len(columns) + 1))
            return defaultdict(list, {run: list(map(values, group)) for run, group in groupby(rows, itemgetter(0))})

        lapsed = (runs.c.lease_until < self.database.now).label("lapsed")
        query = select(*(runs.c[name] for name in _PLAIN), lapsed).where(runs.c.id.in_(ids))
        rows = {row.id: row for row in connection.execute(query)}
        scores, files = by_run(metrics, "name", "value"), by_run(tables.checkpoints, "kind", "path")
        tags, aliases = by_run(tables.tags, "tag"), by_run(tables.aliases, "name")
        children = by_run(runs, "id", key="parent_id")

        def record(row: Row[*tuple[Any, ...]]) -> Run:
            values: dict[str, Any] = dict(zip(_PLAIN, row, strict=False)) | {
                "status": Status(row.status),
                "config": row.config or row.request,
                "provenance": row.provenance or {},
                "data": row.data or {},
                "metrics": dict.fromkeys(_HEADLINES) | dict(scores[row.id]),
                "checkpoints": {kind: self.artifacts.location(path) for kind, path in files[row.id]},
                "stalled": row.status == Status.RUNNING and bool(row.lapsed),
            }
            return Run(**values, tags=tags[row.id], aliases=aliases[row.id], children=children[row.id])

        return [record(rows[run_id]) for run_id in ids if run_id in rows]

    def _rows(self, query: Select[*tuple[Any, ...]]) -> Sequence[Any]:
        with self.database.read() as connection:
            return connection.execute(query).all()

    def history(self, run_id: int) -> list[dict[str, float]]:
        """Each epoch's metrics."""
        table, epochs = tables.epoch_metrics, defaultdict[int, dict[str, float]](dict)
        for row in self._rows(select(table).filter_by(run_id=run_id).order_by(table.c.epoch, table.c.name)):
            epochs[row.epoch][row.name] = row.value
        return [{"epoch": epoch, **values} for epoch, values in epochs.items()]

    def step_losses(self, run_id: int) -> list[tuple[int, float]]:
        query = select(tables.step_losses).filter_by(run_id=run_id).order_by(tables.step_losses.c.step)
        return [(row.step, row.loss) for row in self._rows(query)]

    def logs(self, run_id: int, after: int = 0) -> list[LogEntry]:
        query = select(tables.logs).filter_by(run_id=run_id).where(tables.logs.c.id > after)
        return [LogEntry(row.id, row.text) for row in self._rows(query.order_by(tables.logs.c.id))]

    def log_tail(self, run_id: int, entries: int) -> str:
        query = select(tables.logs.c.text).filter_by(run_id=run_id).order_by(tables.logs.c.id.desc())
        return "\n".join(row.text for row in reversed(self._rows(query.limit(entries))))

    def predictions(
        self,
        run_id: int,
        split: str | None = None,
        wrong: bool = False,
        *,
        cell: tuple[str, str] | None = None,
        order: str = "split",
        limit: int | None = None,
        offset: int = 0,
    ) -> list[dict[str, Any]]:
        """`cell` is a label and a prediction. `order` is a column, with a minus for descending."""
        table = tables.predictions
        query = select(*(c for c in table.c if c.name not in ("run_id", "position"))).where(table.c.run_id == run_id)
        query = query.where(table.c.split == split) if split else query
        query = query.where(table.c.label != table.c.predicted) if wrong else query
        query = query.where(table.c.label == cell[0], table.c.predicted == cell[1]) if cell else query
        first = table.c[order[1:]].desc() if order.startswith("-") else table.c[order]
        return [
            row._asdict() for row in self._rows(query.order_by(first, table.c.position).limit(limit).offset(offset))
        ]

    def confusions(self, run_id: int, split: str, most: int) -> Sequence[Row[Any]]:
        """The commonest wrong answers, as label, prediction and count."""
        cell = tables.predictions.c.label, tables.predictions.c.predicted
        wrong = select(*cell, func.count()).filter_by(run_id=run_id, split=split).where(cell[0] != cell[1])
        return self._rows(wrong.group_by(*cell).order_by(func.count().desc(), *cell).limit(most))

    def coverage(self, run_id: int, split: str, least: float) -> tuple[float, float | None]:
        """The share of images with at least this confidence, and the accuracy among them."""
        table = tables.predictions
        sure = table.c.confidence >= least
        counts = (
            func.count(),
            func.count().filter(sure),
            func.count().filter(sure, table.c.label == table.c.predicted),
        )
        [(images, answered, right)] = self._rows(
            select(*counts).where(table.c.run_id == run_id, table.c.split == split)
        )
        return answered / max(images, 1), right / answered if answered else None

    def queues(self) -> dict[str, dict[str, int]]:
        """How many runs are queued and running in each queue that has any."""
        query = select(runs.c.queue, runs.c.status, func.count()).where(
            runs.c.status.in_([Status.QUEUED, Status.RUNNING])
        )
        counts = defaultdict[str, dict[str, int]](dict)
        for queue, status, count in self._rows(query.group_by(runs.c.queue, runs.c.status).order_by(runs.c.queue)):
            counts[queue][status] = count
        return dict(counts)

    def skipped(self, run_id: int) -> list[dict[str, str]]:
        query = select(tables.skipped).filter_by(run_id=run_id).order_by(tables.skipped.c.position)
        return [{"path": row.path, "reason": row.reason} for row in self._rows(query)]

    def checkpoint(self, run_id: int, kind: str) -> Row[Any] | None:
        return next(iter(self._rows(select(tables.checkpoints).filter_by(run_id=run_id, kind=kind))), None)

    def source(self, sha256: str) -> str:
        return "".join(row.text for row in self._rows(select(tables.sources).filter_by(sha256=sha256)))
