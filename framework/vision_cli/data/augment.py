"""Augmenting and normalising whole batches on the device, with no Python per image."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from vision_cli.spec import TrainSpec

# Each image gets this many uniform random numbers per epoch, so that augmenting holds no state.
DRAWS = 11
_DX, _DY, _HFLIP, _VFLIP, _ANGLE, _AREA, _ASPECT, _BRIGHTNESS, _CONTRAST, _ERASE_Y, _ERASE_X = range(DRAWS)


def epoch_draws(seed: int, epoch: int, rows: NDArray[np.int64], total: int) -> Tensor:
    """The random numbers for an epoch's rows, out of `total` in the dataset."""
    draws = np.random.default_rng([seed, epoch, 1]).random((len(rows), DRAWS), np.float32)
    # Each image is mirrored in every other epoch, so a short run never sees it the same way twice running.
    draws[:, _HFLIP] = (np.random.default_rng(seed).integers(2, size=total)[rows] + epoch) % 2
    return torch.from_numpy(draws)


class Normalise:
    """N×H×W×C pixels from 0 to 255, as a channels-last N×C×H×W float batch."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], size: int, device: torch.device) -> None:
        means, stds = torch.tensor(mean, device=device), torch.tensor(std, device=device)
        # Repeated along a row, because broadcasting over three values does not vectorise.
        self._scale, self._offset = (1 / (255 * stds)).repeat(size, 1), (-means / stds).repeat(size, 1)

    def __call__(self, pixels: Tensor) -> Tensor:
        width = pixels.shape[2]
        return torch.addcmul(self._offset[:width], pixels.float(), self._scale[:width]).permute(0, 3, 1, 2)


def shrink(pixels: Tensor, size: int) -> Tensor:
    if size == pixels.shape[1]:
        return pixels
    images = pixels.permute(0, 3, 1, 2)
    images = images if images.device.type == "cpu" else images.float()  # Only the CPU resizes uint8.
    return functional.interpolate(images, size, mode="bilinear").permute(0, 2, 3, 1)


def augment(pixels: Tensor, draws: Tensor, config: TrainSpec) -> Tensor:
    """Augment N×H×W×C pixels, given N×DRAWS numbers between 0 and 1."""
    if config.rotate or config.crop < 1:
        pixels = _warp(pixels, draws, config)
    elif config.shift or config.hflip or config.vflip:
        pixels = _shift_and_mirror(pixels, draws, config)
    if config.jitter:
        brightness, contrast = (1 + (2 * draws[:, _BRIGHTNESS : _CONTRAST + 1] - 1) * config.jitter).T
        pixels = pixels * brightness.view(-1, 1, 1, 1)
        pixels = pixels.mean((1, 2, 3), keepdim=True).lerp(pixels, contrast.view(-1, 1, 1, 1)).clamp(0, 255)
    if config.erase:
        side = torch.linspace(0, 1, pixels.shape[1], device=pixels.device)
        near = (side - draws[:, _ERASE_Y : _ERASE_X + 1, None]).abs() < config.erase / 2
        pixels = pixels.masked_fill((near[:, 0, :, None] & near[:, 1, None, :])[..., None], 128)
    return pixels


def _shift_and_mirror(pixels: Tensor, draws: Tensor, config: TrainSpec) -> Tensor:
    """Whole-pixel moves are one gather, with no blur. The edge pixels fill what a shift uncovers."""
    count, size, _, channels = pixels.shape
    reach = max(1, round(config.shift * size)) if config.shift else 0
    side = torch.arange(size, device=pixels.device)

    def sources(offset: int, flip: int, may_flip: bool) -> Tensor:
        moved = (side + (draws[:, offset, None] * (2 * reach + 1)).long() - reach).clamp(0, size - 1)
        return torch.where(draws[:, flip, None] < 0.5, size - 1 - moved, moved) if may_flip else moved

    first_rows = torch.arange(count, device=pixels.device)[:, None] * size
    rows = (first_rows + sources(_DY, _VFLIP, config.vflip)).flatten()
    columns = sources(_DX, _HFLIP, config.hflip)[..., None] * channels + side[:channels]
    lines = pixels.reshape(count * size, -1).index_select(0, rows).view(count, size, -1)
    return lines.gather(2, columns.view(count, 1, -1).expand_as(lines)).view_as(pixels)


def _warp(pixels: Tensor, draws: Tensor, config: TrainSpec) -> Tensor:
    signed = 2 * draws - 1
    angle = signed[:, _ANGLE] * math.radians(config.rotate)
    side = (1 - draws[:, _AREA] * (1 - config.crop)).sqrt()
    stretch = (signed[:, _ASPECT] * (0.14 if config.crop < 1 else 0)).exp()
    width, height = (side * stretch).clamp(max=1), (side / stretch).clamp(max=1)
    # The grid runs from -1 to 1, so a shift by a share of the side counts double.
    x = signed[:, _DX] * (1 - width).clamp(min=2 * config.shift)
    y = signed[:, _DY] * (1 - height).clamp(min=2 * config.shift)
    if config.hflip:
        width = torch.where(draws[:, _HFLIP] < 0.5, -width, width)
    if config.vflip:
        height = torch.where(draws[:, _VFLIP] < 0.5, -height, height)
    cos, sin = angle.cos(), angle.sin()
    matrix = torch.stack([width * cos, -height * sin, x, width * sin, height * cos, y], 1).view(-1, 2, 3)
    images = pixels.permute(0, 3, 1, 2).float()
    # MPS has no border padding, so the grid is kept inside the outer pixels' centres instead.
    edge = 1 - 1 / pixels.shape[1]
    grid = functional.affine_grid(matrix, list(images.shape), align_corners=False).clamp_(-edge, edge)
    return functional.grid_sample(images, grid, align_corners=False).permute(0, 2, 3, 1).contiguous()
