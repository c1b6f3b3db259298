"""A catalog made ready for a run: its classes, and each image's side of the split."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vision_cli.data.catalog import Catalog
from vision_cli.data.keeping import SIDES
from vision_cli.data.split import TEST, TRAIN, VAL, Codes, deal_folds
from vision_cli.data.ties import Digests, Doubt
from vision_cli.errors import VisionError, one_line, plural, some
from vision_cli.registry.contracts import DataSummary, Skipped
from vision_cli.spec import SPLITS


@dataclass(frozen=True)
class Origin:
    """What a run records of how its split came about."""

    split_from: int | None = None
    grouped_by: str | None = None
    overlap_unknown: bool = False


@dataclass(frozen=True)
class Dataset:
    """`sides` is what later runs keep: each image's side before any pooling for folds, also of images since removed."""

    catalog: Catalog
    classes: list[str]
    targets: Codes
    splits: Codes
    units: Digests
    doubts: Codes
    origin: Origin = Origin()
    sides: NDArray[np.void] = field(default_factory=lambda: np.empty(0, SIDES))

    def rows(self, split: int) -> Codes:
        """Held-out copies of images that the model sees are not among them."""
        return np.flatnonzero((self.splits == split) & (self.doubts != Doubt.COPY))

    def copies(self, split: int) -> Codes:
        return np.flatnonzero((self.splits == split) & (self.doubts == Doubt.COPY))

    def noting(self, *notes: str) -> Dataset:
        return replace(self, catalog=self.catalog.noting(*notes))

    @property
    def skipped(self) -> list[Skipped]:
        """All that is neither trained on nor in a headline score."""
        reasons = {VAL: "a copy of a training image", TEST: "a copy of a training or validation image"}
        return self.catalog.skipped + [
            Skipped(name, f"{reason}, so not in the {SPLITS[split]} score")
            for split, reason in reasons.items()
            for name in self.catalog.ids[self.copies(split)]
        ]

    @property
    def summary(self) -> DataSummary:
        train = self.catalog.select(self.splits == TRAIN)
        return DataSummary(len(self.classes), len(train), train.side, train.channels)

    def fingerprint(self, split: int | None = None) -> str:
        """Identifies the images, their labels and their split, whatever the files are called."""
        rows = np.arange(len(self.splits)) if split is None else self.rows(split)
        table = np.stack([self.catalog.digests, self.targets.astype("u8"), self.splits.astype("u8")])[:, rows]
        table = table if split is None else table[:2]
        ordered = np.ascontiguousarray(table[:, np.lexsort(table)], "<u8")
        return hashlib.sha256(ordered.tobytes() + ascii(self.classes).encode()).hexdigest()[:16]

    def describe(self) -> dict[str, Any]:
        """What a run records and prints about its data."""
        counts = {name: len(self.rows(code)) for code, name in enumerate(SPLITS)}
        return {
            "classes": self.classes,
            "counts": counts | {"skipped": len(self.skipped)},
            "notes": self.catalog.notes,
            "fingerprint": self.fingerprint(),
            "split_fingerprints": {name: self.fingerprint(i) for i, name in enumerate(SPLITS) if counts[name]},
            **vars(self.origin),
        }

    def in_words(self) -> list[str]:
        sizes = [f"{len(rows):,} {name}" for code, name in enumerate(SPLITS) if len(rows := self.rows(code))]
        lines = [
            f"Dataset {self.catalog.plugin.name}: {', '.join(sizes)} images in "
            f"{plural(len(self.classes), 'class')}: {some(self.classes, 12)}.",
            *self.catalog.notes,
        ]
        by_reason: dict[str, list[str]] = {}
        for item in self.skipped:
            by_reason.setdefault(item.reason.partition(":")[0], []).append(item.path)
        lines += [f"Left out {len(paths):,} ({why}): {some(paths, 3)}." for why, paths in by_reason.items()][:10]
        return list(map(one_line, lines))


def pooled(dataset: Dataset, count: int, seen: Digests) -> Dataset:
    """Train and val as one training set, for the folds to divide and the refit to train on."""
    in_test = dataset.splits == TEST
    dataset = replace(dataset, splits=np.where(in_test, TEST, TRAIN), doubts=dataset.doubts * in_test)
    if (available := len(np.unique(dataset.units[_may_be_held_out(dataset, seen)]))) < count:
        raise VisionError(f"{count} folds need as many different images or groups, and there are {available}.")
    return dataset.noting(f"Train and val are pooled, and divided into {count} folds.")


def one_fold(pool: Dataset, count: int, fold: int, seen: Digests) -> Dataset:
    """Hold one fold of a pooled dataset out, in place of both val and test."""
    free, kept = np.flatnonzero(_may_be_held_out(pool, seen)), pool.splits == TRAIN
    splits = np.full(len(kept), TRAIN)
    splits[free[deal_folds(pool.units[free], pool.targets[free], count) == fold - 1]] = VAL
    note = f"Fold {fold} of {count} is held out, and the last epoch is kept."
    catalog = replace(pool.catalog.select(kept), notes=[note])
    return Dataset(
        catalog, pool.classes, pool.targets[kept], splits[kept], pool.units[kept], pool.doubts[kept], pool.origin
    )


def _may_be_held_out(pool: Dataset, seen: Digests) -> NDArray[np.bool_]:
    """A unit is named by its least digest, which may be that of an image outside this data."""
    tied = pool.units[np.isin(pool.catalog.digests, seen) | np.isin(pool.units, seen)]
    return (pool.splits == TRAIN) & ~np.isin(pool.units, tied)
