"""What a plugin takes, and for a model, what each of its layers does to an example image."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from vision_cli.engine.resolve import resolve
from vision_cli.inference.model_file import ModelInfo, Preprocessing
from vision_cli.inference.network import Network, build_module
from vision_cli.registry.contracts import DataSummary, Plugin
from vision_cli.spec import TrainSpec, validate

EXAMPLE = DataSummary(num_classes=10, train_images=10_000, side=32, channels=3)


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    output: list[int]
    parameters: int
    flops: int


def example_config(
    plugin: Plugin, options: dict[str, Any], data: DataSummary = EXAMPLE, /, **training: Any
) -> TrainSpec:
    return resolve(validate(TrainSpec, {"model": options, **training}), plugin, data)


def example_network(plugin: Plugin, config: TrainSpec, num_classes: int) -> Network:
    """With random weights, so that nothing is downloaded."""
    flat = {"mean": [0.5] * config.channels, "std": [0.25] * config.channels}
    info = ModelInfo(
        plugin=plugin.name,
        options=config.model,
        classes=[str(index) for index in range(num_classes)],
        preprocessing=Preprocessing(size=config.img_size, channels=config.channels, **flat),
    )
    return Network(build_module(plugin, info, restoring=True), info, torch.device("cpu"))


def layers_of(network: Network) -> tuple[list[Layer], int, int]:
    """The innermost layers in the order that they run, the parameters in all, and the FLOPs per image."""
    layers: list[Layer] = []
    counter, before = FlopCounterMode(display=False), 0

    def enter(*_: object) -> None:
        nonlocal before
        before = counter.get_total_flops()

    def leave(name: str, layer: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            count = sum(parameter.numel() for parameter in layer.parameters())
            flops = counter.get_total_flops() - before
            layers.append(Layer(name, type(layer).__name__, list(output.shape[1:]), count, flops))

    for name, layer in network.module.named_modules():
        if not list(layer.children()) and not isinstance(layer, nn.Identity):
            layer.register_forward_pre_hook(enter)
            layer.register_forward_hook(partial(leave, name))
    with counter:
        network.logits([network.probe_pixels()[:1]])
    return layers, sum(parameter.numel() for parameter in network.module.parameters()), counter.get_total_flops()
