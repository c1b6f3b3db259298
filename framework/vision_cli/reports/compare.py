"""Runs side by side: the settings that differ, the scores, and whether the scores are comparable."""

import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from vision_cli.errors import VisionError, did_you_mean, plural
from vision_cli.spec import flattened
from vision_cli.store.queries import Store
from vision_cli.store.records import Run, Status

_COMPARED = ("accuracy", "balanced_accuracy", "top5_accuracy", "macro_f1", "loss")
_SPLITS = ("train", "val", "cv", "test")


@dataclass(frozen=True)
class Group:
    """One run, or several that differ only in the setting averaged over. Deviations are sample ones."""

    runs: list[int]
    settings: dict[str, Any]
    metrics: dict[str, float | None]
    deviations: dict[str, float]


@dataclass(frozen=True)
class Changed:
    """An image that two models answer differently."""

    path: str
    label: str
    a: str
    b: str

    @property
    def kind(self) -> str:
        return "fixed" if self.b == self.label else "broken" if self.a == self.label else "wrong in both"


@dataclass(frozen=True)
class Paired:
    """Two runs' accuracies on the images held out from both. `difference` is B's less A's, with its 95% interval."""

    runs: list[int]
    images: int
    accuracies: list[float]
    difference: float
    low: float
    high: float
    changed: list[Changed]
    notes: list[str]

    @property
    def verdict(self) -> str:
        (a, b), on = self.runs, f"on {plural(self.images, 'image')}"
        gain, low, high = (100 * value for value in (self.difference, self.low, self.high))
        if low > 0:
            return f"Run {b} is better by {gain:.1f} points ({low:.1f} to {high:.1f}) {on}."
        if high < 0:
            return f"Run {a} is better by {-gain:.1f} points ({-high:.1f} to {-low:.1f}) {on}."
        return (
            f"The data cannot tell them apart: run {b} less run {a} is {gain:+.1f} points "
            f"({low:+.1f} to {high:+.1f}) {on}."
        )

    @property
    def changes(self) -> dict[str, list[Changed]]:
        """By what the second run did to them."""
        return {kind: [c for c in self.changed if c.kind == kind] for kind in ("fixed", "broken", "wrong in both")}


@dataclass(frozen=True)
class Comparison:
    """`paired` is set for two successful runs that have held-out images in common."""

    groups: list[Group]
    warnings: list[str]
    paired: Paired | None = None


def settings_of(run: Run) -> dict[str, Any]:
    """The config with one plain value per key."""
    flat = flattened(run.config).items()
    return {k: json.dumps(v, ensure_ascii=False) if isinstance(v, list) else v for k, v in flat if v != []}


def compare(store: Store, runs: Sequence[Run], mean_over: str | None = None) -> Comparison:
    runs = list({run.id: run for run in runs}.values())
    settings = {run.id: settings_of(run) for run in runs}
    keys = list(dict.fromkeys(key for values in settings.values() for key in values))
    if mean_over is not None and mean_over not in keys:
        raise VisionError(f"These runs have no setting '{mean_over}'.{did_you_mean(mean_over, keys)}")
    differing = [k for k in keys if k != mean_over and len({repr(s.get(k)) for s in settings.values()}) > 1]

    members: dict[str, list[Run]] = {}
    for run in runs:
        alike = [settings[run.id].get(key) for key in differing], run.data.get("fingerprint"), _code(run)
        merged = mean_over is not None and run.status == Status.SUCCEEDED
        members.setdefault(repr(alike if merged else run.id), []).append(run)
    names = [f"{split}_{name}" for split in _SPLITS for name in _COMPARED]
    names = [name for name in names if any(run.metrics.get(name) is not None for run in runs)]

    def group(together: list[Run]) -> Group:
        scores = {name: [v for run in together if (v := run.metrics.get(name)) is not None] for name in names}
        return Group(
            [run.id for run in together],
            {key: settings[together[0].id].get(key) for key in differing},
            {name: statistics.fmean(values) if values else None for name, values in scores.items()},
            {name: statistics.stdev(values) for name, values in scores.items() if len(values) > 1},
        )

    return Comparison([group(together) for together in members.values()], _warnings(store, runs))


def _code(run: Run) -> str | None:
    return run.provenance.get("model_source")


def _camps(runs: Sequence[Run], trait: Callable[[Run], str | None]) -> str:
    """The runs, parted by a trait, in words. Empty if all those that have it agree."""
    camps: dict[str, list[str]] = {}
    for run in runs:
        if value := trait(run):
            camps.setdefault(value, []).append(str(run.id))
    return " against ".join(", ".join(ids) for ids in camps.values()) if len(camps) > 1 else ""


def _scored_images(store: Store, split: str, run: Run) -> str:
    """Stands for a split's images and labels. A stored fingerprint also changes with the classes of other splits."""
    from vision_cli.jobs.history import samples_of

    rows = samples_of(store, run.trained_by)
    return str(hash(tuple(sorted((r.digest, r.label) for r in rows if r.split == split and r.doubt != "copy"))))


def _warnings(store: Store, runs: Sequence[Run]) -> list[str]:
    warnings = [
        f"Run {run.id} has no final scores: its status is {run.status}."
        for run in runs
        if run.status != Status.SUCCEEDED
    ]
    for split in _SPLITS:
        images = "train" if split == "cv" else split  # The folds divide the images that the refit trains on.
        scored = [run for run in runs if run.metrics.get(f"{split}_accuracy") is not None]
        fingerprints = {run.data["split_fingerprints"].get(images) for run in scored}
        if len(fingerprints) > 1 and (camps := _camps(scored, partial(_scored_images, store, images))):
            warnings.append(f"The {split} scores come from different data (runs {camps}), so they do not compare.")
    for plugin in sorted({run.plugin for run in runs if run.plugin}):
        if camps := _camps([run for run in runs if run.plugin == plugin], _code):
            warnings.append(f"The code of the plugin '{plugin}' differs (runs {camps}).")
    return warnings
