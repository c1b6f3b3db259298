"""Laying one thumbnail over another, and measuring what still differs.

A quick search over mirrorings, quarter turns and a bank of small warps finds a rough fit, or none. Lucas-Kanade then
refines the fit into an affine warp.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vision_cli.data.copies.planes import AXIS, SIDE, Floats, blur, grid, planes_of, sample, unit, warps_of

_KEPT, _COMPARED = 12, 7  # Cosine frequencies per side: of a whole thumbnail, and of its middle.
_STEPS = 6
_WARPS = warps_of(*np.meshgrid([-10, 0, 10], [0.86, 1, 1.16], [-0.12, 0, 0.12], [-0.12, 0, 0.12]))
FIT = np.dtype([("turn", "i1"), ("warp", "i2"), ("likeness", "f4")])
MEASURES = np.dtype([("distance", "f4"), ("spot", "f4"), ("colour", "f4"), ("edited", "?")])


def _turned(planes: NDArray[Any], turn: int) -> NDArray[Any]:
    """One of the eight ways to mirror and turn a square, applied to the last two axes."""
    planes = planes.swapaxes(-1, -2) if turn & 4 else planes
    return planes[..., :: -1 if turn & 2 else 1, :: -1 if turn & 1 else 1]


def _cosines(places: Floats, count: int) -> Floats:
    return np.cos(np.pi / 2 * np.arange(count, dtype=np.float32)[:, None] * (places + 1))


def spectra(planes: Floats) -> Floats:
    """The low frequencies of each brightness plane, less its mean."""
    waves = _cosines(AXIS, _KEPT) * np.float32(2 / SIDE)
    waves[0] /= 2
    across = (planes.reshape(-1, SIDE) @ waves.T).reshape(-1, SIDE, _KEPT)
    return np.asarray(waves @ across).reshape(len(planes), -1)[:, 1:]


@cache
def _views() -> tuple[Floats, Floats]:
    """Linear maps from a spectrum to a signature of the image's middle: under each warp, and under each turn."""
    points = grid(2)
    across, down = (_cosines(places, _COMPARED) for places in points[:2])
    # Photos are mostly slow changes, which unrelated ones share. Weighting by frequency evens that out.
    weights = np.hypot(*np.mgrid[:_COMPARED, :_COMPARED]).astype(np.float32)
    analysis = (down[:, None] * across * weights[..., None]).reshape(_COMPARED**2, -1)[1:].T

    def signature(x: Floats, y: Floats) -> Floats:
        waves = _cosines(y.clip(-1, 1), _KEPT)[:, None] * _cosines(x.clip(-1, 1), _KEPT)
        return np.asarray(waves.reshape(_KEPT**2, -1)[1:] @ analysis)

    middle = points * np.array([[0.75], [0.75], [1]], np.float32)
    warped = [signature(*warp @ middle) for warp in _WARPS]
    turned = [signature(*_turned(middle[:2].reshape(2, SIDE // 2, -1), turn).reshape(2, -1)) for turn in range(8)]
    return np.concatenate(warped, 1), np.concatenate(turned, 1)


def rough_fits(spectrum: Floats, others: Floats) -> NDArray[Any]:
    """For N spectra and N×K others: the turn of the other, and the warp of the first, that agree best."""
    (count, each), width = others.shape[:2], _COMPARED**2 - 1
    warped = unit((spectrum @ _views()[0]).reshape(count, -1, width))
    turned = unit((others.reshape(count * each, -1) @ _views()[1]).reshape(count, -1, width))
    scores = (turned @ warped.transpose(0, 2, 1)).reshape(count, each, -1)
    best, fits = scores.argmax(2), np.empty((count, each), FIT)
    fits["turn"], fits["warp"] = np.divmod(best, len(_WARPS))
    fits["likeness"] = np.take_along_axis(scores, best[..., None], 2)[..., 0]
    return fits


def measure(firsts: NDArray[np.uint8], seconds: NDArray[np.uint8], fits: NDArray[Any]) -> NDArray[Any]:
    """How each pair of thumbnails differs where they overlap, once aligned and matched in brightness.

    `distance` is 1 less the correlation of their fine detail. `spot` is the largest local difference, against the
    detail there. `colour` is the difference in colour, in levels.
    `edited` is false if the pair needed no turn, warp or change of brightness.
    """
    moving, fixed = planes_of(firsts), planes_of(seconds)
    for turn in range(1, 8):
        fixed[:, fits["turn"] == turn] = _turned(fixed[:, fits["turn"] == turn], turn)
    warps = _refined(moving[0], fixed[0], _WARPS[fits["warp"]])
    points = warps @ grid()
    moved = sample(moving, points).reshape(fixed.shape)
    # The outermost pixels of a turned copy are mixed with its fill.
    inside = (np.abs(points).max(1) < 0.88) & (np.abs(grid()[:2]).max(0) < 0.88)
    overlap = inside.reshape(-1, SIDE, SIDE).astype(np.float32)
    area = overlap.sum((1, 2)) + 1e-3

    def mean(planes: Floats) -> Floats:
        return np.asarray(np.einsum("...nij,nij->...n", planes, overlap) / area)

    lighter = (mean(moved[0]) > mean(fixed[0]))[:, None, None]
    dark, light = np.where(lighter, fixed, moved), np.where(lighter, moved, fixed)
    near, far = blur(overlap, 0.8) + 1e-6, blur(overlap, 2.5) + 1e-6
    one, other = (
        (blur(plane * overlap, 0.8) / near - blur(plane * overlap, 2.5) / far) * overlap
        for plane in (_toned(dark[0], light[0], overlap), light[0])
    )
    one, other = (plane / np.sqrt(mean(plane**2) + 0.01)[:, None, None] for plane in (one, other))
    energy, misfit = blur((one**2 + other**2) / 2, 1.5), blur((one - other) ** 2, 0.8)
    gain = ((mean(light[0]) + 1) / (mean(dark[0]) + 1))[:, None, None]

    found = np.empty(len(fits), MEASURES)
    found["distance"] = np.where(area > 0.35 * SIDE**2, 1 - mean(one * other), 1)
    found["spot"] = (misfit / (energy + 1)).max((1, 2))
    found["colour"] = np.sqrt(mean(blur((dark[1:] * gain - light[1:]) * overlap, 1.5) ** 2).sum(0))
    moves = np.abs(warps - np.eye(2, 3)).max((1, 2))
    found["edited"] = (fits["turn"] != 0) | (moves > 0.03) | (mean(light[0] - dark[0]) > 4)
    return found


def _refined(moving: Floats, fixed: Floats, warps: Floats) -> Floats:
    """Inverse compositional Lucas-Kanade (Baker and Matthews, 2004), on the middle of every second pixel."""
    count, points = len(warps), grid(2)
    moving, fixed = (blur(planes, 1.0) - blur(planes, 3.0) for planes in (moving, fixed))
    taper = np.clip((0.95 - np.hypot(points[0], points[1])) / 0.25, 0, 1)
    points, taper = points[:, taper > 0], taper[taper > 0]
    down, across = np.gradient(fixed, 2 / SIDE, axis=(1, 2))
    target, *slopes = sample(np.stack([fixed, across, down]), np.repeat(points[None, :2], count, 0)) * taper
    scale = np.linalg.norm(target, axis=1, keepdims=True) + 1e-3
    jacobian = np.concatenate([(slope / scale)[:, None] * points for slope in slopes], 1)
    hessian = jacobian @ jacobian.transpose(0, 2, 1)
    # Damped, so that a picture of one straight edge does not slide along it.
    solver = np.linalg.inv(hessian + np.eye(6, dtype=np.float32)) @ jacobian
    last_row = np.broadcast_to(np.array([0, 0, 1], np.float32), (count, 1, 3))
    for _ in range(_STEPS):
        error = unit(sample(moving[None], warps @ points)[0] * taper) - target / scale
        step = (solver @ error[..., None]).reshape(count, 2, 3).clip(-0.1, 0.1) + np.eye(2, 3, dtype=np.float32)
        warps = warps @ np.linalg.inv(np.concatenate([step, last_row], 1))
    return warps


def _toned(dark: Floats, light: Floats, overlap: Floats) -> Floats:
    """`dark` under the cubic tone curve that takes it nearest to `light`, which may have burnt out."""
    x, weights = (dark / 128 - 1).reshape(len(dark), -1), overlap.reshape(len(dark), 1, -1)
    powers = np.stack([np.ones_like(x), x, x * x, x * x * x], 1)
    normal = ((powers * weights) @ powers.transpose(0, 2, 1)).astype(np.float64) + 1e-2 * np.eye(4)
    change = np.linalg.solve(normal, (powers * weights) @ (light - dark).reshape(len(dark), -1, 1))
    return np.asarray(dark + (change.transpose(0, 2, 1).astype(np.float32) @ powers).reshape(dark.shape))
