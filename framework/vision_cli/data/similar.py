"""Finding images that are the same picture, resized or recompressed, in about linear time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vision_cli.data.pixels import Indices, PixelStore
from vision_cli.data.progress import Progress

_FINE, _COARSE = 16, 8  # Cosine frequencies per side: for judging a pair, and for finding it.
_ORDERS, _NEIGHBOURS, _BITS = 16, 3, 32
_LEAST_LIKENESS = 0.96
_MOST_COLOUR_GAP = 8.0
_MOST_STRETCH = 0.08
_CHUNK = 4096


def _cosines(size: int, count: int) -> NDArray[np.float32]:
    waves = np.cos(np.pi * np.arange(count)[:, None] * (np.arange(size) + 0.5) / size)
    return np.asarray(waves / size, np.float32)


def _unit(vectors: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6), np.float32)


def _signatures(pixels: NDArray[np.uint8]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Fine and coarse brightness patterns, and a 4×4 map of the colours."""
    count, size = pixels.shape[:2]
    planes = pixels.transpose(0, 3, 1, 2).astype(np.float32)
    luma = np.tensordot(np.array([0.3, 0.59, 0.11] if planes.shape[1] == 3 else [1], np.float32), planes, (0, 1))
    waves = _cosines(size, _FINE)
    # Photos are mostly slow changes, which unrelated ones share. Weighting by frequency evens that out.
    spectrum = waves @ luma @ waves.T * np.hypot(*np.mgrid[:_FINE, :_FINE]).astype(np.float32)
    quarters = np.eye(4, dtype=np.float32)[np.arange(size) * 4 // size].T
    quarters /= quarters.sum(1, keepdims=True)
    fine, coarse = (_unit(spectrum[:, :n, :n].reshape(count, -1)) for n in (_FINE, _COARSE))
    return (
        np.rint(fine * 255).clip(-127, 127).astype(np.int8),
        coarse,
        (quarters @ planes @ quarters.T).reshape(count, -1).astype(np.uint8),
    )


def similar_pairs(store: PixelStore, rows: Indices, aspects: NDArray[Any], progress: Progress) -> Indices:
    """Pairs of rows that look the same. `aspects` holds each image's longer side over its shorter one.

    Images are sorted several times, each time by the signs of other random projections, and only
    neighbours in some order are compared.
    """
    parts = []
    for start in range(0, len(rows), _CHUNK // 4):
        progress("comparing", start, 2 * len(rows))
        parts.append(_signatures(store.take(rows[start : start + _CHUNK // 4])))
    fine, coarse, colours = (np.concatenate(column) for column in zip(*parts, strict=True))
    del parts
    centre, random = coarse.mean(0), np.random.default_rng(0)
    candidates = [np.empty(0, np.int64)]
    for turn in range(_ORDERS):
        progress("comparing", len(rows) + len(rows) * turn // _ORDERS, 2 * len(rows))
        directions = random.standard_normal((coarse.shape[1], _BITS)).astype(np.float32)
        order = np.argsort(
            np.packbits(coarse @ directions > centre @ directions, axis=1).view(">u4")[:, 0], kind="stable"
        )
        ordered = coarse[order]
        for gap in range(1, _NEIGHBOURS + 1):
            near = np.flatnonzero(np.einsum("ij,ij->i", ordered[gap:], ordered[:-gap]) > _LEAST_LIKENESS)
            first, second = np.sort([order[near], order[near + gap]], axis=0)
            candidates.append(first * len(rows) + second)

    pairs = np.stack(np.divmod(np.unique(np.concatenate(candidates)), len(rows)), axis=1)
    confirmed = [pairs[:0]]
    for start in range(0, len(pairs), _CHUNK):
        a, b = (chunk := pairs[start : start + _CHUNK]).T
        likeness = np.einsum("ij,ij->i", _unit(fine[a].astype(np.float32)), _unit(fine[b].astype(np.float32)))
        colour_gap = np.sqrt(np.square(colours[a].astype(np.float32) - colours[b]).mean(1))
        stretch = np.abs(np.log(aspects[rows[a]] / aspects[rows[b]]))
        confirmed.append(
            chunk[(likeness > _LEAST_LIKENESS) & (colour_gap < _MOST_COLOUR_GAP) & (stretch < _MOST_STRETCH)]
        )
    return rows.take(np.concatenate(confirmed))
