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
    """The top of a dataset, inside any wrappers, and the tables there or in its folder of annotations."""
    for _ in range(_MOST_WRAPPERS):
        with os.scandir(root) as entries:
            folders = [Path(entry) for entry in entries if not entry.name.startswith((".", "__")) and _is_dir(entry)]
        aside = (folder for folder in sorted(folders) if _ANNOTATIONS.fullmatch(folder.name))
        if (tables := _tables_in(root) or [t for folder in aside for t in _tables_in(folder)]) or len(folders) != 1:
            break
        root = folders[0]
    return root, tables


def _is_dir(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # A link to itself would raise.


def _tables_in(folder: Path) -> list[Path]:
    """Those directly in a folder, less hidden files, Excel's lock files and saved predictions."""
    names = (name for name in os.listdir(folder) if name.lower().endswith(SUFFIXES) and name[0] not in ".~")
    return sorted(path for name in names if (path := folder / name).is_file() and not _holds_guesses(path))


def _holds_guesses(path: Path) -> bool:
    """Saved predictions must never be taken for the truth, unless the user names that very file."""
    if "submission" in path.name.lower():
        return True
    with suppress(OSError), open(path, "rb") as file:  # Class folders beside an unreadable table still train.
        return file.read(32).startswith((b"path,label,confidence,", b"split,sample,label,predicted,"))
    return False
