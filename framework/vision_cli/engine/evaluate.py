"""Scoring a model file, on the split that its run pinned or on other data."""

from dataclasses import replace

import numpy as np

from vision_cli.data import manifest
from vision_cli.data.batches import Feeder
from vision_cli.data.cache import Cache
from vision_cli.data.catalog import Catalog, refuse_unreadable, scan
from vision_cli.data.copies.search import thumbnail_rule
from vision_cli.data.dataset import Dataset, Origin
from vision_cli.data.index import look_up
from vision_cli.data.pixels import PixelStore, load_pixels
from vision_cli.data.progress import Progress
from vision_cli.data.seen import OVERLAP_UNKNOWN, Seen, ties_to_seen
from vision_cli.data.split import TEST, TRAIN, VAL
from vision_cli.engine.events import Outcome
from vision_cli.engine.scoring import Runner, outcome_of, score_split
from vision_cli.engine.team import ALONE
from vision_cli.errors import VisionError, plural, some
from vision_cli.inference.model_file import ModelInfo
from vision_cli.inference.network import Network
from vision_cli.spec import SPLITS, DataSpec, EvalSpec


def select_images(
    spec: EvalSpec,
    info: ModelInfo,
    seen: Seen,
    pinned: list[manifest.Pinned],
    source: DataSpec,
    cache: Cache,
    progress: Progress,
    group_by: str | None = None,
) -> tuple[Dataset, PixelStore]:
    """The images to score, all marked as one split. `pinned` and `group_by` are those of the model's run."""
    other_data = bool(spec.data or spec.dataset)
    inherited = DataSpec(exclude_class=info.exclude_class, rename_class=info.rename_class)
    listed = source.model_copy(update={"exclude_class": spec.exclude_class, "rename_class": spec.rename_class})
    catalog = whole = scan(listed, cache, progress, inherited)

    given, own_rows = set(catalog.given.tolist()) if other_data else set(), None
    if other_data and spec.on is None:
        split = VAL if VAL in given and TEST not in given else TEST
        catalog = catalog.given_as(split) if split in given else catalog
        # If the images that chose the checkpoint are all that is held out, they count as val.
        split = VAL if np.isin(catalog.digests, seen.all).all() and TEST not in given else split
    elif spec.on and SPLITS.index(spec.on) in given:
        split = SPLITS.index(spec.on)
        catalog = catalog.given_as(split)
    elif spec.on == "train" and not pinned:  # A model file has no run, so the data is all there is.
        split = TRAIN
    else:
        on = spec.on or ("test" if any(row.split == "test" for row in pinned) else "val")
        split = SPLITS.index(on)
        if renamed := sorted({*spec.exclude_class, *spec.rename_class} & info.rename_class.keys()):
            raise VisionError(
                f"In the run's own split, '{renamed[0]}' is called '{info.rename_class[renamed[0]]}'. Name that class."
            )
        catalog, own_rows = _pinned_split(catalog, [row for row in pinned if row.split == on], on, spec)

    catalog = _of_known_classes(catalog, info)
    as_pinned = own_rows is not None and bool(pinned[0].unit)
    if split != TRAIN and not as_pinned:
        catalog = _unseen(catalog, seen, split)
    rule, thumbnails = info.preprocessing.rule, thumbnail_rule(whole.value_range)
    also = thumbnails if rule.value_range == thumbnails.value_range else None
    pixels, damaged = load_pixels(catalog.images.tolist(), catalog.digests, rule, cache, progress, also)
    kept = catalog.without(damaged, unreadable=True)
    refuse_unreadable(kept, spec.strict)

    if own_rows is not None and as_pinned:
        units = np.array([int(own_rows[name].unit, 16) for name in kept.ids], np.uint64)
        doubts = np.array([own_rows[name].doubted for name in kept.ids], np.int64)
    else:
        ties = ties_to_seen(whole, [seen], group_by, cache, progress)
        ties = ties.select(whole.rows_of(kept.ids.tolist()))
        units, doubts = ties.units, ties.doubts({TRAIN: seen.trained[:0], VAL: seen.trained, TEST: seen.all}[split])
    unknown = seen.unknown and split != TRAIN
    targets, splits = kept.targets(info.classes), np.full(len(kept), split)
    dataset = Dataset(kept, info.classes, targets, splits, units, doubts, Origin(overlap_unknown=unknown))
    return dataset.noting(*[OVERLAP_UNKNOWN] if unknown else []), pixels.select(look_up(kept.digests, catalog.digests))


def _pinned_split(
    catalog: Catalog, rows: list[manifest.Pinned], on: str, spec: EvalSpec
) -> tuple[Catalog, dict[str, manifest.Pinned]]:
    """Find the run's images by content, so that they may have been moved or renamed since."""
    if not rows:
        cure = "Leave --on out, or name another." if spec.on else "Add --data, with images to score."
        raise VisionError(f"Neither the data nor the model's run has a {on} split. {cure}")
    renames = spec.rename_class
    rows = [row for row in rows if not {row.label, renames.get(row.label)} & set(spec.exclude_class)]
    places: dict[tuple[str, str], list[int]] = {}
    for place, (digest, index) in enumerate(zip(catalog.digests.tolist(), catalog.labels.tolist(), strict=True)):
        places.setdefault((f"{digest:016x}", catalog.names[index]), []).append(place)
    found, lost, own_rows = [], [], {}
    for row in rows:
        if copies := places.get((row.digest, renames.get(row.label, row.label))):
            found.append(next((place for place in copies if catalog.ids[place] == row.id), copies[0]))
            own_rows[catalog.ids[found[-1]]] = row
        else:
            lost.append(row.id)
    if lost:
        raise VisionError(
            f"The run's {on} split has changed: {plural(len(lost), 'image')} removed, replaced or relabelled "
            f"({some(lost, 3)}). To score the data as it is now, give --data without --on."
        )
    notes = [*catalog.notes, f"The run's own {on} split is used."]
    return replace(catalog.select(np.sort(found)), notes=notes, skipped=[], unreadable=[]), own_rows


def _of_known_classes(catalog: Catalog, info: ModelInfo) -> Catalog:
    strangers = np.flatnonzero(catalog.targets(info.classes) < 0).tolist()
    if strangers and len(strangers) == len(catalog):
        raise VisionError(
            f"The data's classes ({some(catalog.classes)}) are not the model's ({some(info.classes)}). "
            "Match them with --rename-class OLD=NEW."
        )
    return catalog.without({row: f"the model has no class '{catalog.names[catalog.labels[row]]}'" for row in strangers})


def _unseen(catalog: Catalog, seen: Seen, split: int) -> Catalog:
    reasons = dict.fromkeys(
        np.flatnonzero(np.isin(catalog.digests, seen.trained)).tolist(), "the model was trained on it"
    )
    if reasons and len(reasons) == len(catalog):
        raise VisionError("The model was trained on all of these images. To score those, use --on train.")
    if split == TEST:
        chose = np.flatnonzero(np.isin(catalog.digests, seen.chose)).tolist()
        reasons |= dict.fromkeys(chose, "it helped to choose the checkpoint")
    return catalog.without(reasons)


def evaluate(network: Network, dataset: Dataset, pixels: PixelStore, progress: Progress) -> Outcome:
    runner, split = Runner(network, Feeder(pixels, network.device), ALONE, progress), int(dataset.splits[0])
    scored = score_split(runner, dataset, split, "scoring", network.info.temperature)
    return outcome_of(dataset, {SPLITS[split]: scored}, network.info.temperature)
