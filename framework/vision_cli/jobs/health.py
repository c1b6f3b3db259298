"""Checks on the parts of an installation, each with its cure."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vision_cli.cores import usable_cores
from vision_cli.errors import VisionError, plural, redact, some
from vision_cli.jobs.slots import visible_gpus
from vision_cli.jobs.workers import explain, live_workers
from vision_cli.registry import discovery
from vision_cli.settings import Settings
from vision_cli.store.artifacts import Artifacts
from vision_cli.store.database import Database, open_database
from vision_cli.store.queries import Filter, Store
from vision_cli.store.records import Status
from vision_cli.store.tables import SCHEMA


@dataclass(frozen=True)
class Finding:
    part: str
    ok: bool
    message: str


def upgrade_database(settings: Settings) -> str | None:
    """Returns the revision before."""
    database = Database(settings)
    before = database.revision()
    if before is not None and before < SCHEMA:
        older = [worker.name for worker in live_workers(database, settings) if worker.schema < SCHEMA]
        if older:
            raise VisionError(
                f"Workers of an older version are live: {some(older)}. Stop them first, with "
                "`vision-cli workers stop --drain`."
            )
    return database.upgrade()


def diagnose(settings: Settings) -> Iterator[Finding]:
    def store() -> Store:
        return Store(open_database(settings), Artifacts(settings))

    checks: dict[str, Callable[[], str]] = {
        "database": lambda: f"{store().database.address}, schema {SCHEMA}",
        "broker": lambda: _broker(settings),
        "storage": lambda: _storage(settings, store),
        "devices": _devices,
        "workers": lambda: _workers(settings, store()),
        "plugins": _plugins,
    }
    for part, check in checks.items():
        try:
            yield Finding(part, True, check())
        except (VisionError, OSError) as error:
            yield Finding(part, False, redact(str(error)))


def _broker(settings: Settings) -> str:
    from vision_cli.jobs import broker

    try:
        broker.wake(settings, ["default"], times=0)
    except broker.BrokerDown as error:
        cure = "Delete broker.db there." if settings.embedded else "Start Redis, or correct VISION_BROKER_URL."
        raise VisionError(f"{error} {cure}") from None
    return redact(settings.broker_url or "embedded")


def _storage(settings: Settings, store: Callable[[], Store]) -> str:
    artifacts, probe = Artifacts(settings), f"markers/probe-{uuid.uuid4().hex}"
    settings.folder()
    artifacts.write(probe, b"probe")
    artifacts.delete(probe)
    if not settings.embedded:
        store().checked()
    free = artifacts.free_bytes()
    if free is not None and free < settings.min_free_gb * 1e9:
        raise VisionError(
            f"Only {free / 1e9:.1f} GB are free, so workers claim nothing. Try `vision-cli cache clear` and "
            "`vision-cli runs prune --older-than 30d`."
        )
    return redact(artifacts.root) + ("" if free is None else f", {free / 1e9:.0f} GB free")


def _devices() -> str:
    import torch

    from vision_cli.inference.devices import UNUSABLE_GPU, choose_device, describe_device

    gpus, device = visible_gpus(), choose_device()
    if gpus and device.type != "cuda":
        raise VisionError(UNUSABLE_GPU)
    counts = f"{plural(len(gpus), 'GPU')}, {plural(usable_cores(), 'core')}"
    return f"{describe_device(device)}, {counts}, torch {torch.__version__}"


def _workers(settings: Settings, store: Store) -> str:
    live = live_workers(store.database, settings)
    active = explain(
        store.database, settings, store.runs(Filter([Status.QUEUED, Status.RUNNING], children=True), limit=500)
    )
    stuck = [run for run in active if run.stalled or run.unmet not in (None, "health")]
    if stuck:
        run = stuck[0]
        if settings.embedded and run.queue == "default" and (run.stalled or run.unmet == "queue"):
            cure = f"Try `vision-cli runs watch {run.id}`"
        else:
            cure = f"Run `vision-cli worker --queue {run.queue}` on a machine that has what it needs"
        raise VisionError(f"Run {run.id} is stuck: {run.waiting_for or 'its worker is gone'}. {cure}.")
    if not live and not settings.embedded:
        raise VisionError("No worker is live. Start one on each machine with `vision-cli worker`.")
    for worker in live:
        if worker.problem:
            raise VisionError(f"{worker.name} is {worker.problem}. Check the disk and the storage on {worker.host}.")
    versions = ", ".join(sorted({worker.version for worker in live}))
    return f"{len(live)} live, version {versions}" if live else "none now; submit starts them as needed"


def _plugins() -> str:
    installed = discovery.installed()
    if broken := [plugin.error for plugin in installed if plugin.error]:
        raise VisionError(f"{' '.join(dict.fromkeys(broken))} Repair or uninstall it.")
    return f"{len(installed)} installed, and all of them load"
