"""Making confidences mean what they say, with one temperature."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vision_cli.tasks.answers import log_probabilities, sample_step

BINS = 10
# Fewer images or mistakes than this cannot show that a model should be surer than it is.
_LEAST_IMAGES, _LEAST_MISTAKES = 100, 10


def fit_temperature(logits: NDArray[Any], targets: NDArray[np.int64]) -> float:
    """The temperature with the least loss, drawn towards 1 by a prior that counts where images are few."""
    every = sample_step(*logits.shape)
    logits, targets = logits[::every], targets[::every]
    rows, mistakes = np.arange(len(targets)), np.count_nonzero(logits.argmax(1) != targets)

    def cost(log_temperature: float) -> float:
        return float(log_temperature**2 - log_probabilities(logits, np.exp(log_temperature))[rows, targets].sum())

    may_sharpen = len(targets) >= _LEAST_IMAGES and mistakes >= _LEAST_MISTAKES
    low, high = -2.0 if may_sharpen else 0.0, 4.0
    while high - low > 1e-3:  # The cost has one minimum, so the slope says which half holds it.
        middle = (low + high) / 2
        low, high = (middle, high) if cost(middle + 1e-4) < cost(middle) else (low, middle)
    return round(float(np.exp(low)), 3)


def reliability(confidence: NDArray[Any], correct: NDArray[np.bool_]) -> list[tuple[float, float, int]]:
    """Mean confidence, accuracy and count, for each tenth of the confidence scale that has images."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return [
        (float(confidence[bins == b].mean()), float(correct[bins == b].mean()), int((bins == b).sum()))
        for b in np.unique(bins)
    ]


def calibration_error(confidence: NDArray[Any], correct: NDArray[np.bool_]) -> float:
    """The expected calibration error: how far confidence lies from accuracy, on average."""
    bins = reliability(confidence, correct)
    return sum(abs(claimed - actual) * count for claimed, actual, count in bins) / len(correct)
