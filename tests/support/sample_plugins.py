"""Plugins that the tests install. Each fault is set off by an option, or by a file that the test controls."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from vision_cli import Sample, dataset_plugin, model_plugin


class Tiny(nn.Module):
    def __init__(self, classes, channels, width, on_step):
        super().__init__()
        layers = [nn.Conv2d(channels, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3)]
        self.body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1))
        self.head = nn.Linear(width, classes)
        self.on_step, self.steps = on_step, 0

    def forward(self, x):
        if self.training:
            self.steps += 1
            self.on_step(self.steps)
        return self.head(self.body(x))


@model_plugin(img_size=8, epochs=3, batch_size=8)
def tiny(num_classes: int, in_channels: int, width: int = 8, fault: str = "", control: str = ""):
    """With `control`, the first attempt makes `reached` at step 12, and waits there for `go` if no fault is set."""
    folder = Path(control)

    def on_step(step):
        if control and (folder / "slow").exists():
            time.sleep(0.05)
        if step != 12 or not (control or fault):
            return
        first = not (control and (folder / "reached").exists())
        if control:
            (folder / "reached").write_text(str(os.getpid()))
        if fault == "raise":
            raise ValueError("this plugin is broken")
        if fault == "memory" or (fault == "memory on rank 1" and torch.distributed.get_rank() == 1):
            torch.empty(2**60, dtype=torch.uint8)
        if fault == "segfault" or (fault == "segfault once" and first):
            ctypes.string_at(0)
        if fault == "hang once" and first:
            time.sleep(3600)
        if fault == "raise on rank 1":  # Rank 0 is left waiting, as NCCL would leave it.
            time.sleep(3600 * (torch.distributed.get_rank() == 0))
            raise ValueError("only this rank is broken")
        if fault == "breakpoint":
            breakpoint()
        if fault == "child":
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            (folder / "child").write_text(str(child.pid))
        if control and fault in ("", "child") and first:
            (folder / "slow").touch()

    if fault == "print":
        print("hello from the plugin \x1b[31m")
    if fault == "die saving" and not (folder / "died").exists():
        _die_in_a_save(folder)
    return Tiny(num_classes, in_channels, width, on_step)


def _die_in_a_save(folder):
    real, calls = os.fsync, []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == 43:  # A file is written, but not yet under its name.
            os.ftruncate(descriptor, 100) if os.path.isfile(f"/proc/self/fd/{descriptor}") else None
            (folder / "died").touch()
            os.kill(os.getpid(), 9)
        real(descriptor)

    os.fsync = fsync


@model_plugin(img_size=8, batch_size=8, finetune=True, mean=0.5, std=0.25)
def pretrained(num_classes: int, in_channels: int, tally: str = ""):
    """Stands for a pretrained net: its body is the same every time. `tally` counts the images that it sees."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Tiny(num_classes, in_channels, 16, lambda step: None)

    def count(_layer, inputs):
        with open(tally, "a") as file:
            file.write(f"{len(inputs[0])}\n")

    if tally:
        model.body.register_forward_pre_hook(count)
    return model


@model_plugin(
    img_size=8,
    epochs=2,
    best_metric="loss",
    loss=lambda logits, targets: nn.functional.cross_entropy(logits, targets) + 100,
)
def own_loss(num_classes: int, in_channels: int):
    return Tiny(num_classes, in_channels, 8, lambda step: None)


@model_plugin(img_size=8, epochs=1)
def slip(num_classes: int, in_channels: int, kind: str = "softmax"):
    class Slip(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(in_channels, 8, 3)
            self.spare = nn.Linear(2, 2) if kind == "unused" else None
            self.hidden = [nn.Linear(288, 288)] if kind == "list" else []
            self.head = nn.Linear(288, 10 if kind == "ten classes" else num_classes)

        def forward(self, x):
            x = self.conv(x).relu().view(len(x), -1)
            x = x.detach() if kind == "no gradient" else x
            for layer in [nn.Linear(288, 288)] if kind == "inline" else self.hidden:
                x = layer(x)
            x = self.head(nn.functional.dropout(x) if kind == "dropout" else x * 0 if kind == "blind" else x)
            return {"softmax": x.softmax(1), "relu": x.relu(), "sigmoid": x.sigmoid()}.get(kind, x)

    return Slip()


@dataset_plugin()
def patients(count: int = 60, late: bool = False):
    for index in range(count):
        pixels = np.random.default_rng(index).integers(100, size=(8, 8), dtype=np.uint8) + index % 2 * 120
        image = (lambda pixels=pixels: pixels) if late else pixels
        yield Sample(image, ["well", "ill"][index % 2], group=index // 4, id=f"patient{index // 4}-{index}")


ENTRY_POINTS = """
[vision_cli.models]
tiny = sample_plugins:tiny
pretrained = sample_plugins:pretrained
own_loss = sample_plugins:own_loss
slip = sample_plugins:slip
[vision_cli.datasets]
patients = sample_plugins:patients
"""
