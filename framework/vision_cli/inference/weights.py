"""Writing a network into a model file, and getting it back."""

import json
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from vision_cli.errors import VisionError
from vision_cli.inference.model_file import METADATA_KEY, TRAINED_ON_KEY, ModelInfo, Versions, read_info
from vision_cli.inference.network import Network, build_module
from vision_cli.registry import discovery
from vision_cli.registry.contracts import Plugin

if TYPE_CHECKING:
    from vision_cli.data.seen import Seen

Weights = dict[str, Tensor]
_PROBE_TOLERANCE = 2e-3
_MODEL_LIBRARIES = ("timm", "torchvision")  # A release of one may change what a model of the same name computes.


def snapshot(network: Network) -> Weights:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in network.module.state_dict().items()
    }


def dumps(weights: Mapping[str, Tensor], info: ModelInfo, seen: Seen | None) -> bytes:
    """With no `seen`, the file holds no trace of which images made it."""
    tensors = dict(weights)
    if seen is None:
        info = info.model_copy(update={"chosen_on": None})
    else:
        tensors[TRAINED_ON_KEY] = torch.from_numpy(seen.trained.view(np.int64).copy())
        info = info.model_copy(update={"chosen_on": seen.chose.tolist(), "overlap_unknown": seen.unknown})
    # The json module escapes the odd bytes that a folder's name may hold; pydantic refuses them.
    return save(tensors, {METADATA_KEY: json.dumps(info.model_dump())})


def read_weights(path: Path) -> Weights:
    weights = load_file(path)
    weights.pop(TRAINED_ON_KEY, None)
    return weights


def library_versions(module: nn.Module) -> Versions:
    """The installed version of each model library that the module's layers come from."""
    packages = {kind.__module__.partition(".")[0] for layer in module.modules() for kind in type(layer).__mro__}
    return {name: version(name) for name in _MODEL_LIBRARIES if name in packages}


def load_network(
    path: Path, device: torch.device, plugin: Plugin | None = None, versions: Versions | None = None
) -> Network:
    """Rebuild the network from its installed plugin, and prove that it still computes the same.

    `versions` are those of the model's run, for a file that does not state its own.
    """
    info = read_info(path)
    with torch.random.fork_rng(devices=[]):  # Loading a model should not disturb the caller's random state.
        module = build_module(plugin or discovery.load("model", info.plugin), info, restoring=True)
    changed = partial(_changed, path, info.plugin, module, info.versions or versions or {})
    try:
        module.load_state_dict(read_weights(path))
    except RuntimeError as error:
        raise changed("its layers no longer fit the weights") from error
    network = Network(module, info, device)
    now, then = network.probe().flatten(), torch.tensor(info.probe)
    if now.shape != then.shape or not (now - then).abs().max() <= _PROBE_TOLERANCE * (then.abs().max() + 0.01):
        raise changed("the same weights give other outputs")
    return network


def _changed(path: Path, plugin: str, module: nn.Module, written_with: Versions, symptom: str) -> VisionError:
    """Blame a model library whose version differs, and otherwise the plugin."""
    installed = library_versions(module)
    library = next((name for name in installed if installed[name] != written_with.get(name)), None)
    if library is None:
        return VisionError(
            f"The plugin '{plugin}' has changed since {path} was saved: {symptom}. Install the version that "
            "trained it; the run keeps its source (`vision-cli runs show ID --source`)."
        )
    if library in written_with:
        origin, pinned = f"was written with {library} {written_with[library]}", written_with[library]
    else:
        origin = f"does not say which {library} wrote it (`vision-cli runs show ID --json` does)"
        pinned = "VERSION"
    return VisionError(
        f"{path} {origin}, and with {library} {installed[library]} {symptom}. To use it as it is, run "
        f"`pip install {library}=={pinned}` in an environment of its own. Or tune it for this {library}, with "
        "`vision-cli submit train --init`."
    )
