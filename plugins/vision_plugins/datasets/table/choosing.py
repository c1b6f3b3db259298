"""Deciding which table holds the labels, and whether the folders do instead."""

from collections.abc import Iterable
from pathlib import Path

from vision_cli import Sample, VisionError, split_named
from vision_plugins.datasets.table import columns
from vision_plugins.datasets.table.matching import Images
from vision_plugins.datasets.table.reading import readings
from vision_plugins.datasets.table_files import STORAGE, SUFFIXES, tables_near

OR_FOLDERS = " If the folders are the labels, use --dataset folder."


def class_like(names: Iterable[str]) -> set[str]:
    """The folders that hold these images, where their names could be labels."""
    folders = {_folder_of(name) for name in names}
    return {folder for folder in folders if not split_named(folder) and not STORAGE.fullmatch(folder)}


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0].rpartition("/")[2]


def _naming_images(tables: list[Path], files: Images, encoding: str) -> list[Path]:
    """Among several tables, such as a list of classes and one of labels, those that are about the images."""
    return tables if len(tables) < 2 else [path for path in tables if columns.top_names_images(path, encoding, files)]


def recognises(root: Path) -> bool:
    if root.is_file():
        return root.suffix.lower() in SUFFIXES
    home, tables = tables_near(root)
    if not tables:
        return False
    files = Images(home)
    return any(_beats_the_folders(path, files) for path in _naming_images(tables, files, "utf-8"))


def _beats_the_folders(path: Path, files: Images) -> bool:
    try:
        rows = columns.choose_reading(path, readings(path, "utf-8"), files)
    except VisionError:  # It may well hold the labels, so the user should hear what is wrong with it.
        return True
    named = columns.images_named(rows, files)
    if len(class_like(files.paths)) < 2:
        return bool(named)
    # One that only repeats the folders' names, and leaves whole folders out, would lose a split.
    repeats = all(_folder_of(name) in cells for name, cells in named.items())
    covered = {name.rpartition("/")[0] for name in named}
    if repeats and class_like(name for name in files.paths if name.rpartition("/")[0] not in covered):
        return False
    # A short list of class numbers can name files such as 1.jpg by chance.
    return len(named) > len(files.paths) / 2


def choose(root: Path, file: str | None, images: str | None, encoding: str) -> tuple[Path, Images]:
    """The table, and the images that it may name."""
    home, found = (root.parent, [root]) if root.is_file() else tables_near(root)
    if file is not None:
        found = [path for path in found if path.name == file or path == root / file]
        if (root / file).is_file() and root / file not in found:
            home, found = (root / file).parent, [root / file]
    if not found:
        raise VisionError(f"{root} holds no such table. Name the one with the labels: -D file=NAME.")
    files = Images(home if images is None else found[0].parent / images)
    if len(found := _naming_images(found, files, encoding) or found) > 1:
        names = " and ".join(path.name for path in found)
        raise VisionError(f"{root} holds {names}. Name the one with the labels: -D file=NAME.{OR_FOLDERS}")
    return found[0], files


def refuse_rival_folders(path: Path, listed: dict[str, list[Sample]]) -> None:
    """A table of photographers, lying in a folder of classes, should not quietly become the labels."""
    folders = class_like(listed)
    pairs = {(_folder_of(name), samples[0].label) for name, samples in listed.items() if _folder_of(name) in folders}
    if len(pairs) > len(folders) > 1:
        raise VisionError(
            f"Both {path.name} and the folders could be the labels. Add -D file={path.name}, or --dataset folder."
        )
