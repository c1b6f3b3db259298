"""A short vector for each thumbnail, which mirroring, turning, cropping and brightening barely change."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from vision_cli.data.copies.planes import SIDE, Floats, grid, planes_of, sample, unit, warps_of

WIDTH = 48
_ORDERS = 5  # Waves around a ring, counting the constant one.
FITTED_EDITS = 2000
_RIDGE = 0.05


def _rings(radii: list[float], width: float) -> Floats:
    """Pixels × (order, cosine or sine, ring): waves around soft rings about the centre."""
    x, y, _ = grid()
    rings = np.exp(-0.5 * ((np.hypot(x, y) - np.array(radii)[:, None]) / width) ** 2) * (np.hypot(x, y) < 0.95)
    rings[rings < 1e-4] = 0
    angles = np.arange(_ORDERS)[:, None] * np.arctan2(y, x)
    waves = np.stack([np.cos(angles), np.sin(angles)], 1)[:, :, None] * (rings / rings.sum(1, keepdims=True))
    return np.ascontiguousarray(waves.reshape(-1, SIDE**2).T, np.float32)


_FINE, _COARSE = _rings([0.12, 0.34, 0.56, 0.78], 0.12), _rings([0.25, 0.65], 0.2)


def invariants(planes: Floats) -> Floats:
    """Turning an image turns the waves of one order alike on all rings, so their products stay as they are."""
    luma, count = planes[0], planes.shape[1]
    edges = np.zeros_like(luma)
    edges[:, 1:-1, 1:-1] = np.square(luma[:, 2:, 1:-1] - luma[:, :-2, 1:-1])
    edges[:, 1:-1, 1:-1] += np.square(luma[:, 1:-1, 2:] - luma[:, 1:-1, :-2])
    light, busy, *colours = (
        (plane.reshape(count, -1) @ basis).reshape(count, _ORDERS, 2, -1)
        for plane, basis in ((luma, _FINE), (np.sqrt(edges), _FINE), (planes[1], _COARSE), (planes[2], _COARSE))
    )
    level, activity = light[:, 0, 0].mean(1, keepdims=True), busy[:, 0, 0].mean(1, keepdims=True)
    colour = np.concatenate(colours, 3)
    hue = colour[:, 0, 0].reshape(count, 2, 2).mean(2)
    light[:, 0, 0] -= level
    busy[:, 0, 0] -= activity
    colour[:, 0, 0] -= hue.repeat(2, 1)
    waves = np.concatenate([unit(part.reshape(count, -1)).reshape(part.shape) for part in (light, busy, colour)], 3)
    first, second = np.triu_indices(waves.shape[3])
    products = (waves[:, 1:].transpose(0, 1, 3, 2) @ waves[:, 1:])[:, :, first, second].reshape(count, -1)
    tint = hue / (level + 10)
    overall = [np.sign(tint) * np.sqrt(np.abs(tint)) * 3, np.log((activity + 0.5) / (level + 10))]
    return np.concatenate([products / (np.abs(products) + 0.01) ** 0.5, 2 * waves[:, 0, 0], *overall], 1)


def _before_and_after_edits(thumbnails: NDArray[np.uint8], random: np.random.Generator) -> Floats:
    planes = planes_of(thumbnails)
    angle, zoom, x, y, gain = random.uniform(-1, 1, (5, len(thumbnails))).astype(np.float32)
    warps = warps_of(10 * angle, 0.92 + 0.14 * zoom, 0.12 * x, 0.12 * y)
    edited = sample(planes, warps @ grid()).reshape(planes.shape) * (1 + 0.3 * gain[:, None, None])
    edited[0] = np.minimum(edited[0], 255)
    return np.stack([invariants(planes), invariants(edited)])


def fit_embedding(thumbnails: NDArray[np.uint8]) -> Callable[[Floats], Floats]:
    """Keep the directions in which these images differ most from each other, and least from edits of themselves."""
    random = np.random.default_rng(0)
    chosen = np.arange(min(FITTED_EDITS, 4 * len(thumbnails))) % len(thumbnails)
    chunks = np.array_split(chosen, len(chosen) // 64 + 1)
    before, after = np.concatenate([_before_and_after_edits(thumbnails[c], random) for c in chunks], 1, dtype=float)

    within = (after - before).T @ (after - before) / len(chosen)
    within += np.eye(len(within)) * (_RIDGE * np.trace(within) / len(within) + 1e-9)
    whiten = np.linalg.inv(np.linalg.cholesky(within)).T
    centre = before.mean(0)
    spread = (before - centre) @ whiten
    directions = np.linalg.eigh(spread.T @ spread)[1][:, -WIDTH:]
    projection, origin = (whiten @ directions).astype(np.float32), centre.astype(np.float32)
    return lambda batch: unit((invariants(batch) - origin) @ projection)
