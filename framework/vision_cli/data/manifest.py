"""The sample list that a run pins: a gzipped CSV of id, digest, label and split."""

import csv
import gzip
import io
from typing import NamedTuple

from vision_cli.data.dataset import Dataset
from vision_cli.errors import some
from vision_cli.spec import SPLITS


class Pinned(NamedTuple):
    id: str
    digest: str
    label: str
    split: str


def rows_of(dataset: Dataset) -> list[Pinned]:
    columns = (dataset.catalog.ids, dataset.catalog.digests, dataset.targets, dataset.splits)
    return [
        Pinned(name, f"{digest:016x}", dataset.classes[target], SPLITS[split])
        for name, digest, target, split in zip(*(column.tolist() for column in columns), strict=True)
    ]


def dumps(dataset: Dataset) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([Pinned._fields, *rows_of(dataset)])
    return gzip.compress(text.getvalue().encode(errors="surrogateescape"), compresslevel=1, mtime=0)


def loads(data: bytes) -> list[Pinned]:
    text = io.StringIO(gzip.decompress(data).decode(errors="surrogateescape"), newline="")
    return [Pinned(*row) for row in csv.reader(text)][1:]


def changes(before: list[Pinned], after: list[Pinned]) -> str:
    """What differs between two sample lists, in words. Empty if nothing does."""
    old, new = {row.id: row for row in before}, {row.id: row for row in after}
    both = sorted(old.keys() & new.keys())
    kinds = {
        "added": sorted(new.keys() - old.keys()),
        "removed": sorted(old.keys() - new.keys()),
        "replaced": [name for name in both if old[name].digest != new[name].digest],
        "relabelled": [name for name in both if old[name].label != new[name].label],
    }
    if not any(kinds.values()):
        kinds["moved to another split"] = [name for name in both if old[name].split != new[name].split]
    return "; ".join(f"{kind}: {some(names, 3)}" for kind, names in kinds.items() if names)
