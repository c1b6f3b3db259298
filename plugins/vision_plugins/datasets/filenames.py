"""Labels in the file names, as in cat.0.jpg."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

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
from vision_plugins.datasets.layouts import inside_splits, split_of, tables_near
from vision_plugins.datasets.table.grouping import hints_beside

# A label with a letter in it, then numbers, then perhaps the mark of a copy.
PATTERN = r"^(.*?[^\W\d_].*?)(?:[._ -]+\d+)*[._ -]+\(?\d+\)?(?: ?\(\d+\)| (?:- )?[Cc]opy(?: \d+)?)?\.[^.]+$"
# What cameras and scripts call their files. These are no labels.
_NOT_LABELS = re.compile(r"(?i)(img|image|dscn?|dscf|pxl|dji|gopr|whatsapp)(\b|_).*")


def _compiles(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"not a regular expression ({error})") from None
    if not groups:
        raise ValueError("it needs a group in brackets around the label, as in ^([a-z]+)")
    return pattern


def _label(pattern: re.Pattern[str], name: str) -> str | None:
    match = pattern.search(name)
    return match and match["label" if "label" in pattern.groupindex else 1]


def _recognises(root: Path) -> bool:
    """Whether the names say more than the folders do."""
    if not root.is_dir():
        return False
    home, tables = tables_near(root)
    if tables and not inside_splits(home, tables):
        return False
    for _, folders, _ in os.walk(root, followlinks=False):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        if sum(split_named(name) is None for name in folders) > 1:  # Class folders. Seen without listing them.
            return False
    tree, pattern = find_images(root), re.compile(PATTERN)
    if any(split_named(parts[-1]) is None for parts in tree.folders if parts) and len(tree.folders) > 1:
        return False
    names = max(tree.folders.values(), key=len, default=[]) if len(_splits(tree)) < 2 else _training_names(tree)
    labels = Counter(label for name in names if (label := _label(pattern, name)) and not _NOT_LABELS.fullmatch(label))
    return len(labels) > 1 and labels.total() > len(names) / 2 and labels.total() >= 2 * len(labels)


def _splits(tree: ImageTree) -> dict[tuple[str, ...], str]:
    named = {parts: split_of(parts) for parts in tree.folders}
    return {parts: split for parts, split in named.items() if split}


def _training_names(tree: ImageTree) -> list[str]:
    return [name for parts, split in _splits(tree).items() if split == "train" for name in tree.folders[parts]]


@dataset_plugin(recognises=_recognises)
def filenames(
    root: Path, pattern: Annotated[str, AfterValidator(_compiles)] = PATTERN
) -> Iterator[Sample | Skipped | Note | GroupHint]:
    """Labels in the file names, as in cat.0.jpg or dog_12.png. The pattern's first group is the label."""
    tree, compiled = find_images(root), re.compile(pattern)
    splits = _splits(tree)
    found = [
        (path, name, _label(compiled, name.rpartition("/")[2]), splits.get(parts))
        for parts in tree.folders
        for path, name in tree.files(parts)
    ]
    if not any(label for _, _, label, _ in found):
        example = f"'{found[0][1]}' and the other names hold no label" if found else "There are no images"
        raise VisionError(f"{example} in {root}. Expected names such as cat.0.jpg, or give -D pattern='^([a-z]+)'.")
    yield Note("Layout: labels in the file names.")
    yield from tree.skipped
    yield from hints_beside(root)
    for path, name, label, split in found:
        if label and not (pattern == PATTERN and _NOT_LABELS.fullmatch(label)):
            yield Sample(path, label, split, None, name)
        else:
            yield Skipped(
                name,
                f"named by a camera: '{label}' is no label without -D pattern" if label else "no label in its name",
            )
