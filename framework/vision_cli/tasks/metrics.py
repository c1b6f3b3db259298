"""Classification metrics, from logits and true classes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Past this, the matrix would dwarf the rest of a run's record. The predictions hold the same facts.
MOST_CLASSES_IN_A_MATRIX = 1000


@dataclass(frozen=True)
class Scores:
    """`metrics` are fractions, but for the loss. The confusion matrix has a row per true class."""

    metrics: dict[str, float]
    per_class: list[dict[str, Any]]
    confusion: list[list[int]] | None


def log_probabilities(logits: NDArray[Any], temperature: float = 1.0) -> NDArray[np.float64]:
    shifted = (logits.astype(np.float64) - logits.max(1, keepdims=True)) / temperature
    result: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return result


def wilson_interval(correct: int, total: int) -> tuple[float, float]:
    """The 95% interval of a proportion. Unlike the normal one, it holds for few images and near 100%."""
    z = 1.959963984540054
    centre = (correct + z * z / 2) / (total + z * z)
    reach = z * math.sqrt(correct * (total - correct) / total + z * z / 4) / (total + z * z)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def score(logits: NDArray[Any], targets: NDArray[np.int64], classes: list[str]) -> Scores:
    count, rows, predicted = len(classes), np.arange(len(targets)), logits.argmax(1)
    support, named = np.bincount(targets, minlength=count), np.bincount(predicted, minlength=count)
    hits = np.bincount(targets[predicted == targets], minlength=count)
    precision, recall = hits / np.maximum(named, 1), hits / np.maximum(support, 1)
    f1 = 2 * hits / np.maximum(support + named, 1)
    low, high = wilson_interval(int(hits.sum()), len(targets))
    metrics = {
        "accuracy": hits.sum() / len(targets),
        "accuracy_low": low,
        "accuracy_high": high,
        "balanced_accuracy": recall[support > 0].mean(),
        "macro_f1": f1[support + named > 0].mean(),
        "loss": -log_probabilities(logits)[rows, targets].mean(),
    }
    if count > 5:
        # A tie goes to the earlier class, as in argmax, so that a constant model earns nothing.
        true = logits[rows, targets, None]
        ahead = (logits > true) | ((logits == true) & (np.arange(count) < targets[:, None]))
        metrics["top5_accuracy"] = (ahead.sum(1) < 5).mean()
    per_class = [
        {
            "class": name,
            "support": int(support[i]),
            "precision": float(precision[i]),
            "recall": float(recall[i]),
            "f1": float(f1[i]),
        }
        for i, name in enumerate(classes)
    ]
    confusion = None
    if count <= MOST_CLASSES_IN_A_MATRIX:
        confusion = np.bincount(targets * count + predicted, minlength=count**2).reshape(count, -1).tolist()
    return Scores({name: float(value) for name, value in metrics.items()}, per_class, confusion)


def merit(metrics: dict[str, float], chosen: str) -> tuple[float, float]:
    """Higher is better. The loss breaks ties, which rounding keeps from being decided by float noise."""
    return (0.0 if chosen == "loss" else round(metrics[chosen], 12)), -metrics["loss"]
