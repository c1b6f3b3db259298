"""What is wrong with a dataset, found without training."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vision_cli.data.cache import Cache
from vision_cli.data.catalog import NO_SPLIT, Catalog, refuse_unreadable, scan
from vision_cli.data.dataset import split_catalog
from vision_cli.data.decode import DecodeRule
from vision_cli.data.index import look_up
from vision_cli.data.pixels import PixelStore, load_pixels
from vision_cli.data.progress import Progress
from vision_cli.data.similar import similar_pairs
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
        order = np.argsort(facts["width"].astype(np.int64) * facts["height"])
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
            "refusal": self.refusal,
            "skipped": self.skipped,
            "duplicates": [group.paths for group in groups],
            "exact_duplicates": [group.paths for group in groups if group.exact],
            "conflicting_labels": [group.paths for group in groups if group.conflicting],
            "across_splits": [group.paths for group in groups if group.across_splits],
            "outliers": [{"path": item.path, "reason": item.reason} for item in self.outliers],
        }


def audit(spec: TrainSpec, cache: Cache, progress: Progress) -> Audit:
    listed = scan(spec, cache, progress)
    if not len(listed):
        refuse_unreadable(listed, strict=False)
    # The size that resnet_small would ask for, so that a first run finds its pixels in the cache.
    size = max(spec.img_size if "img_size" in spec.model_fields_set else min(listed.side, 64), 16)
    rule = DecodeRule(size, listed.channels, listed.value_range)
    pixels, damaged = load_pixels(listed.images.tolist(), listed.digests, rule, cache, progress)
    catalog = listed.without(damaged, unreadable=True)
    if not len(catalog):
        refuse_unreadable(catalog, strict=False)
    pixels = pixels.select(look_up(catalog.digests, listed.digests))

    refusal, kept, splits = None, catalog, np.maximum(catalog.given, 0)
    try:
        dataset = split_catalog(catalog, spec.split, np.empty(0, np.uint64))
        kept, splits = dataset.catalog, dataset.splits
        refuse_unreadable(catalog, spec.strict)
    except VisionError as error:
        refusal = str(error)
    table = np.zeros((len(kept.names), len(SPLITS)), np.int64)
    np.add.at(table, (kept.labels, splits), 1)
    by_class: dict[str, dict[str, int]] = {
        name: dict(zip(SPLITS, row, strict=True))
        for name, row in zip(kept.names, table.tolist(), strict=True)
        if any(row)
    }

    side_of = dict(zip(kept.ids.tolist(), splits.tolist(), strict=True))
    groups = []
    for rows in _same_pictures(catalog, pixels, progress):
        paths = catalog.ids[rows].tolist()
        # A training copy of a held-out image is left out, but the user should hear that the splits overlap.
        sides = [side_of.get(path, int(catalog.given[row])) for path, row in zip(paths, rows, strict=True)]
        groups.append(
            Duplicates(
                rows,
                paths,
                [catalog.names[label] for label in catalog.labels[rows]],
                [LEFT_OUT if side == NO_SPLIT else SPLITS[side] for side in sides],
                exact=len(set(catalog.facts["digest"][rows].tolist())) == 1,
            )
        )
    groups.sort(key=lambda group: (not group.conflicting, not group.across_splits))
    skipped = [item._asdict() for item in kept.skipped]
    return Audit(spec, catalog, pixels, kept.notes, by_class, skipped, groups, _outliers(catalog), refusal)


def _aspects(catalog: Catalog) -> Any:
    """The longer side over the shorter, which a rotation by EXIF leaves alone."""
    width, height = catalog.facts["width"], catalog.facts["height"]
    return np.maximum(width, height) / np.minimum(width, height)


def _same_pictures(catalog: Catalog, pixels: PixelStore, progress: Progress) -> list[list[int]]:
    _, firsts, copy_of = np.unique(catalog.digests, return_index=True, return_inverse=True)
    leader = firsts[copy_of]
    pairs = similar_pairs(pixels, np.sort(firsts), _aspects(catalog), progress)
    while len(pairs) and (leader[pairs[:, 0]] != leader[pairs[:, 1]]).any():
        ends = np.sort(leader[pairs], axis=1)
        np.minimum.at(leader, ends[:, 1], ends[:, 0])
        while (leader != leader[leader]).any():
            leader = leader[leader]
    groups: dict[int, list[int]] = {}
    for row in np.flatnonzero(np.bincount(leader)[leader] > 1).tolist():
        groups.setdefault(int(leader[row]), []).append(row)
    return list(groups.values())


def _outliers(catalog: Catalog) -> list[Outlier]:
    facts, aspects = catalog.facts, _aspects(catalog)
    sides = np.sqrt(facts["width"].astype(float) * facts["height"]) / max(catalog.side, 1)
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
