"""How many edited copies stay with their originals, and how much of a clean dataset is joined."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.harness import Bench

_MOST_EDITED = 2400


def _either_way(random: Generator) -> int:
    return int(random.choice([-1, 1]))


def _resized(image: Image.Image, random: Generator) -> Image.Image:
    scale = random.choice([0.5, 0.7, 1.5])
    return image.resize((max(24, int(image.width * scale)), max(24, int(image.height * scale))))


def _turned(image: Image.Image, random: Generator) -> Image.Image:
    degrees = _either_way(random) * random.uniform(3, 15)
    return image.rotate(degrees, Image.Resampling(random.choice([0, 2])), expand=random.random() < 0.3)


def _cropped(image: Image.Image, random: Generator) -> Image.Image:
    size = random.uniform(0.8, 0.97) * random.uniform(0.97, 1.03, 2)
    corner = random.uniform(0, 1 - size)
    return image.crop(tuple(np.tile(image.size, 2) * np.concatenate([corner, corner + size])))


EDITS: dict[str, Callable[[Image.Image, Generator], Image.Image]] = {
    "resized": _resized,
    "recompressed": lambda image, _: image,
    "mirrored": lambda image, _: ImageOps.mirror(image),
    "quarter-turned": lambda image, random: image.rotate(90 * int(random.integers(1, 4)), expand=True),
    "turned": _turned,
    "cropped": _cropped,
    "brightened": lambda image, random: ImageEnhance.Brightness(image).enhance(
        random.uniform(1.1, 1.4) ** _either_way(random)
    ),
}


def _add_copies(root: Path) -> dict[str, list[tuple[str, str]]]:
    """One edit each of a random choice of the images. Returns the originals and copies of each kind."""
    random, made = np.random.default_rng(1), {name: list[tuple[str, str]]() for name in EDITS}
    paths = sorted(path for path in root.rglob("*.*") if path.suffix.lower() in (".jpg", ".png"))
    for number, index in enumerate(random.permutation(len(paths))[:_MOST_EDITED]):
        name, path = list(EDITS)[number % len(EDITS)], paths[index]
        copy, quality = path.with_name(f"e{number}.jpg"), random.integers(30, 70) if name == "recompressed" else 90
        EDITS[name](Image.open(path).convert("RGB"), random).save(copy, quality=int(quality))
        made[name].append((str(path.relative_to(root)), str(copy.relative_to(root))))
    return made


def _set_of(report: dict[str, Any]) -> dict[str, int]:
    return {path: number for number, paths in enumerate(report["duplicates"]) for path in paths}


def copies(bench: Bench) -> None:
    """The share of each kind of edit that `data check` joins to its original, and what it joins in clean data."""
    with bench.home() as home:
        clean = {name: [bench.data / name] for name in ("hymenoptera", "trashnet", "cifar10")}
        for name, words in (clean | {"mnist": ["--dataset", "mnist", bench.data / "torchvision"]}).items():
            timing = home("data", "check", *words, "--json")
            joined, grouped = len(_set_of(timing.json)), timing.json["grouped_by"]
            bench.report("copies", f"{name}, as it is", [timing.seconds], joined=joined, grouped_by=grouped)
        for name in clean:
            shutil.rmtree(root := bench.work / "copies", ignore_errors=True)
            made = _add_copies(shutil.copytree(bench.data / name, root))
            timing = home("data", "check", root, "--json")
            set_of = _set_of(timing.json)
            found = {
                kind: f"{np.mean([set_of.get(original, -1) == set_of.get(copy) for original, copy in pairs]):.1%}"
                for kind, pairs in made.items()
            }
            bench.report("copies", f"{name}; target 95%", [timing.seconds], **found)
