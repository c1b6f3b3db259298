"""Heat maps of where a network looked, by Grad-CAM (Selvaraju and others, 2017)."""

from contextlib import ExitStack

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from vision_cli.data.decode import Pixels
from vision_cli.errors import VisionError
from vision_cli.inference.network import Network


def heat_map(network: Network, pixels: Pixels, target: int) -> NDArray[np.float32]:
    """Weights from 0 to 1 over the image, for one class's logit."""
    outputs: list[object] = []
    inputs = network.inputs(torch.from_numpy(pixels[None].copy())).requires_grad_()
    with ExitStack() as hooks, torch.enable_grad():
        for layer in network.module.eval().modules():
            # In a transformer these pass on a matrix of tokens, which only looks like a feature map.
            if isinstance(layer, nn.Softmax | nn.Dropout | nn.Identity):
                continue
            hooks.enter_context(layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output)))
        logit = network.module(inputs)[0, target]
        # The last square feature map. One from the first half, as a transformer's patches, shows little.
        maps = [
            output
            for output in outputs[len(outputs) // 3 :]
            if isinstance(output, Tensor)
            and output.requires_grad
            and output.ndim == 4
            and output.shape[2] == output.shape[3] > 1
        ]
        gradient = _gradient(logit, maps[-1]) if maps else None
        if gradient is not None:
            heat = (gradient.mean((2, 3), keepdim=True) * maps[-1]).sum(1, keepdim=True)
            heat = heat.relu() if heat.max() > 0 else heat - heat.min()
        elif (gradient := _gradient(logit, inputs)) is not None:  # Each pixel's own contribution, smoothed.
            heat = functional.adaptive_avg_pool2d((gradient * inputs).sum(1, keepdim=True).relu().cpu(), 8)
        else:
            raise VisionError(
                "This model passes no gradient back to the image, so it has no heat map. In its plugin, freeze "
                "layers with requires_grad_(False) in place of no_grad() or detach()."
            )
    weights: NDArray[np.float32] = (heat / heat.max().clamp(min=1e-12))[0, 0].detach().cpu().numpy()
    return weights


def _gradient(logit: Tensor, of: Tensor) -> Tensor | None:
    return torch.autograd.grad(logit, of, retain_graph=True, allow_unused=True)[0] if logit.requires_grad else None


def overlay(picture: Pixels, heat: NDArray[np.float32]) -> Image.Image:
    """The picture, dimmed where the heat is low and glowing from red to yellow where it is high."""
    resized = Image.fromarray(heat).resize(picture.shape[1::-1], Image.Resampling.BICUBIC)
    warmth = np.asarray(resized).clip(0, 1)[..., None]
    glow = np.concatenate([np.full_like(warmth, 255), 230 * warmth**3, np.zeros_like(warmth)], axis=2)
    mixed = picture * (0.45 + 0.55 * warmth) * (1 - 0.5 * warmth) + 0.5 * warmth * glow
    return Image.fromarray(mixed.astype(np.uint8))
