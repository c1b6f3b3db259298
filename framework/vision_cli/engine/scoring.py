"""Running a network over part of a dataset, and turning its outputs into scores and predictions."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vision_cli.data.batches import Feeder
from vision_cli.data.dataset import Dataset
from vision_cli.data.pixels import Indices
from vision_cli.data.progress import Progress
from vision_cli.data.ties import Doubt
from vision_cli.engine.events import Labelled, Outcome
from vision_cli.engine.team import Team
from vision_cli.errors import VisionError, plural
from vision_cli.inference.network import Network
from vision_cli.tasks.answers import ANSWER, MOST_LOGITS, Outputs, answers_of, sample_step
from vision_cli.tasks.calibration import calibration_error
from vision_cli.tasks.metrics import score


class NotFinite(VisionError):
    """The network gave NaN or infinity in eval mode."""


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

    def outputs(self, rows: Indices, targets: Indices, phase: str, temperature: float = 1.0) -> Outputs:
        """`targets` has one for every row of the dataset. The logits are reduced a part at a time."""
        classes = len(self.network.info.classes)
        step = sample_step(len(rows), classes)
        length = len(rows) if step == 1 else step * max(1, MOST_LOGITS // classes // step)
        answers, sample = np.empty(len(rows), ANSWER), np.empty((math.ceil(len(rows) / step), classes), np.float32)
        for start in range(0, len(rows), max(length, 1)):
            part = rows[start : start + length]
            logits = self.logits(part, phase).numpy()
            if not np.isfinite(logits).all():
                raise NotFinite(
                    f"The model's output is not finite for some images while {phase}. Train it again with a lower "
                    "--lr, and look for a division, a root or a logarithm in it that can meet zero."
                )
            answers[start : start + length] = answers_of(logits, targets[part], temperature)
            sample[start // step : (start + length) // step] = logits[::step]
        return Outputs(answers, sample)


class Scored(NamedTuple):
    """The answers for a split's rows, and for the copies that its score leaves out."""

    rows: Indices
    answers: NDArray[Any]
    copies: NDArray[Any]


def score_split(
    runner: Runner, dataset: Dataset, split: int, phase: str, temperature: float, known: NDArray[Any] | None = None
) -> Scored:
    """`known` holds the rows' answers, if the network need not be run for them again."""
    rows = dataset.rows(split)
    answers = runner.outputs(rows, dataset.targets, phase, temperature).answers if known is None else known
    return Scored(rows, answers, runner.outputs(dataset.copies(split), dataset.targets, phase, temperature).answers)


def outcome_of(dataset: Dataset, splits: Mapping[str, Scored], temperature: float) -> Outcome:
    outcome, names = Outcome({}, {}, {}, {}, temperature), np.array(dataset.classes, object)
    for split, (rows, answers, copies) in splits.items():
        right, right_copies = (each["predicted"] == each["target"] for each in (answers, copies))
        if len(copies):
            outcome.metrics[f"{split}_accuracy_with_copies"] = float(np.append(right, right_copies).mean())
        if not len(rows):
            if len(copies):
                outcome.notes.append(
                    f"There is no {split} score, because all {plural(len(copies), 'image')} there are copies of ones "
                    f"that the model has seen. On those it scores {right_copies.mean():.1%}."
                )
            continue
        scores = outcome.scores[split] = score(answers, dataset.classes, dataset.units[rows])
        scores.metrics["uncalibrated_error"] = calibration_error(answers["raw_confidence"], right)
        scores.metrics["calibration_error"] = calibration_error(answers["confidence"], right)
        scores.metrics["baseline_accuracy"] = float(np.bincount(answers["target"]).max() / len(rows))
        doubted = dataset.doubts[rows] == Doubt.LOOKALIKE
        if doubted.any() and not doubted.all():
            scores.metrics["accuracy_without_lookalikes"] = float(right[~doubted].mean())
        outcome.details[split] = {"copies": len(copies), "lookalikes": int(doubted.sum())}
        columns = (
            dataset.catalog.ids[rows],
            names[answers["target"]],
            names[answers["predicted"]],
            answers["confidence"],
            answers["label_confidence"],
        )
        outcome.predictions[split] = [Labelled(*row) for row in zip(*(c.tolist() for c in columns), strict=True)]
    return outcome
