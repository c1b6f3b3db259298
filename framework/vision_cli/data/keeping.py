"""Keeping an earlier run's split, so that this week's score compares with last week's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vision_cli.data.split import FREE, TEST, TRAIN, VAL, Codes
from vision_cli.data.ties import Digests, Ties

MOST_LEAKS = 0.1
# `used` is false for an image that the run only remembered from those before it.
SIDES = np.dtype([("digest", "u8"), ("side", "i1"), ("used", "?")])


@dataclass(frozen=True)
class Earlier:
    """A run's split: each image's side, and how the run was asked to split and group."""

    run: int
    sides: NDArray[np.void]
    split: str | None
    group_by: str
    grouped_by: str | None

    def shares_half_of(self, digests: Digests) -> bool:
        """Of the smaller set. `digests` must be distinct."""
        used = self.sides["digest"][self.sides["used"]]
        shared = len(np.intersect1d(used, digests, assume_unique=True))
        return shared > 0 and 2 * shared >= min(len(used), len(digests))


History = Callable[[], Iterable[Earlier]]  # Newest first.


def share_of_leaks(sides: Codes, ties: Ties) -> float:
    """The share of an earlier test set, or else of its val set, that is tied to images on its other sides."""
    old = sides != FREE
    units, sides = ties.alone(old).units, sides[old]
    last = sides.max(initial=TRAIN)
    return float(np.isin(units[sides == last], units[sides < last]).mean()) if last > TRAIN else 0.0


def settle(sides: Codes, ties: Ties) -> tuple[Codes, dict[int, str]]:
    """Give each new image the side of those that it is tied to. Also returns the rows that would tie two sides."""
    unit_of = np.unique(ties.units, return_inverse=True)[1]
    counts = np.zeros((unit_of.max() + 1, 3), np.int64)
    np.add.at(counts, (unit_of[sides != FREE], sides[sides != FREE]), 1)
    settled, left_out = np.where(counts.any(1), counts.argmax(1), FREE)[unit_of], {}
    torn = np.flatnonzero((counts > 0).sum(1)[unit_of] > 1)
    # Old images first, those on a unit's larger side before the rest, and held-out ones before training ones.
    weight = np.where(sides[torn] == FREE, 0, counts[unit_of[torn], sides[torn]] * 3 + sides[torn])
    torn = torn[np.lexsort((ties.picture_of[torn], -weight))]
    for row, side in _sides_in_turn(torn.tolist(), sides, ties).items():
        if side is None:
            new = sides[row] == FREE
            left_out[row] = "it ties two sides of the split" if new else "tied to images on another side of the split"
        else:
            settled[row] = side
    return settled, left_out


def _sides_in_turn(rows: list[int], sides: Codes, ties: Ties) -> dict[int, int | None]:
    """Join the rows to their ties one at a time, by union-find, passing over any that would join two sides."""
    links_of: dict[int, list[object]] = {picture: [] for picture in ties.picture_of[rows].tolist()}
    for link in np.flatnonzero(np.isin(ties.links[0], list(links_of)) | np.isin(ties.links[1], list(links_of))):
        for picture in ties.links[:, link].tolist():
            links_of.setdefault(picture, []).append(("link", link))
    parents: dict[object, object] = {}

    def root(node: object) -> object:
        while node in parents:
            parents[node] = parents.get(parents[node], parents[node])
            node = parents[node]
        return node

    side_of: dict[object, int] = {}
    kept: dict[int, object] = {}
    for row in rows:
        picture, group = int(ties.picture_of[row]), int(ties.grouping.codes[row])
        own = root(("picture", picture))
        roots = {own, *map(root, links_of[picture]), *([root(("group", group))] if group >= 0 else [])}
        met = ({side_of.get(each, FREE) for each in roots} | {int(sides[row])}) & {TRAIN, VAL, TEST}
        if len(met) < 2:
            parents |= dict.fromkeys(roots - {own}, own)
            side_of[own], kept[row] = max(met, default=FREE), own
    return {row: side_of[root(kept[row])] if row in kept else None for row in rows}
