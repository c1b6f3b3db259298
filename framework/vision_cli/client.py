"""What the command line, the web pages and Python users all call."""

import logging
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vision_cli.errors import VisionError
from vision_cli.jobs import lifecycle, local, references
from vision_cli.jobs.leases import FOREGROUND
from vision_cli.jobs.references import Reference
from vision_cli.jobs.slots import Slot
from vision_cli.jobs.workers import Worker, explain, live_workers, stop_workers
from vision_cli.settings import load_settings
from vision_cli.spec import Placement, TrainSpec, absolute_data, flattened, overlay, read_config, validate
from vision_cli.store.artifacts import Artifacts
from vision_cli.store.database import Database, DatabaseDown, open_database
from vision_cli.store.queries import Filter, Store
from vision_cli.store.records import Run, Status
from vision_cli.store.tables import SCHEMA

if TYPE_CHECKING:
    from vision_cli.data.audit import Audit
    from vision_cli.data.parallel import Progress
    from vision_cli.inference.predictor import Predictor
    from vision_cli.jobs.health import Finding
    from vision_cli.jobs.push import Pushed
    from vision_cli.reports.compare import Comparison
    from vision_cli.reports.leaderboard import Leaderboard

log = logging.getLogger("vision")
_POLL_SECONDS = 0.2
_CANCEL_SECONDS = 12


def _silent(phase: str, done: int, total: int) -> None:
    pass


class Client:
    """Runs on this machine, or on the cluster that the VISION_* variables name.

    A `run` or `model` argument is a run's id, an alias or "latest"; a `model` may also be a file.
    """

    def __init__(self, home: str | Path | None = None) -> None:
        self.settings = load_settings(home)
        self._started: list[subprocess.Popen[bytes]] = []

    @cached_property
    def store(self) -> Store:
        """Opened on first use, so that a model file predicts with no database."""
        return Store(open_database(self.settings), Artifacts(self.settings))

    # Submitting

    def submit_train(self, config: str | Path | None = None, *, foreground: bool = False, **options: Any) -> Run:
        """Queue a training run and return at once. Options are the config file's keys, and beat that file."""
        from vision_cli.jobs.submit import Submission

        values, placement = _divide(config, options)
        submission = Submission(self.store, self.settings)
        spec = submission.train(values)
        return self._start(submission.insert("train", spec.given(), spec.plugin, placement, foreground))

    def submit_eval(self, model: Reference, *, foreground: bool = False, **options: Any) -> Run:
        """Queue an evaluation, on the model's own held-out split unless `data` is given."""
        from vision_cli.jobs.submit import Submission

        values, placement = _divide(None, options | {"model": model})
        submission = Submission(self.store, self.settings)
        spec, plugin = submission.evaluation(values)
        return self._start(submission.insert("eval", spec.given(), plugin, placement, foreground))

    def submit_sweep(self, config: str | Path | None = None, *, foreground: bool = False, **options: Any) -> Run:
        """Queue a search. `search` maps options to lists, or to ranges such as "1e-4..1e-1:log"."""
        from vision_cli.jobs.submit import Submission

        values, placement = _divide(config, options)
        for key in flattened(values.get("search") or {}).keys() & flattened(options).keys():
            raise VisionError(f"{key} is both given and searched. Keep one of the two.")
        submission = Submission(self.store, self.settings)
        request = submission.sweep(values)
        return self._start(submission.insert("sweep", request, request.get("plugin"), placement, foreground))

    def train(self, config: str | Path | None = None, **options: Any) -> Run:
        """Submit, wait, and raise VisionError unless the run succeeds."""
        return _succeeded(self.wait(self.submit_train(config, **options).id))

    def evaluate(self, model: Reference, **options: Any) -> Run:
        return _succeeded(self.wait(self.submit_eval(model, **options).id))

    def dry_run(
        self, config: str | Path | None = None, *, progress: "Progress" = _silent, **options: Any
    ) -> tuple[dict[str, Any], list[str]]:
        """The config that a run would use, and what it would say about the data. Nothing is queued."""
        from vision_cli.data.cache import Cache
        from vision_cli.engine.plan import preview
        from vision_cli.jobs.submit import Submission

        spec = Submission(self.store, self.settings).train(_divide(config, options)[0])
        init = references.stored_model(self.store, spec.init)[0] if spec.init else None
        resolved, dataset = preview(spec, init, Cache(self.settings), progress)
        return resolved.given(), dataset.in_words()

    def _start(self, run_id: int, *, wake: bool = True) -> Run:
        with self.store.database.read() as connection:
            row = self.store.row(connection, run_id)
        if row.queue.startswith(FOREGROUND):
            if wake:
                command = local.worker_command(Slot(**row.local["slots"][0]))
                self._started.append(subprocess.Popen(command, env=local.environment() | self.settings.environment()))
            return self.store.run(run_id)
        started = local.start_workers(self.store.database, self.settings, row, renew=wake)
        self._started += started
        if wake and row.local and not started and {bool(worker.stop) for worker in self.workers()} == {True}:
            log.warning("The local worker is stopping. `vision-cli runs watch %d` will start another.", run_id)
        if wake or started:
            from vision_cli.jobs import broker

            try:
                broker.wake(self.settings, [row.queue])
            except broker.BrokerDown as error:
                log.warning("%s Run %d is queued all the same, and an idle worker will find it.", error, run_id)
        return self.store.run(run_id)

    # Following

    def follow(self, run: Reference) -> Iterator[tuple[Run, list[str]]]:
        """Yield the run and its new log text until it ends. Restarts a local worker that is missing."""
        run_id, last, looked_for_worker, warned = self._id(run), 0, 0.0, False
        while True:
            try:
                current = self.run(run_id)
                if current.finished:
                    self._await_last_output(run_id)
                entries = self.store.logs(run_id, last)
                if not current.finished and time.monotonic() - looked_for_worker > 1:
                    looked_for_worker = time.monotonic()
                    self._check_started(current)
                    self._start(run_id, wake=False)
            except DatabaseDown as error:
                if not warned:
                    log.warning("%s Waiting for it.", error)
                warned = True
            else:
                last, warned = entries[-1].id if entries else last, False
                yield current, [entry.text for entry in entries]
                if current.finished:
                    return
            time.sleep(_POLL_SECONDS)

    def _await_last_output(self, run_id: int) -> None:
        """The worker stores the job's last prints a moment after the job records its result."""
        for _ in range(50):
            with self.store.database.read() as connection:
                row = self.store.row(connection, run_id)
            if row.lease_until is None or row.status == Status.CANCELLED:
                return
            time.sleep(0.02)

    def _check_started(self, run: Run) -> None:
        """A worker that cannot start would otherwise be restarted for ever."""
        failed = [process for process in self._started if (process.poll() or 0) > 0]
        ended = all(process.returncode is not None for process in self._started)
        if run.queue.startswith(FOREGROUND) and self._started and ended:
            lifecycle.cancel(self.store, run.id, force=True)
        elif failed:
            self._started.clear()
            said = local.log_path(self.settings).read_text(errors="replace").strip().splitlines()[-5:]
            raise VisionError("\n".join([f"The local worker stopped. Run {run.id} is kept. It said:", *said]))

    def wait(self, run: Reference, timeout: float | None = None) -> Run:
        """The run once it has ended, whatever its status."""
        started = time.monotonic()
        for current, _ in self.follow(run):
            if not current.finished and timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"Run {current.id} is still {current.status} after {timeout:g} s.")
        return current

    # Reading

    def _id(self, run: Reference) -> int:
        return references.run_id(self.store, run)

    def run(self, run: Reference) -> Run:
        return explain(self.store.database, self.settings, [self.store.run(self._id(run))])[0]

    def runs(
        self,
        *,
        status: Sequence[str] = (),
        plugin: str | None = None,
        dataset: str | None = None,
        tag: Sequence[str] = (),
        user: str | None = None,
        since: timedelta | None = None,
        older_than: timedelta | None = None,
        parent: int | None = None,
        children: bool = False,
        sort: str | None = None,
        reverse: bool = False,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[Run]:
        """Newest first, or best first by the metric that `sort` names."""
        statuses, tags = ([value] if isinstance(value, str) else value for value in (status, tag))
        which = Filter(statuses, plugin, dataset, tags, user, since, older_than, parent, children)
        return explain(self.store.database, self.settings, self.store.runs(which, sort, reverse, limit, offset))

    def logs(self, run: Reference) -> str:
        return "".join(f"{entry.text}\n" for entry in self.store.logs(self.run(run).id))

    def history(self, run: Reference) -> list[dict[str, float]]:
        """Each epoch's metrics."""
        return self.store.history(self.run(run).id)

    def predictions(self, run: Reference, on: str | None = None, *, wrong: bool = False) -> list[dict[str, Any]]:
        """What the best checkpoint said about each held-out image."""
        return self.store.predictions(self.run(run).id, on, wrong)

    def leaderboard(self, run: Reference) -> "Leaderboard":
        """A sweep's trials, best first, or a cross-validation's folds."""
        from vision_cli.reports.leaderboard import leaderboard

        parent = self.run(run)
        return leaderboard(parent, self.runs(parent=parent.id))

    def skipped(self, run: Reference) -> list[dict[str, str]]:
        return self.store.skipped(self.run(run).id)

    def source(self, run: Reference) -> str:
        """The model plugin's file as it was when the run began."""
        found = self.run(run)
        if "model_source" not in found.provenance:
            raise VisionError(f"Run {found.id} has not trained a model, so it holds no source.")
        return self.store.source(found.provenance["model_source"])

    def compare(self, runs: Sequence[Reference], mean_over: str | None = None) -> "Comparison":
        from vision_cli.reports.compare import compare

        return compare([self.run(run) for run in runs], mean_over)

    def plot(self, runs: Sequence[Reference], output: str | Path) -> Path:
        """Draw the runs' curves into a .png or .svg file."""
        from vision_cli.reports.plots import save_curves

        return save_curves([(self.run(run), self.history(run)) for run in runs], Path(output))

    def report(self, run: Reference) -> bytes:
        """A run's results as one self-contained HTML page."""
        from vision_cli.reports.pictures import pictures_of
        from vision_cli.reports.report import report_page
        from vision_cli.reports.run_view import RunView

        found = self.run(run)
        return report_page(
            RunView(self.store, found),
            lambda: pictures_of(self.store, self.settings, found),
            lambda: self.predictor(self.model_of_run(found.id)),
        )

    # Models

    def model_of_run(self, run: Reference) -> Reference:
        """The model that a run made or, for an evaluation, the one that it scored."""
        found = self.run(run)
        return references.stored_model(self.store, found.config["model"])[0] if found.kind == "eval" else found.id

    def export(self, model: Reference, output: str | Path, format: str | None = None) -> float:
        """Write a model as safetensors or ONNX. Returns the largest gap from `predict` in its check."""
        path = self.model_file(model)
        from vision_cli.inference.export import export

        return export(path, Path(output), format)

    def model_file(self, model: Reference) -> Path:
        if path := references.as_file(model):
            return path
        found = references.model_of(self.store, model)
        if found.run.status != Status.SUCCEEDED:
            log.warning("Run %d did not finish. This is its best checkpoint so far.", found.run.id)
        return self.store.artifacts.local(found.path)

    def predictor(self, model: Reference, device: str = "auto") -> "Predictor":
        path = self.model_file(model)
        from vision_cli.inference.predictor import Predictor

        return Predictor(path, device)

    # Changing

    def cancel(self, run: Reference) -> Run:
        """Stop a run and wait until it has stopped. Its checkpoints are kept."""
        current, deadline = self.run(run), time.monotonic() + _CANCEL_SECONDS
        if current.finished:
            raise VisionError(f"Run {current.id} has already ended: its status is {current.status}.")
        lifecycle.cancel(self.store, current.id, force=current.stalled)
        while not all(member.finished for member in [self.run(current.id), *self.runs(parent=current.id)]):
            time.sleep(_POLL_SECONDS)
            lifecycle.cancel(self.store, current.id, force=time.monotonic() > deadline)
        return self.run(current.id)

    def resume(self, run: Reference) -> Run:
        """Queue a cancelled or failed run again, to go on from its last checkpoint."""
        lifecycle.resume(self.store, self.settings, run_id := self._id(run))
        return self._start(run_id)

    def alias(self, run: Reference, name: str, *, remove: bool = False) -> Run:
        """Name a run's model. A name that is taken moves to this run."""
        (lifecycle.remove_alias if remove else lifecycle.set_alias)(self.store, run_id := self._id(run), name)
        return self.run(run_id)

    def delete(self, *runs: Reference, dry_run: bool = False) -> list[int]:
        """Delete runs with their children and their files, and return the ids."""
        return lifecycle.delete_runs(self.store.checked(), sorted({self._id(run) for run in runs}), dry_run)

    def prune(self, older_than: timedelta, *, dry_run: bool = False) -> list[lifecycle.Freed]:
        return lifecycle.prune(self.store.checked(), older_than, dry_run)

    # Data

    def check_data(self, data: str | Path, *, progress: "Progress" = _silent, **options: Any) -> "Audit":
        """Audit a dataset without training. Options are those of training that concern the data."""
        from vision_cli.data.audit import audit
        from vision_cli.data.cache import Cache

        spec = validate(TrainSpec, options | {"data": absolute_data(str(data))})
        return audit(spec, Cache(self.settings), progress)

    def push_data(self, data: str | Path, *, progress: "Progress" = _silent) -> "Pushed":
        """Upload a dataset among the artifacts, once by content. The result's `url` is for `data`."""
        from vision_cli.jobs.push import push

        return push(Path(absolute_data(str(data))), self.store.checked().artifacts, progress)

    def cache_usage(self) -> dict[str, Any]:
        from vision_cli.data.cache import Cache

        return Cache(self.settings).usage()

    def clear_cache(self) -> int:
        """Remove what no job is using, and return the bytes freed."""
        from vision_cli.data.cache import Cache

        return Cache(self.settings).clear()

    # The installation

    def workers(self) -> list[Worker]:
        return live_workers(self._even_if_older(), self.settings)

    def _even_if_older(self) -> Database:
        """Workers must be listed and stopped before a shared database can be upgraded."""
        if "store" in vars(self) or self.settings.embedded:
            return self.store.database
        database = Database(self.settings)
        return database if (database.revision() or SCHEMA) < SCHEMA else self.store.database

    def stop_workers(self, *names: str, drain: bool = False, wait: bool = True) -> list[str]:
        stopped = stop_workers(self._even_if_older(), self.settings, names, drain, wait)
        return [worker.name for worker in stopped]

    def upgrade(self) -> str | None:
        """Migrate the database, and return its revision before."""
        from vision_cli.jobs.health import upgrade_database

        return upgrade_database(self.settings)

    def doctor(self) -> list["Finding"]:
        from vision_cli.jobs.health import diagnose

        return list(diagnose(self.settings))


def _divide(config: str | Path | None, options: Mapping[str, Any]) -> tuple[dict[str, Any], Placement]:
    """Lay the options over the config file, and part what to do from where to do it."""
    given = {key: value for key, value in options.items() if value is not None}
    for key in given.keys() & {"data", "init", "model"}:
        if isinstance(given[key], Path):
            given[key] = str(given[key].absolute())
    values = overlay(read_config(Path(config)) if config else {}, given)
    placement = {key: values.pop(key) for key in list(values) if key in Placement.model_fields}
    return values, validate(Placement, placement)


def _succeeded(run: Run) -> Run:
    if run.status != Status.SUCCEEDED:
        raise VisionError(f"Run {run.id} {run.status}{f': {run.error}' if run.error else '.'}")
    return run
