"""Assigning samples to train, val and test, from their content alone: no seed, no listing order."""

import numpy as np
from numpy.typing import NDArray

FREE, TRAIN, VAL, TEST = -1, 0, 1, 2
Codes = NDArray[np.int64]


def components(count: int, links: Codes) -> Codes:
    """For each of `count` nodes, the least one that 2×N links connect it to."""
    leaders = np.arange(count)
    while (ends := np.sort(leaders[links], 0)).size and (ends[0] != ends[1]).any():
        np.minimum.at(leaders, ends[1], ends[0])
        while (leaders != leaders[leaders]).any():
            leaders = leaders[leaders]
    return leaders


def stratify(units: NDArray[np.uint64], labels: Codes, shares: tuple[float, float, float], settled: Codes) -> Codes:
    """Split each class by the shares, keeping units whole and every class in train.

    `settled` is the side of each image that already has one, and else FREE. It must not divide a unit.
    """
    wanted = _wanted(np.bincount(labels), shares)
    splits, have = settled.copy(), np.zeros_like(wanted)
    np.add.at(have, (labels[settled != FREE], settled[settled != FREE]), 1)

    free = np.flatnonzero(splits == FREE)
    free = free[np.argsort(units[free], kind="stable")]
    _, starts, sizes = np.unique(units[free], return_index=True, return_counts=True)
    joined = np.flatnonzero(sizes > 1)
    for unit in joined[np.argsort(-sizes[joined], kind="stable")]:  # Largest first, while there is room.
        rows = free[starts[unit] : starts[unit] + sizes[unit]]
        classes, counts = np.unique(labels[rows], return_counts=True)
        side = _best_side(counts[:, None], have[classes], wanted[classes], shares)
        splits[rows] = side
        have[classes, side] += counts

    singles = free[starts[sizes == 1]]
    singles = singles[np.argsort(labels[singles], kind="stable")]
    for label, rows in enumerate(np.split(singles, np.cumsum(np.bincount(labels[singles]))[:-1])):
        splits[rows] = TRAIN
        if len(rows):
            spare = rows if have[label, TRAIN] else rows[1:]
            val, test = np.maximum(wanted[label] - have[label], 0)[[VAL, TEST]]
            splits[spare[:val]], splits[spare[val:][::-1][:test]] = VAL, TEST

    for side in (VAL, TEST):
        if shares[side] and side not in splits:
            _fill_empty(side, splits, units, labels, settled == FREE)
    return splits


def deal_folds(units: NDArray[np.uint64], labels: Codes, count: int) -> Codes:
    """Each sample's fold, with units kept whole and every class spread as evenly as they allow."""
    folds, have = np.full(len(units), -1), np.zeros((labels.max() + 1, count), np.int64)
    order = np.argsort(units, kind="stable")
    _, starts, sizes = np.unique(units[order], return_index=True, return_counts=True)
    for unit in np.argsort(-sizes, kind="stable"):
        rows = order[starts[unit] : starts[unit] + sizes[unit]]
        # The fold with the fewest of this unit's classes, and among those the smallest.
        fold = np.lexsort((have.sum(0), have[labels[rows]].sum(0)))[0]
        folds[rows] = fold
        np.add.at(have[:, fold], labels[rows], 1)
    return folds


def _wanted(sizes: Codes, shares: tuple[float, float, float]) -> Codes:
    """Images per class and side. A small class goes first to train, then to val, then to test."""
    val = np.maximum(np.rint(sizes * shares[VAL]), 1)
    spare = np.maximum(sizes - 1, 0)
    val = np.minimum(val, spare)
    test = np.maximum(np.rint(sizes * shares[TEST]), shares[TEST] > 0)
    test = np.minimum(test, spare - val)
    return np.stack([sizes - val - test, val, test], axis=1).astype(np.int64)


def _best_side(counts: Codes, have: Codes, wanted: Codes, shares: tuple[float, float, float]) -> int:
    if not have[:, TRAIN].all():
        return TRAIN
    # How much the squared miss of each side's quota would grow, relative to that quota.
    growth = (counts * (2 * (have - wanted) + counts) / np.maximum(wanted, 0.5)).sum(axis=0)
    return int(np.where(np.array(shares) > 0, growth, np.inf).argmin())


def _fill_empty(side: int, splits: Codes, units: NDArray[np.uint64], labels: Codes, free: NDArray[np.bool_]) -> None:
    """With a few large groups a side can end up empty. Give it the smallest unit that train can spare."""
    in_train = np.bincount(labels[splits == TRAIN], minlength=labels.max() + 1)
    movable = (splits == TRAIN) & free & (in_train[labels] > 1)
    names, sizes = np.unique(units[movable], return_counts=True)
    for name in names[np.argsort(sizes, kind="stable")]:
        classes, counts = np.unique(labels[units == name], return_counts=True)
        if (in_train[classes] > counts).all():
            splits[units == name] = side
            return
