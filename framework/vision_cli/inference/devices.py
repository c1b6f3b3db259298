"""Choosing a device, and the precision that suits it."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vision_cli.errors import VisionError

_PRESENT: dict[str, Callable[[], bool]] = {
    "cuda": torch.cuda.is_available,
    "mps": torch.backends.mps.is_available,
    "cpu": lambda: True,
}
UNUSABLE_GPU = (
    f"nvidia-smi lists a GPU, but torch {torch.__version__} cannot use it. Install the torch build that matches "
    "your driver, from pytorch.org."
)


def choose_device(wanted: str = "auto") -> torch.device:
    if wanted == "auto":
        return torch.device(next(kind for kind, available in _PRESENT.items() if available()))
    if wanted not in _PRESENT or not _PRESENT[wanted]():
        raise VisionError(f"torch {torch.__version__} has no '{wanted}' device here. Use --device auto or cpu.")
    return torch.device(wanted)


def fast_dtype(device: torch.device) -> torch.dtype:
    """16 bits only where the hardware computes in them. Emulated, they are slower than fp32."""
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        return torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else torch.float32
    return torch.bfloat16 if device.type == "cpu" and _cpu_has_bf16() else torch.float32


def _cpu_has_bf16() -> bool:
    # ATEN_CPU_CAPABILITY can hold torch to older instructions than the CPU has.
    in_use = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return in_use and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled)


@contextmanager
def true_fp32(device: torch.device) -> Iterator[None]:
    """cuDNN rounds to TF32 by default, and any plugin can lower the rest. Scores would then differ by machine."""
    backends: Any = torch.backends
    cudnn, on_card = backends.cudnn, device.type == "cuda"
    kernels = (
        (cudnn.conv, cudnn.rnn, backends.cuda.matmul) if on_card else (backends.mkldnn.conv, backends.mkldnn.matmul)
    )
    before = [each.fp32_precision for each in kernels]
    if not on_card and set(before) <= {"none", "ieee"}:
        yield
        return
    if on_card:  # torch refuses to read this older switch while it disagrees with the newer ones.
        cudnn.allow_tf32 = False
    for each in kernels:
        each.fp32_precision = "ieee"
    try:
        yield
    finally:
        if on_card:
            cudnn.allow_tf32 = before[0] == "tf32"
        for each, precision in zip(kernels, before, strict=True):
            each.fp32_precision = precision


def keep_freed_memory() -> None:
    """Otherwise glibc hands activations back to the system after every pass, and faults them in again.

    It holds for the whole process, so only our own processes call this, never a library user's.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def describe_device(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
