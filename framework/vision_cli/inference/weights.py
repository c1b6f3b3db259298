"""Writing a network into a model file, and getting it back."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save
from torch import Tensor

from vision_cli.errors import VisionError
from vision_cli.inference.model_file import METADATA_KEY, TRAINED_ON_KEY, ModelInfo, read_info
from vision_cli.inference.network import Network, build_module
from vision_cli.registry import discovery
from vision_cli.registry.contracts import Plugin

Weights = dict[str, Tensor]
_PROBE_TOLERANCE = 2e-3


def snapshot(network: Network) -> Weights:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in network.module.state_dict().items()
    }


def dumps(weights: Mapping[str, Tensor], info: ModelInfo, trained_on: NDArray[np.uint64]) -> bytes:
    tensors = {**weights, TRAINED_ON_KEY: torch.from_numpy(trained_on.view(np.int64).copy())}
    # The json module escapes the odd bytes that a folder's name may hold; pydantic refuses them.
    return save(tensors, {METADATA_KEY: json.dumps(info.model_dump())})


def read_weights(path: Path) -> Weights:
    weights = load_file(path)
    weights.pop(TRAINED_ON_KEY, None)
    return weights


def load_network(path: Path, device: torch.device, plugin: Plugin | None = None) -> Network:
    """Rebuild the network from its installed plugin, and prove that it still computes the same."""
    info = read_info(path)
    with torch.random.fork_rng(devices=[]):  # Loading a model should not disturb the caller's random state.
        module = build_module(plugin or discovery.load("model", info.plugin), info, restoring=True)
    changed = (
        f"The plugin '{info.plugin}' has changed since {path} was saved: {{}}. Install the version that "
        "trained it; the run keeps its source (`vision-cli runs show ID --source`)."
    )
    try:
        module.load_state_dict(read_weights(path))
    except RuntimeError as error:
        raise VisionError(changed.replace("{}", "its layers no longer fit the weights")) from error
    network = Network(module, info, device)
    now, then = network.probe().flatten(), torch.tensor(info.probe)
    if now.shape != then.shape or not (now - then).abs().max() <= _PROBE_TOLERANCE * (then.abs().max() + 0.01):
        raise VisionError(changed.replace("{}", "the same weights give other outputs"))
    return network
