"""Writing the engine's events to the database and the artifacts, each write fenced by the attempt."""

import hashlib
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from sqlalchemy import Connection, Row, Table, delete, insert, select

from vision_cli.data.dataset import Dataset
from vision_cli.engine.events import Checkpoint, Listener, Outcome, Stopped
from vision_cli.errors import VisionError, plural, redact
from vision_cli.jobs import leases
from vision_cli.jobs.cleanup import RESUME_KINDS, folder_of
from vision_cli.jobs.families import why_prune
from vision_cli.jobs.leases import Lease, LeaseLost
from vision_cli.store import tables
from vision_cli.store.database import patiently, upsert
from vision_cli.store.queries import Store
from vision_cli.store.records import Status
from vision_cli.tasks.metrics import merit
from vision_workers.failures import Failure

_REPORT_SECONDS = 0.5
# An attempt that has worked this long is no crash loop, so the attempts lost before it are forgiven.
_HEALTHY_SECONDS = 3600


class Pruned(Stopped):
    """A sweep's trial is to go no further. The message says why."""


class Recorder(Listener):
    def __init__(self, store: Store, run: Row[Any], attempt: int, stop: threading.Event) -> None:
        self.store, self.lease, self._run, self._stop = store, Lease(run.id, attempt), run, stop
        self.config: dict[str, Any] | None = None
        self._started = time.monotonic()
        self._progress = ("starting", 0, 0)
        self._beats = 0
        self._losses: list[dict[str, Any]] = []
        self._folder = f"{folder_of(run.id)}/attempt-{attempt}"
        self._writing = threading.Lock()
        threading.Thread(target=self._report_progress, daemon=True).start()

    def write(self, work: Callable[[Connection], object] | None = None, **values: Any) -> None:
        """One fenced transaction, which also carries the step losses that are waiting."""
        with self._writing:
            losses = self._losses[:]

            def fenced(connection: Connection) -> None:
                leases.fence(connection, self.lease, **values)
                upsert(connection, tables.step_losses, losses)
                if work:
                    work(connection)

            self.store.database.persist(fenced)
            del self._losses[: len(losses)]

    def _report_progress(self) -> None:
        """In a thread, so that training never waits for the database on account of a progress bar."""
        reported = 0
        while True:
            time.sleep(_REPORT_SECONDS)
            if self._beats != reported:
                reported, (phase, done, total) = self._beats, self._progress
                with suppress(LeaseLost):  # The supervisor sees it too, and so does the next checkpoint.
                    self.write(progress={"phase": phase, "done": done, "total": total, "beat": reported})

    def progress(self, phase: str, done: int, total: int) -> None:
        if phase != "validating" or self._progress[0] != "training":
            self._progress = phase, done, total
        self._beats += 1
        if self._stop.is_set():
            raise Stopped

    def note(self, text: str) -> None:
        self.write(lambda connection: leases.log(connection, self.lease.run_id, text))

    def step_loss(self, step: int, loss: float) -> None:
        self._losses.append({"run_id": self.lease.run_id, "step": step, "loss": loss})

    def epoch(self, epoch: int, metrics: dict[str, float]) -> None:
        run_id = self.lease.run_id
        title = f"Epoch {epoch}/{(self.config or {}).get('epochs')}" if epoch else "Solved head"
        parts = [
            f"{split} loss {metrics[f'{split}_loss']:.3f} accuracy {metrics[f'{split}_accuracy']:.1%}"
            for split in ("train", "val")
            if f"{split}_loss" in metrics
        ]

        def record(connection: Connection) -> None:
            rows = [{"run_id": run_id, "epoch": epoch, "name": k, "value": v} for k, v in metrics.items()]
            upsert(connection, tables.epoch_metrics, rows)
            leases.log(connection, run_id, f"{title}: {', '.join(parts)}")

        self.write(record, epoch=epoch)
        if self._run.parent_id is not None:
            why = self.store.database.persist(
                lambda connection: why_prune(connection, self._run, self.config or {}, epoch)
            )
            if why:
                raise Pruned(why)

    def resumed(self, step: int, epoch: int) -> None:
        def forget_the_rest(connection: Connection) -> None:
            self._clear(connection, tables.epoch_metrics, tables.epoch_metrics.c.epoch > epoch)
            self._clear(connection, tables.step_losses, tables.step_losses.c.step > step)
            if step:
                leases.log(connection, self.lease.run_id, f"Resuming at step {step:,}, after {plural(epoch, 'epoch')}.")

        self.write(forget_the_rest, epoch=epoch if epoch >= 0 else None)

    def _clear(self, connection: Connection, table: Table, *conditions: Any) -> None:
        connection.execute(delete(table).where(table.c.run_id == self.lease.run_id, *conditions))

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        """Files first, then the rows that name them."""
        run_id, rows, dropped = self.lease.run_id, [], list[str]()
        for kind, data in checkpoint.files.items():
            name = f"resume-{checkpoint.step}-{checkpoint.epoch}.pt" if kind == "resume" else f"{kind}.safetensors"
            path = f"{self._folder}/{name}"
            self.store.artifacts.write(path, data)
            self._beats += 1
            digest = hashlib.sha256(data).hexdigest()
            rows.append({"run_id": run_id, "kind": kind, "path": path, "step": checkpoint.step, "sha256": digest})

        def publish(connection: Connection) -> None:
            known = {r.kind: r for r in connection.execute(select(tables.checkpoints).filter_by(run_id=run_id))}
            new = next((row["path"] for row in rows if row["kind"] == "resume"), None)
            # The state before is kept, in case the newest turns out damaged.
            if new and "resume" in known and known["resume"].path != new:
                upsert(connection, tables.checkpoints, [known["resume"]._asdict() | {"kind": RESUME_KINDS[1]}])
                dropped.extend(known[kind].path for kind in RESUME_KINDS[1:] if kind in known)
            upsert(connection, tables.checkpoints, rows)

        healthy = time.monotonic() - self._started > _HEALTHY_SECONDS
        self.write(publish, **({"strikes": 0} if healthy else {}))
        for path in dropped:
            with suppress(VisionError):
                self.store.artifacts.delete(path)

    def resume_state(self) -> bytes | None:
        """The newest saved state that is whole."""
        for kind in RESUME_KINDS:
            row = patiently(partial(self.store.checkpoint, self.lease.run_id, kind))
            if row is None:
                continue
            data = self.store.artifacts.read(row.path) if self.store.artifacts.exists(row.path) else b""
            if hashlib.sha256(data).hexdigest() == row.sha256:
                return data
            self.note(f"The checkpoint {row.path} is damaged or missing. Going back to an earlier point.")
            self.write(partial(self._forget_checkpoint, kind))
        self.resumed(0, -1)
        return None

    def _forget_checkpoint(self, kind: str, connection: Connection) -> None:
        self._clear(connection, tables.checkpoints, tables.checkpoints.c.kind == kind)

    def describe(self, dataset: Dataset, config: dict[str, Any], manifest: bytes | None, **values: Any) -> None:
        """Pin what the run is about, and say what was understood of its data."""
        run_id, data, left_out = self.lease.run_id, dataset.describe(), dataset.skipped
        if manifest is not None:
            values["manifest"] = f"{self._folder}/samples.csv.gz"
            self.store.artifacts.write(values["manifest"], manifest)

        def record(connection: Connection) -> None:
            self._clear(connection, tables.skipped)
            if left_out:
                rows = [{"run_id": run_id, "position": i, **item._asdict()} for i, item in enumerate(left_out)]
                connection.execute(insert(tables.skipped), rows)
            leases.log(connection, run_id, "\n".join(dataset.in_words()))

        self.write(record, config=config, data=data, dataset=dataset.catalog.plugin.name, **values)

    def _save_metrics(self, connection: Connection, metrics: Mapping[str, float]) -> None:
        upsert(
            connection,
            tables.metrics,
            [{"run_id": self.lease.run_id, "name": k, "value": v} for k, v in metrics.items()],
        )

    def succeed(
        self,
        outcome: Outcome | None,
        results: dict[str, Any],
        metrics: Mapping[str, float] | None = None,
        also: Callable[[Connection], None] | None = None,
        **values: Any,
    ) -> None:
        """Record the outcome, with any further results and metrics, and end the run, all at once."""
        run_id, scores, labelled = self.lease.run_id, dict(metrics or {}), []
        if outcome:
            results = {"advice": outcome.notes, "temperature": outcome.temperature} | results
            values = {"best_epoch": outcome.best_epoch} | values
            scores |= outcome.metrics
            for split, scored in outcome.scores.items():
                scores |= {f"{split}_{name}": value for name, value in scored.metrics.items()}
                results[split] = {"per_class": scored.per_class, "confusion": scored.confusion} | outcome.details[split]
                rows = enumerate(outcome.predictions[split])
                labelled += [{"run_id": run_id, "split": split, "position": i, **row._asdict()} for i, row in rows]

        def record(connection: Connection) -> None:
            self._save_metrics(connection, scores)
            if labelled:
                connection.execute(insert(tables.predictions), labelled)
            if also:
                also(connection)
            leases.end(connection, run_id, Status.SUCCEEDED, results=results, **values)

        self.write(record)

    def prune(self, why: str) -> None:
        """End a trial early, with the validation metrics of its best epoch so far."""
        run_id, chosen = self.lease.run_id, (self.config or {})["best_metric"]

        def record(connection: Connection) -> None:
            epochs: dict[int, dict[str, float]] = {}
            for row in connection.execute(select(tables.epoch_metrics).filter_by(run_id=run_id)):
                if row.name.startswith("val_"):
                    epochs.setdefault(row.epoch, {})[row.name.removeprefix("val_")] = row.value
            best = max(sorted(epochs), key=lambda epoch: merit(epochs[epoch], chosen))
            self._save_metrics(connection, {f"val_{name}": value for name, value in epochs[best].items()})
            leases.log(connection, run_id, f"Stopped early: {why}.")
            leases.end(connection, run_id, Status.PRUNED, best_epoch=best)

        self.write(record)

    def fail(self, failure: Failure) -> None:
        def record(connection: Connection) -> None:
            if not failure.expected:
                leases.log(connection, self.lease.run_id, failure.traceback.rstrip())
            leases.end(
                connection, self.lease.run_id, Status.FAILED, failure.message, traceback=redact(failure.traceback)
            )

        self.write(record)
