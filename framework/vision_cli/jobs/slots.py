"""A worker is one slot: a fixed list of devices, some queues and a share of the cores. No torch here."""

import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from vision_cli.cores import usable_cores
from vision_cli.errors import VisionError


@dataclass(frozen=True)
class Slot:
    """`devices` holds GPU UUIDs, or just 'cpu' or 'mps'. A local slot was started by `submit`."""

    devices: list[str]
    queues: list[str]
    threads: int
    label: str
    local: bool = False
    shell: str = ""  # For a local slot, a digest of the variables that its worker inherited.

    @property
    def kind(self) -> str:
        return self.devices[0] if self.devices[0] in ("cpu", "mps") else "cuda"

    @property
    def gpus(self) -> list[str]:
        return self.devices if self.kind == "cuda" else []


def visible_gpus() -> list[str]:
    """The UUIDs of the GPUs that CUDA_VISIBLE_DEVICES allows. Numbers count as in nvidia-smi."""
    try:
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        present = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.split()
    except OSError, subprocess.SubprocessError:
        return []
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return present
    visible = []
    for word in (word.strip() for word in allowed.split(",")):
        matches = [uuid for i, uuid in enumerate(present) if word == str(i) or (word and uuid.startswith(word))]
        if not matches and not word.startswith("MIG-"):
            break  # As CUDA does, at the first entry that it cannot read.
        visible.append(matches[0] if matches else word)
    return visible


def make_slots(
    queues: Sequence[str],
    devices: Sequence[str] = (),
    gpus: int = 1,
    threads: int | None = None,
    *,
    local: bool = False,
) -> list[Slot]:
    """One slot per `gpus` GPUs, and one for each 'cpu' or 'mps'. With no devices named, all that there are."""
    visible = [] if devices and set(devices) <= {"cpu", "mps"} else visible_gpus()
    apple = sys.platform == "darwin" and platform.machine() == "arm64"
    numbers = [str(index) for index in range(len(visible))]
    named = [name.removeprefix("cuda:") for name in devices] or numbers or ["mps" if apple else "cpu"]
    cards = [name for name in named if name not in ("cpu", "mps")]
    if set(cards) - set(numbers) or len(set(cards)) < len(cards) or ("mps" in named and not apple):
        choices = ", ".join([*numbers, "cpu", *["mps"] * apple])
        raise VisionError(f"Cannot use the devices {','.join(named)}. Name each GPU once; the choices are {choices}.")
    if gpus > 1 and (len(cards) < gpus or (len(cards) % gpus and not local)):
        raise VisionError(f"Cannot make workers of {gpus} GPUs each from {len(cards)}. Change --gpus or --devices.")
    groups = [group for group in batched(cards, gpus, strict=False) if len(group) == gpus]
    parts = [([visible[int(number)] for number in group], f"cuda:{','.join(group)}") for group in groups]
    parts += [([name], name) for name in named if name not in cards]
    # More threads than cores in all makes every job several times slower.
    share = threads or max(1, usable_cores() // len(parts))
    return [Slot(members, list(queues), share, label, local) for members, label in parts]
