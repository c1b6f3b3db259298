"""What is wrong with a dataset, found without training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from vision_cli.data.cache import Cache
from vision_cli.data.catalog import Catalog, refuse_unreadable, scan
from vision_cli.data.copies.search import thumbnail_rule
from vision_cli.data.dataset import Origin
from vision_cli.data.decode import DecodeRule
from vision_cli.data.index import look_up
from vision_cli.data.keeping import History
from vision_cli.data.pixels import PixelStore, load_pixels
from vision_cli.data.progress import Progress
from vision_cli.data.splitting import split_catalog
from vision_cli.data.ties import Doubt, Ties, find_ties
from vision_cli.errors import VisionError
from vision_cli.spec import SPLITS, TrainSpec

_ODD_SIDE, _ODD_SHAPE = 4.0, 2.5  # Times the median, either way.
LEFT_OUT = "left out"


@dataclass(frozen=True)
class Duplicates:
    """Images that show the same picture. `rows` index the audit's catalog."""

    rows: list[int]
    paths: list[str]
    labels: list[str]
    splits: list[str]
    exact: bool
    sure: bool

    @property
    def kind(self) -> str:
        return "identical" if self.exact else "copies" if self.sure else "alike"

    @property
    def conflicting(self) -> bool:
        return len(set(self.labels)) > 1

    @property
    def across_splits(self) -> bool:
        return len(set(self.splits) - {LEFT_OUT}) > 1


@dataclass(frozen=True)
class Outlier:
    row: int
    path: str
    reason: str


@dataclass(frozen=True)
class Audit:
    spec: TrainSpec
    catalog: Catalog
    pixels: PixelStore
    notes: list[str]
    origin: Origin
    by_class: dict[str, dict[str, int]]
    skipped: list[dict[str, str]]
    duplicates: list[Duplicates]
    outliers: list[Outlier]
    # Why training would refuse this data, if it would.
    refusal: str | None

    @property
    def counts(self) -> dict[str, int]:
        totals = {split: sum(counts[split] for counts in self.by_class.values()) for split in SPLITS}
        return totals | {"skipped": len(self.skipped)}

    @property
    def imbalance(self) -> float:
        """The largest class's size over the smallest's."""
        sizes = [sum(counts.values()) for counts in self.by_class.values()] or [1]
        return max(sizes) / min(sizes)

    @property
    def sizes(self) -> dict[str, list[int]]:
        """The width and height of the smallest, the median and the largest image."""
        facts = self.catalog.facts
        order = np.argsort(self.catalog.sides)
        picks = {"smallest": order[0], "median": order[len(order) // 2], "largest": order[-1]}
        return {name: [int(facts["width"][row]), int(facts["height"][row])] for name, row in picks.items()}

    def as_dict(self) -> dict[str, Any]:
        groups = self.duplicates
        return {
            "dataset": self.catalog.plugin.name,
            "classes": list(self.by_class),
            "counts": self.counts,
            "class_counts": self.by_class,
            "imbalance": self.imbalance,
            "sizes": self.sizes,
            "notes": self.notes,
            "split_from": self.origin.split_from,
            "grouped_by": self.origin.grouped_by,
            "refusal": self.refusal,
            "skipped": self.skipped,
            "duplicates": [group.paths for group in groups],
            "exact_duplicates": [group.paths for group in groups if group.exact],
            "lookalikes": [group.paths for group in groups if not group.sure],
            "conflicting_labels": [group.paths for group in groups if group.conflicting],
            "across_splits": [group.paths for group in groups if group.across_splits],
            "outliers": [{"path": item.path, "reason": item.reason} for item in self.outliers],
        }


def audit(spec: TrainSpec, history: History, cache: Cache, progress: Progress) -> Audit:
    listed = scan(spec, cache, progress)
    if not len(listed):
        refuse_unreadable(listed, strict=False)
    # The size that resnet_small would ask for, so that a first run finds its pixels in the cache.
    size = max(spec.img_size if "img_size" in spec.model_fields_set else min(listed.side, 64), 16)
    rule, thumbnails = DecodeRule(size, listed.channels, listed.value_range), thumbnail_rule(listed.value_range)
    pixels, damaged = load_pixels(listed.images.tolist(), listed.digests, rule, cache, progress, thumbnails)
    catalog = listed.without(damaged, unreadable=True)
    if not len(catalog):
        refuse_unreadable(catalog, strict=False)
    pixels = pixels.select(look_up(catalog.digests, listed.digests))
    ties = find_ties(catalog, spec.group_by, cache, progress)

    refusal, kept, splits = None, catalog, np.maximum(catalog.given, 0)
    skipped, counted, origin = catalog.skipped, np.ones(len(catalog), bool), Origin(grouped_by=ties.grouping.by)
    try:
        dataset = split_catalog(catalog, ties, spec, history=history)
        kept, splits, skipped, origin = dataset.catalog, dataset.splits, dataset.skipped, dataset.origin
        counted = dataset.doubts != Doubt.COPY
        refuse_unreadable(catalog, spec.strict)
    except VisionError as error:
        refusal = str(error)
    table = np.zeros((len(kept.names), len(SPLITS)), np.int64)
    np.add.at(table, (kept.labels[counted], splits[counted]), 1)
    by_class: dict[str, dict[str, int]] = {
        name: dict(zip(SPLITS, row, strict=True))
        for name, row in zip(kept.names, table.tolist(), strict=True)
        if any(row)
    }
    side_of = {path: SPLITS[split] for path, split in zip(kept.ids.tolist(), splits.tolist(), strict=True)}
    duplicates, left_out = _duplicates(catalog, ties, side_of), [item._asdict() for item in skipped]
    return Audit(spec, catalog, pixels, kept.notes, origin, by_class, left_out, duplicates, _outliers(catalog), refusal)


def _duplicates(catalog: Catalog, ties: Ties, side_of: Mapping[str, str]) -> list[Duplicates]:
    sets, sure_sets, members = ties.sets(), ties.sets(sure=True), dict[int, list[int]]()
    for row in np.flatnonzero(np.bincount(sets)[sets] > 1).tolist():
        members.setdefault(int(sets[row]), []).append(row)
    found = [
        Duplicates(
            rows,
            catalog.ids[rows].tolist(),
            [catalog.names[label] for label in catalog.labels[rows]],
            [side_of.get(path, LEFT_OUT) for path in catalog.ids[rows]],
            exact=len(set(ties.picture_of[rows].tolist())) == 1,
            sure=len(set(sure_sets[rows].tolist())) == 1,
        )
        for rows in members.values()
    ]
    return sorted(found, key=lambda group: (not group.conflicting, not group.across_splits))


def _aspects(catalog: Catalog) -> Any:
    """The longer side over the shorter, which a rotation by EXIF leaves alone."""
    width, height = catalog.facts["width"], catalog.facts["height"]
    return np.maximum(width, height) / np.minimum(width, height)


def _outliers(catalog: Catalog) -> list[Outlier]:
    facts, aspects = catalog.facts, _aspects(catalog)
    sides = catalog.sides / max(catalog.side, 1)
    odd = {
        "much smaller than most": sides < 1 / _ODD_SIDE,
        "much larger than most": sides > _ODD_SIDE,
        "an odd shape": np.abs(np.log(aspects / np.median(aspects))) > np.log(_ODD_SHAPE),
    }
    return [
        Outlier(
            row,
            catalog.ids[row],
            f"{facts['width'][row]}×{facts['height'][row]}, {' and '.join(k for k in odd if odd[k][row])}",
        )
        for row in np.flatnonzero(np.any(list(odd.values()), axis=0)).tolist()
    ]
