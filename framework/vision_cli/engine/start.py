"""Loading the weights that --init names into a new network."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from vision_cli.engine.plan import Start
from vision_cli.errors import VisionError, some
from vision_cli.inference.weights import Weights, read_weights


def load_start(module: nn.Module, start: Start, head: str | None, classes: list[str]) -> bool:
    """Load everything but a head made for other classes. Returns whether the head was loaded too."""
    given, own = _read(start.path), module.state_dict()
    in_head = {name for name in own if head and name.startswith(head + ".")}
    fits = {name for name in own if name in given and given[name].shape == own[name].shape}
    keep_head = in_head <= fits and (start.info is None or start.info.classes == classes)
    if start.info and start.info.classes != classes and not in_head:
        raise VisionError(
            "--init was trained on other classes, and no head to replace was found. Name it in the plugin, with "
            "@model_plugin(head=...)."
        )
    # Old files lack batch norm's counter, and auxiliary heads are never built.
    missing = [name for name in own if name not in fits | in_head and "num_batches_tracked" not in name]
    extra = [name for name in given if name not in own and not name.lower().startswith(("aux", f"{head}."))]
    if missing or extra:
        problem = f"it has nothing that fits {some(missing, 3)}" if missing else f"it also has {some(extra, 3)}"
        raise VisionError(
            f"{start.path} does not match this model: {problem}. Use the plugin and the -P options that "
            "made these weights."
        )
    module.load_state_dict({name: given[name] for name in (fits if keep_head else fits - in_head)}, strict=False)
    return keep_head


def _read(path: Path) -> Weights:
    try:
        loaded = read_weights(path)
    except SafetensorError:
        try:
            loaded = torch.load(path, "cpu", weights_only=True)
        except Exception as error:
            raise VisionError(
                f"{path} is not a plain state_dict. Whole pickled models are never loaded, since they can run "
                "code: save it with torch.save(model.state_dict(), path)."
            ) from error
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(loaded, Mapping) and isinstance(inner := loaded.get(key), Mapping):
            loaded = dict(inner)
    if not isinstance(loaded, Mapping) or not all(isinstance(value, Tensor) for value in loaded.values()):
        raise VisionError(f"{path} holds no state_dict. Save one with torch.save(model.state_dict(), path).")
    for wrapper in ("module.", "_orig_mod."):  # Left by DataParallel and torch.compile.
        if all(name.startswith(wrapper) for name in loaded):
            loaded = {name.removeprefix(wrapper): value for name, value in loaded.items()}
    return dict(loaded)
