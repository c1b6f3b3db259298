"""Finding the image that a table's cell names."""

import os
import posixpath
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from vision_cli import find_images, split_named
from vision_plugins.datasets.layouts import class_of, split_of


def _key(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


class Images:
    """The images below a folder, by their path relative to it."""

    def __init__(self, folder: Path) -> None:
        tree = find_images(folder)
        self.folder, self.skipped = folder, tree.skipped
        self._strip_folders = True
        self.paths = {name: path for parts in tree.folders for path, name in tree.files(parts)}
        # What each folder's images would be labelled, if the folders were the labels.
        self._classes = {"/".join(parts): class_of(parts) for parts in tree.folders}
        self.class_folders = {folder for folder, label in self._classes.items() if label}
        self.has_splits = len(set(map(split_of, tree.folders)) - {None}) > 1
        self.has_classes = len(set(self._classes.values()) - {""}) > 1
        # By every ending of the path, with the extension and without: a/b.jpg, b.jpg, a/b and b.
        self._by_ending: dict[str, list[str]] = {}
        for name in self.paths:
            for form in dict.fromkeys((key := _key(name), posixpath.splitext(key)[0])):
                while form:
                    self._by_ending.setdefault(form, []).append(name)
                    form = form.partition("/")[2]

    def class_of(self, name: str) -> str:
        return self._classes.get(posixpath.dirname(name), "")

    def allow_prefixes(self, cells: Sequence[str]) -> None:
        """If most rows name images as they lie here, one with other folders in front names a missing file."""
        self._strip_folders = False
        self._strip_folders = sum(bool(self.named(cell)) for cell in cells) <= len(cells) / 2

    def split_around(self, table: Path) -> str:
        """The split whose folder, among the images, holds a table. Empty if there is none."""
        return (self.folder in table.parent.parents and split_named(table.parent.name)) or ""

    def split_named_for(self, table: Path) -> str:
        return split_named(table.stem) or self.split_around(table)

    def path(self, name: str) -> str:
        return self.paths.get(name) or os.path.join(self.folder, name)

    def named(self, cell: str) -> list[str]:
        """The images that a cell could mean."""
        if cell in self.paths or not cell:
            return [cell] if cell else []
        text = posixpath.normpath(cell.replace("\\", "/"))
        if text.startswith(("/", "../")) and os.path.isfile(full := os.path.join(self.folder, text)):
            return [os.path.relpath(full, self.folder)]
        found = self._by_ending.get(_key(text), [])
        # A path from another machine ends with the whole path that the image has here.
        foreign = self._strip_folders or text.startswith("/") or ":" in text
        while not found and foreign and "/" in text:
            text = text.partition("/")[2]
            found = [name for name in self._by_ending.get(_key(text), []) if name.count("/") == text.count("/")]
        if len(found) > 1:  # Letter case counts only where it tells files apart.
            found = [name for name in found if text in unicodedata.normalize("NFC", name)] or found
        return found


def narrowed(names: list[str], hints: Sequence[str]) -> list[str]:
    """Choose among folders by hints, such as the row's split."""
    for hint in filter(None, hints) if len(names) > 1 else ():
        names = [name for name in names if _is_in(name, hint)] or names
    return names


def _is_in(name: str, hint: str) -> bool:
    split = split_named(hint)
    return any(
        _key(folder) == _key(hint) or (split and split_named(folder) == split) for folder in name.split("/")[:-1]
    )
