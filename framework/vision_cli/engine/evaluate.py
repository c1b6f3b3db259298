"""Scoring a model file, on the split that its run pinned or on other data."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from vision_cli.data import manifest
from vision_cli.data.batches import Feeder
from vision_cli.data.cache import Cache
from vision_cli.data.catalog import Catalog, refuse_unreadable, scan
from vision_cli.data.dataset import Dataset
from vision_cli.data.index import look_up
from vision_cli.data.pixels import PixelStore, load_pixels
from vision_cli.data.progress import Progress
from vision_cli.data.split import TEST, TRAIN, VAL
from vision_cli.engine.events import Outcome
from vision_cli.engine.scoring import Runner, outcome_of
from vision_cli.engine.team import ALONE
from vision_cli.errors import VisionError, plural, some
from vision_cli.inference.model_file import ModelInfo, read_info, read_trained_on
from vision_cli.inference.network import Network
from vision_cli.spec import SPLITS, DataSpec, EvalSpec


def select_images(
    spec: EvalSpec, model: Path, pinned: list[manifest.Pinned], source: DataSpec, cache: Cache, progress: Progress
) -> tuple[Dataset, PixelStore]:
    """The images to score, all marked as one split. `pinned` is the sample list of the model's run."""
    info = read_info(model)
    other_data = bool(spec.data or spec.dataset)
    inherited = DataSpec(exclude_class=info.exclude_class, rename_class=info.rename_class)
    listed = source.model_copy(update={"exclude_class": spec.exclude_class, "rename_class": spec.rename_class})
    catalog = scan(listed, cache, progress, inherited)

    given = set(catalog.given.tolist()) if other_data else set()
    if other_data and spec.on is None:
        split = VAL if VAL in given and TEST not in given else TEST
        catalog, split = (catalog.given_as(split), split) if split in given else _without_val(catalog, pinned, model)
    elif spec.on and SPLITS.index(spec.on) in given:
        split = SPLITS.index(spec.on)
        catalog = catalog.given_as(split)
    elif spec.on == "train" and not pinned:  # A model file has no run, so the data is all there is.
        split = TRAIN
    else:
        on = spec.on or ("test" if any(row.split == "test" for row in pinned) else "val")
        split = SPLITS.index(on)
        for name in sorted({*spec.exclude_class, *spec.rename_class} & info.rename_class.keys()):
            raise VisionError(
                f"In the run's own split, '{name}' is called '{info.rename_class[name]}'. Name that class."
            )
        catalog = _pinned_split(catalog, [row for row in pinned if row.split == on], on, spec)

    catalog = _scorable(catalog, info, None if split == TRAIN else model)
    pixels, damaged = load_pixels(catalog.images.tolist(), catalog.digests, info.preprocessing.rule, cache, progress)
    kept = catalog.without(damaged, unreadable=True)
    refuse_unreadable(kept, spec.strict)
    dataset = Dataset(kept, info.classes, kept.targets(info.classes), np.full(len(kept), split))
    return dataset, pixels.select(look_up(kept.digests, catalog.digests))


def _without_val(catalog: Catalog, pinned: list[manifest.Pinned], model: Path) -> tuple[Catalog, int]:
    """The images that chose the checkpoint are no test. If they are all that is held out, they count as val."""
    chose = np.isin(catalog.digests, np.array([int(r.digest, 16) for r in pinned if r.split == "val"], np.uint64))
    if (chose | np.isin(catalog.digests, read_trained_on(model))).all():
        return catalog, VAL
    return catalog.without(dict.fromkeys(np.flatnonzero(chose).tolist(), "it helped to choose the checkpoint")), TEST


def _pinned_split(catalog: Catalog, rows: list[manifest.Pinned], on: str, spec: EvalSpec) -> Catalog:
    """Find the run's images by content, so that they may have been moved or renamed since."""
    if not rows:
        cure = "Leave --on out, or name another." if spec.on else "Add --data, with images to score."
        raise VisionError(f"Neither the data nor the model's run has a {on} split. {cure}")
    renames = spec.rename_class
    rows = [row for row in rows if not {row.label, renames.get(row.label)} & set(spec.exclude_class)]
    places: dict[tuple[str, str], list[int]] = {}
    for place, (digest, index) in enumerate(zip(catalog.digests.tolist(), catalog.labels.tolist(), strict=True)):
        places.setdefault((f"{digest:016x}", catalog.names[index]), []).append(place)
    found, lost = [], []
    for row in rows:
        if copies := places.get((row.digest, renames.get(row.label, row.label))):
            found.append(next((place for place in copies if catalog.ids[place] == row.id), copies[0]))
        else:
            lost.append(row.id)
    if lost:
        raise VisionError(
            f"The run's {on} split has changed: {plural(len(lost), 'image')} removed, replaced or relabelled "
            f"({some(lost, 3)}). To score the data as it is now, give --data without --on."
        )
    notes = [*catalog.notes, f"The run's own {on} split is used."]
    return replace(catalog.select(np.sort(found)), notes=notes, skipped=[], unreadable=[])


def _scorable(catalog: Catalog, info: ModelInfo, held_out_from: Path | None) -> Catalog:
    strangers = np.flatnonzero(catalog.targets(info.classes) < 0).tolist()
    if strangers and len(strangers) == len(catalog):
        raise VisionError(
            f"The data's classes ({some(catalog.classes)}) are not the model's ({some(info.classes)}). "
            "Match them with --rename-class OLD=NEW."
        )
    catalog = catalog.without(
        {row: f"the model has no class '{catalog.names[catalog.labels[row]]}'" for row in strangers}
    )
    if held_out_from is None:
        return catalog
    seen = np.flatnonzero(np.isin(catalog.digests, read_trained_on(held_out_from))).tolist()
    if seen and len(seen) == len(catalog):
        raise VisionError("The model was trained on all of these images. To score those, use --on train.")
    return catalog.without(dict.fromkeys(seen, "the model was trained on it"))


def evaluate(network: Network, dataset: Dataset, pixels: PixelStore, progress: Progress) -> Outcome:
    rows, split = np.arange(len(dataset.targets)), SPLITS[dataset.splits[0]]
    logits = Runner(network, Feeder(pixels, network.device), ALONE, progress).logits(rows, "scoring")
    return outcome_of(dataset, {split: (rows, logits)}, network.info.temperature)
