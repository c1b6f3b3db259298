"""Classification metrics, from a model's answers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vision_cli.tasks.intervals import accuracy_interval

# Past this, the matrix would dwarf the rest of a run's record. The predictions hold the same facts.
MOST_CLASSES_IN_A_MATRIX = 1000


@dataclass(frozen=True)
class Scores:
    """`metrics` are fractions, but for the loss. The confusion matrix has a row per true class."""

    metrics: dict[str, float]
    per_class: list[dict[str, Any]]
    confusion: list[list[int]] | None


def score(answers: NDArray[Any], classes: list[str], units: NDArray[Any]) -> Scores:
    count, targets, predicted = len(classes), answers["target"], answers["predicted"]
    support, named = np.bincount(targets, minlength=count), np.bincount(predicted, minlength=count)
    hits = np.bincount(targets[predicted == targets], minlength=count)
    precision, recall = hits / np.maximum(named, 1), hits / np.maximum(support, 1)
    f1 = 2 * hits / np.maximum(support + named, 1)
    low, high = accuracy_interval(predicted == targets, units)
    metrics = {
        "accuracy": hits.sum() / len(targets),
        "accuracy_low": low,
        "accuracy_high": high,
        "balanced_accuracy": recall[support > 0].mean(),
        "macro_f1": f1[support + named > 0].mean(),
        "loss": answers["loss"].mean(),
    }
    if count > 5:
        metrics["top5_accuracy"] = (answers["rank"] < 5).mean()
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
