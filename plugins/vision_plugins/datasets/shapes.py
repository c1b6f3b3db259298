"""The demo dataset: coloured shapes at any place and angle, on noisy grounds."""

import math
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from pydantic import Field

from vision_cli import Note, Sample, dataset_plugin

_OVERSAMPLING = 3


def _polygon(corners: int, *radii: float) -> list[complex]:
    return [radii[i % len(radii)] * np.exp(2j * math.pi * i / corners) for i in range(corners)]


_OUTLINES = {
    "circle": _polygon(32, 0.9),
    "cross": [turn * corner for turn in (1, 1j, -1, -1j) for corner in (1 - 0.28j, 1 + 0.28j, 0.28 + 0.28j)],
    "ring": [*_polygon(32, 1), 1, 0.55, *_polygon(32, 0.55)[::-1]],
    "square": _polygon(4, 1.05),
    "star": _polygon(10, 1.1, 0.45),
    "triangle": _polygon(3, 1.1),
}


@dataset_plugin(epochs=10)
def shapes(
    count: Annotated[int, Field(ge=12, le=1_000_000)] = 2400, size: Annotated[int, Field(ge=8, le=512)] = 32
) -> Iterator[Sample | Note]:
    """Six shapes drawn on the spot, for trying things out."""
    yield Note("These are demo images, drawn on the spot. To train on your own, add --data ./photos")
    names = list(_OUTLINES)
    for index in range(count):
        name = names[index % len(names)]
        yield Sample(_draw(name, size, np.random.default_rng(index)), name, id=f"{name}-{index:06}")


def _draw(name: str, size: int, random: np.random.Generator) -> NDArray[np.uint8]:
    side = size * _OVERSAMPLING
    radius = random.uniform(0.2, 0.38) * side
    centre = complex(*random.uniform(radius, side - radius, 2))
    points = centre + radius * np.exp(1j * random.uniform(0, 2 * math.pi)) * np.array(_OUTLINES[name])
    mask = Image.new("L", (side, side))
    ImageDraw.Draw(mask).polygon([(point.real, point.imag) for point in points], fill=255)
    cover = np.asarray(mask.reduce(_OVERSAMPLING))[..., None] / 255
    # The shape is as often darker than the ground as lighter, which defeats a linear model.
    ground = random.uniform(0, 255, 3)
    colour = (ground + random.uniform(70, 185, 3)) % 255
    pixels = ground + cover * (colour - ground) + random.normal(0, 12, (size, size, 3))
    return np.asarray(pixels.clip(0, 255), np.uint8)
