"""What the engine tells whoever runs it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vision_cli.tasks.answers import Outputs
from vision_cli.tasks.metrics import Scores


class Stopped(BaseException):
    """Raised from `Listener.progress` to stop. Not an Exception, so that nothing on the way takes it for a fault."""


@dataclass(frozen=True)
class Checkpoint:
    """Files to keep, by kind: 'best', 'last' and 'epoch-N' are model files, and 'resume' is the state."""

    step: int
    epoch: int
    files: dict[str, bytes]


class Labelled(NamedTuple):
    sample: str
    label: str
    predicted: str
    confidence: float
    label_confidence: float


@dataclass(frozen=True)
class Outcome:
    """Scores, per-image predictions and what qualifies the scores, by split. `metrics` are further ones, by name."""

    scores: dict[str, Scores]
    predictions: dict[str, list[Labelled]]
    details: dict[str, dict[str, Any]]
    metrics: dict[str, float]
    temperature: float
    best_epoch: int | None = None
    steps_per_second: float | None = None
    notes: list[str] = field(default_factory=list)
    validation: Outputs | None = None


class Listener:
    """Hears a run's events. This one ignores them, as every rank of a team but the first does."""

    def progress(self, phase: str, done: int, total: int) -> None:
        """Called often, and only where it is safe to stop. A total of 0 means unknown."""

    def note(self, text: str) -> None:
        """A line for the run's log."""

    def step_loss(self, step: int, loss: float) -> None:
        """The mean training loss over the steps since the last call."""

    def epoch(self, epoch: int, metrics: dict[str, float]) -> None:
        """An epoch is validated. Epoch 0 is the solved head of a pretrained model."""

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        """Files are ready to be stored."""

    def resumed(self, step: int, epoch: int) -> None:
        """Training goes on from here, so anything reported beyond this point will be reported again."""
