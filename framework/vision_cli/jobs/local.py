"""Starting workers on this machine, and tying a local run to its submitter's environment."""

import hashlib
import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sqlalchemy import Row

from vision_cli.errors import VisionError
from vision_cli.jobs.leases import anything_for
from vision_cli.jobs.locks import is_held, require_posix, try_lock
from vision_cli.jobs.slots import Slot, make_slots
from vision_cli.jobs.workers import life_lock, live_workers, stop_workers, unmet_needs
from vision_cli.settings import Settings
from vision_cli.store.database import Database

# A local run takes these from its submitter. None holds a secret, so they may be stored with the run.
FORWARDED = (
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "OMP_NUM_THREADS"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "TORCH_HOME", "XDG_CACHE_HOME", "PYTORCH_ALLOC_CONF"),
    *("HF_PROFILE", "HF_TOKEN_PATH", "AWS_PROFILE"),
    *("VISION_CACHE_DIR", "VISION_CACHE_GB", "VISION_CHECKPOINT_SECONDS"),
)
DEFAULT_QUEUE = "default"
_LOG_BYTES = 2**20


def environment() -> dict[str, str]:
    """This process's variables, with paths that still hold from another folder."""
    values = dict(os.environ)
    for name in ("PYTHONPATH", "HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH", "TORCH_HOME", "VISION_CACHE_DIR"):
        if values.get(name):
            parts = values[name].split(os.pathsep)
            values[name] = os.pathsep.join(os.path.abspath(os.path.expanduser(part)) for part in parts)
    return values


def shell_digest() -> str:
    """Stands for a worker's version, and for the variables that reach a job only through it. None is stored."""
    inherited = re.compile(r"(?i)(AWS_|HF_|HUGGING_?FACE_|VISION_(?!TOKEN|TEST_|HOME)).*|.*_PROXY")
    values = sorted(item for item in os.environ.items() if inherited.fullmatch(item[0]) and item[0] not in FORWARDED)
    return hashlib.sha256(ascii((version("vision-cli-framework"), values)).encode()).hexdigest()[:6]


def local_slots(device: str, gpus: int, queue: str = DEFAULT_QUEUE) -> list[Slot]:
    """The slots that this machine offers a run, or a refusal if it has none."""
    require_posix()
    slots = make_slots([queue], local=True)
    if device in ("cuda", "mps") and (slots[0].kind != device or len(slots) < gpus):
        has = f"{len(slots)} GPUs" if slots[0].gpus else "no such GPU"
        raise VisionError(
            f"The run asks for {gpus} {device} device(s), but this machine has {has}. Drop --device and --gpus."
        )
    return make_slots([queue], gpus=gpus, local=True) if device == "cuda" and gpus > 1 else slots


def describe_submitter(slots: list[Slot]) -> dict[str, Any]:
    """The columns that make a run local."""
    variables = {name: value for name, value in environment().items() if name in FORWARDED}
    return {
        "local": {
            "python": sys.executable,
            "folder": os.getcwd(),
            "variables": variables,
            "slots": list(map(asdict, slots)),
        },
        "local_devices": " ".join(name for slot in slots for name in slot.devices),
    }


def slot_lock(slot: Slot) -> str:
    return f"slot {slot.devices}"


def worker_command(slot: Slot, *arguments: str) -> list[str]:
    # -P keeps the current folder, and any stray module in it, off the path.
    return [sys.executable, "-P", "-m", "vision_workers", json.dumps(asdict(slot)), *arguments]


def log_path(settings: Settings) -> Path:
    return settings.folder() / "worker.log"


def retire_stale(database: Database, settings: Settings) -> None:
    """Stop idle workers of another version, or with other credentials or settings, before they can take a run."""
    live = live_workers(database, settings) if settings.embedded else []
    free = [w for w in live if w.slot.local and w.slot.queues == [DEFAULT_QUEUE] and w.run is None]
    # One that is about to claim a run is not idle, and nothing might replace it.
    stale = [w.name for w in free if w.slot.shell != shell_digest() and not anything_for(database, w.slot, w.plugins)]
    if stale:
        with suppress(VisionError):
            stop_workers(database, settings, stale, drain=True, wait=False)
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline and any(is_held(settings, life_lock(name)) for name in stale):
            time.sleep(0.05)


def start_workers(database: Database, settings: Settings, run: Row[Any]) -> list[subprocess.Popen[bytes]]:
    """Start whichever of a local run's workers are missing. Call this after the run is committed.

    A worker that is about to exit lets go of its slot and then looks at the queue again, so either it sees
    the run or this sees the free slot.
    """
    if run.local is None or run.queue != DEFAULT_QUEUE:
        return []
    by_hand = [worker for worker in live_workers(database, settings) if not worker.slot.local and not worker.stop]
    if unmet_needs(database, by_hand, [run.id])[run.id] is None:
        return []
    started = []
    for slot in (Slot(**values) for values in run.local["slots"]):
        # The worker inherits the lock, so many submits at once still start only one.
        if (lock := try_lock(settings, slot_lock(slot))) is None:
            continue
        log = log_path(settings)
        with open(log, "wb" if log.exists() and log.stat().st_size > _LOG_BYTES else "ab") as output:
            started.append(
                subprocess.Popen(
                    worker_command(replace(slot, shell=shell_digest()), "--slot-lock", str(lock)),
                    env=environment() | settings.environment(),
                    cwd=settings.home,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[lock],
                    start_new_session=True,
                )
            )
        os.close(lock)
    return started
