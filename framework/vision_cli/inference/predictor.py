"""Labelling images with a model file. It needs neither the database nor the network."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from vision_cli.data import decode
from vision_cli.data.inputs import Inputs
from vision_cli.data.progress import Progress, silent
from vision_cli.errors import VisionError, did_you_mean
from vision_cli.inference.devices import choose_device
from vision_cli.inference.explain import heat_map, overlay
from vision_cli.inference.model_file import Versions
from vision_cli.inference.weights import load_network
from vision_cli.tasks.answers import log_probabilities

UNSURE = "unsure"


@dataclass(frozen=True)
class Prediction:
    """`top` holds (label, confidence) pairs, best first. An unreadable image has only `path` and `error`."""

    path: str
    label: str | None = None
    confidence: float | None = None
    top: tuple[tuple[str, float], ...] = ()
    unsure: bool = False
    error: str | None = None

    def as_dict(self) -> dict[str, Any]:
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        top = [{"label": label, "confidence": confidence} for label, confidence in self.top]
        return {
            "path": self.path,
            "label": self.label,
            "confidence": self.confidence,
            "unsure": self.unsure,
            "top": top,
        }


class Predictor:
    """Load a model file once, then label files, folders, encoded bytes, arrays or PIL images."""

    def __init__(
        self, model_file: str | os.PathLike[str], device: str = "auto", *, versions: Versions | None = None
    ) -> None:
        self.network = load_network(Path(model_file), choose_device(device), versions=versions)

    @property
    def classes(self) -> list[str]:
        return self.network.info.classes

    def predict(self, images: Any, top_k: int = 3, min_confidence: float = 0) -> list[Prediction]:
        """A prediction per image, for one input or a list of them. A folder stands for all its images."""
        return list(self.stream(images, top_k, min_confidence))

    def stream(
        self, images: Any, top_k: int = 3, min_confidence: float = 0, *, progress: Progress = silent
    ) -> Iterator[Prediction]:
        """Like `predict`, but yields each result when it is ready."""
        if top_k < 1 or not 0 <= min_confidence <= 1:
            raise VisionError("top_k must be 1 or more, and min_confidence between 0 and 1.")
        inputs = images if isinstance(images, Inputs) else Inputs(images, self.network.info.preprocessing.rule)
        done = 0
        for batch in batched(inputs, self.network.batch_size, strict=False):
            progress("predicting", done := done + len(batch), inputs.total)
            rows = iter(self.probabilities([pixels for _, pixels in batch if not isinstance(pixels, str)]))
            for name, pixels in batch:
                if isinstance(pixels, str):
                    yield Prediction(name, error=pixels)
                else:
                    yield self.read(name, next(rows), top_k, min_confidence)

    def pixels(self, image: Any) -> decode.Pixels:
        """An image as the model gets it. Raises VisionError, with the reason, if it is unreadable."""
        return decode.decode(decode.read(image), self.network.info.preprocessing.rule)

    def probabilities(self, images: Iterable[Any]) -> NDArray[np.float64]:
        """A row per image and a column per class, computed in one batch."""
        batch = [self.pixels(image) for image in images]
        logits = self.network.logits([torch.from_numpy(np.stack(batch))] if batch else [])
        return np.exp(log_probabilities(logits.numpy(), self.network.info.temperature))

    def read(self, name: str, probabilities: NDArray[Any], top_k: int, min_confidence: float) -> Prediction:
        if not np.isfinite(probabilities).all():
            return Prediction(name, error="the model's output is not finite")
        order = np.argsort(-probabilities, kind="stable")[:top_k]
        top = tuple((self.classes[index], float(probabilities[index])) for index in order)
        (label, confidence), unsure = top[0], top[0][1] < min_confidence
        return Prediction(name, UNSURE if unsure else label, confidence, top, unsure)

    def explain(self, image: Any, label: str | None = None, size: int = 320) -> Image.Image:
        """The image under a heat map of the evidence for a label, by default the predicted one."""
        if label is not None and label not in self.classes:
            raise VisionError(f"The model has no class '{label}'.{did_you_mean(label, self.classes)}")
        source = decode.read(image)
        target = int(self.probabilities([source]).argmax()) if label is None else self.classes.index(label)
        picture = decode.decode(source, replace(self.network.info.preprocessing.rule, size=size, channels=3))
        return overlay(picture, heat_map(self.network, self.pixels(source), target))
