"""Thumbnails as planes of floats, and the few things that are done to whole stacks of them."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIDE = 32
Floats = NDArray[np.float32]
# Each pixel's centre along one side, from -1 to 1.
AXIS = ((np.arange(SIDE) + 0.5) * 2 / SIDE - 1).astype(np.float32)
_BLACK = 8
_LUMA_AND_CHROMA = np.array([[0.3, 0.59, 0.11], [0.5, -0.5, 0], [-0.25, -0.25, 0.5]], np.float32)


def planes_of(thumbnails: NDArray[np.uint8]) -> Floats:
    """N×H×W×3 pixels as 3×N×H×W: brightness, red against green, and blue against yellow."""
    planes = (_LUMA_AND_CHROMA @ thumbnails.reshape(-1, 3).astype(np.float32).T).reshape(3, *thumbnails.shape[:3])
    _paint_over_fill(planes)
    return planes


def _paint_over_fill(planes: Floats) -> None:
    """Turning a photo leaves black corners, whose edges would outweigh all else in it."""
    cornered = np.flatnonzero((planes[0, :, :: SIDE - 1, :: SIDE - 1] < _BLACK).sum((1, 2)) >= 2)
    black = planes[0, cornered] < _BLACK
    fill = black & (np.maximum.outer(np.abs(AXIS), np.abs(AXIS)) > 0.55)
    turned = black.mean((1, 2)) < 0.36  # More than that is a dark ground.
    rows, known = cornered[turned], (blur(fill[turned].astype(np.float32), 0.8) < 0.05).astype(np.float32)
    painted = blur(planes[:, rows] * known, 2.0) / (blur(known, 2.0) + 1e-9)
    planes[:, rows] = np.where(known > 0, planes[:, rows], painted)


@cache
def _gaussian(sigma: float) -> Floats:
    weights = np.exp(-0.5 * (np.subtract.outer(np.arange(SIDE), np.arange(SIDE)) / sigma) ** 2)
    weights[weights < 1e-6] = 0  # Denormal numbers would slow every product down.
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


def blur(planes: Floats, sigma: float) -> Floats:
    return np.asarray(_gaussian(sigma) @ (planes.reshape(-1, SIDE) @ _gaussian(sigma).T).reshape(planes.shape))


def unit(vectors: NDArray[Any]) -> Floats:
    lengths = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))[..., None]
    return np.asarray(vectors / np.maximum(lengths, 1e-6), np.float32)


def grid(step: int = 1) -> Floats:
    """The x, y and 1 of every `step`-th pixel, as three rows."""
    x, y = np.meshgrid(*[AXIS.reshape(-1, step).mean(1)] * 2)
    return np.stack([x.ravel(), y.ravel(), np.ones(x.size, np.float32)])


def warps_of(angle: Any, zoom: Any, x: Any, y: Any) -> Floats:
    """N×2×3 matrices that turn by degrees, scale and shift."""
    cos, sin = zoom * np.cos(np.radians(angle)), zoom * np.sin(np.radians(angle))
    return np.stack([cos, -sin, x, sin, cos, y], -1).reshape(-1, 2, 3).astype(np.float32)


def sample(planes: Floats, points: Floats) -> Floats:
    """Bilinear values of C×N×H×W planes at N×2×P points, as C×N×P. Past the edge, the edge goes on."""
    places = np.clip(points * (SIDE / 2) + (SIDE - 1) / 2, 0, SIDE - 1.001)
    corners = np.floor(places)
    across, down = (places - corners).transpose(1, 0, 2)
    first = (corners[:, 1] * SIDE + corners[:, 0]).astype(np.intp) + np.arange(len(points))[:, None] * SIDE**2
    values = []
    for flat in planes.reshape(len(planes), -1):
        a, b, c, d = (flat[offset:].take(first) for offset in (0, 1, SIDE, SIDE + 1))
        top, bottom = a + (b - a) * across, c + (d - c) * across
        values.append(top + (bottom - top) * down)
    return np.stack(values)


def texture(planes: Floats) -> Floats:
    """How much of each picture has detail in two directions: near 0 for a digit, and about 0.3 for a photo."""
    smooth = blur(planes, 0.8)
    across, down = smooth[:, 1:-1, 2:] - smooth[:, 1:-1, :-2], smooth[:, 2:, 1:-1] - smooth[:, :-2, 1:-1]
    blocks = np.eye(6, dtype=np.float32).repeat(5, 0)
    xx, yy, xy = (
        (blocks.T @ (a * b) @ blocks).reshape(-1, 36) for a, b in ((across, across), (down, down), (across, down))
    )
    weaker = np.maximum((xx + yy) / 2 - np.hypot((xx - yy) / 2, xy), 0)  # The structure tensor's lesser eigenvalue.
    return np.asarray(np.sqrt(np.median(weaker, 1) / ((xx + yy).mean(1) + 1e-3)), np.float32)
