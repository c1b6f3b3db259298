"""A catalog made ready for a run: its classes, its split, and the rules that keep held-out scores honest."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vision_cli.data.catalog import NO_SPLIT, Catalog
from vision_cli.data.split import TEST, TRAIN, VAL, Codes, deal_folds, stratify, units_of
from vision_cli.errors import VisionError, plural, some
from vision_cli.registry.contracts import DataSummary
from vision_cli.spec import SPLITS, shares_of

DEFAULT_SPLIT = "70/15/15"
CARVED_SHARE, CARVED_MOST = 0.15, 5000


@dataclass(frozen=True)
class Dataset:
    catalog: Catalog
    classes: list[str]
    targets: Codes
    splits: Codes

    def rows(self, split: int) -> Codes:
        return np.flatnonzero(self.splits == split)

    def rows_of(self, ids: list[str]) -> Codes:
        row_of = {name: row for row, name in enumerate(self.catalog.ids.tolist())}
        return np.array([row_of[name] for name in ids], np.int64)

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
            "counts": counts | {"skipped": len(self.catalog.skipped)},
            "notes": self.catalog.notes,
            "fingerprint": self.fingerprint(),
            "split_fingerprints": {name: self.fingerprint(i) for i, name in enumerate(SPLITS) if counts[name]},
        }

    def in_words(self) -> list[str]:
        sizes = [f"{len(rows):,} {name}" for code, name in enumerate(SPLITS) if len(rows := self.rows(code))]
        lines = [
            f"Dataset {self.catalog.plugin.name}: {', '.join(sizes)} images in "
            f"{plural(len(self.classes), 'class')}: {some(self.classes, 12)}.",
            *self.catalog.notes,
        ]
        by_reason: dict[str, list[str]] = {}
        for item in self.catalog.skipped:
            by_reason.setdefault(item.reason.partition(":")[0], []).append(item.path)
        lines += [f"Left out {len(paths):,} ({why}): {some(paths, 3)}." for why, paths in by_reason.items()][:10]
        return lines


def split_catalog(catalog: Catalog, split: str | None, seen: NDArray[np.uint64]) -> Dataset:
    """Split for training. `seen` holds the digests of images that the starting weights were trained on."""
    if split is None and (catalog.given != NO_SPLIT).any():
        catalog = _without_leaks(catalog, seen)
        splits, note = _given_split(catalog, seen)
    else:
        _need_two_classes(catalog.classes)
        units, trained = units_of(catalog.digests, catalog.groups), np.isin(catalog.digests, seen)
        splits = stratify(units, catalog.labels, shares_of(split or DEFAULT_SPLIT), trained)
        note = f"Split {split or DEFAULT_SPLIT} within each class."
        if trained.any():
            note += f" The {plural(int(trained.sum()), 'image')} that --init was trained on stay in train."
    if VAL not in splits:
        raise VisionError(
            "No image is left for validation. At least one class needs two different images, from different "
            "groups, and one of them new to any --init model."
        )
    classes = catalog.classes
    targets = catalog.targets(classes)
    notes = [*catalog.notes, note, *_warnings(catalog, classes, targets, splits)]
    return Dataset(replace(catalog, notes=notes), classes, targets, splits)


def for_folds(dataset: Dataset, count: int, fold: int | None, seen: NDArray[np.uint64]) -> Dataset:
    """Pool train and val. Then hold one fold out in place of both val and test, or none, for the refit."""
    catalog, pooled = dataset.catalog, dataset.splits != TEST
    units = units_of(catalog.digests, catalog.groups)
    free = pooled & ~np.isin(units, units[np.isin(catalog.digests, seen)])
    if (available := len(np.unique(units[free]))) < count:
        raise VisionError(f"{count} folds need as many different images or groups, and there are {available}.")
    if fold is None:
        note = f"Train and val are pooled, and divided into {count} folds."
        return replace(
            dataset, catalog=replace(catalog, notes=[*catalog.notes, note]), splits=np.where(pooled, TRAIN, TEST)
        )
    splits = np.full(len(pooled), TRAIN)
    splits[np.flatnonzero(free)[deal_folds(units[free], dataset.targets[free], count) == fold - 1]] = VAL
    catalog = replace(
        catalog.select(pooled), notes=[f"Fold {fold} of {count} is held out, and the last epoch is kept."]
    )
    return Dataset(catalog, dataset.classes, dataset.targets[pooled], splits[pooled])


def _need_two_classes(classes: list[str]) -> None:
    if len(classes) < 2:
        found = f"only one class, '{classes[0]}'" if classes else "no images"
        raise VisionError(
            f"The training data has {found}. Expected two or more classes, such as "
            "photos/cats/1.jpg and photos/dogs/2.jpg."
        )


def _without_leaks(catalog: Catalog, seen: NDArray[np.uint64]) -> Catalog:
    def leave_out(rows: NDArray[np.bool_], reason: str) -> Catalog:
        return catalog.without(dict.fromkeys(np.flatnonzero(rows).tolist(), reason))

    held_out = catalog.given > TRAIN
    catalog = leave_out(held_out & np.isin(catalog.digests, seen), "the --init model was trained on it")
    held_out = catalog.given > TRAIN
    copies = ~held_out & np.isin(catalog.digests, catalog.digests[held_out])
    catalog = leave_out(copies, "identical to a held-out image, so not trained on")
    trained = np.unique(catalog.labels[catalog.given <= TRAIN])
    _need_two_classes([catalog.names[label] for label in trained])
    strangers = np.flatnonzero(~np.isin(catalog.labels, trained)).tolist()
    return catalog.without(
        {row: f"class '{catalog.names[catalog.labels[row]]}' has no training images" for row in strangers}
    )


def _given_split(catalog: Catalog, seen: NDArray[np.uint64]) -> tuple[Codes, str]:
    splits = np.maximum(catalog.given, TRAIN)
    if VAL in splits:
        return splits, "The data's own split is used."
    rows = np.flatnonzero(splits == TRAIN)
    share = min(CARVED_SHARE, CARVED_MOST / len(rows))
    digests = catalog.digests[rows]
    units = units_of(digests, catalog.groups[rows])
    splits[rows] = stratify(units, catalog.labels[rows], (1 - share, share, 0), np.isin(digests, seen))
    return splits, f"The data's own split is used, with {share:.0%} of train set aside for validation."


def _warnings(catalog: Catalog, classes: list[str], targets: Codes, splits: Codes) -> list[str]:
    notes = []
    for code in (VAL, TEST):
        counts = np.bincount(targets[splits == code], minlength=len(classes))
        if counts.any() and not counts.all():
            absent = some([classes[index] for index in np.flatnonzero(counts == 0)])
            notes.append(f"The {SPLITS[code]} set has no images of: {absent}.")
    sizes = np.bincount(targets[splits == TRAIN])
    if sizes.max() >= 10 * sizes.min():
        notes.append(
            f"The classes are uneven, from {sizes.min():,} to {sizes.max():,} training images. Judge by "
            "balanced accuracy, and consider --balance."
        )
    if conflicts := _count_mixed(catalog.digests, targets):
        notes.append(f"Found {plural(conflicts, 'image')} under two labels. `vision-cli data check` names the files.")
    if shared := len(np.intersect1d(catalog.digests[splits == VAL], catalog.digests[splits == TEST])):
        notes.append(
            f"Val and test share {plural(shared, 'image')}. Val chooses the checkpoint, so the test score runs "
            "high. --split keeps them apart."
        )
    grouped = catalog.groups >= 0
    if straddling := _count_mixed(catalog.groups[grouped], splits[grouped]):
        notes.append(f"The given split divides {plural(straddling, 'group')}. --split keeps groups whole.")
    return notes


def _count_mixed(keys: NDArray[Any], values: Codes) -> int:
    """How many keys come with more than one value."""
    order = np.argsort(keys)
    keys, values = keys[order], values[order]
    return len(np.unique(keys[1:][(keys[1:] == keys[:-1]) & (values[1:] != values[:-1])]))
