"""The job process: one attempt at one run, from its row to its recorded result."""

import os
import platform
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, TypeVar

import torch
from sqlalchemy import Row

from vision_cli.data import manifest
from vision_cli.data.cache import Cache
from vision_cli.engine.evaluate import evaluate, select_images
from vision_cli.engine.events import Stopped
from vision_cli.engine.plan import Plan, make_plan
from vision_cli.engine.train import train
from vision_cli.errors import VisionError, plural
from vision_cli.inference.devices import choose_device, describe_device
from vision_cli.jobs.leases import Lease, LeaseLost
from vision_cli.jobs.references import stored_model
from vision_cli.registry import discovery
from vision_cli.settings import Settings, load_settings
from vision_cli.spec import DataSpec, EvalSpec, TrainSpec, validate
from vision_cli.store.artifacts import Artifacts
from vision_cli.store.database import Database, DatabaseDown, upsert
from vision_cli.store.queries import Store
from vision_cli.store.tables import sources
from vision_workers.failures import INTERRUPTED, explain
from vision_workers.ranks import Ranks
from vision_workers.recorder import Recorder

Result = TypeVar("Result")
_LIBRARIES = ("vision-cli-framework", "torch", "torchvision", "timm", "numpy", "pillow")


@dataclass(frozen=True)
class Attempt:
    run: Row[Any]
    settings: Settings
    recorder: Recorder
    ranks: Ranks
    device: torch.device
    threads: int
    started: float

    @property
    def store(self) -> Store:
        return self.recorder.store

    def provenance(self) -> dict[str, Any]:
        versions = {name: version(name) for name in _LIBRARIES} | {"python": platform.python_version()}
        device = describe_device(self.device)
        return {"host": socket.gethostname(), "device": device, "threads": self.threads, "versions": versions}


def run_job(order: dict[str, Any]) -> int:
    """Returns the process's exit code."""
    started, stop, settings = time.monotonic(), threading.Event(), load_settings()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    store = Store(Database(settings), Artifacts(settings))
    run = store.database.persist(lambda connection: store.row(connection, order["run"]))
    with suppress(OSError, TypeError):
        os.chdir(order["folder"])
    ranks = Ranks(run.gpus if run.kind == "train" else 1)  # Forked before there is any thread.
    recorder = Recorder(store, Lease(run.id, order["attempt"]), stop)
    try:
        try:
            # The sums in a convolution depend on the thread count, so a resumed run keeps its first one.
            wanted = os.environ.get("OMP_NUM_THREADS", "")
            threads = (run.provenance or {}).get("threads") or (
                int(wanted) if wanted.isdecimal() else order["threads"]
            )
            torch.set_num_threads(max(1, threads // run.gpus))
            device = choose_device("cpu" if run.device == "auto" and order["slot"] == "cpu" else run.device)
            attempt = Attempt(run, settings, recorder, ranks, device, threads, started)
            {"train": _train, "eval": _evaluate}[run.kind](attempt)
        except Stopped:
            return INTERRUPTED
        except (Exception, SystemExit) as error:
            if ranks.one_crashed():
                return 1
            message, said_enough = explain(error, recorder.config, run.id)
            recorder.fail(message, traceback.format_exc(), show_traceback=not said_enough)
    except LeaseLost:
        return 1
    finally:
        ranks.close()
    return 0


def _patiently(read: Callable[[], Result]) -> Result:
    """An outage of the database is no reason to fail a run."""
    while True:
        with suppress(DatabaseDown):
            return read()
        time.sleep(0.5)


def _train(attempt: Attempt) -> None:
    run, recorder, settings = attempt.run, attempt.recorder, attempt.settings
    request = validate(TrainSpec, run.config or run.request)
    init = _patiently(lambda: stored_model(attempt.store, request.init)[0]) if request.init else None
    plan = make_plan(request, init, Cache(settings), recorder.progress)
    config = recorder.config = plan.config.given()
    if run.config is None:
        _pin(attempt, plan)
    else:
        _refuse_changes(attempt, plan)
    length = "its head alone" if plan.config.freeze else plural(plan.config.epochs, "epoch")
    where = f"{run.gpus} × " * (run.gpus > 1) + describe_device(attempt.device)
    recorder.note(f"Training {config['plugin']} at {config['img_size']} px, {length}, on {where}.")

    resume = recorder.resume_state() if run.attempt > 1 else None
    loaded = time.monotonic()
    team = attempt.ranks.assemble(plan.config, init, resume, attempt.device)
    outcome = train(
        plan,
        attempt.device,
        recorder,
        team=team,
        resume=resume,
        checkpoint_seconds=settings.checkpoint_seconds,
    )
    recorder.succeed(outcome, {"data": loaded - attempt.started, "training": time.monotonic() - loaded})


def _pin(attempt: Attempt, plan: Plan) -> None:
    code = {
        "model": discovery.source_of(plan.plugin),
        "dataset": discovery.source_of(plan.dataset.catalog.plugin),
    }
    texts = {source["sha256"]: source["source"] for source in code.values()}
    attempt.recorder.write(
        lambda c: upsert(c, sources, [{"sha256": k, "text": texts[k]} for k in sorted(texts)])
    )
    provenance = attempt.provenance() | {f"{kind}_source": source["sha256"] for kind, source in code.items()}
    attempt.recorder.describe(
        plan.dataset, plan.config.given(), manifest.dumps(plan.dataset), provenance=provenance
    )


def _refuse_changes(attempt: Attempt, plan: Plan) -> None:
    run, cure = attempt.run, "Put that back and resume, or submit a new run."
    if discovery.source_of(plan.plugin)["sha256"] != run.provenance["model_source"]:
        raise VisionError(
            f"The plugin '{plan.plugin.name}' has been edited since this run began. "
            f"`vision-cli runs show {run.id} --source` prints what it was. {cure}"
        )
    pinned = manifest.loads(attempt.store.artifacts.read(run.manifest))
    if changes := manifest.changes(pinned, manifest.rows_of(plan.dataset)):
        raise VisionError(f"The data has changed since this run began ({changes}). {cure}")


def _evaluate(attempt: Attempt) -> None:
    store, recorder = attempt.store, attempt.recorder
    spec = validate(EvalSpec, attempt.run.request)
    model, trained_by = _patiently(lambda: stored_model(store, spec.model))
    pinned, own_data = [], None
    if trained_by:
        own_data = validate(
            DataSpec, {k: v for k, v in trained_by.config.items() if k in DataSpec.model_fields}
        )
        row = store.database.persist(lambda connection: store.row(connection, trained_by.id))
        pinned = manifest.loads(store.artifacts.read(row.manifest))
    dataset, pixels = select_images(spec, model, pinned, own_data, Cache(attempt.settings), recorder.progress)
    source = spec if spec.data or spec.dataset or own_data is None else own_data
    config = spec.given() | ({"data": source.data} if source.data else {})
    config |= {"dataset": dataset.catalog.plugin.name, "dataset_options": dataset.catalog.options}
    recorder.describe(dataset, config, manifest.dumps(dataset), provenance=attempt.provenance())
    loaded = time.monotonic()
    outcome = evaluate(model, dataset, pixels, attempt.device, recorder.progress)
    recorder.succeed(outcome, {"data": loaded - attempt.started, "scoring": time.monotonic() - loaded})
