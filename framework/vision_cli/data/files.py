"""Finding the images below a folder."""

import errno
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from operator import attrgetter
from pathlib import Path

from vision_cli.errors import VisionError
from vision_cli.paths import exists
from vision_cli.registry.contracts import Skipped
from vision_cli.spec import SplitName

IMAGE_SUFFIXES = frozenset({
    "jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "bmp", "gif", "tif", "tiff", "webp",
    "avif", "avifs", "heic", "heif", "hif", "ppm", "pgm", "pbm", "pnm", "jp2",
})  # fmt: skip
# What people and their tools keep beside images. These are passed over without a word.
_SIDE_SUFFIXES = frozenset({
    "txt", "md", "rst", "csv", "tsv", "xlsx", "json", "jsonl", "xml", "xmp", "aae", "yaml", "yml", "toml",
    "ini", "db", "py", "ipynb", "log",
})  # fmt: skip
_JUNK = re.compile(r"\..*|__macosx|__pycache__|@eadir|\$recycle\.bin|lost\+found|icon\r", re.IGNORECASE)
_PAPERWORK = re.compile(r"(readme|licen[cs]e|copying)\b", re.IGNORECASE)
_SPLIT_WORDS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}


@dataclass(frozen=True)
class ImageTree:
    """The names of the images in each folder that has any, keyed by the folder's parts below the root."""

    root: Path
    folders: dict[tuple[str, ...], list[str]]
    skipped: list[Skipped]

    def files(self, folder: tuple[str, ...]) -> list[tuple[str, str]]:
        """The path, and the path relative to the root, of each image directly in a folder."""
        below = "".join(f"{part}/" for part in folder)
        base = os.path.join(self.root, below)
        return [(base + name, below + name) for name in self.folders[folder]]


def split_named(name: str) -> SplitName | None:
    """The split that a name such as 'Validation', 'test1' or 'seg_train' stands for."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    stems = (word.removesuffix("set").removesuffix("data") for word in words)
    found = {_SPLIT_WORDS[stem] for stem in stems if stem in _SPLIT_WORDS}
    return "train" if found == {"train", "val"} else found.pop() if len(found) == 1 else None


def find_images(root: Path, ignore: Sequence[Path] = ()) -> ImageTree:
    """Walk a folder, following links but reading no folder twice. Files with odd endings are judged by content."""
    if not (exists(root) and root.is_dir()):
        raise VisionError(
            f"{root} is not a folder. Expected a folder of images, a .zip or .tar archive, or a .csv, .tsv or "
            ".xlsx table."
        )
    tree = ImageTree(root, {}, [])
    for parts, files in walk(root, ignore, tree.skipped):
        images = []
        for file in files:
            name = file.name
            suffix = name.rpartition(".")[2].lower() if "." in name else ""
            if suffix in IMAGE_SUFFIXES:
                images.append(name)
            elif suffix not in _SIDE_SUFFIXES and not _PAPERWORK.match(name):
                from vision_cli.data.decode import looks_like_an_image

                if looks_like_an_image(file.path):
                    images.append(name)
                else:
                    reason = "not an image" if os.path.exists(file) else "a broken link"
                    tree.skipped.append(Skipped("/".join((*parts, name)), reason))
        if images:
            tree.folders[parts] = images
    return tree


def walk(
    root: Path, ignore: Sequence[Path] = (), repeated: list[Skipped] | None = None
) -> Iterator[tuple[tuple[str, ...], list[os.DirEntry[str]]]]:
    """Each folder's parts below the root, and what it holds that is neither a folder nor junk.

    Each folder comes once. Further links to it are added to `repeated`.
    """
    visited = {(status.st_dev, status.st_ino) for status in map(os.stat, ignore)}
    waiting: list[tuple[str, ...]] = [()]
    links = deque[tuple[str, ...]]()  # Followed last, so that a folder goes by its own name if it has one here.
    while waiting or links:
        parts = waiting.pop() if waiting else links.popleft()
        path = root.joinpath(*parts)
        try:
            status = path.stat()
            if (identity := (status.st_dev, status.st_ino)) in visited:
                if repeated is not None and path.is_symlink():
                    repeated.append(Skipped("/".join(parts), "a link to a folder that is read already"))
                continue
            visited.add(identity)
            with os.scandir(path) as listing:
                entries = sorted(
                    (entry for entry in listing if not _JUNK.fullmatch(entry.name)), key=attrgetter("name")
                )
        except OSError as error:
            # Passing over it could lose a whole class.
            raise VisionError(f"Cannot read the folder {path}: {error.strerror}.") from None
        yield parts, list(filterfalse(_is_folder, entries))
        folders = list(filter(_is_folder, entries))
        waiting += [(*parts, folder.name) for folder in reversed(folders) if not folder.is_symlink()]
        links += [
            (*parts, folder.name)
            for folder in folders
            if folder.is_symlink() and not path.resolve().is_relative_to(os.path.realpath(folder))
        ]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno == errno.ELOOP:  # A link to itself.
            return False
        raise VisionError(f"Cannot follow the link {entry.path}: {error.strerror}.") from None
