"""Deciding which table holds the labels, and whether the folders do instead."""

import posixpath
import re
from pathlib import Path

from vision_cli import VisionError, quoted, split_named
from vision_plugins.datasets.layouts import SUFFIXES, inside_splits, tables_near
from vision_plugins.datasets.table import columns, grouping
from vision_plugins.datasets.table.matching import Images
from vision_plugins.datasets.table.reading import readings
from vision_plugins.datasets.table.rows import Listed

Rows = dict[str, list[str]]  # The cells of the row that names each image.
OR_FOLDERS = " If the folders are the labels, use --dataset folder."


def _naming_images(tables: list[Path], files: Images, encoding: str) -> list[Path]:
    """Among several tables, such as a list of classes and one of labels, those that are about the images."""
    return tables if len(tables) < 2 else [path for path in tables if columns.may_name_images(path, encoding, files)]


def _one_per_split(tables: list[Path], files: Images) -> bool:
    """As train.csv and test.csv are, or train/labels.csv and test/labels.csv, but not train.csv and test_preds.csv."""
    splits = set(map(files.split_named_for, tables))
    alike = len({tuple(word for word in columns.words(path.stem) if not split_named(word)) for path in tables}) == 1
    return alike and len(splits) == len(tables) > 1 and "train" in splits and "" not in splits


def recognises(root: Path) -> bool:
    if root.is_file():
        return root.suffix.lower() in SUFFIXES
    home, tables = tables_near(root)
    if not tables:
        return False
    files = Images(home)
    if files.has_classes and tables[0].parent != home:  # Beside classes, annotations are boxes and the like.
        return False
    if inside_splits(home, tables):
        return any(
            files.split_named_for(path) == "train" and columns.may_name_images(path, "utf-8", files, labelled=True)
            for path in tables
        )
    named = {}
    for path in _naming_images(tables, files, "utf-8"):
        try:
            rows = columns.choose_reading(path, readings(path, "utf-8"), files)
        except VisionError:  # It may well hold the labels, so the user should hear what is wrong with it.
            return True
        if files.has_classes and rows and grouping.only_describes(path, rows, files):
            continue
        named[path] = columns.images_named(rows, files, files.split_named_for(path) or path.stem)
    if not files.has_classes:
        return any(named.values())
    if _one_per_split(list(named), files) and not files.has_splits:  # Only the tables know the split.
        most = sum(map(len, named.values())) > len(files.paths) / 2
        if most and all(_follows_folders(path, rows, files) for path, rows in named.items()):
            return True
    # A short list of class numbers can name files such as 1.jpg by chance.
    large = [path for path in named if len(named[path]) > len(files.paths) / 2]
    return any(not (_partial(named, path, files) and _follows_folders(path, named[path], files)) for path in large)


def _partial(named: dict[Path, Rows], path: Path, files: Images) -> bool:
    """Whether a table leaves whole class folders out, or shares the images with other tables."""
    return len(named) > 1 or bool(files.class_folders - set(map(posixpath.dirname, named[path])))


def _follows_folders(path: Path, rows: Rows, files: Images) -> bool:
    """Whether a table is about one class, or has a column that says just what the folders say."""
    classes = list(map(files.class_of, rows))
    if len(kinds := set(classes)) == 1:
        return bool(classes[0]) and (classes[0] in path.name or all(classes[0] in cells for cells in rows.values()))
    return any(
        len(set(column)) == len(set(zip(column, classes, strict=True))) == len(kinds)
        for column in zip(*rows.values(), strict=False)
    )


def choose(root: Path, file: str | None, images: str | None, encoding: str) -> tuple[list[Path], Images]:
    """The table, or one for each split with train's first, and the images that they may name."""
    home, found = (root.parent, [root]) if root.is_file() else tables_near(root)
    if file is not None:
        found = [path for path in found if path.name == file or path == root / file]
        if (root / file).is_file() and root / file not in found:
            home, found = (root / file).parent, [root / file]
    if not found:
        raise VisionError(f"{root} holds no such table. Name the one with the labels: -D file=NAME.")
    files = Images(home if images is None else found[0].parent / images)
    apart = images is not None and len({path.parent for path in found}) > 1  # Each would mean another folder.
    found = found if apart else _naming_images(found, files, encoding) or found
    if apart or (len(found) > 1 and not _one_per_split(found, files)):
        names = " and ".join(str(path.relative_to(root)) for path in found)
        raise VisionError(f"{root} holds {names}. Name the one with the labels: -D file=NAME.{OR_FOLDERS}")
    return sorted(found, key=lambda path: files.split_named_for(path) != "train"), files


def refuse_rival_folders(path: Path, title: str, listed: Listed, files: Images) -> None:
    """A table of photographers, lying in a folder of classes, should not quietly become the labels."""
    pairs = {(folder, samples[0].label) for name, samples in listed.items() if (folder := files.class_of(name))}
    folders = {folder for folder, _ in pairs}
    numbered = len({re.sub(r"\d", "", folder) for folder in folders}) == 1  # As shards and sites are.
    if len(pairs) > len(folders) > 1 and not columns.says_labels(title, plainly=not numbered):
        raise VisionError(
            f"Both {path.name} and the folders could be the labels. Add {quoted('-D', f'file={path.name}')}, or "
            "--dataset folder."
        )
