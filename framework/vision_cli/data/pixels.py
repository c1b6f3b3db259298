"""Decoded pixels, cached by content, size and decode rule in memory-mapped packs.

A pack is the raw pixels of some images followed by their digests. It never changes, so a dataset that
gains or loses a file reuses its old packs and decodes only what is new.
"""

import errno
import hashlib
import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vision_cli.data import decode
from vision_cli.data.cache import Cache, hold
from vision_cli.data.decode import DecodeRule, Pixels, Unreadable
from vision_cli.data.index import look_up
from vision_cli.data.parallel import spread_images
from vision_cli.data.progress import Progress
from vision_cli.errors import VisionError

PACK_BYTES = 2**29
_NOT_CACHED = -1
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class PixelStore:
    """Random access to a dataset's pixels. What did not fit in the cache is decoded on demand."""

    rule: DecodeRule
    images: Sequence[Any]
    digests: NDArray[np.uint64]
    packs: list[Pixels]
    pack_of: Indices
    row_of: Indices

    @property
    def uncached(self) -> int:
        return int(np.count_nonzero(self.pack_of == _NOT_CACHED))

    def take(self, indices: Indices) -> Pixels:
        packs, rows = self.pack_of[indices], self.row_of[indices]
        if len(indices) and packs.min() == packs.max() != _NOT_CACHED:
            return self.packs[int(packs[0])].take(rows, axis=0)
        batch = np.empty((len(indices), self.rule.size, self.rule.size, self.rule.channels), np.uint8)
        for pack in np.unique(packs[packs != _NOT_CACHED]):
            batch[packs == pack] = self.packs[pack][rows[packs == pack]]
        late = np.flatnonzero(packs == _NOT_CACHED)
        for position, result in zip(late, self.decode(indices[late]), strict=True):
            if isinstance(result, str):
                raise VisionError(
                    f"{self.images[indices[position]]} became unreadable: {result}. Put it back and resume."
                )
            batch[position] = result
        return batch

    def decode(self, indices: Indices) -> Iterator[Pixels | str]:
        """Each image's pixels from its source, or the reason why not."""
        images = [self.images[index] for index in indices.tolist()]
        return spread_images(partial(_decode, self.rule), images, self.digests[indices].tolist())

    def select(self, indices: Indices) -> PixelStore:
        return replace(
            self,
            images=[self.images[index] for index in indices.tolist()],
            digests=self.digests[indices],
            pack_of=self.pack_of[indices],
            row_of=self.row_of[indices],
        )


def _decode(rule: DecodeRule, image: Any, digest: int) -> Pixels | str:
    try:
        source = decode.read(image)
        # Other pixels under this digest would poison every later run.
        if decode.digest_of(source) != digest:
            return "it changed while the run was reading it"
        return decode.decode(source, rule)
    except Unreadable as error:
        return str(error)


def load_pixels(
    images: Sequence[Any], digests: NDArray[np.uint64], rule: DecodeRule, cache: Cache, progress: Progress
) -> tuple[PixelStore, dict[int, str]]:
    """Decode whatever the cache lacks. Also returns the reason for each image that fails to decode."""
    nowhere = np.full(len(images), _NOT_CACHED)
    store = PixelStore(rule, images, digests, [], nowhere, nowhere.copy())
    prefix = hashlib.sha256(f"{decode.RULE_VERSION}{rule}".encode()).hexdigest()[:16]
    for path in sorted(cache.path("pixels").glob(f"{prefix}-*.pack")):
        with suppress(FileNotFoundError):
            _attach(store, path)

    missing = np.flatnonzero(store.pack_of == _NOT_CACHED)
    missing = np.sort(missing[np.unique(digests[missing], return_index=True)[1]])
    if not len(missing):
        return store, {}
    failures: dict[int, str] = {}

    def decoded() -> Iterator[tuple[int, Pixels]]:
        for done, (index, result) in enumerate(zip(missing, store.decode(missing), strict=True)):
            progress("decoding", done, len(missing))
            if isinstance(result, str):
                failures[int(digests[index])] = result
            else:
                yield int(digests[index]), result

    stream, each = decoded(), _bytes_per_image(rule)
    room = cache.make_room(len(missing) * each) // each
    per_pack = max(1, PACK_BYTES // each)
    try:
        for start in range(0, room, per_pack):
            _write_pack(store, islice(stream, min(per_pack, room - start)), cache, prefix)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
    for _ in stream:  # What is not cached is still decoded once, to find damage before training.
        pass
    failed = np.flatnonzero(np.isin(digests, np.array(list(failures), np.uint64)))
    return store, {int(index): failures[int(digests[index])] for index in failed}


def _bytes_per_image(rule: DecodeRule) -> int:
    return rule.size**2 * rule.channels + 8


def _write_pack(store: PixelStore, images: Iterator[tuple[int, Pixels]], cache: Cache, prefix: str) -> None:
    with cache.building("pixels") as scratch:
        digests = []
        with open(scratch, "wb", buffering=2**20) as file:
            for digest, pixels in images:
                file.write(pixels.tobytes())
                digests.append(digest)
            tail = np.array(digests, "<u8").tobytes()
            file.write(tail)
            file.flush()
            os.fsync(file.fileno())
        if digests:
            _attach(store, scratch.rename(scratch.with_name(f"{prefix}-{_checksum(tail)}.pack")))


def _checksum(digests: bytes) -> str:
    return hashlib.sha256(digests).hexdigest()[:32]


def _attach(store: PixelStore, path: Path) -> None:
    """Map a pack, if it is whole and holds any image that the store still lacks."""
    rule, each = store.rule, _bytes_per_image(store.rule)
    count = path.stat().st_size // each
    with open(path, "rb") as file:
        file.seek(count * (each - 8))
        tail = file.read()
    if not path.stem.endswith(_checksum(tail)):
        return
    lacking = np.flatnonzero(store.pack_of == _NOT_CACHED)
    rows = look_up(store.digests[lacking], np.frombuffer(tail, "<u8"))
    if (rows < 0).all():
        return
    with open(hold(path), "rb") as file:  # The map keeps the lock for as long as it lives.
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    pixels = np.frombuffer(mapped, np.uint8, count * (each - 8))
    store.pack_of[lacking[rows >= 0]], store.row_of[lacking[rows >= 0]] = len(store.packs), rows[rows >= 0]
    store.packs.append(pixels.reshape(count, rule.size, rule.size, rule.channels))
