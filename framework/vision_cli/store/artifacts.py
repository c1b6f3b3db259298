"""Files that belong to runs, in a folder or on S3. Paths are relative, so the root can move."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from vision_cli.errors import VisionError, redact
from vision_cli.settings import Settings

_OUTAGES = (errno.EIO, errno.ESTALE, errno.EBUSY, errno.EHOSTDOWN, errno.EHOSTUNREACH, getattr(errno, "EREMOTEIO", 0))


class StorageDown(VisionError):
    """The storage cannot be reached just now, which says nothing about the run that needed it."""


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, OSError):  # s3fs turns a server's errors into these too.
        return error.errno in _OUTAGES or isinstance(error, ConnectionError | TimeoutError)
    return any("Connect" in kind.__name__ or "Timeout" in kind.__name__ for kind in type(error).__mro__)


class Artifacts:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        url = (settings.artifacts_url or str(settings.home / "artifacts")).removeprefix("file://")
        self.remote = "://" in url
        self.root = url.rstrip("/") if self.remote else os.path.abspath(os.path.expanduser(url))

    @cached_property
    def _files(self) -> Any:
        import fsspec  # Listing runs needs only `location`.

        try:
            return fsspec.url_to_fs(self.root, use_listings_cache=False)[0]
        except ImportError:
            raise VisionError("S3 needs the cluster extra. In the checkout: pip install '.[cluster]'") from None

    def location(self, path: str) -> str:
        return f"{self.root}/{path}"

    @contextmanager
    def _explained(self, doing: str, path: str) -> Iterator[None]:
        try:
            yield
        except VisionError:
            raise
        except Exception as error:  # Each file system has its own errors.
            cause = getattr(error, "strerror", None) or redact(f"{type(error).__name__}: {error}")
            kind = StorageDown if _is_outage(error) else VisionError
            raise kind(f"Cannot {doing} {redact(self.location(path))}: {cause}.") from error

    @contextmanager
    def writing(self, path: str) -> Iterator[IO[bytes]]:
        """A file that appears whole, or not at all."""
        with self._explained("write", path):
            if self.remote:
                file = self._files.open(self.location(path), "wb", autocommit=False)
                try:
                    with file:
                        yield file
                except BaseException:
                    file.discard()
                    raise
                file.commit()
                return
            target = Path(self.location(path))
            target.parent.mkdir(parents=True, exist_ok=True)
            scratch = target.with_name(f".{uuid.uuid4().hex}.partial")
            try:
                with open(scratch, "wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                scratch.replace(target)
            finally:
                scratch.unlink(missing_ok=True)
            # The row that names this file must not outlive it in a power cut.
            folder = os.open(target.parent, os.O_RDONLY)
            with suppress(OSError):
                os.fsync(folder)
            os.close(folder)

    def write(self, path: str, data: bytes) -> None:
        with self.writing(path) as file:
            file.write(data)

    def read(self, path: str) -> bytes:
        with self._explained("read", path):
            return bytes(self._files.cat_file(self.location(path)))

    def exists(self, path: str) -> bool:
        with self._explained("reach", path):
            try:
                self._files.info(self.location(path))
            except FileNotFoundError:
                return False
            return True

    def sizes(self, folder: str) -> dict[str, int]:
        """Every file below a folder, with its size."""
        with self._explained("list", folder):
            found = self._files.find(self.location(folder), detail=True)
            base = self._files._strip_protocol(self.root) + "/"
            return {name.removeprefix(base): info["size"] for name, info in found.items()}

    def delete(self, path: str) -> None:
        with self._explained("delete", path), suppress(FileNotFoundError):
            self._files.rm(self.location(path), recursive=True)

    def local(self, path: str) -> Path:
        """The file on this machine, fetched into the cache if it is remote."""
        if not self.remote:
            return Path(self.location(path))
        from vision_cli.data.cache import Cache
        from vision_cli.data.parallel import silent
        from vision_cli.data.sources import local_root

        return local_root(self.location(path), Cache(self._settings), silent)

    def free_bytes(self) -> int | None:
        if self.remote:
            return None
        return shutil.disk_usage(next(p for p in (Path(self.root), *Path(self.root).parents) if p.exists())).free
