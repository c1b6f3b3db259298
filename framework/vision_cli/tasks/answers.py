"""What a classifier said about each image, in memory that does not grow as images × classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_LOGITS = 2_000_000
# `rank` counts the classes ahead of the true one. Only the last two are calibrated.
ANSWER = np.dtype(
    [(name, "i8") for name in ("target", "predicted", "rank")]
    + [(name, "f8") for name in ("loss", "raw_confidence", "confidence", "label_confidence")]
)


def log_probabilities(logits: NDArray[Any], temperature: float = 1.0) -> NDArray[np.float64]:
    shifted = (logits.astype(np.float64) - logits.max(1, keepdims=True)) / temperature
    result: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return result


def answers_of(logits: NDArray[Any], targets: NDArray[np.int64], temperature: float = 1.0) -> NDArray[Any]:
    answers, rows = np.empty(len(targets), ANSWER), np.arange(len(targets))
    answers["target"], answers["predicted"] = targets, logits.argmax(1)
    # A tie goes to the earlier class, as in argmax, so that a constant model earns nothing.
    true = logits[rows, targets, None]
    answers["rank"] = ((logits > true) | ((logits == true) & (np.arange(logits.shape[1]) < targets[:, None]))).sum(1)
    raw = log_probabilities(logits)
    calibrated = raw if temperature == 1 else log_probabilities(logits, temperature)
    answers["loss"], answers["raw_confidence"] = -raw[rows, targets], np.exp(raw.max(1))
    answers["confidence"], answers["label_confidence"] = np.exp(calibrated.max(1)), np.exp(calibrated[rows, targets])
    return answers


def sample_step(images: int, classes: int) -> int:
    """Logits are kept for every so many images: all of them, unless they are very many."""
    return images * classes // MOST_LOGITS + 1


@dataclass(frozen=True)
class Outputs:
    """An answer for each image, and the logits of a sample of them, to fit a temperature on."""

    answers: NDArray[Any]
    logits: NDArray[np.float32]

    @property
    def complete(self) -> bool:
        return len(self.logits) == len(self.answers)

    @property
    def sampled_targets(self) -> NDArray[np.int64]:
        step = 1 if self.complete else sample_step(len(self.answers), self.logits.shape[1])
        return np.ascontiguousarray(self.answers["target"][::step])

    def at(self, temperature: float) -> NDArray[Any]:
        """The answers under another temperature. Without all the logits, they keep the one that they had."""
        return answers_of(self.logits, self.sampled_targets, temperature) if self.complete else self.answers
