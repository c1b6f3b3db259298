"""What earlier runs did with their images: their splits, and what their models have seen."""

import hashlib
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy import Row, func, select

from vision_cli.data import manifest
from vision_cli.data.cache import Cache
from vision_cli.data.dataset import Origin
from vision_cli.data.keeping import Earlier, History
from vision_cli.data.seen import Seen
from vision_cli.data.splitting import grouping_asked
from vision_cli.errors import VisionError
from vision_cli.inference.model_file import is_model_file, read_info, read_trained_on
from vision_cli.jobs.references import LocalModel
from vision_cli.registry.contracts import Skipped
from vision_cli.spec import data_spec_of
from vision_cli.store.database import upsert
from vision_cli.store.queries import Store
from vision_cli.store.records import Run, Status
from vision_cli.store.tables import checkpoints, facts, runs

_EXPORT = "export "  # Starts the name of a fact: an exported file's SHA-256, whose value is its run.


def samples_of(store: Store, run_id: int) -> list[manifest.Pinned]:
    return manifest.loads(store.artifacts.read(store.read_row(run_id).manifest))


def pin_of(store: Store, run_id: int) -> manifest.Pin:
    row = store.read_row(run_id)
    origin = Origin(**{field.name: row.data[field.name] for field in fields(Origin) if field.name in row.data})
    left_out = [Skipped(**item) for item in store.skipped(run_id)]
    return manifest.Pin(run_id, store.artifacts.read(row.manifest), left_out, row.data["notes"], origin)


def history_for(store: Store, cache: Cache, split_from: str | None) -> History:
    """The run that --split-from names, or else every successful one."""

    def history() -> Iterator[Earlier]:
        if split_from is not None:
            yield _earlier(store, cache, store.read_row(int(split_from)))
            return
        for run_id in _distinct_splits(store):
            row = store.read_row(run_id)
            if store.artifacts.exists(row.manifest):
                yield _earlier(store, cache, row)

    return history


def _distinct_splits(store: Store) -> Iterator[int]:
    """The newest run of each split, newest first. Most searches end at the first, which is quick to find."""
    # A fold holds out a part of its parent's training set, which is no lasting side.
    usable = runs.c.status == Status.SUCCEEDED, runs.c.kind == "train", runs.c.config["fold"].as_string().is_(None)
    with store.database.read() as connection:
        newest = connection.scalar(select(runs.c.id).where(*usable).order_by(runs.c.id.desc()).limit(1))
    if newest is None:
        return
    yield newest
    traits = [runs.c.data["fingerprint"], runs.c.config["split"], runs.c.config["group_by"]]
    described = select(runs.c.id, *(trait.as_string().label(f"trait{i}") for i, trait in enumerate(traits)))
    id_column, *groups = described.where(*usable).subquery().c
    with store.database.read() as connection:
        older = sorted(connection.scalars(select(func.max(id_column)).group_by(*groups)), reverse=True)
    yield from (run_id for run_id in older if run_id < newest)


def _earlier(store: Store, cache: Cache, row: Row[Any]) -> Earlier:
    key = hashlib.sha256(f"sides{row.manifest}{row.created_at}{row.data['fingerprint']}".encode()).hexdigest()
    sides = cache.load_array(key)
    if sides is None:
        cache.save_array(key, sides := manifest.sides_of(store.artifacts.read(row.manifest)))
    return Earlier(row.id, sides, row.config.get("split"), grouping_asked(row.config), row.data.get("grouped_by"))


def split_source(store: Store, run_id: int) -> str:
    """What --split-from stores: the run whose sample list holds this one's split."""
    run = store.run(run_id)
    row = store.read_row(run.trained_by)
    if row.kind != "train" or row.manifest is None or row.config.get("fold"):
        raise VisionError(f"Run {run_id} has no split to keep. Name a training run that has read its data.")
    return str(row.id)


def _sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def record_export(store: Store, path: Path, run: Run) -> None:
    with store.database.write() as connection:
        upsert(connection, facts, [{"name": _EXPORT + _sha256(path), "value": str(run.id)}])


def run_that_made(store: Store, path: Path) -> Run | None:
    """The run of which a file is an export or a checkpoint, going by its content."""
    sha256 = _sha256(path)
    with store.database.read() as connection:
        exported = connection.scalar(select(facts.c.value).filter_by(name=_EXPORT + sha256))
        made_by = [int(exported)] if exported else select(checkpoints.c.run_id).filter_by(sha256=sha256)
        found = connection.scalar(select(func.max(runs.c.id)).where(runs.c.id.in_(made_by), runs.c.kind == "train"))
    return None if found is None else store.run(found)


def seen_in_file(path: Path) -> Seen:
    if not is_model_file(path):
        return Seen(unknown=True)
    info, trained = read_info(path), read_trained_on(path)
    if trained is None:
        return Seen(unknown=True)
    return Seen(trained, np.array(info.chosen_on or [], np.uint64), info.overlap_unknown or info.chosen_on is None)


def seen_by_run(store: Store, run: Run) -> Seen:
    """Its sample list says what a run itself saw. Only its checkpoint adds what its --init model had seen."""
    samples, before = samples_of(store, run.id), Seen(unknown="init" in run.config)
    if "init" in run.config and (best := store.checkpoint(run.id, "best")):
        before = seen_in_file(store.artifacts.local(best.path))
    trained = np.union1d(manifest.digests_of(samples, "train"), before.trained)
    chose = np.setdiff1d(np.union1d(manifest.digests_of(samples, "val"), before.chose), trained)
    return Seen(trained, chose, before.unknown, data_spec_of(run.config))


def seen_by(store: Store, model: LocalModel) -> Seen:
    run = model.run or run_that_made(store, model.path)
    return seen_by_run(store, run) if run else seen_in_file(model.path)
