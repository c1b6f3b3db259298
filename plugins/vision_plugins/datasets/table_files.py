"""Finding the files that may hold labels. Every layout has to know when one is there."""

import os
import re
from contextlib import suppress
from pathlib import Path

SUFFIXES = (".csv", ".tsv", ".xlsx")
# Folders that only store images, and say nothing of their class.
STORAGE = re.compile(r"(?i)(.*[_ -])?((images?|imgs?)[_ -]?\d*|(part|batch|chunk|shard)[_ -]?\d+)")
_ANNOTATIONS = re.compile(r"(?i)annotations?|labels?|meta(data)?|csvs?")
_MOST_WRAPPERS = 4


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
