"""The two classic nets of two 5×5 convolutions and three linear layers."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Literal

from torch import nn

from vision_cli import VisionError, model_plugin


def _two_convolutions(
    classes: int, channels: int, size: int, activation: Callable[[], nn.Module], pool: Callable[[int], nn.Module]
) -> nn.Module:
    if size < 16:
        raise VisionError("This net's two 5×5 convolutions need --img-size 16 or more.")
    side = ((size - 4) // 2 - 4) // 2
    # For ReLU after max-pooling the order makes no difference, and this one does a quarter of the work.
    features = [nn.Conv2d(channels, 6, 5), pool(2), activation(), nn.Conv2d(6, 16, 5), pool(2), activation()]
    hidden = [nn.Flatten(), nn.Linear(16 * side**2, 120), activation(), nn.Linear(120, 84), activation()]
    parts = {"features": nn.Sequential(*features), "hidden": nn.Sequential(*hidden), "head": nn.Linear(84, classes)}
    return nn.Sequential(OrderedDict(parts))


@model_plugin(img_size=32, head="head")
def lenet5(
    num_classes: int,
    in_channels: int,
    img_size: int,
    activation: Literal["relu", "tanh"] = "relu",
    pool: Literal["max", "average"] = "max",
) -> nn.Module:
    """LeNet-5 (LeCun and others, 1998). The paper's has activation=tanh and pool=average."""
    layers = nn.ReLU if activation == "relu" else nn.Tanh, nn.MaxPool2d if pool == "max" else nn.AvgPool2d
    return _two_convolutions(num_classes, in_channels, img_size, *layers)


@model_plugin(img_size=32, head="head")
def cifar_cnn(num_classes: int, in_channels: int, img_size: int) -> nn.Module:
    """The net of PyTorch's CIFAR-10 tutorial: 6 and 16 channels, then 120 and 84 units."""
    return _two_convolutions(num_classes, in_channels, img_size, nn.ReLU, nn.MaxPool2d)
