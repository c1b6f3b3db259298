"""A parent's children as a table: a sweep's trials, best first, or a cross-validation's folds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

from vision_cli.spec import flattened
from vision_cli.store.records import Run, Status
from vision_cli.tasks.metrics import merit


@dataclass(frozen=True)
class Entry:
    """The score of a pruned trial is its best before it stopped."""

    run: int
    name: str | None
    status: str
    epochs: int | None
    score: float | None
    settings: dict[str, Any]
    error: str | None


@dataclass(frozen=True)
class Leaderboard:
    metric: str
    settings: list[str]
    entries: list[Entry]

    def against(self, setting: str) -> list[tuple[Any, float, bool]]:
        """Each scored trial's value of a setting, its score, and whether it ran in full."""
        return [
            (entry.settings[setting], entry.score, entry.status == Status.SUCCEEDED)
            for entry in self.entries
            if entry.score is not None and entry.settings[setting] is not None
        ]

    def best_by(self, setting: str, most: int = 6) -> list[tuple[str, float]]:
        """The best score for each value of a setting, or for each stretch of it where it has many."""
        best = min if self.metric.endswith("loss") else max
        points = self.against(setting)
        numeric = all(isinstance(value, int | float) for value, _, _ in points)
        points.sort(key=lambda point: point[0] if numeric else str(point[0]))
        values = list(dict.fromkeys(str(value) for value, _, _ in points))
        step = -(-len(values) // most) if numeric and values else 1
        stretches = batched(values, step, strict=False)
        return [
            (" to ".join(dict.fromkeys((part[0], part[-1]))), best(s for value, s, _ in points if str(value) in part))
            for part in stretches
        ]


def leaderboard(parent: Run, children: Sequence[Run]) -> Leaderboard:
    # A plugin may set the metric, which then shows only in the trials' resolved configs.
    configs = (run.config for run in (parent, *sorted(children, key=lambda run: run.id)))
    chosen = next((config["best_metric"] for config in configs if "best_metric" in config), "balanced_accuracy")
    chosen = chosen if parent.kind == "sweep" else "accuracy"
    metric, searched = f"val_{chosen}", list(flattened(parent.config.get("search", {})))

    def rank(run: Run) -> tuple[Any, ...]:
        if parent.kind != "sweep":
            return (run.id,)
        scores = {name.removeprefix("val_"): value for name, value in run.metrics.items() if value is not None}
        worth = merit(scores, chosen) if chosen in scores else (-math.inf,)
        return run.status != Status.SUCCEEDED, [-part for part in worth], run.id

    entries = [
        Entry(
            run.id,
            run.name,
            run.state,
            run.epoch,
            run.metrics.get(metric),
            {key: flattened(run.config).get(key) for key in searched},
            run.error,
        )
        for run in sorted(children, key=rank)
    ]
    return Leaderboard(metric, searched, entries)
