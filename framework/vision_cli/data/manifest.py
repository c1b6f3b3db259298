"""The sample list that a run pins: a gzipped CSV with a row per image."""

import csv
import gzip
import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vision_cli.data.catalog import Catalog
from vision_cli.data.dataset import Dataset, Origin
from vision_cli.data.groups import Grouping
from vision_cli.data.index import look_up
from vision_cli.data.keeping import SIDES
from vision_cli.data.split import TEST
from vision_cli.data.ties import Digests, Doubt, Ties
from vision_cli.errors import VisionError, some, storable
from vision_cli.registry.contracts import Skipped
from vision_cli.spec import SPLITS

_CODES = {str(name): code for code, name in enumerate(SPLITS)}


class Pinned(NamedTuple):
    """A row with no `split` only remembers the side of an image that has gone. Early lists end at `split`."""

    id: str
    digest: str
    label: str
    split: str
    unit: str = ""
    doubt: str = ""
    side: str = ""  # The side that later runs keep, where it is not `split`.

    @property
    def doubted(self) -> Doubt:
        return Doubt[self.doubt.upper()] if self.doubt else Doubt.NONE


@dataclass(frozen=True)
class Pin:
    """A run's split, to be used again as it is: by a later attempt, its folds, or the other trials of its sweep."""

    run: int
    data: bytes
    left_out: list[Skipped]
    notes: list[str]
    origin: Origin


def dumps(dataset: Dataset) -> bytes:
    digests, sides = dataset.catalog.digests, dataset.sides
    kept = sides["side"][look_up(digests, sides["digest"])] if len(sides) else dataset.splits
    doubts = ["", *(doubt.name.lower() for doubt in Doubt if doubt)]
    columns = (dataset.catalog.ids, digests, dataset.targets, dataset.splits, dataset.units, dataset.doubts, kept)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(Pinned._fields)
    for name, digest, target, split, unit, doubt, side in zip(*(column.tolist() for column in columns), strict=True):
        known = name, f"{digest:016x}", dataset.classes[target], SPLITS[split]
        writer.writerow((*known, f"{unit:016x}", doubts[doubt], "" if side == split else SPLITS[side]))
    for digest, side, _ in sides[~np.isin(sides["digest"], digests)].tolist():
        writer.writerow(Pinned("", f"{digest:016x}", "", "", side=SPLITS[side]))
    return gzip.compress(text.getvalue().encode(errors="surrogateescape"), compresslevel=1, mtime=0)


def _all_rows(data: bytes) -> list[Pinned]:
    text = io.StringIO(gzip.decompress(data).decode(errors="surrogateescape"), newline="")
    return [Pinned(*row) for row in csv.reader(text)][1:]


def loads(data: bytes) -> list[Pinned]:
    return [row for row in _all_rows(data) if row.split]


def digests_of(rows: list[Pinned], *splits: str) -> Digests:
    return np.array([int(row.digest, 16) for row in rows if not splits or row.split in splits], np.uint64)


def sides_of(data: bytes) -> NDArray[np.void]:
    """Each image's side. One that lay on two counts for the earlier."""
    rows = [(int(r.digest, 16), _CODES[r.side or r.split], bool(r.split)) for r in _all_rows(data)]
    sides = np.array(rows, SIDES)
    sides = sides[np.argsort(sides["side"], kind="stable")]
    return sides[np.unique(sides["digest"], return_index=True)[1]]


def pinned_dataset(catalog: Catalog, pin: Pin, ties_of: Callable[[Catalog], Ties], *, fold: bool = False) -> Dataset:
    """The pinned split of today's catalog, which must not have changed."""
    rows = loads(pin.data)
    in_use, left_out = {row.id for row in rows}, {storable(item.path) for item in pin.left_out}
    partial = fold and any(row.split == "val" for row in rows)  # A fold's own list lacks the test images.
    counted = [name in in_use or not (partial or storable(name) in left_out) for name in catalog.ids]
    catalog = catalog.select(np.array(counted, bool))
    now = zip(catalog.ids.tolist(), catalog.digests.tolist(), catalog.labels.tolist(), strict=True)
    if changed := changes(rows, [Pinned(name, f"{d:016x}", catalog.names[label], "") for name, d, label in now]):
        raise VisionError(
            f"The data has changed since run {pin.run} began ({changed}). Put that back and resume, or submit a "
            "new run."
        )
    splits, doubts = np.array([(_CODES[row.split], row.doubted) for row in rows], np.int64).T
    if rows[0].unit:
        units = np.array([int(row.unit, 16) for row in rows], np.uint64)
    else:  # Such a list was split by identical files and the dataset's own groups alone.
        pictures, picture_of = np.unique(catalog.digests, return_inverse=True)
        units = Ties(
            pictures, picture_of, np.empty((2, 0), np.int64), np.empty(0, bool), Grouping(catalog.groups)
        ).units
        # The run must go on with the same training and validation images, but its test score can still be made true.
        doubts = np.where(splits == TEST, ties_of(catalog).doubts(catalog.digests[splits != TEST]), Doubt.NONE)
    classes, skipped = catalog.classes, [item for item in pin.left_out if item.path not in in_use]
    catalog = replace(catalog, notes=pin.notes, skipped=skipped)
    return Dataset(catalog, classes, catalog.targets(classes), splits, units, doubts, pin.origin, sides_of(pin.data))


def changes(before: list[Pinned], after: list[Pinned]) -> str:
    """What differs between the images of two sample lists, in words. Empty if nothing does."""
    old, new = {row.id: row for row in before}, {row.id: row for row in after}
    both = sorted(old.keys() & new.keys())
    kinds = {
        "added": sorted(new.keys() - old.keys()),
        "removed": sorted(old.keys() - new.keys()),
        "replaced": [name for name in both if old[name].digest != new[name].digest],
        "relabelled": [name for name in both if old[name].label != new[name].label],
    }
    return "; ".join(f"{kind}: {some(names, 3)}" for kind, names in kinds.items() if names)
