"""A folder per class, with or without train, val and test folders above them."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from vision_cli import (
    GroupHint,
    ImageTree,
    Note,
    Sample,
    Skipped,
    VisionError,
    dataset_plugin,
    find_images,
    split_named,
)
from vision_plugins.datasets.layouts import MASKS, STORAGE, class_of, tables_near
from vision_plugins.datasets.table.grouping import hints_beside

Parts = tuple[str, ...]
_BY_TABLE = " If a table holds the labels, give it as --data."
_BY_NAME = " If the names hold the labels, use --dataset filenames -D pattern='^([a-z]+)'."
_TRAIN_AND_VAL = re.compile("(?i)train.*val")


@dataset_plugin()
def folder(root: Path) -> Iterator[Sample | Skipped | Note | GroupHint]:
    """One folder per class, optionally inside train, val and test folders."""
    tree = find_images(root)
    expected = f"Expected one folder per class, such as {root / 'cats/1.jpg'}."
    if not tree.folders:
        raise VisionError(f"No images in {root}. {expected}")
    base = _unwrap(tree, ())
    splits = _split_folders(tree, base)
    homes = _homes(tree, base, splits) or {base: None}
    tables = sorted({path.name for path in tables_near(root)[1]})
    hint = f" If {' or '.join(tables)} holds the labels, use --dataset table -D file=NAME." if tables else ""
    if not any(_children(tree, home) for home in homes):
        raise VisionError(
            f"The images in {root.joinpath(*base)} are not in class folders. {expected}{hint or _BY_TABLE}{_BY_NAME}"
        )
    stored = [class_of([name]) for name in _children(tree, base) if STORAGE.search(name) or name.lower() == "test"]
    if tables and not splits and ("" in stored or len(set(stored)) < len(stored)):
        raise VisionError(f"The folders in {root} do not look like classes.{hint} If they are, move the tables away.")

    inner = not splits and _splits_inside_classes(tree, base)
    layout = f"{', '.join(splits)}, each with a folder per class" if splits else "a folder per class"
    yield Note(f"Layout: {layout}{', each with split folders' if inner else ''}{_below(base)}.{hint}")
    if not splits and not inner and len(shared := _in_every_class(tree, base)) > 1:
        yield Note(
            f"Every class holds the folders {', '.join(shared[:5])}. If those are the real classes, give --data "
            "one of the outer folders, or name these train, val and test."
        )
    yield from tree.skipped
    yield from hints_beside(root)
    with_images = {parts[:-1] for parts in tree.folders if parts and STORAGE.search(parts[-1])}
    for parts in tree.folders:
        home = next((home for home in homes if parts[: len(home)] == home), None)
        if home is None or parts == home:
            reason = "outside the split folders" if splits and home is None else "in no class folder, so unlabelled"
        elif inner and not any(map(split_named, parts[len(home) + 1 :][:1])):
            reason = "outside the split folders"
        elif len(parts) > len(home) + 1 and parts[-1].lower() in MASKS and parts[:-1] in with_images:
            reason = "a mask, beside a folder of images"
        else:
            label, split = parts[len(home)], parts[len(home) + 1] if inner else homes[home]
            yield from (Sample(path, label, split, None, name) for path, name in tree.files(parts))
            continue
        yield from (Skipped(name, reason) for _, name in tree.files(parts))


def _below(base: Parts) -> str:
    return f", inside {'/'.join(base)}" if base else ""


def _children(tree: ImageTree, base: Parts) -> list[str]:
    """The folders directly in `base` that have images somewhere below them."""
    depth = len(base)
    return sorted({parts[depth] for parts in tree.folders if len(parts) > depth and parts[:depth] == base})


def _unwrap(tree: ImageTree, base: Parts) -> Parts:
    """Step into a lone folder that holds further folders, as unpacked archives have."""
    while len(inside := _children(tree, base)) == 1 and _children(tree, (*base, inside[0])):
        if _is_plainly_a_split(inside[0]) and not _split_folders(tree, (*base, inside[0])):
            break
        base = (*base, inside[0])
    return base


def _is_plainly_a_split(name: str) -> bool:
    return name.isalpha() and split_named(name) is not None


def _split_folders(tree: ImageTree, base: Parts) -> dict[str, str]:
    """Tell split folders from classes such as bus, car and train."""
    names = _children(tree, base)
    splits: dict[str, str] = {name: split for name in names if (split := split_named(name))}
    if not splits:
        return {}
    apart = {name: split for name, split in splits.items() if not _TRAIN_AND_VAL.search(name)}
    if {"train", "val"} <= set(apart.values()):  # A folder of both would list each image twice.
        splits = apart
    classes = {name: set(_children(tree, _class_home(tree, (*base, name)))) for name in splits}
    if len(splits) == len(names):
        # Flat folders such as freight_train and passenger_train are classes.
        return splits if any(classes.values()) or len(set(splits.values())) == len(names) else {}
    # Beside other folders, a train folder full of classes is a split if there is another, if it shares
    # classes with one of them, or if the rest are plainly not classes.
    trained = {label for name in splits if splits[name] == "train" for label in classes[name]}
    others = [name for name in names if name not in splits]
    alike = any(len(trained & set(_children(tree, (*base, name)))) > 1 for name in others)
    spare = all(re.match(r"(?i)unlabell?ed|unsorted|pred|extra|sample|images?$", name) for name in others)
    return splits if len(trained) > 1 and (len(set(splits.values())) > 1 or alike or spare) else {}


def _homes(tree: ImageTree, base: Parts, splits: dict[str, str]) -> dict[Parts, str | None]:
    """Where the class folders are, for each split."""
    homes: dict[Parts, str | None] = {}
    for name, split in splits.items():
        within = _split_folders(tree, (*base, name)) if _TRAIN_AND_VAL.search(name) else {}
        homes |= _homes(tree, (*base, name), within) or {_class_home(tree, (*base, name)): split}
    return homes


def _class_home(tree: ImageTree, split: Parts) -> Parts:
    """A split's folder, or the wrapper inside it, as in train/train/cats and train/images/cats."""
    inside = _children(tree, split)
    wrapped = len(inside) == 1 and inside[0].lower() in (split[-1].lower(), "images", "data")
    return (*split, inside[0]) if wrapped and _children(tree, (*split, inside[0])) else split


def _inside_classes(tree: ImageTree, base: Parts) -> Counter[str]:
    """The names of the folders directly inside the classes, and how many classes have each."""
    depth = len(base)
    return Counter(name for _, name in {parts[depth : depth + 2] for parts in tree.folders if len(parts) > depth + 1})


def _in_every_class(tree: ImageTree, base: Parts) -> list[str]:
    classes = len(_children(tree, base))
    shared = (name for name, count in _inside_classes(tree, base).items() if count == classes)
    return sorted(name for name in shared if name[0].isalpha() and not STORAGE.search(name))


def _splits_inside_classes(tree: ImageTree, base: Parts) -> bool:
    """Whether the layout is cats/train, cats/test and so on."""
    below = _inside_classes(tree, base)
    splits = [name for name in below if _is_plainly_a_split(name) or (below[name] > 1 and split_named(name))]
    return len(set(map(split_named, splits))) > 1 and sum(below[name] for name in splits) > below.total() / 2
