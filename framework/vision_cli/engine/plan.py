"""From a request to everything that training needs: the config, the split and the pixels. No torch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vision_cli.data.cache import Cache
from vision_cli.data.catalog import Catalog, refuse_unreadable, scan
from vision_cli.data.copies.search import thumbnail_rule
from vision_cli.data.dataset import Dataset, one_fold, pooled
from vision_cli.data.decode import DecodeRule
from vision_cli.data.index import look_up
from vision_cli.data.keeping import History
from vision_cli.data.manifest import Pin, pinned_dataset
from vision_cli.data.pixels import PixelStore, load_pixels
from vision_cli.data.progress import Progress
from vision_cli.data.seen import Seen
from vision_cli.data.split import TRAIN, VAL
from vision_cli.data.splitting import need_two_classes, split_catalog
from vision_cli.data.ties import Ties, find_ties
from vision_cli.engine.resolve import resolve
from vision_cli.errors import VisionError, plural
from vision_cli.inference.model_file import ModelInfo, Preprocessing, is_model_file, read_info
from vision_cli.registry import discovery
from vision_cli.registry.contracts import DataSummary, Plugin
from vision_cli.spec import TrainSpec

_STATISTICS_PIXELS = 2_000_000


@dataclass(frozen=True)
class Start:
    """The weights that --init names. A plain state_dict has no info."""

    path: Path
    info: ModelInfo | None
    seen: Seen


@dataclass(frozen=True)
class Past:
    """What a plan takes from other runs, and from this one's earlier attempts."""

    start: Start | None = None
    history: History = tuple
    pin: Pin | None = None
    # The request is a pinned config, which no change to a plugin's defaults may alter.
    resolved: bool = False
    # Of a checkpoint that is to be resumed.
    value_range: tuple[float, float] | None = None

    @property
    def seen(self) -> Seen:
        return self.start.seen if self.start else Seen()


@dataclass(frozen=True)
class Plan:
    config: TrainSpec
    plugin: Plugin
    dataset: Dataset
    pixels: PixelStore
    info: ModelInfo
    start: Start | None

    @property
    def seen(self) -> Seen:
        """What the model will have seen."""
        before, digests = self.start.seen if self.start else Seen(), self.dataset.catalog.digests
        trained = np.union1d(digests[self.dataset.rows(TRAIN)], before.trained)
        chose = np.setdiff1d(np.union1d(digests[self.dataset.rows(VAL)], before.chose), trained)
        return Seen(trained, chose, before.unknown)


def read_start(path: Path, seen: Seen) -> Start:
    return Start(path, read_info(path) if is_model_file(path) else None, seen)


def _listed(request: TrainSpec, past: Past, cache: Cache, progress: Progress) -> tuple[TrainSpec, Catalog]:
    """The catalog, and the request with its dataset and with the class rules of any --init model."""
    info = past.start.info if past.start else None
    if info and info.plugin != request.plugin:
        raise VisionError(f"--init holds a '{info.plugin}' model, not '{request.plugin}'. Leave --plugin out.")
    own, inherited = request, None
    if info:
        if not past.resolved:
            excluded = request.exclude_class if "exclude_class" in request.model_fields_set else info.exclude_class
            rules = {"exclude_class": excluded, "rename_class": info.rename_class | request.rename_class}
            request = request.model_copy(update=rules)
        # The model's own rules may name classes that this data lacks, which is no mistake.
        renames = {old: new for old, new in request.rename_class.items() if info.rename_class.get(old) != new}
        excluded = [name for name in request.exclude_class if name not in info.exclude_class]
        own, inherited = request.model_copy(update={"exclude_class": excluded, "rename_class": renames}), request
    catalog = scan(own, cache, progress, inherited)
    refuse_unreadable(catalog, request.strict)
    return request.model_copy(update={"dataset": catalog.plugin.name, "dataset_options": catalog.options}), catalog


def _resolved(request: TrainSpec, plugin: Plugin, data: DataSummary, catalog: Catalog, past: Past) -> TrainSpec:
    if past.resolved:
        return request
    return resolve(request, plugin, data, catalog.plugin, past.start.info if past.start else None)


def _sized(request: TrainSpec, plugin: Plugin, catalog: Catalog, past: Past) -> TrainSpec:
    """Settle the image size before the split, because the split needs the images decoded."""
    may_train = catalog if request.split else catalog.select(catalog.given <= TRAIN)
    need_two_classes(may_train.classes)
    data = DataSummary(len(may_train.classes), len(may_train), may_train.side, may_train.channels)
    config = _resolved(request, plugin, data, catalog, past)
    return request.model_copy(update={"img_size": config.img_size, "channels": config.channels})


def _split(request: TrainSpec, catalog: Catalog, past: Past, cache: Cache, progress: Progress) -> Dataset:
    refuse_unreadable(catalog, request.strict)

    def ties_of(found: Catalog) -> Ties:
        return find_ties(found, request.group_by, cache, progress, past.seen.outside(found, cache, progress))

    if past.pin:
        dataset = pinned_dataset(catalog, past.pin, ties_of, fold=request.fold is not None)
    else:
        dataset = split_catalog(catalog, ties_of(catalog), request, past.seen, past.history)
        dataset = pooled(dataset, request.folds, past.seen.trained) if request.folds else dataset
    if request.folds and request.fold and not len(dataset.rows(VAL)):
        return one_fold(dataset, request.folds, request.fold, past.seen.trained)
    return dataset


def preview(request: TrainSpec, past: Past, cache: Cache, progress: Progress) -> tuple[TrainSpec, Dataset]:
    """The config and the split. Only thumbnails are decoded."""
    request, catalog = _listed(request, past, cache, progress)
    plugin = discovery.load("model", request.plugin)
    request, rule = _sized(request, plugin, catalog, past), thumbnail_rule(catalog.value_range)
    _, damaged = load_pixels(catalog.images.tolist(), catalog.digests, rule, cache, progress)
    dataset = _split(request, catalog.without(damaged, unreadable=True), past, cache, progress)
    return _resolved(request, plugin, dataset.summary, catalog, past), dataset


def make_plan(request: TrainSpec, past: Past, cache: Cache, progress: Progress) -> Plan:
    request, catalog = _listed(request, past, cache, progress)
    plugin = discovery.load("model", request.plugin)
    request, start = _sized(request, plugin, catalog, past), past.start
    inherited = start.info.preprocessing.value_range if start and start.info else None
    rule = DecodeRule(request.img_size, request.channels, past.value_range or inherited or catalog.value_range)
    thumbnails = thumbnail_rule(catalog.value_range) if rule.value_range == catalog.value_range else None
    pixels, damaged = load_pixels(catalog.images.tolist(), catalog.digests, rule, cache, progress, thumbnails)
    # Some damage shows only in a full decode, and those files must not shape the split.
    dataset = _split(request, catalog.without(damaged, unreadable=True), past, cache, progress)
    config = _resolved(request, plugin, dataset.summary, catalog, past)
    if len(dataset.catalog) < len(catalog):
        pixels = pixels.select(look_up(dataset.catalog.digests, catalog.digests))
    if pixels.uncached:
        dataset = dataset.noting(
            f"The cache has no room for {plural(pixels.uncached, 'image')}, which will be decoded in every "
            "epoch. For more speed, raise VISION_CACHE_GB or free some disk."
        )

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
    return Plan(config, plugin, dataset, pixels, info, start)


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
