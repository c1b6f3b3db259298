"""Running a network over part of a dataset, and turning its outputs into scores and predictions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from vision_cli.data.batches import Feeder
from vision_cli.data.dataset import Dataset
from vision_cli.data.pixels import Indices
from vision_cli.data.progress import Progress
from vision_cli.engine.events import Labelled, Outcome
from vision_cli.engine.team import Team
from vision_cli.errors import VisionError
from vision_cli.inference.network import Network
from vision_cli.tasks.calibration import calibration_error
from vision_cli.tasks.metrics import log_probabilities, score


@dataclass(frozen=True)
class Runner:
    """A network with the data to feed it."""

    network: Network
    feeder: Feeder
    team: Team
    progress: Progress
    # Training's batch is known to fit in memory, so inference never goes far beyond it.
    most_per_batch: int = 2**20
    # The head, and its input for every row, where the rest of the network need not be run again.
    frozen: tuple[nn.Linear, Tensor] | None = None

    def batches(self, rows: Indices, phase: str) -> Iterator[Tensor]:
        size = min(self.network.batch_size, self.most_per_batch)
        starts = range(0, len(rows), size)
        for start, pixels in zip(starts, self.feeder([rows[i : i + size] for i in starts]), strict=True):
            self.progress(phase, start, len(rows))
            yield pixels

    def logits(self, rows: Indices, phase: str) -> Tensor:
        if self.frozen is not None:
            head, features = self.frozen
            with torch.no_grad():
                logits: Tensor = head(features[rows].to(self.network.device))
            return logits.cpu()
        self.team.agree(self.network.module)
        return self.team.each_once(lambda mine: self.network.logits(self.batches(mine, phase)), rows)


def outcome_of(dataset: Dataset, outputs: Mapping[str, tuple[Indices, Tensor]], temperature: float) -> Outcome:
    """Score the logits of each split's rows."""
    outcome, names = Outcome({}, {}, {}, temperature), np.array(dataset.classes, object)
    for split, (rows, values) in outputs.items():
        logits, targets = values.numpy(), dataset.targets[rows]
        if not np.isfinite(logits).all():
            raise VisionError(
                f"The model's output is not finite for some {split} images. Train it again with a lower --lr, and "
                "look for a division, a root or a logarithm in it that can meet zero."
            )
        scores = outcome.scores[split] = score(logits, targets, dataset.classes)
        scores.metrics["uncalibrated_error"] = calibration_error(logits, targets, 1.0)
        scores.metrics["calibration_error"] = calibration_error(logits, targets, temperature)
        probabilities = np.exp(log_probabilities(logits, temperature))
        columns = (
            dataset.catalog.ids[rows],
            names[targets],
            names[probabilities.argmax(1)],
            probabilities.max(1),
            probabilities[np.arange(len(rows)), targets],
        )
        outcome.predictions[split] = [Labelled(*row) for row in zip(*(c.tolist() for c in columns), strict=True)]
        outcome.logits[split] = logits
    return outcome
