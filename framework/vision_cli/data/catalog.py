"""A dataset as listed and hashed: every readable sample, and a reason for everything left out."""

import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache as remember
from pathlib import Path
from typing import Any

import numpy as np
from natsort import natsorted, ns
from numpy.typing import NDArray

from vision_cli.data import deep
from vision_cli.data.cache import Cache
from vision_cli.data.files import split_named
from vision_cli.data.index import inspect_all
from vision_cli.data.progress import Progress
from vision_cli.data.sources import local_root
from vision_cli.errors import VisionError, did_you_mean, plural, quoted, some, storable
from vision_cli.registry import discovery
from vision_cli.registry.contracts import GroupHint, Note, Plugin, Sample, Skipped
from vision_cli.registry.options import asks_for, call, resolve_options
from vision_cli.spec import SPLITS, DataSpec

NO_SPLIT = -1
MOST_UNREADABLE = 0.1
_FEW_LEVELS = 24


@dataclass(frozen=True)
class Catalog:
    """Columns with one row per sample, in the order of their ids."""

    plugin: Plugin
    options: dict[str, Any]
    ids: NDArray[np.object_]
    images: NDArray[np.object_]
    names: list[str]
    labels: NDArray[np.int64]
    given: NDArray[np.int64]
    groups: NDArray[np.int64]
    facts: NDArray[Any]
    notes: list[str]
    skipped: list[Skipped]
    unreadable: list[tuple[Skipped, int]]  # With the split that each was given.
    hints: list[GroupHint]

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def digests(self) -> NDArray[np.uint64]:
        return np.ascontiguousarray(self.facts["digest"])

    @property
    def classes(self) -> list[str]:
        return [self.names[label] for label in np.unique(self.labels)]

    @property
    def sides(self) -> NDArray[np.float64]:
        """For each image, the side of a square of its area."""
        widths: NDArray[np.float64] = self.facts["width"].astype(float)  # Untyped, these cost mypy a minute.
        heights: NDArray[np.float64] = self.facts["height"].astype(float)
        return np.sqrt(widths * heights)

    @property
    def side(self) -> int:
        """The side of a square as large as the median image."""
        return round(float(np.median(self.sides)))

    @property
    def channels(self) -> int:
        return 3 if self.facts["colour"].any() else 1

    @property
    def value_range(self) -> tuple[float, float] | None:
        """One scale for all images of more than 8 bits, so that their brightness stays comparable."""
        deep_ones = self.facts[~np.isnan(self.facts["low"])]
        if not len(deep_ones):
            return None
        return deep.shared_range(deep_ones["low"], deep_ones["high"])

    def targets(self, classes: list[str]) -> NDArray[np.int64]:
        """Each sample's position among these classes, matched by name, or -1."""
        position = {name: index for index, name in enumerate(classes)}
        return np.array([position.get(name, -1) for name in self.names], np.int64)[self.labels]

    def rows_of(self, ids: list[str]) -> NDArray[np.int64]:
        row_of = {name: row for row, name in enumerate(self.ids.tolist())}
        return np.array([row_of[name] for name in ids], np.int64)

    def noting(self, *notes: str) -> Catalog:
        return replace(self, notes=[*self.notes, *notes])

    def select(self, rows: NDArray[Any]) -> Catalog:
        columns = ("ids", "images", "labels", "given", "groups", "facts")
        return replace(self, **{column: getattr(self, column)[rows] for column in columns})

    def without(self, reasons: Mapping[int, str], *, unreadable: bool = False) -> Catalog:
        if not reasons:
            return self
        gone = [Skipped(self.ids[row], reason) for row, reason in sorted(reasons.items())]
        kept = self.select(np.delete(np.arange(len(self)), list(reasons)))
        bad = list(zip(gone, self.given[sorted(reasons)].tolist(), strict=True)) if unreadable else []
        return replace(kept, skipped=self.skipped + gone, unreadable=self.unreadable + bad)

    def given_as(self, split: int) -> Catalog:
        """One of the data's own splits, without the other splits' unreadable files."""
        others = {item for item, given in self.unreadable if given != split}
        skipped = [item for item in self.skipped if item not in others]
        unreadable = [pair for pair in self.unreadable if pair[1] == split]
        return replace(self.select(self.given == split), skipped=skipped, unreadable=unreadable)


def _open(spec: DataSpec, cache: Cache, progress: Progress, plugin: Plugin | None) -> tuple[Plugin, Path | None]:
    """The dataset plugin that a spec means, and the local root to give it."""
    root = local_root(spec.data, cache, progress) if spec.data else None
    if plugin is None and root is not None and not spec.dataset:
        plugin = discovery.dataset_for(root)
    plugin = plugin or discovery.load("dataset", spec.dataset or discovery.DEMO_DATASET)
    if root is not None and not asks_for(plugin, "root"):
        raise VisionError(f"The dataset '{plugin.name}' reads no files. Remove --data or --dataset.")
    if root is None and asks_for(plugin, "root"):
        if not plugin.downloads:
            raise VisionError(f"The dataset '{plugin.name}' needs --data, the path of your images.")
        root = cache.path("downloads")
    return plugin, root


def scan_again(source: DataSpec, rules: DataSpec, cache: Cache, progress: Progress) -> Catalog:
    """An earlier run's data as it is today, when the classes that `rules` names may have gone."""
    return scan(source.model_copy(update={"exclude_class": [], "rename_class": {}}), cache, progress, rules)


def scan(
    spec: DataSpec, cache: Cache, progress: Progress, inherited: DataSpec | None = None, plugin: Plugin | None = None
) -> Catalog:
    """List a dataset, apply its class rules and any that a model was trained with, and hash each image."""
    plugin, root = _open(spec, cache, progress, plugin)
    options = resolve_options(plugin, spec.dataset_options)
    try:
        samples, skipped, notes, hints = _collect(plugin, options, root, progress)
    except VisionError as error:  # An archive or a URL goes by the user's name for it, not by the cache's.
        error.args = (str(error).replace(str(root), spec.data) if spec.data else str(error),)
        raise
    ids, images = _ids(samples, root), np.fromiter((s.image for s in samples), object, len(samples))

    if missing := [name for name, sample in zip(ids, samples, strict=True) if sample.label != sample.label]:
        raise VisionError(
            f"The dataset '{plugin.name}' gives NaN as the label of {some(missing, 3)}. Give a class, or None to "
            "leave an image out."
        )
    name_of = remember(class_name)
    texts = [name_of(sample.label) for sample in samples]
    found = set(texts)
    renames, excluded = _class_rules(spec)
    old_renames, old_excluded = _class_rules(inherited or DataSpec())
    for name in sorted((excluded - {*renames.values(), *old_renames.values()} | set(renames)) - found):
        hint = did_you_mean(name, found) or f" The classes are {some(sorted(found), 12)}."
        raise VisionError(f"There is no class '{name}' to exclude or rename.{hint}")
    notes += [
        f"'{old}' counts as '{new}', as in the model's training. To undo that: "
        + quoted("--rename-class", f"{old}={old}")
        for old, new in old_renames.items()
        if old in found and old not in renames
    ]
    renames, excluded = old_renames | renames, old_excluded | excluded
    names = natsorted(sorted({renames.get(text, text) for text in found}), alg=ns.IGNORECASE)
    position = {name: index for index, name in enumerate(names)}
    label_of = {text: position[renames.get(text, text)] for text in found}
    reason_for = {t: f"class '{t}' is excluded" for t in found if {t, renames.get(t)} & excluded}
    reason_for[""] = "has no label"

    split_of = remember(_split_code)
    group_of: dict[object, int] = {None: -1, "": -1}
    catalog = Catalog(
        plugin,
        options,
        np.array(ids, object),
        images,
        names,
        np.array([label_of[text] for text in texts], np.int64),
        np.array([split_of(sample.split) for sample in samples], np.int64),
        np.array([group_of.setdefault(_plain(s.group), len(group_of)) for s in samples], np.int64),
        np.zeros(len(samples)),
        notes,
        skipped,
        [],
        hints,
    ).without({row: reason_for[text] for row, text in enumerate(texts) if text in reason_for})
    kept = catalog.ids.tolist()
    catalog = catalog.select(np.array(sorted(range(len(kept)), key=kept.__getitem__), np.int64))

    key = f"{plugin.name}{root}{sorted(options.items())}"
    facts, unreadable = inspect_all(catalog.images.tolist(), key, cache, progress)
    catalog = replace(catalog, facts=facts).without(unreadable, unreadable=True)
    return replace(catalog, notes=notes + _look_alikes(catalog.classes) + _lost_contrast(catalog))


def _class_rules(spec: DataSpec) -> tuple[dict[str, str], set[str]]:
    renames = {class_name(old): class_name(new) for old, new in spec.rename_class.items()}
    if "" in renames.values():
        raise VisionError("--rename-class needs a new name, as OLD=NEW. To drop a class, use --exclude-class.")
    return renames, {class_name(name) for name in spec.exclude_class}


def refuse_unreadable(catalog: Catalog, strict: bool) -> None:
    bad, total = catalog.unreadable, len(catalog) + len(catalog.unreadable)
    if bad and (strict or len(bad) > MOST_UNREADABLE * total):
        rule = "--strict allows none" if strict else f"that is over {MOST_UNREADABLE:.0%}"
        raise VisionError(
            f"Cannot read {len(bad):,} of {plural(total, 'image')}, and {rule}: "
            f"{some([f'{item.path} ({item.reason})' for item, _ in bad])}. "
            "Repair or remove them; `vision-cli data check` lists them all."
        )
    if not len(catalog):
        left_out = some([f"{item.path} ({item.reason})" for item in catalog.skipped], 3)
        raise VisionError(f"The dataset has no labelled images.{left_out and f' Left out: {left_out}.'}")


def _plain(value: Any) -> Any:
    """A NumPy or torch scalar as the Python value in it."""
    return value.item() if hasattr(value, "item") else value


def class_name(label: object) -> str:
    """A label as text. macOS writes accents decomposed and Windows composed, and both are one class."""
    return "" if label is None else storable(unicodedata.normalize("NFC", str(_plain(label))).strip())


def _split_code(split: str | None) -> int:
    if not split:
        return NO_SPLIT
    if name := split_named(split):
        return SPLITS.index(name)
    raise VisionError(f"'{split}' is not a split. Expected train, val or test.")


def _collect(
    plugin: Plugin, options: dict[str, Any], root: Path | None, progress: Progress
) -> tuple[list[Sample], list[Skipped], list[str], list[GroupHint]]:
    samples, skipped, notes, hints = [], [], [], []
    progress("listing", 0, 0)
    for item in call(plugin, options, root=root):
        if isinstance(item, Sample):
            samples.append(item)
            if len(samples) % 256 == 0:
                progress("listing", len(samples), 0)
        elif isinstance(item, Skipped):
            skipped.append(item)
        elif isinstance(item, Note):
            notes.append(item.text)
        elif isinstance(item, GroupHint):
            hints.append(item)
        else:
            raise VisionError(
                f"The dataset '{plugin.name}' yielded a {type(item).__name__}. Yield Sample(image, label)."
            )
    return samples, skipped, notes, hints


def _ids(samples: list[Sample], root: Path | None) -> list[str]:
    base = os.path.join(root if root.is_dir() else root.parent, "") if root else ""

    def default(position: int, image: Any) -> str:
        is_path = isinstance(image, str | os.PathLike)
        return str(image).removeprefix(base) if is_path else f"#{position:07}"

    ids = [default(i, s.image) if s.id is None else str(s.id) for i, s in enumerate(samples)]
    if len(set(ids)) < len(ids):
        values, counts = np.unique(np.array(ids, object), return_counts=True)
        twice = some(list(values[counts > 1]))
        raise VisionError(
            f"The dataset lists these samples more than once: {twice}. Give each Sample an id of its own."
        )
    return ids


def _look_alikes(classes: list[str]) -> list[str]:
    by_key: dict[str, list[str]] = {}
    for name in classes:
        by_key.setdefault(re.sub(r"[\s_]|\.$", "", unicodedata.normalize("NFKC", name).casefold()), []).append(name)
    return [
        f"The classes {' and '.join(map(repr, alike))} look alike but are kept apart. "
        f"To merge them: {quoted('--rename-class', f'{alike[1]}={alike[0]}')}"
        for alike in by_key.values()
        if len(alike) > 1
    ]


def _lost_contrast(catalog: Catalog) -> list[str]:
    """Whether very bright files are faults or the very thing to learn, only their owner knows."""
    if (scale := catalog.value_range) is None:
        return []
    low, high = catalog.facts["low"], catalog.facts["high"]
    shared, notes = f"All deep images share the scale {scale[0]:g} to {scale[1]:g}", []
    if beyond := catalog.ids[(low < scale[0]) | (high > scale[1])].tolist():
        notes.append(f"{shared}. So that they keep their contrast, it leaves out the far values of {some(beyond, 3)}.")
    levels = round(255 * float(np.nanmedian(high - low)) / (scale[1] - scale[0]))
    if levels < _FEW_LEVELS:
        notes.append(
            f"{shared}, which leaves a typical one only {plural(levels, 'level')} of 255. "
            f"{catalog.ids[np.nanargmax(high - low)]} has the widest values. If a marker or a fault causes them, "
            "clip or remove such files."
        )
    return notes
