"""From a request to everything that training needs: the config, the split and the pixels. No torch."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vision_cli.data.cache import Cache
from vision_cli.data.catalog import Catalog, refuse_unreadable, scan
from vision_cli.data.dataset import Dataset, for_folds, split_catalog
from vision_cli.data.decode import DecodeRule
from vision_cli.data.index import look_up
from vision_cli.data.pixels import PixelStore, load_pixels
from vision_cli.data.progress import Progress
from vision_cli.data.split import TRAIN
from vision_cli.engine.resolve import resolve
from vision_cli.errors import VisionError, plural
from vision_cli.inference.model_file import ModelInfo, Preprocessing, is_model_file, read_info, read_trained_on
from vision_cli.registry import discovery
from vision_cli.registry.contracts import Plugin
from vision_cli.spec import TrainSpec

_STATISTICS_PIXELS = 2_000_000


@dataclass(frozen=True)
class Start:
    """The weights that --init names. A plain state_dict has no info and no record of its images."""

    path: Path
    info: ModelInfo | None
    trained_on: NDArray[np.uint64]


@dataclass(frozen=True)
class Plan:
    config: TrainSpec
    plugin: Plugin
    dataset: Dataset
    pixels: PixelStore
    info: ModelInfo
    start: Start | None

    @property
    def trained_on(self) -> NDArray[np.uint64]:
        return np.union1d(self.dataset.catalog.digests[self.dataset.rows(TRAIN)], _seen(self.start))


def read_start(path: Path | None) -> Start | None:
    if path is not None and is_model_file(path):
        return Start(path, read_info(path), read_trained_on(path))
    return Start(path, None, np.empty(0, np.uint64)) if path else None


def _seen(start: Start | None) -> NDArray[np.uint64]:
    return start.trained_on if start else np.empty(0, np.uint64)


def _decide(request: TrainSpec, catalog: Catalog, start: Start | None) -> tuple[TrainSpec, Dataset]:
    refuse_unreadable(catalog, request.strict)
    info = start.info if start else None
    if info and info.plugin != request.plugin:
        raise VisionError(f"--init holds a '{info.plugin}' model, not '{request.plugin}'. Leave --plugin out.")
    dataset = split_catalog(catalog, request.split, _seen(start))
    if request.folds:
        dataset = for_folds(dataset, request.folds, request.fold, _seen(start))
    plugin = discovery.load("model", request.plugin)
    request = request.model_copy(update={"dataset": catalog.plugin.name, "dataset_options": catalog.options})
    return resolve(request, plugin, dataset.summary, catalog.plugin, info), dataset


def preview(request: TrainSpec, init: Path | None, cache: Cache, progress: Progress) -> tuple[TrainSpec, Dataset]:
    """The config and the split, from the images' headers alone."""
    return _decide(request, scan(request, cache, progress), read_start(init))


def make_plan(request: TrainSpec, init: Path | None, cache: Cache, progress: Progress) -> Plan:
    start, catalog = read_start(init), scan(request, cache, progress)
    config, dataset = _decide(request, catalog, start)
    inherited = start.info.preprocessing.value_range if start and start.info else None
    rule = DecodeRule(config.img_size, config.channels, inherited or catalog.value_range)
    pixels, damaged = load_pixels(catalog.images.tolist(), catalog.digests, rule, cache, progress)
    if damaged:  # Some damage shows only in a full decode, and those files must not shape the split.
        sized = request.model_copy(update={"img_size": rule.size, "channels": rule.channels})
        config, dataset = _decide(sized, catalog.without(damaged, unreadable=True), start)
    if len(dataset.catalog) < len(catalog):
        pixels = pixels.select(look_up(dataset.catalog.digests, catalog.digests))
    if pixels.uncached:
        note = (
            f"The cache has no room for {plural(pixels.uncached, 'image')}, which will be decoded in every "
            "epoch. For more speed, raise VISION_CACHE_GB or free some disk."
        )
        dataset = replace(dataset, catalog=replace(dataset.catalog, notes=[*dataset.catalog.notes, note]))

    mean, std = (config.mean, config.std) if config.mean and config.std else _statistics(pixels, dataset)
    info = ModelInfo(
        plugin=config.plugin,
        options=config.model,
        classes=dataset.classes,
        exclude_class=config.exclude_class,
        rename_class=config.rename_class,
        preprocessing=Preprocessing(
            size=rule.size,
            channels=config.channels,
            mean=(mean * rule.channels)[: rule.channels],
            std=(std * rule.channels)[: rule.channels],
            value_range=rule.value_range,
        ),
    )
    return Plan(config, discovery.load("model", config.plugin), dataset, pixels, info, start)


def _statistics(pixels: PixelStore, dataset: Dataset) -> tuple[list[float], list[float]]:
    """Mean and deviation per channel, over an even sample of the training images."""
    rows = dataset.rows(TRAIN)
    count = min(len(rows), max(64, _STATISTICS_PIXELS // pixels.rule.size**2))
    counts = np.zeros((pixels.rule.channels, 256))
    for chunk in np.array_split(rows[np.arange(count) * len(rows) // count], min(count, 16)):
        planes = pixels.take(chunk).reshape(-1, pixels.rule.channels).T
        counts += [np.bincount(plane, minlength=256) for plane in planes]
    levels, shares = np.arange(256) / 255, counts / counts.sum(1, keepdims=True)
    mean = (shares * levels).sum(1)
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    return mean.round(4).tolist(), np.maximum(std, 0.01).round(4).tolist()
