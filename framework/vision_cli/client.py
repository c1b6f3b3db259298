"""What the command line, the web pages and Python users all call."""

from __future__ import annotations  # Or `inspect.signature` would fail on the types that are imported late.

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from vision_cli.data.progress import Progress, silent
from vision_cli.errors import VisionError
from vision_cli.jobs import cleanup, lifecycle, references
from vision_cli.jobs.dispatch import Dispatcher
from vision_cli.jobs.references import Reference
from vision_cli.jobs.workers import Worker, explain, live_workers, stop_workers
from vision_cli.settings import load_settings
from vision_cli.spec import (
    Placement,
    TrainSpec,
    absolute_data,
    divide_sweep,
    flattened,
    length_of,
    overlay,
    read_config,
    validate,
)
from vision_cli.store.artifacts import Artifacts
from vision_cli.store.database import Database, open_database
from vision_cli.store.queries import Filter, Store
from vision_cli.store.records import Run, Status
from vision_cli.store.tables import SCHEMA

if TYPE_CHECKING:
    from vision_cli.data.audit import Audit
    from vision_cli.inference.predictor import Predictor
    from vision_cli.jobs.health import Finding
    from vision_cli.jobs.push import Pushed
    from vision_cli.reports.compare import Comparison
    from vision_cli.reports.leaderboard import Leaderboard

log = logging.getLogger("vision")
_CANCEL_SECONDS = 12
Age = timedelta | str


def _listed[**Arguments](each: Callable[Arguments, Iterator[Run]]) -> Callable[Arguments, list[Run]]:
    """The same method, with the same arguments, giving a list."""

    @wraps(each, assigned=())
    def runs(*args: Arguments.args, **kwargs: Arguments.kwargs) -> list[Run]:
        """Newest first, or best first by the metric that `sort` names."""
        return list(each(*args, **kwargs))

    return runs


class Client:
    """Runs on this machine, or on the cluster that the VISION_* variables name.

    A `run` or `model` argument is a run's id, an alias or "latest"; a `model` may also be a file.
    """

    def __init__(self, home: str | Path | None = None) -> None:
        self.settings = load_settings(home)

    @cached_property
    def store(self) -> Store:
        """Opened on first use, so that a model file predicts with no database."""
        return Store(open_database(self.settings), Artifacts(self.settings))

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(self.store, self.settings)

    # Submitting

    def submit_train(self, config: str | Path | None = None, *, foreground: bool = False, **options: Any) -> Run:
        """Queue a training run and return at once. Options are the config file's keys, and beat that file."""
        from vision_cli.jobs.submit import Submission

        values, placement = _divide(config, options)
        submission = Submission(self.store, self.settings)
        spec = submission.train(values)
        return self._dispatcher.start(submission.insert("train", spec.given(), spec.plugin, placement, foreground))

    def submit_eval(self, model: Reference, *, foreground: bool = False, **options: Any) -> Run:
        """Queue an evaluation, on the model's own held-out split unless `data` is given."""
        from vision_cli.jobs.submit import Submission

        values, placement = _divide(None, options | {"model": model})
        submission = Submission(self.store, self.settings)
        spec, plugin = submission.evaluation(values)
        return self._dispatcher.start(submission.insert("eval", spec.given(), plugin, placement, foreground))

    def submit_sweep(self, config: str | Path | None = None, *, foreground: bool = False, **options: Any) -> Run:
        """Queue a search. `search` maps options to lists, or to ranges such as "1e-4..1e-1:log"."""
        from vision_cli.jobs.submit import Submission

        values, placement = _divide(config, options)
        for key in flattened(divide_sweep(values)[0].search).keys() & flattened(options).keys():
            raise VisionError(f"{key} is both given and searched. Keep one of the two.")
        submission = Submission(self.store, self.settings)
        request = submission.sweep(values)
        return self._dispatcher.start(submission.insert("sweep", request, request.get("plugin"), placement, foreground))

    def train(self, config: str | Path | None = None, **options: Any) -> Run:
        """Submit, wait, and raise VisionError unless the run succeeds."""
        return _succeeded(self.wait(self.submit_train(config, **options).id))

    def evaluate(self, model: Reference, **options: Any) -> Run:
        return _succeeded(self.wait(self.submit_eval(model, **options).id))

    def dry_run(
        self, config: str | Path | None = None, *, progress: Progress = silent, **options: Any
    ) -> tuple[dict[str, Any], list[str]]:
        """The config that a run would use, and what it would say about the data. Nothing is queued."""
        from vision_cli.data.cache import Cache
        from vision_cli.engine.plan import Past, preview, read_start
        from vision_cli.jobs.history import history_for, seen_by
        from vision_cli.jobs.submit import Submission

        spec = Submission(self.store, self.settings, dry_run=True).train(_divide(config, options)[0])
        cache, start = Cache(self.settings), None
        if spec.init:
            model = references.stored_model(self.store, spec.init)
            start = read_start(model.path, seen_by(self.store, model))
        resolved, dataset = preview(spec, Past(start, history_for(self.store, cache, spec.split_from)), cache, progress)
        return resolved.given(), dataset.in_words()

    # Following

    def follow(self, run: Reference) -> Iterator[tuple[Run, list[str]]]:
        """Yield the run and its new log text until it ends. Restarts a local worker that is missing."""
        return self._dispatcher.follow(self._id(run))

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

    def each_run(
        self,
        *,
        status: Sequence[str] = (),
        plugin: str | None = None,
        dataset: str | None = None,
        tag: Sequence[str] = (),
        user: str | None = None,
        since: Age | None = None,
        older_than: Age | None = None,
        parent: Reference | None = None,
        children: bool = False,
        sort: str | None = None,
        reverse: bool = False,
        limit: int | None = None,
        offset: int = 0,
    ) -> Iterator[Run]:
        """Newest first, or best first by the metric that `sort` names. Runs are read as they are needed."""
        statuses, tags = ([value] if isinstance(value, str) else value for value in (status, tag))
        newest, oldest = (None if age is None else _span(age) for age in (older_than, since))
        parent_id = None if parent is None else self._id(parent)
        which = Filter(statuses, plugin, dataset, tags, user, oldest, newest, parent_id, children)
        for page in self.store.pages(which, sort, reverse, limit, offset):
            yield from explain(self.store.database, self.settings, page)

    runs = _listed(each_run)

    def logs(self, run: Reference) -> str:
        return "".join(f"{entry.text}\n" for entry in self.store.logs(self.run(run).id))

    def history(self, run: Reference) -> list[dict[str, float]]:
        """Each epoch's metrics."""
        return self.store.history(self.run(run).id)

    def step_losses(self, run: Reference) -> list[tuple[int, float]]:
        """Some hundreds of steps, each with the mean training loss since the one before."""
        return self.store.step_losses(self.run(run).id)

    def predictions(self, run: Reference, on: str | None = None, *, wrong: bool = False) -> list[dict[str, Any]]:
        """What the best checkpoint said about each held-out image."""
        return self.store.predictions(self.run(run).id, on, wrong)

    def leaderboard(self, run: Reference) -> Leaderboard:
        """A sweep's trials, best first, or a cross-validation's folds."""
        from vision_cli.reports.leaderboard import leaderboard

        parent = self.run(run)
        return leaderboard(parent, self.runs(parent=parent.id))

    def skipped(self, run: Reference) -> list[dict[str, str]]:
        return self.store.skipped(self.run(run).id)

    def source(self, run: Reference, kind: Literal["model", "dataset"] = "model") -> str:
        """A plugin's file as it was when the run began."""
        found = self.run(run)
        if f"{kind}_source" not in found.provenance:
            raise VisionError(f"Run {found.id} has not trained a model, so it holds no source.")
        return self.store.source(found.provenance[f"{kind}_source"])

    def compare(
        self, runs: Sequence[Reference], mean_over: str | None = None, *, progress: Progress = silent
    ) -> Comparison:
        """Two runs are also scored side by side, on the images that neither has seen."""
        from vision_cli.reports.paired import compare_and_pair

        found = [self.run(run) for run in runs]
        return compare_and_pair(self.store, self.settings, found, mean_over, "auto", progress)[0]

    def plot(self, runs: Sequence[Reference], output: str | Path) -> Path:
        """Draw the runs' curves into a .png or .svg file."""
        from vision_cli.reports.plots import save_curves

        return save_curves([(run, self.store.history(run.trained_by)) for run in map(self.run, runs)], Path(output))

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
        return references.stored_model(self.store, found.config["model"]).path if found.kind == "eval" else found.id

    def export(
        self, model: Reference, output: str | Path, format: str | None = None, *, keep_hashes: bool = False
    ) -> float:
        """Write a model as safetensors or ONNX. Returns the largest gap from `predict` in its check.

        With `keep_hashes` the file holds a hash of each image that the model has seen, for scoring it elsewhere.
        """
        found, store = self.find_model(model), self._store_if_any()
        from vision_cli.inference.export import export
        from vision_cli.jobs import history

        run = found.run or (store and history.run_that_made(store, found.path))
        seen = history.seen_by_run(self.store, run) if run else history.seen_in_file(found.path)
        gap = export(found.path, Path(output), format, found.versions, seen if keep_hashes else None)
        if run:
            history.record_export(self.store, Path(output), run)
        return gap

    def _store_if_any(self) -> Store | None:
        """For work that earlier runs can inform, but that needs no database."""
        if self.settings.embedded and not (self.settings.home / "vision.db").exists():
            return None
        try:
            return self.store
        except VisionError as error:
            log.warning("%s Going on without the record of earlier runs.", error)
            return None

    def find_model(self, model: Reference) -> references.LocalModel:
        if path := references.as_file(model):
            return references.LocalModel(path, None)
        found = references.model_of(self.store, model)
        if found.run.status != Status.SUCCEEDED:
            log.warning("Run %d did not finish. This is its best checkpoint so far.", found.run.id)
        return references.LocalModel(self.store.artifacts.local(found.path), found.run)

    def model_file(self, model: Reference) -> Path:
        return self.find_model(model).path

    def predictor(self, model: Reference, device: str = "auto") -> Predictor:
        found = self.find_model(model)
        from vision_cli.inference.predictor import Predictor

        return Predictor(found.path, device, versions=found.versions)

    # Changing

    def cancel(self, run: Reference) -> Run:
        """Stop a run and wait until it has stopped. Its checkpoints are kept."""
        current, deadline = self.run(run), time.monotonic() + _CANCEL_SECONDS
        if current.finished:
            raise VisionError(f"Run {current.id} has already ended: its status is {current.status}.")
        lifecycle.cancel(self.store, current.id, force=current.stalled)
        while not all(member.finished for member in [self.run(current.id), *self.runs(parent=current.id)]):
            time.sleep(0.2)
            lifecycle.cancel(self.store, current.id, force=time.monotonic() > deadline)
        return self.run(current.id)

    def resume(self, run: Reference) -> Run:
        """Queue a cancelled or failed run again, to go on from its last checkpoint."""
        lifecycle.resume(self.store, self.settings, run_id := self._id(run))
        return self._dispatcher.start(run_id)

    def alias(self, run: Reference, name: str, *, remove: bool = False) -> Run:
        """Name a run's model. A name that is taken moves to this run."""
        (lifecycle.remove_alias if remove else lifecycle.set_alias)(self.store, run_id := self._id(run), name)
        return self.run(run_id)

    def delete(self, *runs: Reference, dry_run: bool = False) -> list[int]:
        """Delete runs with their children and their files, and return the ids."""
        return cleanup.delete_runs(self.store.checked(), sorted({self._id(run) for run in runs}), dry_run)

    def prune(self, older_than: Age, *, dry_run: bool = False) -> list[cleanup.Freed]:
        """Delete the checkpoints of runs that ended longer ago than this, as "30d", unless they are in use."""
        if str(older_than).endswith("m"):
            raise VisionError(f"'{older_than}' could mean minutes or months. Write {older_than}in, or days, as 90d.")
        return cleanup.prune(self.store.checked(), _span(older_than), dry_run)

    # Data

    def check_data(self, data: str | Path, *, progress: Progress = silent, **options: Any) -> Audit:
        """Audit a dataset without training. Options are those of training that concern the data."""
        from vision_cli.data.audit import audit
        from vision_cli.data.cache import Cache
        from vision_cli.jobs.history import history_for, split_source

        spec = validate(TrainSpec, options | {"data": absolute_data(str(data))})
        cache, named = Cache(self.settings), spec.split_from
        if named not in (None, "none"):
            named = split_source(self.store, self._id(str(named)))
        store = self._store_if_any()
        return audit(spec, history_for(store, cache, named) if store else tuple, cache, progress)

    def push_data(self, data: str | Path, *, progress: Progress = silent) -> Pushed:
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

    def doctor(self) -> list[Finding]:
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


def _span(age: Age) -> timedelta:
    return age if isinstance(age, timedelta) else length_of(str(age))


def _succeeded(run: Run) -> Run:
    if run.status != Status.SUCCEEDED:
        raise VisionError(f"Run {run.id} {run.ending}")
    return run
