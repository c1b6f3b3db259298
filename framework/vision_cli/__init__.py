"""The public API. Names load on first use, so that listing runs never pays for importing torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vision_cli.authoring.check import check_plugin
    from vision_cli.client import Client
    from vision_cli.data.files import ImageTree, find_images, split_named
    from vision_cli.data.torch_dataset import samples_from_torch
    from vision_cli.errors import VisionError, quoted
    from vision_cli.inference.predictor import Prediction, Predictor
    from vision_cli.registry.contracts import (
        DataSummary,
        GroupHint,
        Note,
        Sample,
        Skipped,
        dataset_plugin,
        model_plugin,
    )
    from vision_cli.store.records import Run

__all__ = [
    "Client",
    "DataSummary",
    "GroupHint",
    "ImageTree",
    "Note",
    "Prediction",
    "Predictor",
    "Run",
    "Sample",
    "Skipped",
    "VisionError",
    "check_plugin",
    "dataset_plugin",
    "find_images",
    "model_plugin",
    "quoted",
    "samples_from_torch",
    "split_named",
]

_HOMES = {
    "authoring.check": ["check_plugin"],
    "client": ["Client"],
    "data.files": ["ImageTree", "find_images", "split_named"],
    "data.torch_dataset": ["samples_from_torch"],
    "errors": ["VisionError", "quoted"],
    "inference.predictor": ["Prediction", "Predictor"],
    "registry.contracts": ["DataSummary", "GroupHint", "Note", "Sample", "Skipped", "dataset_plugin", "model_plugin"],
    "store.records": ["Run"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
