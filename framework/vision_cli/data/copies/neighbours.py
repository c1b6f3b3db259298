"""Approximate nearest neighbours of unit vectors: each looks only in the few k-means cells that lie nearest."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vision_cli.data.copies.planes import Floats, unit

_PER_CELL, _PROBES, _CHUNK = 400, 6, 2048
Rows = NDArray[np.int64]


def nearest(vectors: Floats, count: int, report: Callable[[int, int], None]) -> Rows:
    """For each vector, `count` others, best first. Its own row stands in where too few were found."""
    centres = _centres(vectors)
    probes = min(_PROBES, len(centres))
    cells = np.concatenate([_best(part @ centres.T, probes)[0] for part in _chunks(vectors)])
    found = np.arange(len(vectors))[:, None].repeat(count, 1)
    cosines = np.full((len(vectors), count), -2, np.float32)
    members, askers = _by_cell(cells[:, 0], len(centres)), _by_cell(cells.ravel(), len(centres))
    for done, (inside, asking) in enumerate(zip(members, askers, strict=True)):
        report(done, len(centres))
        for rows in _chunks(asking // probes) if len(inside) else ():
            # Thousands of equal vectors share one cell, and comparing them all would take quadratic time.
            start = np.searchsorted(inside, rows[0]).clip(0, max(0, len(inside) - 2 * _CHUNK))
            others = inside[start : start + 2 * _CHUNK]
            scores = vectors[rows] @ vectors[others].T
            own = np.searchsorted(others, rows).clip(max=len(others) - 1)
            is_own = np.flatnonzero(others[own] == rows)
            scores[is_own, own[is_own]] = -2
            improving = scores.max(1) > cosines[rows, -1]
            rows = rows[improving]
            places, values = _best(scores[improving], count)
            picks, cosines[rows] = _best(np.concatenate([cosines[rows], values], 1), count)
            found[rows] = np.take_along_axis(np.concatenate([found[rows], others[places]], 1), picks, 1)
    return found


def _centres(vectors: Floats) -> Floats:
    count = max(1, len(vectors) // _PER_CELL)
    some = vectors[:: max(1, len(vectors) // (40 * count))]
    centres = some[:: len(some) // count][:count]
    for _ in range(4):
        sums = centres.copy()
        np.add.at(sums, np.concatenate([(part @ centres.T).argmax(1) for part in _chunks(some)]), some)
        centres = unit(sums)
    return centres


def _chunks(array: NDArray[Any]) -> list[NDArray[Any]]:
    return [array[start : start + _CHUNK] for start in range(0, len(array), _CHUNK)]


def _by_cell(cells: Rows, count: int) -> list[Rows]:
    return np.split(np.argsort(cells, kind="stable"), np.cumsum(np.bincount(cells, minlength=count))[:-1])


def _best(scores: Floats, count: int) -> tuple[Rows, Floats]:
    """The highest few of each row, which are struck out of `scores`. For so few, argmax beats a partition."""
    rows, places, values = np.arange(len(scores)), [], []
    for _ in range(count):
        places.append(scores.argmax(1))
        values.append(scores[rows, places[-1]])
        scores[rows, places[-1]] = -2
    return np.stack(places, 1), np.stack(values, 1)
