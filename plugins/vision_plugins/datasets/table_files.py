"""Finding the files that may hold labels. Every layout has to know when one is there."""

import os
from contextlib import suppress
from pathlib import Path

SUFFIXES = (".csv", ".tsv", ".xlsx")


def tables_in(folder: Path) -> list[Path]:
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
