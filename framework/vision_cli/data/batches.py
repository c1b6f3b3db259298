"""The order of an epoch, and moving its pixels to the device."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vision_cli.data.pixels import Indices, PixelStore

# The share of a GPU's free memory that a dataset may take. The rest is for the network.
_RESIDENT_SHARE = 0.25


def epoch_order(rows: Indices, targets: Indices, balance: bool, random: np.random.Generator) -> Indices:
    """Shuffle the training rows. With `balance`, each class fills an equal part of the epoch."""
    if balance:
        classes = [rows[targets[rows] == target] for target in np.unique(targets[rows])]
        each = math.ceil(len(rows) / len(classes))
        drawn = np.concatenate([np.resize(random.permutation(members), each) for members in classes])
        return random.permutation(drawn)[: len(rows)]
    return random.permutation(rows)


def batch_edges(count: int, batch_size: int, devices: int = 1) -> NDArray[np.int64]:
    """Where batches start and end. Their sizes differ by one at most, so that none is a stray few."""
    batches = math.ceil(count / batch_size)
    if batch_size > 1:  # Batch norm cannot train on a single image.
        batches = max(1, min(batches, count // (2 * devices)))
    return np.arange(batches + 1) * count // batches


class Feeder:
    """Yields uint8 batches on the device: from the GPU's own memory if the dataset fits, else prefetched."""

    def __init__(self, store: PixelStore, device: torch.device) -> None:
        self._store, self._device = store, device
        self._resident: Tensor | None = None
        count, rule = len(store.digests), store.rule
        shape = (count, rule.size, rule.size, rule.channels)
        if device.type == "cuda" and math.prod(shape) < _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
            resident = torch.empty(shape, dtype=torch.uint8, device=device)
            for rows in np.array_split(np.arange(count), math.ceil(math.prod(shape) / 2**28)):
                resident[rows[0] : rows[-1] + 1] = torch.from_numpy(store.take(rows))
            self._resident = resident

    def __call__(self, batches: Sequence[Indices]) -> Iterator[Tensor]:
        if not batches:
            return
        if self._resident is not None:
            rows = torch.from_numpy(np.concatenate(batches)).to(self._device)
            for batch in rows.split([len(batch) for batch in batches]):
                yield self._resident[batch]
        elif self._device.type == "cpu":  # A second thread would only take a core from the network.
            yield from map(self._gather, batches)
        else:
            with ThreadPoolExecutor(1) as pool:
                for ready in pool.map(self._gather, batches, buffersize=1):
                    yield ready.to(self._device, non_blocking=self._device.type == "cuda")

    def _gather(self, rows: Indices) -> Tensor:
        pixels = torch.from_numpy(self._store.take(rows))
        return pixels.pin_memory() if self._device.type == "cuda" else pixels
