"""Turning what `--data` names into a local path: archives are unpacked and URLs fetched, into the cache."""

import hashlib
import os
import shutil
import socket
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import batched
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from vision_cli.data.cache import Cache, hold
from vision_cli.data.outages import reaching
from vision_cli.data.progress import Progress
from vision_cli.errors import VisionError
from vision_cli.paths import exists

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tzst")
MAX_ENTRIES = 5_000_000
MAX_UNPACKED_BYTES = 500 * 10**9
# Even raw bitmaps seldom shrink tenfold, but a small archive may hold nothing but flat drawings.
MAX_RATIO, RATIO_APPLIES_FROM = 200, 10**9

_held: dict[Path, int] = {}  # Folders that this process reads from, which eviction must leave alone.


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]


def local_root(data: str, cache: Cache, progress: Progress) -> Path:
    if "://" in data and not data.startswith("file://"):
        path = _fetched(data, cache, progress)
    else:
        path = Path(data.removeprefix("file://"))
    if not exists(path):
        raise VisionError(
            f"{path} does not exist on {socket.gethostname()}. Mount it there, or upload it with "
            "`vision-cli data push PATH` and submit the URL that this prints."
        )
    if not (path.is_file() and path.name.lower().endswith(ARCHIVE_SUFFIXES)):
        return path
    status = path.stat()
    key = f"{path}{status.st_size}{status.st_mtime_ns}{status.st_ctime_ns}"
    return _entry(key, cache, lambda folder: _unpack(path, folder, cache, progress))


def _entry(key: str, cache: Cache, fill: Callable[[Path], int]) -> Path:
    """The cache's folder for a key, filled now if no one has done so. `fill` returns the bytes written."""
    name = hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
    for path in cache.path("unpacked").glob(f"{name}-*"):
        with suppress(FileNotFoundError):
            return _keep(path)
    with cache.building("unpacked", folder=True) as scratch:
        path = scratch.with_name(f"{name}-{fill(scratch)}")
        os.sync()
        with suppress(OSError):  # Another job finished the same entry first.
            scratch.rename(path)
        return _keep(path)


def _keep(path: Path) -> Path:
    if path not in _held or not path.exists():
        _held[path] = hold(path)
    return path


def _fetched(url: str, cache: Cache, progress: Progress) -> Path:
    import fsspec

    with reaching("list", url):
        filesystem, root = fsspec.url_to_fs(url, use_listings_cache=False)
        files = {k: v for k, v in filesystem.find(root, detail=True).items() if not k.endswith("/")}
    if not files:
        raise VisionError(f"There is nothing at {url}.")
    single = list(files) == [root]
    file_name = PurePosixPath(root).name

    def fetch(folder: Path) -> int:
        total = sum(info["size"] for info in files.values())
        _reserve(total, url, cache)
        if single:  # Perhaps a very large archive, which must not look like a hung job.
            with reaching("download", url), filesystem.open(root) as source, open(folder / file_name, "wb") as target:
                while block := source.read(2**25):
                    progress("downloading", target.tell() + target.write(block), total)
            return int(total)
        for done, chunk in enumerate(batched(sorted(files), 256, strict=False)):
            progress("downloading", 256 * done, len(files))
            with reaching("download", url):
                filesystem.get(
                    list(chunk), [str(_inside(folder, name.removeprefix(root + "/"), url)) for name in chunk]
                )
        return int(total)

    versions = [(name, info["size"], info.get("ETag") or info.get("mtime")) for name, info in files.items()]
    folder = _entry(f"{url}{sorted(versions)}", cache, fetch)
    return folder / file_name if single else folder


def _reserve(size: int, source: object, cache: Cache) -> None:
    cache.make_room(size)
    if size > cache.free_disk():
        raise VisionError(
            f"{source} needs {size / 1e9:.1f} GB in {cache.root}, which has too little room. "
            "Free some, or set VISION_CACHE_DIR to a larger disk."
        )


def _inside(folder: Path, name: str, source: object) -> Path:
    relative = PurePosixPath(name.replace("\\", "/").lstrip("/"))
    if ".." in relative.parts:
        raise VisionError(f"{source} holds '{name}', which points outside it. Nothing was unpacked.")
    (folder / relative).parent.mkdir(parents=True, exist_ok=True)
    return folder / relative


def _zip_name(info: zipfile.ZipInfo) -> str:
    # macOS and Linux write UTF-8 names without setting the flag that says so.
    # Where the two names differ, zipfile has taken the right one from an extra field.
    unmarked_unix = info.create_system == 3 and not info.flag_bits & 0x800 and info.filename == info.orig_filename
    return os.fsdecode(info.filename.encode("cp437")) if unmarked_unix else info.filename


def _members(archive: Path, check: Callable[[int, int], None]) -> Iterator[_Member]:
    """Each file in the archive, once `check` has passed the count and size up to and including it."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            infos = [info for info in zipped.infolist() if not info.filename.endswith(("/", "\\"))]
            check(len(infos), sum(info.file_size for info in infos))
            for info in infos:
                yield _Member(_zip_name(info), info.file_size, partial(zipped.open, info))
        return
    with tarfile.open(archive) as tar:
        size = 0
        for count, member in enumerate(tar, 1):
            # A link becomes a copy of what it points to in the archive, never a link on disk.
            linked = tar.extractfile(member) if member.islnk() else None
            length = linked.seek(0, os.SEEK_END) if linked else member.size
            check(count, size := size + length)
            if member.isfile() or linked:
                yield _Member(member.name, length, partial(tar.extractfile, member))
            elif member.issym():
                raise VisionError(
                    f"{archive} holds the link '{member.name}' in place of its files. Pack it with `tar -h`."
                )
        # tarfile takes a cut or a damaged header for the end. The true end is blocks of zeros.
        assert tar.fileobj is not None
        if tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE or any(tar.fileobj.read(2**20)):
            raise EOFError("it ends early")


def _unpack(archive: Path, folder: Path, cache: Cache, progress: Progress) -> int:
    packed, reserved, written = archive.stat().st_size, 0, 0
    most = min(MAX_UNPACKED_BYTES, max(RATIO_APPLIES_FROM, MAX_RATIO * packed))

    def check(count: int, size: int) -> None:
        nonlocal reserved
        if count > MAX_ENTRIES or size > most:
            raise VisionError(
                f"{archive} is past the limit for an archive of its size: {MAX_ENTRIES:,} entries and "
                f"{most / 1e9:.0f} GB unpacked. If you trust it, unpack it and give the folder."
            )
        if size > reserved:
            reserved = max(size, packed, int(reserved * 1.5))
            _reserve(reserved - written, archive, cache)

    try:
        for count, member in enumerate(_members(archive, check)):
            progress("unpacking", count, 0)
            source = member.open()
            assert source is not None
            with source, open(_inside(folder, member.name, archive), "wb") as target:
                shutil.copyfileobj(source, target)
            written += member.size
    except VisionError, MemoryError:
        raise
    except (RuntimeError, OSError) as error:  # Encrypted, an unknown compression, or a full disk.
        raise VisionError(f"Cannot unpack {archive}: {error}") from None
    except Exception as error:  # Each kind of compression has its own errors.
        raise VisionError(f"{archive} is damaged or incomplete ({error}). Copy or download it again.") from None
    return written
