"""Filling in a request's defaults. The user beats the model plugin, which beats the dataset plugin."""

import math
from collections.abc import Mapping
from typing import Any

from vision_cli.errors import VisionError
from vision_cli.inference.model_file import ModelInfo
from vision_cli.registry.contracts import DataSummary, Plugin
from vision_cli.registry.options import resolve_options
from vision_cli.spec import SINGLE_AUGMENTATIONS, TrainSpec, overlay, unused_keys, validate

AUGMENTATIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "light": {"shift": 0.0625},
    "photo": {"shift": 0.0625, "hflip": True, "crop": 0.6},
    "strong": {"shift": 0.0625, "hflip": True, "crop": 0.4, "rotate": 15.0, "jitter": 0.3, "erase": 0.3},
}
# Per optimiser: the rate from scratch, the rate for pretrained weights, momentum and weight decay.
OPTIMISERS = {
    "muon": (0.09, 0.01, 0.8, 0.05),
    "adamw": (0.003, 0.0002, 0.9, 0.05),
    "adam": (0.001, 0.0001, 0.9, 0.0),
    "sgd": (0.05, 0.005, 0.9, 0.0005),
}
WARMUPS = {"linear": 0.1, "cosine": 0.1, "one_cycle": 0.3}
_RATES = {"lr", "head_lr", "group_lr", "momentum", "weight_decay"}


def resolve(
    request: TrainSpec, plugin: Plugin, data: DataSummary, dataset: Plugin | None = None, start: ModelInfo | None = None
) -> TrainSpec:
    """A config with every option that applies spelt out. Resolving it again changes nothing."""
    options = resolve_options(plugin, (start.options if start else {}) | request.model)
    computed = plugin.defaults(options, data) if plugin.defaults else {}
    chosen: dict[str, Any] = {}
    for source in (dataset, plugin) if dataset else (plugin,):
        layer = {**source.training, **(computed if source is plugin else {})}
        validate(TrainSpec, layer, f"default of the plugin '{source.name}':")
        chosen = overlay(chosen, layer)

    given = request.given()
    if request.init:
        given = overlay(_inherited(start), given)
    # A plugin's rates were tuned for its own optimiser and its own starting point.
    asked = chosen | given
    if asked.get("finetune", False) != chosen.get("finetune", False):
        chosen = {key: value for key, value in chosen.items() if key not in {*_RATES, "progressive"}}
    elif _optimiser_of(asked) != _optimiser_of(chosen):  # What the plugin keeps fixed stays so.
        fixed = {name: rate for name, rate in chosen.get("group_lr", {}).items() if rate == 0}
        chosen = {key: value for key, value in chosen.items() if key not in _RATES} | {"group_lr": fixed}
    if chosen.get("whiten") and given.get("whiten") is False:  # A stem that is not whitened must be trained.
        chosen.pop("group_lr", None)
    if asked.get("finetune"):
        chosen.pop("whiten", None)
    chosen = overlay(chosen, given)

    defaults = {name: field.default for name, field in TrainSpec.model_fields.items()}
    defaults |= _for_the_data(chosen, data)
    unused = unused_keys(defaults | chosen) | ({"label_smoothing"} if plugin.loss else set())
    if given.get("whiten") and chosen.get("finetune"):
        raise VisionError("whiten has no effect on pretrained weights. Remove it, or train from scratch.")
    if plugin.loss and "label_smoothing" in given:
        raise VisionError(f"label_smoothing has no effect: the plugin '{plugin.name}' brings its own loss.")
    values = {key: value for key, value in (defaults | chosen).items() if key not in unused or key in given}
    return _checked(validate(TrainSpec, values | {"plugin": plugin.name, "model": options}))


def _inherited(start: ModelInfo | None) -> dict[str, Any]:
    if start is None:
        return {"finetune": True}
    before = start.preprocessing
    return {
        "finetune": True,
        "img_size": before.size,
        "channels": before.channels,
        "mean": before.mean,
        "std": before.std,
    }


def _optimiser_of(values: Mapping[str, Any]) -> str:
    return str(values.get("optimizer", "adamw" if values.get("finetune") else "muon"))


def _for_the_data(chosen: Mapping[str, Any], data: DataSummary) -> dict[str, Any]:
    finetune, optimiser = chosen.get("finetune", False), _optimiser_of(chosen)
    size = chosen.get("img_size", min(max(data.side, 16), 224))
    # Small datasets need many steps more than they need exact ones, and large images need the memory.
    batch_size = 2 ** round(math.log2(max(data.train_images, 1)) / 2)
    batch_size = max(8, min(batch_size, 256, 32 if finetune or size > 128 else 128 if size > 64 else 256))
    scratch_rate, gentle_rate, momentum, weight_decay = OPTIMISERS[optimiser]
    per_step = chosen.get("batch_size", batch_size) * chosen.get("accumulate", 1)
    scratch_rate *= min(1.0, per_step / 256) ** (0.4 if optimiser in ("muon", "sgd") else 0)
    if finetune:
        epochs = min(max(round(150 / math.sqrt(data.train_images)), 2), 8)
    else:
        # A progressive run's epochs are cheaper, so it gets more of them.
        effort = 1100 * (1 + chosen.get("progressive", 0))
        epochs = min(max(round(effort / math.sqrt(data.train_images)), 5), 80)
    return {
        "img_size": size,
        "channels": data.channels,
        "epochs": epochs,
        "batch_size": batch_size,
        "fixed_norm": finetune,
        "optimizer": optimiser,
        "lr": gentle_rate if finetune else float(f"{scratch_rate:.2g}"),
        "momentum": momentum,
        "weight_decay": weight_decay,
        "warmup": WARMUPS.get(chosen.get("schedule", "linear"), 0.0),
        **{key: TrainSpec.model_fields[key].default for key in SINGLE_AUGMENTATIONS},
        **AUGMENTATIONS[chosen.get("augment", "light")],
    }


def _checked(config: TrainSpec) -> TrainSpec:
    if config.freeze and not config.finetune:
        raise VisionError(
            f"--freeze needs pretrained weights, and '{config.plugin}' starts from random ones. "
            "Add --init, or use a pretrained plugin such as resnet18."
        )
    for name, values in (("mean", config.mean), ("std", config.std)):
        if values is not None and len(values) not in (1, config.channels):
            raise VisionError(f"{name} has {len(values)} values, but the images have {config.channels} channels.")
    return config
