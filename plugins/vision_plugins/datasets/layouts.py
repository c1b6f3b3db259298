"""What the folder, file-name and table layouts must agree on: where tables lie, and what folders' names mean."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vision_cli import split_named

SUFFIXES = (".csv", ".tsv", ".xlsx")
# Ends the name of a folder that stores images, as in images, cat_images and part_1.
STORAGE = re.compile(r"(?i)(^|[_ -])((images?|imgs?)[_ -]?\d*|(part|batch|chunk|shard)[_ -]?\d+)$")
MASKS = ("mask", "masks")
_ANNOTATIONS = re.compile(r"(?i)annotations?|labels?|meta(data)?|csvs?")
_MOST_WRAPPERS = 4


def split_of(parts: Sequence[str]) -> str | None:
    """The split that a folder lies in. A plain name counts first, as in train_val/val and train/test_tube."""
    plain = [part for part in reversed(parts) if part.isalpha()]
    return next(filter(None, map(split_named, [*plain, *parts])), None)


def class_of(parts: Sequence[str]) -> str:
    """The name that would be a folder's label, if folders are labels. Empty if nothing in its path could be."""
    inner_masks = len(parts) > 1 and parts[-1].lower() in MASKS
    names = (STORAGE.sub("", part) for part in reversed(parts[:-1] if inner_masks else parts))
    return next((name for name in names if name and not split_named(name)), "")


def tables_near(root: Path) -> tuple[Path, list[Path]]:
    """The top of a dataset, inside any wrappers, and the tables there, or else in its annotations or its splits."""
    for _ in range(_MOST_WRAPPERS):
        with os.scandir(root) as entries:
            folders = [Path(entry) for entry in entries if not entry.name.startswith((".", "__")) and _is_dir(entry)]
        aside = [folder for folder in folders if _ANNOTATIONS.fullmatch(folder.name)]
        splits = [folder for folder in folders if split_named(folder.name)]
        several = len({split_named(folder.name) for folder in splits}) > 1  # A lone train may be a class.
        if (tables := _tables_in(root) or _tables_in(*aside) or _tables_in(*splits * several)) or len(folders) != 1:
            break
        root = folders[0]
    return root, tables


def inside_splits(home: Path, tables: list[Path]) -> bool:
    """Whether `tables_near` found these in split folders, where a table is often about something else."""
    return any(path.parent != home and split_named(path.parent.name) for path in tables)


def _is_dir(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # A link to itself would raise.


def _tables_in(*folders: Path) -> list[Path]:
    """Those directly in the folders, less hidden files, Excel's lock files and saved predictions."""
    paths = (folder / name for folder in folders for name in os.listdir(folder) if name.lower().endswith(SUFFIXES))
    return sorted(path for path in paths if path.name[0] not in ".~" and path.is_file() and not _holds_guesses(path))


def _holds_guesses(path: Path) -> bool:
    """Saved predictions must never be taken for the truth, unless the user names that very file."""
    if "submission" in path.name.lower():
        return True
    with suppress(OSError), open(path, "rb") as file:  # Class folders beside an unreadable table still train.
        return file.read(32).startswith((b"path,label,confidence,", b"split,sample,label,predicted,"))
    return False
