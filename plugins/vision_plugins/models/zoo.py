"""What the timm and torchvision plugins share."""

import difflib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from vision_cli import DataSummary, VisionError


def pretrained_defaults(size: int, mean: Sequence[float], std: Sequence[float]) -> dict[str, Any]:
    return {"finetune": True, "img_size": size, "channels": 3, "mean": list(mean), "std": list(std)}


def scratch_defaults(arch: str, size: int, fixed_size: bool, data: DataSummary) -> dict[str, Any]:
    smallest = 96 if "inception" in arch else 64
    # With no normalisation layers, these stop learning at the usual rate.
    delicate = arch.startswith(("alexnet", "vgg", "squeezenet")) and not arch.endswith("_bn")
    return {
        "img_size": size if fixed_size else min(max(data.side, smallest), size),
        "channels": 3,
        "optimizer": "adamw",
        "lr": 0.0002 if delicate else 0.001,
    }


def unknown_arch(library: str, arch: str, known: Sequence[str]) -> VisionError:
    close = difflib.get_close_matches(arch, known, n=3)
    hint = f"Did you mean {' or '.join(close)}?" if close else "Its list_models() names them all."
    return VisionError(f"{library} has no model '{arch}'. {hint}")


@contextmanager
def fetching(arch: str, fetches: bool) -> Iterator[None]:
    """Each download library has errors of its own, so any failure while weights are fetched counts."""
    try:
        yield
    except Exception as error:
        if not fetches or isinstance(error, MemoryError):
            raise
        raise VisionError(
            f"Could not get the pretrained weights of {arch}: {str(error).strip().partition('\n')[0]} "
            "Check the network, or give the weights as a file with --init, or use -P pretrained=false."
        ) from error
