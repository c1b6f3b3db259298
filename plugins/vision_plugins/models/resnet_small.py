"""A small residual network that trains from scratch in seconds."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor, nn

from vision_cli import DataSummary, model_plugin

Activation = Callable[[], nn.Module]
_ACTIVATIONS: dict[str, Activation] = {"relu": partial(nn.ReLU, inplace=True), "gelu": nn.GELU}


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.shortcut(x) + self.body(x)
        return result


def _conv(before: int, after: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)


def _pooled(before: int, after: int, activation: Activation) -> nn.Module:
    """Pooling before the norm leaves it a quarter of the work."""
    residual = Residual(nn.Sequential(_conv(after, after), nn.BatchNorm2d(after), activation()))
    pool = nn.MaxPool2d(2, ceil_mode=True)
    return nn.Sequential(_conv(before, after), pool, nn.BatchNorm2d(after), activation(), residual)


def _strided(before: int, after: int, activation: Activation) -> nn.Module:
    first = [_conv(before, after, stride=2), nn.BatchNorm2d(after), activation()]
    body = nn.Sequential(*first, _conv(after, after), nn.BatchNorm2d(after))
    shortcut = nn.Sequential(_conv(before, after, 1, 2), nn.BatchNorm2d(after))
    return nn.Sequential(Residual(body, shortcut), activation())


class SmallResNet(nn.Module):
    def __init__(self, stem: nn.Module, stages: list[nn.Module], head: nn.Linear) -> None:
        super().__init__()
        self.stem, self.stages, self.head = stem, nn.Sequential(*stages), head

    def forward(self, x: Tensor) -> Tensor:
        # Averaged this way round, the gradient comes back channels-last, like the layers that it flows through.
        logits: Tensor = self.head(self.stages(self.stem(x)).permute(0, 2, 3, 1).mean((1, 2)))
        return logits


def _defaults(options: Mapping[str, Any], data: DataSummary) -> dict[str, Any]:
    # On colour a fixed whitening stem does better than a trained one. Grey patches have too few directions.
    whitened = options["blocks"] == "pooled" and data.channels == 3
    stem = {"whiten": True, "group_lr": {"stem": 0}} if whitened else {}
    # On photos, starting small is both quicker and more accurate.
    return {"img_size": min(max(data.side, 16), 64), "progressive": 0.7 if data.side > 48 else 0.0, **stem}


@model_plugin(defaults=_defaults, head="head")
def resnet_small(
    num_classes: int,
    in_channels: int,
    img_size: int,
    width: Annotated[int, Field(ge=2, le=1024)] = 32,
    blocks: Literal["pooled", "strided"] = "pooled",
    activation: Literal["relu", "gelu"] = "relu",
) -> nn.Module:
    """A small residual net, trained from scratch, for any image size."""
    widths = [width // 2, width, 2 * width, 4 * width]
    head = nn.Linear(widths[-1], num_classes)
    block, after_norm = _strided if blocks == "strided" else _pooled, _ACTIVATIONS[activation]
    if blocks == "strided":
        stem = nn.Sequential(_conv(in_channels, widths[0]), nn.BatchNorm2d(widths[0]), after_norm())
    else:
        # Larger images are taken in larger patches, so that the last stage still sees much of the picture.
        stride = max(1, img_size // 48)
        stem = nn.Sequential(nn.Conv2d(in_channels, widths[0], 2 * stride, stride), nn.ReLU(inplace=True))
        nn.init.zeros_(head.weight)
    return SmallResNet(stem, [block(before, after, after_norm) for before, after in pairwise(widths)], head)
