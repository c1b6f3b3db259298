"""The classification loss, and what a classifier's outputs must look like."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from vision_cli.errors import VisionError

Loss = Callable[[Tensor, Tensor], Tensor]


def default_loss(label_smoothing: float) -> Loss:
    return partial(functional.cross_entropy, label_smoothing=label_smoothing)


def count_correct(logits: Tensor, targets: Tensor) -> Tensor:
    return (logits.argmax(1) == targets).sum()


def check_shape(outputs: object, images: int, num_classes: int) -> Tensor:
    if isinstance(outputs, Tensor) and outputs.shape == (images, num_classes):
        return outputs
    got = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
    raise VisionError(
        f"The model returned {got} for {images} images and {num_classes} classes. Return one tensor of "
        f"logits with shape ({images}, {num_classes}), and size the last layer from num_classes."
    )


def refuse_probabilities(outputs: Tensor) -> None:
    sums = outputs.sum(1)
    if (outputs >= 0).all() and torch.allclose(sums, torch.ones_like(sums), atol=1e-4):
        raise VisionError(
            "The model returns probabilities. Remove the final softmax: the loss applies its own, and with "
            "two the model barely learns."
        )
