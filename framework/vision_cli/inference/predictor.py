"""Labelling images with a model file. It needs neither the database nor the network."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vision_cli.data import decode
from vision_cli.data.files import find_images
from vision_cli.data.parallel import Progress, silent, spread
from vision_cli.errors import VisionError
from vision_cli.inference.devices import choose_device
from vision_cli.inference.weights import load_network
from vision_cli.registry.contracts import Skipped
from vision_cli.tasks.metrics import log_probabilities


@dataclass(frozen=True)
class Prediction:
    """`top` holds (label, confidence) pairs, best first. An unreadable image has only `path` and `error`."""

    path: str
    label: str | None = None
    confidence: float | None = None
    top: tuple[tuple[str, float], ...] = ()
    error: str | None = None

    def as_dict(self) -> dict[str, Any]:
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        top = [{"label": label, "confidence": confidence} for label, confidence in self.top]
        return {"path": self.path, "label": self.label, "confidence": self.confidence, "top": top}


class Predictor:
    """Load a model file once, then label files, folders, encoded bytes, arrays or PIL images."""

    def __init__(self, model_file: str | os.PathLike[str], device: str = "auto") -> None:
        self.network = load_network(Path(model_file), choose_device(device))

    @property
    def classes(self) -> list[str]:
        return self.network.info.classes

    def predict(self, images: Any, top_k: int = 3) -> list[Prediction]:
        """A prediction per image, for one input or a list of them. A folder stands for all its images."""
        return list(self.stream(images, top_k))

    def stream(self, images: Any, top_k: int = 3, *, progress: Progress = silent) -> Iterator[Prediction]:
        """Like `predict`, but yields each result when it is ready, in bounded memory."""
        if top_k < 1:
            raise VisionError("top_k must be 1 or more.")
        # Counting a generator first would hold all its images in memory.
        items = expand(images) if isinstance(images, Iterator) else list(expand(images))
        decoded, done = spread(self._decode, items), 0
        while batch := list(islice(decoded, self.network.batch_size)):
            progress("predicting", done := done + len(batch), len(items) if isinstance(items, list) else 0)
            good = [pixels for _, pixels in batch if not isinstance(pixels, str)]
            logits = self.network.logits([torch.from_numpy(np.stack(good))] if good else []).numpy()
            rows = iter(np.exp(log_probabilities(logits, self.network.info.temperature)))
            for name, pixels in batch:
                if isinstance(pixels, str):
                    yield Prediction(name, error=pixels)
                else:
                    yield self._read(name, next(rows), top_k)

    def _decode(self, item: tuple[str, Any]) -> tuple[str, decode.Pixels | str]:
        name, image = item
        if isinstance(image, Skipped):
            return name, image.reason
        try:
            return name, decode.decode(decode.read(image), self.network.info.preprocessing.rule)
        except decode.Unreadable as error:
            return name, str(error)

    def _read(self, name: str, probabilities: Any, top_k: int) -> Prediction:
        if not np.isfinite(probabilities).all():
            return Prediction(name, error="the model's output is not finite")
        order = np.argsort(-probabilities, kind="stable")[:top_k]
        top = tuple((self.classes[index], float(probabilities[index])) for index in order)
        return Prediction(name, *top[0], top)


def expand(images: Any) -> Iterator[tuple[str, Any]]:
    """Each image with its name: its path, or its position if it has none."""
    single = isinstance(images, str | bytes) or not isinstance(images, Iterable)
    single = single or getattr(images, "ndim", 4) < 4
    for position, image in enumerate([images] if single else images):
        if not isinstance(image, str | os.PathLike):
            yield f"#{position}", image
        elif not os.path.isdir(image):
            yield os.fspath(image), image
        else:
            tree = find_images(Path(image))
            if not tree.folders:
                yield os.fspath(image), Skipped("", "a folder with no images")
            for folder in sorted(tree.folders):
                yield from ((path, path) for path, _ in tree.files(folder))
            yield from ((os.path.join(image, item.path), item) for item in tree.skipped)
