"""Running a network over part of a dataset, and turning its outputs into scores and predictions."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vision_cli.data.batches import Feeder
from vision_cli.data.dataset import Dataset
from vision_cli.data.parallel import Progress
from vision_cli.data.pixels import Indices
from vision_cli.engine.events import Labelled
from vision_cli.engine.team import Team
from vision_cli.inference.network import Network
from vision_cli.tasks.metrics import log_probabilities


@dataclass(frozen=True)
class Runner:
    """A network with the data to feed it."""

    network: Network
    feeder: Feeder
    team: Team
    progress: Progress
    # Training's batch is known to fit in memory, so inference never goes far beyond it.
    most_per_batch: int = 2**20

    def batches(self, rows: Indices, phase: str) -> Iterator[Tensor]:
        size = min(self.network.batch_size, self.most_per_batch)
        starts = range(0, len(rows), size)
        for start, pixels in zip(starts, self.feeder([rows[i : i + size] for i in starts]), strict=True):
            self.progress(phase, start, len(rows))
            yield pixels

    def logits(self, rows: Indices, phase: str) -> Tensor:
        self.team.agree(self.network.module)
        return self.team.each_once(lambda mine: self.network.logits(self.batches(mine, phase)), rows)


def label(logits: torch.Tensor, dataset: Dataset, rows: Indices, temperature: float) -> list[Labelled]:
    probabilities = np.exp(log_probabilities(logits.numpy(), temperature))
    names, targets = np.array(dataset.classes, object), dataset.targets[rows]
    columns = (
        dataset.catalog.ids[rows],
        names[targets],
        names[probabilities.argmax(1)],
        probabilities.max(1),
        probabilities[np.arange(len(rows)), targets],
    )
    return [Labelled(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
