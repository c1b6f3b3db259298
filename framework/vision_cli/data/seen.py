"""The images that a model has seen, which must never count in its test score."""

from dataclasses import dataclass, field

import numpy as np

from vision_cli.data.cache import Cache
from vision_cli.data.catalog import Catalog, scan_again
from vision_cli.data.groups import GroupingUnfit
from vision_cli.data.progress import Progress
from vision_cli.data.ties import Digests, Ties, find_ties
from vision_cli.errors import VisionError
from vision_cli.spec import DataSpec

OVERLAP_UNKNOWN = (
    "Overlap unknown: there is no full record of the images that these weights were trained on and chosen on. If any "
    "of them are held out here, the score runs high."
)


def _none() -> Digests:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class Seen:
    """What it was trained on, and what chose its checkpoint. `source` is where those images were."""

    trained: Digests = field(default_factory=_none)
    chose: Digests = field(default_factory=_none)
    unknown: bool = False
    source: DataSpec | None = None

    @property
    def all(self) -> Digests:
        return np.union1d(self.trained, self.chose)

    def outside(self, catalog: Catalog, cache: Cache, progress: Progress) -> list[Catalog]:
        """Those of the images that a catalog lacks, if they can still be reached, to look for copies of."""
        lacking = np.setdiff1d(self.all, catalog.digests)
        if not len(lacking) or self.source is None or not self.source.data:
            return []
        try:
            found = scan_again(self.source, self.source, cache, progress)
        except VisionError:  # Moved or deleted. Identical files are still known by their digests.
            return []
        return [found.select(np.isin(found.digests, lacking))]


NOTHING_SEEN = Seen()


def ties_to_seen(catalog: Catalog, seen: list[Seen], group_by: str | None, cache: Cache, progress: Progress) -> Ties:
    """The ties within a catalog, and to what models have seen. `group_by` is a run's, and may not fit this data."""
    outside = [part for each in seen for part in each.outside(catalog, cache, progress)]
    try:
        return find_ties(catalog, group_by, cache, progress, outside)
    except GroupingUnfit:
        return find_ties(catalog, None, cache, progress, outside)
