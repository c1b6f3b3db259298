"""A plugin's module on a device, with its input layout and normalisation."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from vision_cli.data.augment import Normalise
from vision_cli.errors import VisionError
from vision_cli.inference.devices import autocast, true_fp32
from vision_cli.inference.model_file import ModelInfo
from vision_cli.registry.contracts import Plugin
from vision_cli.registry.options import call
from vision_cli.tasks.classification import check_shape


def build_module(plugin: Plugin, info: ModelInfo, *, restoring: bool) -> nn.Module:
    module = call(
        plugin,
        info.options,
        num_classes=len(info.classes),
        in_channels=info.preprocessing.channels,
        img_size=info.preprocessing.size,
        restoring=restoring,
    )
    if not isinstance(module, nn.Module):
        raise VisionError(f"The plugin '{plugin.name}' returned a {type(module).__name__}, not an nn.Module.")
    return module


class Pile:
    """Rows that arrive batch by batch.

    A list of small tensors would lie among the large activations in the heap, and keep it growing.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self._rows, self._count = torch.empty(0, width, device=device), 0

    def add(self, rows: Tensor) -> None:
        start, self._count = self._count, self._count + len(rows)
        if self._count > len(self._rows):
            self._rows = torch.cat([self._rows[:start], self._rows.new_empty(self._count, rows.shape[1])])
        self._rows[start : self._count] = rows

    def whole(self) -> Tensor:
        return self._rows[: self._count].to("cpu", copy=True)


class Network:
    def __init__(self, module: nn.Module, info: ModelInfo, device: torch.device) -> None:
        self.module, self.info, self.device = module.to(device), info, device
        prepare = info.preprocessing
        self._normalise = Normalise(prepare.mean, prepare.std, prepare.size, device)
        self._layout = torch.contiguous_format
        if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
            self.probe()
        # MPS has wrong-gradient bugs with channels-last, and little to gain from it.
        if device.type != "mps":
            self._try_channels_last()

    def _try_channels_last(self) -> None:
        try:
            self.use_layout(torch.channels_last)
            self.probe()
        except RuntimeError:  # `x.view(n, -1)`, common in tutorials, needs the plain layout.
            self.use_layout(torch.contiguous_format)

    def use_layout(self, layout: torch.memory_format) -> None:
        self._layout = layout
        for layer in self.module.modules():
            if isinstance(layer, nn.Conv2d):
                # Not `contiguous`, which leaves the strides of one-channel kernels ambiguous.
                layer.weight.data = torch.empty_like(layer.weight, memory_format=layout).copy_(layer.weight.data)

    def inputs(self, pixels: Tensor) -> Tensor:
        """N×H×W×C pixels as the module's input."""
        inputs = self._normalise(pixels.to(self.device))
        # With one channel `contiguous` does nothing, and convolutions would still answer channels-last.
        return inputs if self._layout == torch.channels_last else inputs.clone(memory_format=self._layout)

    @property
    def batch_size(self) -> int:
        """Images per pass without gradients. A CPU is fastest when the activations stay in its cache."""
        area = self.info.preprocessing.size**2
        if self.device.type == "cpu":  # But under 16 images, reordering the weights for each pass takes over.
            return max(1, min(16, 2**20 // area), min(512, 2**18 // area))
        return max(1, min(2048, 2**22 // area))

    def logits(self, batches: Iterable[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        """Outputs in eval mode, on the CPU. Everything that reports a score or a label goes through here."""
        self.module.eval()
        classes = len(self.info.classes)
        outputs = Pile(classes, self.device)
        with torch.no_grad(), true_fp32(self.device):
            for pixels in batches:
                inputs = self.inputs(pixels)
                with autocast(self.device, dtype):
                    outputs.add(check_shape(self.module(inputs), len(pixels), classes))
        return outputs.whole()

    def probe_pixels(self) -> Tensor:
        """Two fixed patterns. Integer arithmetic gives the same ones on every machine."""
        size, channels = self.info.preprocessing.size, self.info.preprocessing.channels
        image, y, x, channel = torch.meshgrid(*map(torch.arange, (2, size, size, channels)), indexing="ij")
        return ((x * (7 + 4 * image) + y * y // 5 + x * y // 3 + 85 * channel) % 256).to(torch.uint8)

    def probe(self) -> Tensor:
        return self.logits([self.probe_pixels()])
