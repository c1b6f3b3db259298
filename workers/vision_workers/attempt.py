"""What every kind of job has to hand."""

import platform
import socket
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from sqlalchemy import Row

from vision_cli.inference.devices import describe_device
from vision_cli.jobs import broker
from vision_cli.settings import Settings
from vision_cli.store.database import patiently
from vision_cli.store.queries import Filter, Store
from vision_cli.store.records import Run
from vision_workers.ranks import Ranks
from vision_workers.recorder import Recorder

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

    def row(self, run_id: int) -> Row[Any]:
        return patiently(lambda: self.store.read_row(run_id))

    def children(self) -> list[Run]:
        """Oldest first."""
        return patiently(lambda: self.store.runs(Filter(parent=self.run.id), reverse=True))

    def artifact(self, run_id: int, kind: str) -> bytes | None:
        row = patiently(lambda: self.store.checkpoint(run_id, kind))
        return row and self.store.artifacts.read(row.path)

    def wake(self, times: int) -> None:
        with suppress(broker.BrokerDown):  # Idle workers sweep the queue in any case.
            broker.wake(self.settings, [self.run.queue] * (times > 0), times)

    def provenance(self) -> dict[str, Any]:
        versions = {name: version(name) for name in _LIBRARIES} | {"python": platform.python_version()}
        device = describe_device(self.device)
        return {"host": socket.gethostname(), "device": device, "threads": self.threads, "versions": versions}
