"""Files that belong to runs, in a folder or on S3. Paths are relative, so the root can move."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from vision_cli.data.outages import reaching
from vision_cli.data.scratch import scratch_for
from vision_cli.errors import VisionError, redact
from vision_cli.settings import Settings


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
    def writing(self, path: str) -> Iterator[IO[bytes]]:
        """A file that appears whole, or not at all."""
        with reaching("write", self.location(path)):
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
            with scratch_for(target) as scratch, open(scratch, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            # The row that names this file must not outlive it in a power cut.
            folder = os.open(target.parent, os.O_RDONLY)
            with suppress(OSError):
                os.fsync(folder)
            os.close(folder)

    def write(self, path: str, data: bytes) -> None:
        with self.writing(path) as file:
            file.write(data)

    def read(self, path: str) -> bytes:
        with reaching("read", self.location(path)):
            return bytes(self._files.cat_file(self.location(path)))

    def exists(self, path: str) -> bool:
        with reaching("reach", self.location(path)):
            try:
                self._files.info(self.location(path))
            except FileNotFoundError:
                return False
            return True

    def sizes(self, folder: str) -> dict[str, int]:
        """Every file below a folder, with its size."""
        with reaching("list", self.location(folder)):
            if not self.remote:  # fsspec takes ten times as long, which tells among 100,000 runs.
                return dict(self._local_sizes(folder))
            found = self._files.find(self.location(folder), detail=True)
            base = self._files._strip_protocol(self.root) + "/"
            # Some S3 servers list empty folders too.
            files = {name: info for name, info in found.items() if info["type"] != "directory" and name[-1] != "/"}
            return {name.removeprefix(base): info["size"] for name, info in files.items()}

    def _local_sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        with suppress(FileNotFoundError), os.scandir(self.location(folder)) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from self._local_sizes(f"{folder}/{entry.name}")
                else:
                    with suppress(FileNotFoundError):
                        yield f"{folder}/{entry.name}", entry.stat().st_size

    def delete(self, path: str) -> None:
        with reaching("delete", self.location(path)), suppress(FileNotFoundError):
            self._files.rm(self.location(path), recursive=True)
        if self.remote and self.sizes(path):  # s3fs ignores a refusal to delete.
            raise VisionError(f"Cannot delete {redact(self.location(path))}. Allow s3:DeleteObject for this user.")

    def local(self, path: str) -> Path:
        """The file on this machine, fetched into the cache if it is remote."""
        if not self.remote:
            return Path(self.location(path))
        from vision_cli.data.cache import Cache
        from vision_cli.data.progress import silent
        from vision_cli.data.sources import local_root

        return local_root(self.location(path), Cache(self._settings), silent)

    def free_bytes(self) -> int | None:
        if self.remote:
            return None
        return shutil.disk_usage(next(p for p in (Path(self.root), *Path(self.root).parents) if p.exists())).free
