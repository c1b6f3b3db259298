"""What ties images together: identical content, edited copies and groups. Tied images form a unit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vision_cli.data.cache import Cache
from vision_cli.data.catalog import Catalog
from vision_cli.data.copies.search import find_pairs, thumbnail_rule
from vision_cli.data.copies.sets import copies_among
from vision_cli.data.groups import Grouping, group_images
from vision_cli.data.pixels import load_pixels
from vision_cli.data.progress import Progress
from vision_cli.data.split import Codes, components

Digests = NDArray[np.uint64]


class Doubt(IntEnum):
    """How a held-out image is tied to one that the model has seen."""

    NONE = 0
    LOOKALIKE = 1  # Or in the same group. It stays in the headline score.
    COPY = 2


@dataclass(frozen=True)
class Ties:
    """A graph whose nodes are the distinct `pictures`. Some may lie outside the catalog."""

    pictures: Digests
    picture_of: Codes  # For each row of the catalog.
    links: Codes  # 2×N copies and lookalikes.
    sure: NDArray[np.bool_]
    grouping: Grouping

    def select(self, rows: NDArray[Any]) -> Ties:
        grouping = replace(self.grouping, codes=self.grouping.codes[rows])
        return replace(self, picture_of=self.picture_of[rows], grouping=grouping)

    def alone(self, rows: NDArray[Any]) -> Ties:
        """These rows, without the ties that pass through any other image."""
        among = np.isin(self.links, self.picture_of[rows]).all(0)
        return replace(self.select(rows), links=self.links[:, among], sure=self.sure[among])

    @cached_property
    def _sure_sets(self) -> Codes:
        return components(len(self.pictures), self.links[:, self.sure])

    @cached_property
    def _picture_units(self) -> Codes:
        count, groups = len(self.pictures), self.grouping.codes
        memberships = np.stack([self.picture_of, count + groups])[:, groups >= 0]
        return components(count + int(groups.max(initial=-1)) + 1, np.concatenate([self.links, memberships], 1))[:count]

    @property
    def units(self) -> Digests:
        """Each row's unit, named by its least digest."""
        return self.pictures.take(self._picture_units[self.picture_of])

    def sets(self, *, sure: bool = False) -> Codes:
        """Each row's set of copies, groups aside."""
        sets = self._sure_sets if sure else components(len(self.pictures), self.links)
        return sets.take(self.picture_of)

    def doubts(self, seen: Digests) -> Codes:
        """For each row, its closest tie to any of these images."""
        is_seen, doubts = np.isin(self.pictures, seen), np.full(len(self.picture_of), Doubt.NONE)
        for doubt, sets in ((Doubt.LOOKALIKE, self._picture_units), (Doubt.COPY, self._sure_sets)):
            doubts[np.isin(sets[self.picture_of], sets[is_seen])] = doubt
        return doubts


def find_ties(
    catalog: Catalog, group_by: str | None, cache: Cache, progress: Progress, outside: Sequence[Catalog] = ()
) -> Ties:
    """`outside` holds further images to look for copies of, such as those that a model was trained on."""
    rule, parts = thumbnail_rule(catalog.value_range), [catalog, *outside]
    digests = np.concatenate([part.digests for part in parts])
    classes = sorted({name for part in parts for name in part.names})
    labels = np.concatenate([part.targets(classes) for part in parts])
    pairs = find_pairs([image for part in parts for image in part.images.tolist()], digests, rule, cache, progress)
    pictures, firsts, picture_of = np.unique(digests, return_index=True, return_inverse=True)
    links, sure = copies_among(pairs, pictures, labels[firsts])

    def thumbnails(rows: Codes) -> NDArray[np.uint8]:
        store, damaged = load_pixels(catalog.images[rows].tolist(), catalog.digests[rows], rule, cache, progress)
        pixels, readable = np.zeros((len(rows), *rule.shape), np.uint8), np.delete(np.arange(len(rows)), list(damaged))
        pixels[readable] = store.take(readable)
        return pixels

    return Ties(pictures, picture_of[: len(catalog)], links, sure, group_images(catalog, group_by, thumbnails))
