"""The cache folder: whole-or-nothing entries, a size limit, and locks on what is in use.

Each entry is a file or folder at `<kind>/<name>`. Whoever uses or builds one holds a shared lock on it,
which the system drops when the process dies, so eviction takes only what nobody needs.
"""

import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # Reader processes import this module, and start sooner without pydantic.
    from vision_cli.settings import Settings

KINDS = ("pixels", "index", "unpacked")
_PARTIAL = ".partial"


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    size: int
    used: float


def hold(path: Path) -> int:
    """Open an entry and mark it as in use until the descriptor closes."""
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    if os.fstat(descriptor).st_nlink == 0 or not path.exists():
        os.close(descriptor)
        raise FileNotFoundError(path)
    with suppress(OSError):  # Another user's entry in a shared cache.
        os.utime(path)
    return descriptor


class Cache:
    def __init__(self, settings: Settings) -> None:
        self.root = settings.cache
        self.limit = int(settings.cache_gb * 1e9)
        self._keep_free = int(settings.min_free_gb * 1e9)

    def path(self, kind: str, name: str = "") -> Path:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.root / kind).mkdir(exist_ok=True)
        return self.root / kind / name

    @contextmanager
    def building(self, kind: str, *, folder: bool = False) -> Iterator[Path]:
        """A scratch entry for the caller to fill and rename. It is never read under this name."""
        scratch = self.path(kind, uuid.uuid4().hex + _PARTIAL)
        while True:
            scratch.mkdir() if folder else scratch.touch()
            with suppress(FileNotFoundError):  # Swept away in the instant before it was locked.
                descriptor = hold(scratch)
                break
        try:
            yield scratch
        finally:
            _remove(scratch)
            os.close(descriptor)

    def load_array(self, key: str) -> NDArray[Any] | None:
        """None if it is missing or damaged. The zip format checks a CRC."""
        with suppress(Exception), open(hold(self.path("index", f"{key[:32]}.npz")), "rb") as file:
            array: NDArray[Any] = np.load(file)["array"]
            return array
        return None

    def save_array(self, key: str, array: NDArray[Any]) -> None:
        # A full disk costs only the next run's time.
        with suppress(OSError), self.building("index") as scratch:
            with open(scratch, "wb") as file:
                np.savez(file, array=array)
            scratch.rename(self.path("index", f"{key[:32]}.npz"))

    def entries(self) -> list[Entry]:
        """Every entry, least recently used first."""
        found = []
        for kind in KINDS:
            for path in self.path(kind).iterdir():
                with suppress(FileNotFoundError):
                    found.append(Entry(path, kind, _size(path), path.stat().st_mtime))
        return sorted(found, key=lambda entry: entry.used)

    def make_room(self, wanted: int) -> int:
        """Evict old entries until `wanted` bytes fit, and return how many do."""
        kept = [entry for entry in self.entries() if not (entry.path.suffix == _PARTIAL and _evict(entry))]
        room = min(self.limit - sum(entry.size for entry in kept), self.free_disk())
        for entry in kept:
            if room >= wanted:
                break
            if _evict(entry):
                room += entry.size
        return max(0, min(room, wanted))

    def free_disk(self) -> int:
        # Twice the reserve, so that a full cache never makes a worker stop claiming runs.
        return shutil.disk_usage(self.path("pixels")).free - 2 * self._keep_free

    def usage(self) -> dict[str, Any]:
        entries = self.entries()
        kinds = {kind: sum(entry.size for entry in entries if entry.kind == kind) for kind in KINDS}
        return {"path": str(self.root), "bytes": sum(kinds.values()), "limit": self.limit, "kinds": kinds}

    def clear(self) -> int:
        """Remove every entry that no job is using, and return the bytes freed."""
        return sum(entry.size for entry in self.entries() if _evict(entry))


def _size(path: Path) -> int:
    if not path.is_dir():
        return path.stat().st_size
    # A finished folder carries its size in its name, so that no one has to walk it.
    size = path.name.rpartition("-")[2]
    return int(size) if size.isdigit() else 0


def _evict(entry: Entry) -> bool:
    try:
        descriptor = os.open(entry.path, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Renamed first, so that a half-removed folder is never taken for a whole one.
        _remove(entry.path.rename(entry.path.with_name(uuid.uuid4().hex + _PARTIAL)))
    except OSError:
        return False
    finally:
        os.close(descriptor)
    return True


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
