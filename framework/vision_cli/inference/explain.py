"""Heat maps of where a network looked, by Grad-CAM (Selvaraju and others, 2017)."""

from contextlib import ExitStack

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from vision_cli.data.decode import Pixels
from vision_cli.inference.network import Network


def heat_map(network: Network, pixels: Pixels, target: int) -> NDArray[np.float32]:
    """Weights from 0 to 1 over the image, for one class's logit."""
    outputs: list[object] = []
    inputs = network.inputs(torch.from_numpy(pixels[None].copy())).requires_grad_()
    with ExitStack() as hooks, torch.enable_grad():
        for layer in network.module.eval().modules():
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
        gradient = torch.autograd.grad(logit, maps[-1], retain_graph=True, allow_unused=True)[0] if maps else None
        if gradient is not None:
            heat = (gradient.mean((2, 3), keepdim=True) * maps[-1]).sum(1, keepdim=True)
            heat = heat.relu() if heat.max() > 0 else heat - heat.min()
        else:  # With no feature map, each pixel's own contribution, smoothed.
            contribution = torch.autograd.grad(logit, inputs)[0] * inputs
            heat = functional.adaptive_avg_pool2d(contribution.sum(1, keepdim=True).relu().cpu(), 8)
    weights: NDArray[np.float32] = (heat / heat.max().clamp(min=1e-12))[0, 0].detach().cpu().numpy()
    return weights


def overlay(picture: Pixels, heat: NDArray[np.float32]) -> Image.Image:
    """The picture, dimmed where the heat is low and glowing from red to yellow where it is high."""
    resized = Image.fromarray(heat).resize(picture.shape[1::-1], Image.Resampling.BICUBIC)
    warmth = np.asarray(resized).clip(0, 1)[..., None]
    glow = np.concatenate([np.full_like(warmth, 255), 230 * warmth**3, np.zeros_like(warmth)], axis=2)
    mixed = picture * (0.45 + 0.55 * warmth) * (1 - 0.5 * warmth) + 0.5 * warmth * glow
    return Image.fromarray(mixed.astype(np.uint8))
