"""Checking a request and putting it in the queue. A plain submit imports no plugin, and so no torch."""

import hashlib
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, insert

from vision_cli.errors import VisionError
from vision_cli.jobs import local, references
from vision_cli.jobs.cleanup import UPLOADS
from vision_cli.jobs.leases import FOREGROUND
from vision_cli.jobs.workers import live_workers
from vision_cli.registry import discovery
from vision_cli.registry.contracts import Kind
from vision_cli.settings import Settings
from vision_cli.spec import (
    DataSpec,
    EvalSpec,
    Placement,
    TrainSpec,
    absolute_data,
    choices_of,
    divide_sweep,
    flattened,
    validate,
)
from vision_cli.store.queries import Store
from vision_cli.store.records import Status
from vision_cli.store.tables import runs, tags


class Submission:
    """Checks one request against this machine and the live workers, then inserts its row."""

    def __init__(self, store: Store, settings: Settings, *, dry_run: bool = False) -> None:
        self.store, self.settings, self.dry_run = store, settings, dry_run
        self.only_on_workers: list[str] = []

    def train(self, values: Mapping[str, Any]) -> TrainSpec:
        spec = validate(TrainSpec, values)
        changes = self._data(spec)
        if spec.init:
            changes["init"], trained_with = self._model(spec.init, plain_weights=True)
            changes["plugin"] = spec.plugin or trained_with
        if spec.split_from not in (None, "none"):
            from vision_cli.jobs.history import split_source

            changes["split_from"] = split_source(self.store, references.run_id(self.store, str(spec.split_from)))
        plugin = changes.get("plugin", spec.plugin)
        if not plugin:
            raise VisionError("Name a model with --plugin, such as resnet_small. See `vision-cli plugins list`.")
        if self.check_name("model", plugin) and spec.model and not spec.init:
            changes["model"] = _checked_options("model", plugin, spec.model)
        if not spec.data and not spec.dataset:
            changes["dataset"] = discovery.DEMO_DATASET
        return validate(TrainSpec, spec.given() | changes)

    def sweep(self, values: Mapping[str, Any]) -> dict[str, Any]:
        from vision_cli.jobs.space import check_space

        options, base = divide_sweep(values)
        searched = flattened(options.search)
        plugins = [str(name) for name in choices_of(searched.get("plugin", base.get("plugin", "")))]
        # Options of the model are checked with the space, against each plugin that may get them.
        spec = self.train(base | {"plugin": plugins[0], "model": {}})
        spec = validate(TrainSpec, spec.given() | {"model": base.get("model", {})})
        here = {name: self.check_name("model", name) for name in (plugins if "plugin" in searched else [spec.plugin])}
        common = {key: value for key, value in spec.given().items() if key != "plugin" or key not in searched}
        return common | check_space(options, spec, here).given()

    def evaluation(self, values: Mapping[str, Any]) -> tuple[EvalSpec, str]:
        """The request, and the plugin that its model needs."""
        spec = validate(EvalSpec, values)
        model, plugin = self._model(spec.model, plain_weights=False)
        self.check_name("model", plugin)
        if not spec.data and not spec.dataset:
            if not model.isdecimal():
                raise VisionError("A model file does not know where its data is. Add --data.")
            if spec.dataset_options:
                raise VisionError("-D has no effect on a run's own split. Add --data, or remove -D.")
        return validate(EvalSpec, spec.given() | self._data(spec) | {"model": model}), plugin

    def check_name(self, kind: Kind, name: str) -> bool:
        """Whether the plugin is installed here. If not, some live worker must offer it."""
        if name in (here := discovery.names(kind)):
            discovery.find(kind, name)
            return True
        offered = {n for worker in live_workers(self.store.database, self.settings) for n in worker.plugins[kind]}
        if name not in offered:
            raise discovery.unknown(kind, name, {*here, *offered})
        self.only_on_workers.append(name)
        return False

    def _data(self, spec: DataSpec) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        dataset = spec.dataset
        if spec.data:
            changes["data"] = absolute_data(spec.data, elsewhere=not self.settings.embedded)
            path = Path(changes["data"])
            if spec.dataset_options and not dataset and path.exists() and not _is_archive(path):
                dataset = discovery.dataset_for(path).name
        if not spec.data and not dataset:
            dataset = discovery.DEMO_DATASET
        if dataset and self.check_name("dataset", dataset) and spec.dataset_options:
            changes["dataset_options"] = _checked_options("dataset", dataset, spec.dataset_options)
        return changes

    def _model(self, reference: str, *, plain_weights: bool) -> tuple[str, str]:
        """A reference that will mean the same to a worker later, and the model's plugin if it is known."""
        uploaded = reference.startswith(UPLOADS) and self.store.artifacts.exists(reference)
        path = self.store.artifacts.local(reference) if uploaded else references.as_file(reference)
        if path is None:
            run = references.model_of(self.store, reference).run
            return str(run.id), run.plugin or ""
        from vision_cli.inference.model_file import is_model_file, read_info

        plugin = "" if plain_weights and not is_model_file(path) else read_info(path).plugin
        if self.dry_run:
            return str(path), plugin
        data = path.read_bytes()  # A copy is kept, because the file may be overwritten while the run waits.
        name = f"{UPLOADS}{hashlib.sha256(data).hexdigest()[:32]}{path.suffix}"
        self.store.checked().artifacts.write(name, data)
        return name, plugin

    def insert(self, kind: str, request: dict[str, Any], plugin: str | None, place: Placement, foreground: bool) -> int:
        if place.gpus > 1 and place.device == "mps":
            raise VisionError("--gpus needs CUDA devices. Remove it, or remove --device mps.")
        if place.gpus > 1 and kind == "eval":
            raise VisionError("An evaluation uses one device. Leave gpus out.")
        if foreground and (place.queue != local.DEFAULT_QUEUE or place.priority or self.only_on_workers):
            raise VisionError(
                "--foreground runs here and now. It takes no --queue or --priority, and needs its plugins here."
            )
        device = "cuda" if place.gpus > 1 and place.device == "auto" else place.device
        queue = FOREGROUND + uuid.uuid4().hex if foreground else place.queue
        values: dict[str, Any] = {
            "kind": kind,
            "name": place.name,
            "user": references.current_user(),
            "request": request,
        }
        values |= {"queue": queue, "priority": place.priority, "device": device, "gpus": place.gpus}
        values |= {"plugin": plugin, "dataset": request.get("dataset")}
        if foreground or (self.settings.embedded and not self.only_on_workers):
            values |= local.describe_submitter(local.local_slots(device, place.gpus, queue))
        if queue == local.DEFAULT_QUEUE:
            local.retire_stale(self.store.database, self.settings)
        with self.store.database.write() as connection:
            return insert_run(connection, values, place.tag)


def insert_run(connection: Connection, values: Mapping[str, Any], labels: list[str]) -> int:
    new = insert(runs).values(status=Status.QUEUED, created_at=datetime.now(UTC), **values)
    run_id: int = connection.execute(new.returning(runs.c.id)).scalar_one()
    if labels:
        connection.execute(insert(tags), [{"run_id": run_id, "tag": tag} for tag in set(labels)])
    return run_id


def _is_archive(path: Path) -> bool:
    from vision_cli.data.sources import ARCHIVE_SUFFIXES

    return path.name.lower().endswith(ARCHIVE_SUFFIXES)


def _checked_options(kind: Kind, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    from vision_cli.registry.options import resolve_options

    resolved = resolve_options(discovery.load(kind, name), given)
    return {key: resolved.get(key) for key in given if key in resolved}
