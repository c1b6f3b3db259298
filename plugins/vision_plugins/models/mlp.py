"""A multi-layer perceptron on the flattened pixels."""

from collections import OrderedDict
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field, PositiveInt
from torch import nn

from vision_cli import model_plugin

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}


@model_plugin(defaults=lambda _, data: {"img_size": min(max(data.side, 4), 32)}, head="head", optimizer="adamw")
def mlp(
    num_classes: int,
    in_channels: int,
    img_size: int,
    widths: tuple[PositiveInt, ...] = (512, 256),
    activation: Literal["relu", "gelu", "tanh", "sigmoid"] = "relu",
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
) -> nn.Module:
    """Fully connected layers. With widths=[] it is a linear model."""
    sizes = [in_channels * img_size**2, *widths]
    hidden: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise(sizes):
        hidden += [nn.Linear(before, after), _ACTIVATIONS[activation](), nn.Dropout(dropout)]
    return nn.Sequential(OrderedDict(hidden=nn.Sequential(*hidden), head=nn.Linear(sizes[-1], num_classes)))
