"""The conformance check: what every plugin must do, and the classic ways of getting it wrong."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_parameter_registration_hook

from vision_cli.authoring.summary import EXAMPLE, example_config, example_network
from vision_cli.data import decode
from vision_cli.data.cache import Cache
from vision_cli.data.catalog import refuse_unreadable, scan
from vision_cli.data.progress import silent
from vision_cli.data.splitting import split_catalog
from vision_cli.data.ties import find_ties
from vision_cli.engine.head import find_head
from vision_cli.errors import VisionError, plural, some
from vision_cli.inference import weights
from vision_cli.inference.network import Network
from vision_cli.registry import discovery
from vision_cli.registry.contracts import MARK, Plugin
from vision_cli.registry.options import asks_for, resolve_options
from vision_cli.settings import load_settings
from vision_cli.spec import DataSpec, TrainSpec
from vision_cli.tasks.classification import check_shape, default_loss, refuse_probabilities

_CLASSES, _OTHER_CLASSES, _IMAGES, _MOST_STEPS = 3, 7, 6, 200


@dataclass(frozen=True)
class Check:
    name: str
    problem: str | None


def check_plugin(plugin: str | Callable[..., Any], data: str | Path | None = None, **options: Any) -> list[Check]:
    """Check a plugin, given by name or as its function, and raise VisionError if anything is wrong."""
    checks = list(run_checks(plugin, data, options))
    if problems := [f"{check.name}: {check.problem}" for check in checks if check.problem]:
        raise VisionError("\n".join(problems))
    return checks


def run_checks(plugin: str | Callable[..., Any], data: str | Path | None, options: dict[str, Any]) -> Iterator[Check]:
    found = discovery.load_any(plugin) if isinstance(plugin, str) else getattr(plugin, MARK, None)
    if not isinstance(found, Plugin):
        raise VisionError("This function is not a plugin. Decorate it with @model_plugin() or @dataset_plugin().")
    found = replace(found, name=found.name or found.function.__name__)
    resolve_options(found, options)
    if found.kind == "model" and data is not None:
        raise VisionError("A model is checked on made-up images. Remove --data.")
    trial = _ModelTrial(found, options) if found.kind == "model" else _DatasetTrial(found, options, data)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for position, (name, step) in enumerate(trial.steps().items()):
            try:
                step()
            except Exception as error:
                yield Check(name, str(error) if isinstance(error, VisionError) else f"{type(error).__name__}: {error}")
                if position == 0:  # The rest need what the first one makes.
                    return
            else:
                yield Check(name, None)


class _ModelTrial:
    network: Network

    def __init__(self, plugin: Plugin, options: dict[str, Any]) -> None:
        self.plugin, self.options = plugin, options
        self.reached: set[str] = set()

    def steps(self) -> dict[str, Callable[[], None]]:
        return {
            "gives an output per class": self.shapes,
            "makes no layers in forward": self.fixed_layers,
            "learns one batch": self.learns,
            "has gradients for every parameter": self.gradients,
            "returns logits": self.logits,
            "is deterministic in eval mode": self.deterministic,
            "saves and loads": self.round_trip,
        }

    def shapes(self) -> None:
        grey = 1 if asks_for(self.plugin, "in_channels") else 3
        for classes, channels, side in ((_OTHER_CLASSES, grey, 28), (_CLASSES, 3, EXAMPLE.side)):
            data = replace(EXAMPLE, num_classes=classes, channels=channels, side=side)
            self.network = example_network(self.plugin, example_config(self.plugin, self.options, data), classes)
            self.network.logits([self.network.probe_pixels()[:1]])
        size = self.network.info.preprocessing.size
        coarse = torch.rand(_IMAGES, self.network.info.preprocessing.channels, 4, 4) * 255
        self.pixels = functional.interpolate(coarse, size, mode="bilinear").permute(0, 2, 3, 1).to(torch.uint8)

    def fixed_layers(self) -> None:
        made: list[str] = []
        with register_module_parameter_registration_hook(lambda layer, *_: made.append(type(layer).__name__)):
            self.network.probe()
        if made:
            raise VisionError(f"forward makes a new {made[0]}, which is never trained or saved. Make it in __init__.")

    def learns(self) -> None:
        module, targets = self.network.module.train(), torch.arange(_IMAGES) % _CLASSES
        inputs, loss = self.network.inputs(self.pixels), self.plugin.loss or default_loss(0.0)
        # The nets with no norm layers that are this large learn only at a low rate.
        large = sum(parameter.numel() for parameter in module.parameters()) > 20_000_000
        optimizer = torch.optim.Adam(module.parameters(), 0.0001 if large else 0.001)
        for step in range(_MOST_STEPS):
            optimizer.zero_grad()
            logits = check_shape(module(inputs), _IMAGES, _CLASSES)
            loss(logits, targets).mean().backward()
            optimizer.step()
            # A bias before a norm has a gradient of exactly zero, and does no harm.
            self.reached |= {
                n for n, p in module.named_parameters() if p.grad is not None and (p.ndim < 2 or p.grad.any())
            }
            if step >= 3 and torch.equal(logits.argmax(1), targets):
                return
        raise VisionError(f"After {_MOST_STEPS} steps it still cannot tell {_IMAGES} images apart.")

    def gradients(self) -> None:
        trainable = [name for name, parameter in self.network.module.named_parameters() if parameter.requires_grad]
        if missed := [name for name in trainable if name not in self.reached]:
            raise VisionError(f"No gradient reaches {some(missed)}. Use each layer in forward, and look for a detach.")

    def logits(self) -> None:
        outputs = self.network.logits([self.pixels])
        refuse_probabilities(outputs)
        head = find_head(self.network.module, self.plugin, _CLASSES)
        # Turning the last layer's sign over must turn some output negative, unless something follows it.
        layer = self.network.module.get_submodule(head) if head else nn.Identity()
        with layer.register_forward_hook(lambda _layer, _inputs, output: -output.abs() - 1):
            lowered = self.network.logits([self.pixels])
        if (outputs >= 0).all() and (lowered >= 0).all():
            raise VisionError("Its outputs are never negative. Remove the ReLU or sigmoid after the last layer.")

    def deterministic(self) -> None:
        if not torch.equal(self.network.logits([self.pixels]), self.network.logits([self.pixels])):
            raise VisionError(
                "One input gives two outputs. Use nn.Dropout, or pass training=self.training to F.dropout."
            )

    def round_trip(self) -> None:
        probe: Tensor = self.network.probe()
        info = self.network.info.model_copy(update={"probe": probe.flatten().tolist()})
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.safetensors")
            path.write_bytes(weights.dumps(weights.snapshot(self.network), info, None))
            try:
                weights.load_network(path, torch.device("cpu"), self.plugin)
            except VisionError:
                raise VisionError(
                    "A loaded copy gives other outputs. Keep layers in nn.ModuleList, not in a plain list, and "
                    "tensors in parameters or buffers."
                ) from None


class _DatasetTrial:
    def __init__(self, plugin: Plugin, options: dict[str, Any], data: str | Path | None) -> None:
        spec = DataSpec(data=data and str(Path(data).absolute()), dataset_options=options)
        self.cache = Cache(load_settings())
        self.scan = partial(scan, spec, self.cache, silent, plugin=plugin)

    def steps(self) -> dict[str, Callable[[], None]]:
        return {
            "lists samples": self.lists,
            "lists the same again": self.repeats,
            "has images that decode": self.decodes,
            "can be split": self.splits,
        }

    def lists(self) -> None:
        self.catalog = self.scan()
        refuse_unreadable(self.catalog, strict=False)

    def repeats(self) -> None:
        before, after = (
            set(zip(c.ids, c.digests, c.labels, c.given, strict=True)) for c in (self.catalog, self.scan())
        )
        if changed := sorted({row[0] for row in before ^ after}):
            raise VisionError(
                f"{plural(len(changed), 'sample')} differed: {some(changed, 3)}. Leave randomness to the "
                "framework, or a run could never resume."
            )

    def decodes(self) -> None:
        for image in self.catalog.images[:: len(self.catalog) // 50 + 1]:
            decode.decode(decode.read(image), decode.DecodeRule(32, 3, self.catalog.value_range))

    def splits(self) -> None:
        split_catalog(self.catalog, find_ties(self.catalog, None, self.cache, silent), TrainSpec())
