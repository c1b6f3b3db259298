"""A run, as read from the database."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, NamedTuple


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    PRUNED = "pruned"


ACTIVE = (Status.QUEUED, Status.RUNNING, Status.WAITING)


def cross_validated(metric: str) -> str:
    """The name that a validation metric goes by in a cross-validated run."""
    return metric.replace("val_", "cv_", 1)


class LogEntry(NamedTuple):
    id: int
    text: str


@dataclass(frozen=True)
class Run:
    """`metrics` are those of the best checkpoint. `results` and `skipped` are left empty in lists."""

    id: int
    parent_id: int | None
    kind: str
    status: Status
    name: str | None
    user: str
    queue: str
    priority: int
    device: str
    gpus: int
    plugin: str | None
    dataset: str | None
    attempt: int
    worker: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    request: dict[str, Any]
    config: dict[str, Any]
    progress: dict[str, Any] | None
    epoch: int | None
    best_epoch: int | None
    error: str | None
    traceback: str | None
    provenance: dict[str, Any]
    data: dict[str, Any]
    metrics: dict[str, float | None]
    checkpoints: dict[str, str]
    tags: list[str]
    aliases: list[str]
    children: list[int]
    stalled: bool
    waiting_for: str | None = None
    unmet: str | None = None  # What no worker offers a queued run: queue, plugin, device or health.
    results: dict[str, Any] = field(default_factory=dict)
    skipped: list[dict[str, str]] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return self.status not in ACTIVE

    @property
    def state(self) -> str:
        """The status as it is shown: a running run whose worker is gone is stalled."""
        return "stalled" if self.stalled else str(self.status)

    @property
    def ending(self) -> str:
        """The end of a sentence about a finished run, as in 'failed: The loss is no longer finite.'"""
        return f"{self.status}: {self.error}" if self.error else f"{self.status}."

    @property
    def trained_by(self) -> int:
        """The id of the run that trained this one's model: a sweep's winner, or else its own."""
        return int(self.results.get("winner", self.id))

    def score(self, name: str) -> float | None:
        """A metric. Cross-validation's stands in for validation's."""
        return self.metrics.get(cross_validated(name), self.metrics.get(name))

    @property
    def scored_splits(self) -> list[str]:
        """The splits with full results, the one that says most last."""
        return [split for split in ("train", "val", "cv", "test") if split in self.results]

    @property
    def checkpoint(self) -> str | None:
        """Where the best model file is."""
        return self.checkpoints.get("best")

    @property
    def classes(self) -> list[str] | None:
        return self.data.get("classes")

    @property
    def counts(self) -> dict[str, int] | None:
        return self.data.get("counts")

    @property
    def seconds(self) -> float | None:
        if self.started_at is None:
            return None
        return ((self.finished_at or datetime.now(UTC)) - self.started_at).total_seconds()

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        values = {k: v.isoformat() if isinstance(v, datetime) else v for k, v in vars(self).items()}
        del values["data"]
        derived = {"classes": self.classes, "counts": self.counts, "checkpoint": self.checkpoint}
        return values | self.data | derived | {"seconds": self.seconds}
