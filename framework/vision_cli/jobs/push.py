"""Uploading a dataset among the artifacts, as one tar named by its content."""

import hashlib
import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vision_cli.data.files import walk
from vision_cli.data.parallel import spread_images
from vision_cli.data.progress import Progress
from vision_cli.data.sources import ARCHIVE_SUFFIXES
from vision_cli.errors import VisionError
from vision_cli.store.artifacts import Artifacts


@dataclass(frozen=True)
class Pushed:
    url: str
    files: int
    bytes: int
    uploaded: bool


def _files(folder: Path) -> Iterator[tuple[str, str]]:
    for parts, entries in walk(folder):
        yield from (("/".join((*parts, entry.name)), entry.path) for entry in entries if _is_file(entry))


def _is_file(entry: os.DirEntry[str]) -> bool:
    """A file that cannot be examined must stop the upload, not go missing from it."""
    return os.path.isfile(entry) if entry.is_symlink() else entry.is_file()


def _digest(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").digest()


def push(source: Path, artifacts: Artifacts, progress: Progress) -> Pushed:
    suffix = next((s for s in ARCHIVE_SUFFIXES if source.is_file() and source.name.lower().endswith(s)), None)
    if not source.is_dir() and suffix is None:
        raise VisionError(
            f"{source} is not a folder or an archive. For a table, push the folder that holds it and its images."
        )
    files = {".": str(source)} if suffix else dict(_files(source))
    names, paths = list(files), list(files.values())
    if not paths:
        raise VisionError(f"There are no files in {source}.")
    content, stamps = hashlib.sha256(), list(map(os.stat, paths))
    for done, (name, digest) in enumerate(zip(names, spread_images(_digest, paths), strict=True)):
        progress("hashing", done, len(paths))
        content.update(os.fsencode(name) + b"\0" + digest)

    target = f"data/{content.hexdigest()[:32]}{suffix or '.tar'}"
    uploaded = not artifacts.exists(target)
    if uploaded:
        with artifacts.writing(target) as file:
            if suffix:
                with open(source, "rb") as archive:
                    while block := archive.read(2**23):
                        progress("uploading", archive.tell(), stamps[0].st_size)
                        file.write(block)
            else:
                with tarfile.open(fileobj=file, mode="w|", format=tarfile.GNU_FORMAT) as tar:
                    for done, (path, name, stamp) in enumerate(zip(paths, names, stamps, strict=True)):
                        progress("uploading", done, len(paths))
                        member = tarfile.TarInfo(name)
                        member.size = stamp.st_size
                        with open(path, "rb") as data:
                            tar.addfile(member, data)
            for path, stamp in zip(paths, stamps, strict=True):
                if os.stat(path).st_ctime_ns != stamp.st_ctime_ns:
                    raise VisionError(f"{path} changed during the upload. Push again.")
    location = artifacts.location(target)
    url = location if artifacts.remote else f"file://{location}"
    return Pushed(url, len(paths), sum(stamp.st_size for stamp in stamps), uploaded)
