"""Splitting a catalog for training: the data's own split first, then an earlier run's, and a draw for the rest."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vision_cli.data.catalog import NO_SPLIT, Catalog
from vision_cli.data.dataset import Dataset, Origin
from vision_cli.data.index import look_up
from vision_cli.data.keeping import MOST_LEAKS, SIDES, Earlier, History, settle, share_of_leaks
from vision_cli.data.seen import NOTHING_SEEN, OVERLAP_UNKNOWN, Seen
from vision_cli.data.split import FREE, TEST, TRAIN, VAL, Codes, stratify
from vision_cli.data.ties import Doubt, Ties
from vision_cli.errors import VisionError, plural, some
from vision_cli.spec import SPLITS, TrainSpec, shares_of

DEFAULT_SPLIT = "70/15/15"
CARVED_SHARE, CARVED_MOST = 0.15, 5000


def split_catalog(
    catalog: Catalog, ties: Ties, spec: TrainSpec, seen: Seen = NOTHING_SEEN, history: History = tuple
) -> Dataset:
    """`seen` is what the starting weights have seen, and `history` gives the runs whose split may be kept."""
    has_own = spec.split is None and bool((catalog.given != NO_SPLIT).any())
    notes = [*_about_copies(ties), *ties.grouping.note]
    splits = np.maximum(catalog.given, TRAIN) if has_own else np.full(len(catalog), TRAIN)
    need_two_classes(catalog.select(splits == TRAIN).classes)
    # The data's own validation set serves, unless it only repeats training images.
    trained = np.union1d(catalog.digests[splits == TRAIN], seen.trained)
    earlier, left_out = None, dict[int, str]()
    if (ties.doubts(trained)[splits == VAL] != Doubt.COPY).any():
        if spec.split_from not in (None, "none"):
            raise VisionError("The data has its own split, which always wins. Remove --split-from, or add --split.")
        notes.append("The data's own split is used.")
    else:
        rows = np.flatnonzero(splits == TRAIN)
        own_ties = ties.alone(rows) if has_own else ties
        earlier, sides, said = _earlier_sides(catalog.select(rows), own_ties, spec, has_own, history)
        sides = _placed_by_init(sides, ties.select(rows), seen, has_own)
        by_init = ties.doubts(seen.trained)[rows] != Doubt.NONE
        settled, torn = settle(sides, own_ties)
        left_out = {int(rows[row]): reason for row, reason in torn.items()}
        kept = np.delete(np.arange(len(rows)), list(torn))
        shares, drawn = _shares(spec, earlier, len(rows) if has_own else None)
        units = (own_ties.alone(kept) if torn else own_ties).units
        splits[rows[kept]] = _drawn(units, catalog.labels[rows[kept]], shares, settled[kept], by_init[kept])
        notes += [drawn, *said]
        if count := int(np.isin(catalog.digests[rows], seen.trained).sum()):
            notes.append(f"The {plural(count, 'image')} that --init was trained on stay in train.")

    used = np.ones(len(catalog), bool)
    used[list(left_out)] = False
    remembered = _remembered(catalog.digests[used], splits[used], earlier)
    taught = np.unique(catalog.labels[used & (splits == TRAIN)])
    need_two_classes([catalog.names[label] for label in taught], earlier)
    for row in np.flatnonzero(used & ~np.isin(catalog.labels, taught)).tolist():
        left_out[row], used[row] = f"class '{catalog.names[catalog.labels[row]]}' has no training images", False
    catalog, ties, splits = catalog.without(left_out), ties.select(used), splits[used]
    doubts = _doubts(catalog, ties, splits, seen) if has_own else np.zeros_like(splits)
    if not ((splits == VAL) & (doubts != Doubt.COPY)).any():
        raise VisionError(
            "No image is left for validation. At least one class needs two different images, from different "
            "groups, and one of them new to any --init model."
        )
    classes = catalog.classes
    targets, origin = catalog.targets(classes), Origin(earlier.run if earlier else None, ties.grouping.by, seen.unknown)
    dataset = Dataset(catalog, classes, targets, splits, ties.units, doubts, origin, remembered)
    return dataset.noting(*notes, *_warnings(dataset, ties), *[OVERLAP_UNKNOWN] if seen.unknown else [])


def need_two_classes(classes: list[str], earlier: Earlier | None = None) -> None:
    if len(classes) < 2:
        found = f"only one class, '{classes[0]}'" if classes else "no images"
        kept = f" That is with the split of run {earlier.run}; --split-from none draws a new one." if earlier else ""
        raise VisionError(
            f"The training data has {found}. Expected two or more classes, such as "
            f"photos/cats/1.jpg and photos/dogs/2.jpg.{kept}"
        )


def grouping_asked(config: dict[str, Any]) -> str:
    return str(config.get("dataset_options", {}).get("group") or config.get("group_by") or "auto")


def _earlier_sides(
    catalog: Catalog, ties: Ties, spec: TrainSpec, only_val: bool, history: History
) -> tuple[Earlier | None, Codes, list[str]]:
    """The run to follow, the side that it gave each image, and what to say about that."""
    nothing, named = np.full(len(catalog), FREE), spec.split_from is not None
    if spec.split_from == "none":
        return None, nothing, ["This is a new split, as asked."]
    distinct, changed = np.unique(catalog.digests), list[str]()
    for earlier in history():
        if not (named or earlier.shares_half_of(distinct)):
            continue
        places = look_up(catalog.digests, earlier.sides["digest"])
        sides = np.where(places >= 0, earlier.sides["side"][places], FREE).astype(np.int64)
        if only_val:
            sides[sides == TEST] = FREE
        if named:
            _check_named(earlier, sides, spec)
        elif change := _what_changed(earlier, catalog, ties, spec):
            changed = changed or [f"This is a new split, because {change} differs from that of run {earlier.run}."]
            continue
        elif (leaks := share_of_leaks(sides, ties)) > MOST_LEAKS:
            why = f"in that of run {earlier.run}, {leaks:.0%} of the held-out images are tied to training images"
            return None, nothing, [f"This is a new split, because {why}."]
        new = int(np.count_nonzero(sides == FREE))
        divided = f", and only the {plural(new, 'new image')} divided" if new else ""
        return earlier, sides, [f"The split of run {earlier.run} is kept{divided}."]
    return None, nothing, changed


def _check_named(earlier: Earlier, sides: Codes, spec: TrainSpec) -> None:
    if (sides == FREE).all():
        raise VisionError(f"Run {earlier.run} has none of these images, so its split cannot be kept.")
    if spec.split and shares_of(spec.split) != shares_of(earlier.split or DEFAULT_SPLIT):
        raise VisionError(f"Run {earlier.run} was not split {spec.split}. Remove --split or --split-from.")


def _what_changed(earlier: Earlier, catalog: Catalog, ties: Ties, spec: TrainSpec) -> str | None:
    # Where the data has its own split, any --split replaces it, even one with the usual shares.
    replaces_own = (catalog.given != NO_SPLIT).any() and (earlier.split is None) != (spec.split is None)
    if replaces_own or shares_of(earlier.split or DEFAULT_SPLIT) != shares_of(spec.split or DEFAULT_SPLIT):
        return "--split"
    if earlier.group_by != grouping_asked(spec.given()) and earlier.grouped_by != ties.grouping.by:
        return "the grouping"
    return None


def _placed_by_init(sides: Codes, ties: Ties, seen: Seen, only_val: bool) -> Codes:
    """What the starting weights were trained on goes to train, and what they were chosen on stays out of test."""
    if not only_val:
        sides = np.where((ties.doubts(seen.chose) != Doubt.NONE) & (sides != TRAIN), VAL, sides)
    return np.where(ties.doubts(seen.trained) != Doubt.NONE, TRAIN, sides)


def _shares(spec: TrainSpec, earlier: Earlier | None, own_train: int | None) -> tuple[tuple[float, float, float], str]:
    if own_train is None:
        split = spec.split or (earlier and earlier.split) or DEFAULT_SPLIT
        return shares_of(split), f"Split {split} within each class."
    share = min(CARVED_SHARE, CARVED_MOST / max(own_train, 1))
    return (1 - share, share, 0), f"The data's own split is used, with {share:.0%} of train set aside for validation."


def _drawn(
    units: NDArray[np.uint64],
    labels: Codes,
    shares: tuple[float, float, float],
    settled: Codes,
    seen: NDArray[np.bool_],
) -> Codes:
    """A kept split may have no validation images left, or have pooled them for folds. Train then gives some up."""
    splits = stratify(units, labels, shares, settled)
    if VAL not in settled and ((settled == TRAIN) & ~seen).any():
        rest, val = splits != TEST, shares[VAL] / (shares[TRAIN] + shares[VAL])
        places = np.where(np.isin(units, units[seen]), TRAIN, FREE)
        splits[rest] = stratify(units[rest], labels[rest], (1 - val, val, 0), places[rest])
    return splits


def _remembered(digests: NDArray[np.uint64], splits: Codes, earlier: Earlier | None) -> NDArray[np.void]:
    """Each image's side, with those of removed images too: one that comes back must not change sides."""
    sides = np.zeros(len(digests), SIDES)
    sides["digest"], sides["side"] = digests, splits
    sides = np.concatenate([sides[np.argsort(splits, kind="stable")], earlier.sides if earlier else sides[:0]])
    return sides[np.unique(sides["digest"], return_index=True)[1]]


def _doubts(catalog: Catalog, ties: Ties, splits: Codes, seen: Seen) -> Codes:
    of_val = ties.doubts(np.union1d(catalog.digests[splits == TRAIN], seen.trained))
    of_test = ties.doubts(np.union1d(catalog.digests[splits != TEST], seen.all))
    # Where validation images were set aside from train, the data's own ones may repeat those too.
    of_given_val = ties.doubts(np.union1d(catalog.digests[catalog.given <= TRAIN], seen.trained))
    return np.select([catalog.given == VAL, splits == VAL, splits == TEST], [of_given_val, of_val, of_test], Doubt.NONE)


def _about_copies(ties: Ties) -> list[str]:
    sizes = np.bincount(ties.sets())
    if not (sets := sizes[sizes > 1]).size:
        return []
    found = f"{sets.sum():,} images are copies or lookalikes, in {plural(len(sets), 'set')}"
    return [f"{found}. `vision-cli data check` shows them."]


def _warnings(dataset: Dataset, ties: Ties) -> list[str]:
    classes, targets, notes = dataset.classes, dataset.targets, []
    for code in (VAL, TEST):
        counts = np.bincount(targets[dataset.rows(code)], minlength=len(classes))
        if counts.any() and not counts.all():
            absent = some([classes[index] for index in np.flatnonzero(counts == 0)])
            notes.append(f"The {SPLITS[code]} set has no images of: {absent}.")
    sizes = np.bincount(targets[dataset.rows(TRAIN)])
    if sizes.max() >= 10 * sizes.min():
        notes.append(
            f"The classes are uneven, from {sizes.min():,} to {sizes.max():,} training images. Judge by "
            "balanced accuracy, and consider --balance."
        )
    if conflicts := _count_mixed(dataset.catalog.digests, targets):
        notes.append(f"Found {plural(conflicts, 'image')} under two labels. `vision-cli data check` names the files.")
    groups = ties.grouping.codes
    if straddling := _count_mixed(groups[groups >= 0], dataset.splits[groups >= 0]):
        notes.append(f"The given split divides {plural(straddling, 'group')}. --split keeps groups whole.")
    return notes


def _count_mixed(keys: NDArray[Any], values: Codes) -> int:
    """How many keys come with more than one value."""
    order = np.argsort(keys)
    keys, values = keys[order], values[order]
    return len(np.unique(keys[1:][(keys[1:] == keys[:-1]) & (values[1:] != values[:-1])]))
