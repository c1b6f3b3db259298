"""What a MODEL or RUN argument means: a run's id, an alias, 'latest' or a file."""

import getpass
import os
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import func, select

from vision_cli.errors import VisionError
from vision_cli.paths import exists
from vision_cli.store.queries import Store
from vision_cli.store.records import Run, Status
from vision_cli.store.tables import runs

LATEST = "latest"
Reference = int | str | os.PathLike[str]


@dataclass(frozen=True)
class Model:
    """A run's best checkpoint. `run` is the one that trained it, which for a sweep is its winner."""

    run: Run
    path: str


@dataclass(frozen=True)
class LocalModel:
    """A model file on this machine, and the run that trained it if that is known."""

    path: Path
    run: Run | None

    @property
    def versions(self) -> dict[str, str] | None:
        return self.run.provenance["versions"] if self.run else None


def current_user() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # A container's user may have no name.
        return str(os.getuid())


def as_file(reference: Reference) -> Path | None:
    """The file that a reference names, if it names one. No alias has a dot or a slash."""
    text = str(reference)
    if isinstance(reference, os.PathLike) or "." in text or "/" in text:
        path = Path(os.path.expanduser(text)).absolute()
        if not (exists(path) and path.is_file()):
            raise VisionError(f"There is no model file at {path}. Give a run's id, an alias, 'latest' or a file.")
        return path
    return None


def run_id(store: Store, reference: Reference) -> int:
    if reference != LATEST:
        return store.id_of(reference if isinstance(reference, int) else str(reference))
    mine = (runs.c.user == current_user(), runs.c.parent_id.is_(None), runs.c.kind != "eval")
    with store.database.read() as connection:
        newest = connection.scalar(select(func.max(runs.c.id)).where(*mine))
    if newest is None:
        raise VisionError("You have no training run yet. Try `vision-cli submit train --plugin resnet_small`.")
    return int(newest)


def model_of(store: Store, reference: Reference) -> Model:
    run = store.run(run_id(store, reference))
    best = store.checkpoint(run.id, "best")
    if run.kind == "eval":
        raise VisionError(f"Run {run.id} is an evaluation, which has no model. Name a training run.")
    if not run.finished:
        raise VisionError(f"Run {run.id} is still {run.status}. Wait for it with `vision-cli runs watch {run.id}`.")
    if best is None:
        why = "its files were pruned" if run.status == Status.SUCCEEDED else f"its status is {run.status}"
        raise VisionError(f"Run {run.id} has no model: {why}. See `vision-cli runs show {run.id}`.")
    if run.status != Status.SUCCEEDED and reference == LATEST:
        raise VisionError(
            f"Your latest run, {run.id}, did not finish: its status is {run.status}. Name it by its id to use "
            "its best checkpoint so far."
        )
    return Model(store.run(run.trained_by), best.path)


def stored_model(store: Store, reference: str) -> LocalModel:
    """On a worker: the model for a reference that `submit` stored."""
    if reference.isdecimal():
        model = model_of(store, reference)
        return LocalModel(store.artifacts.local(model.path), model.run)
    return LocalModel(Path(reference) if os.path.isabs(reference) else store.artifacts.local(reference), None)
