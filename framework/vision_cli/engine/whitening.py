"""Starting a network's first convolution as a whitening of the training images' patches."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from vision_cli.data.split import TRAIN
from vision_cli.engine.plan import Plan
from vision_cli.errors import VisionError
from vision_cli.inference.network import Network

_SAMPLE_PIXELS = 300_000
# Directions with less variance than this are mostly noise, and are not scaled up further.
_LEAST_VARIANCE = 5e-3


def whiten_stem(network: Network, plan: Plan) -> None:
    """Give it the patches' main directions at unit variance, in both signs so that a ReLU loses nothing.

    Neighbouring pixels are so alike that a random first layer spends its first epoch learning this.
    """
    stem = next((layer for layer in network.module.modules() if isinstance(layer, nn.Conv2d)), None)
    if stem is None or stem.weight.shape[1] != plan.config.channels:
        raise VisionError("whiten needs a model that begins with a convolution of the image. Set whiten=false.")
    rows = plan.dataset.rows(TRAIN)
    count = min(len(rows), max(16, _SAMPLE_PIXELS // plan.config.img_size**2))
    images = network.inputs(torch.from_numpy(plan.pixels.take(rows[np.arange(count) * len(rows) // count]))).cpu()
    patches = functional.unfold(images, stem.weight.shape[2:], stride=stem.weight.shape[2:]).transpose(0, 1).flatten(1)
    variances, directions = torch.linalg.eigh(patches.double().cov(correction=0))
    filters = (directions / (variances + _LEAST_VARIANCE).sqrt()).T.flip(0)[: len(stem.weight) // 2]
    with torch.no_grad():
        stem.weight[: 2 * len(filters)] = torch.cat([filters, -filters]).view(-1, *stem.weight.shape[1:])
        if stem.bias is not None:
            stem.bias[: 2 * len(filters)] = 0
