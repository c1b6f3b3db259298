"""Writing a new plugin's package."""

import keyword
import re
from pathlib import Path
from string import Template

from vision_cli.errors import VisionError
from vision_cli.registry import discovery
from vision_cli.registry.contracts import Kind

_PROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "vision-plugin-$dashed"
version = "0.1.0"
requires-python = ">=3.14"

[project.entry-points."vision_cli.${kind}s"]
$name = "${function}_plugin:$function"

[tool.hatch.build.targets.wheel]
only-include = ["src"]
sources = ["src"]
"""
_CODE = {
    "model": '''\
from torch import nn

from vision_cli import model_plugin


@model_plugin(img_size=32)  # Any training option can have its default here.
def $function(num_classes: int, in_channels: int, width: int = 32) -> nn.Module:
    """Three convolutions and a linear layer."""
    return nn.Sequential(
        *_block(in_channels, width),
        *_block(width, 2 * width),
        *_block(2 * width, 4 * width),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * width, num_classes),  # Logits: no softmax.
    )


def _block(before: int, after: int) -> list[nn.Module]:
    convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
    return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()]
''',
    "dataset": '''\
from collections.abc import Iterator
from pathlib import Path

from vision_cli import Sample, dataset_plugin, find_images


@dataset_plugin()
def $function(root: Path) -> Iterator[Sample]:
    """Images labelled by the folder that they are in."""
    tree = find_images(root)
    for folder in tree.folders:
        for path, _ in tree.files(folder):
            yield Sample(path, label=Path(path).parent.name)
''',
}
_TEST = {
    "model": """\
from vision_cli import check_plugin


def test_${function}_is_a_sound_model():
    assert check_plugin("$name")
""",
    "dataset": """\
from PIL import Image

from vision_cli import check_plugin


def test_${function}_is_a_sound_dataset(tmp_path):
    for shade in range(8):
        folder = tmp_path / ("light" if shade > 3 else "dark")
        folder.mkdir(exist_ok=True)
        Image.new("L", (8, 8), 30 * shade).save(folder / f"{shade}.png")
    assert check_plugin("$name", data=tmp_path)
""",
}
# The names that the templates import or define.
_RESERVED = {"nn", "int", "list", "model_plugin", "dataset_plugin", "find_images"}


def new_plugin(name: str, kind: Kind, parent: Path) -> list[Path]:
    """Write an installable package in parent/name, and return its files."""
    if not re.fullmatch(r"[a-z]([a-z0-9_-]{0,60}[a-z0-9])?", name):
        raise VisionError(f"'{name}' cannot name a plugin. Use small letters, digits and _, as in tiny_net.")
    if any(name in discovery.names(each) for each in discovery.KINDS):
        raise VisionError(f"A plugin named '{name}' is already installed. Choose another name.")
    folder, function = parent / name, name.replace("-", "_")
    if folder.exists():
        raise VisionError(f"{folder} already exists. Choose another name, or move it away.")
    function += f"_{kind}" * (keyword.iskeyword(function) or function in _RESERVED)
    files = {
        folder / "pyproject.toml": _PROJECT,
        folder / "src" / f"{function}_plugin.py": _CODE[kind],
        folder / "tests" / f"test_{function}.py": _TEST[kind],
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            Template(text).substitute(name=name, function=function, dashed=name.replace("_", "-"), kind=kind)
        )
    return list(files)
