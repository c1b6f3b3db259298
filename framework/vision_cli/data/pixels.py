"""Decoded pixels, cached by content, size and decode rule in memory-mapped packs.

A pack is the raw pixels of some images followed by their digests, and its name holds their checksum. It never
changes, so a dataset that gains or loses a file reuses its old packs and decodes only what is new.
"""

import errno
import hashlib
import math
import mmap
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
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
        batch = np.empty((len(indices), *self.rule.shape), np.uint8)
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
        return (result if isinstance(result, str) else result[0] for result in self.decode_each(indices, [self.rule]))

    def decode_each(self, indices: Indices, rules: list[DecodeRule]) -> Iterator[list[Pixels] | str]:
        images = [self.images[index] for index in indices.tolist()]
        return spread_images(partial(_decode, rules), images, self.digests[indices].tolist())

    def select(self, indices: Indices) -> PixelStore:
        return replace(
            self,
            images=[self.images[index] for index in indices.tolist()],
            digests=self.digests[indices],
            pack_of=self.pack_of[indices],
            row_of=self.row_of[indices],
        )


def _decode(rules: list[DecodeRule], image: Any, digest: int) -> list[Pixels] | str:
    try:
        source = decode.read(image)
        # Other pixels under this digest would poison every later run.
        if decode.digest_of(source) != digest:
            return "it changed while the run was reading it"
        return decode.decode_each(source, rules)
    except Unreadable as error:
        return str(error)


def load_pixels(
    images: Sequence[Any],
    digests: NDArray[np.uint64],
    rule: DecodeRule,
    cache: Cache,
    progress: Progress,
    also: DecodeRule | None = None,
) -> tuple[PixelStore, dict[int, str]]:
    """Decode whatever the cache lacks. Also returns the reason for each image that fails to decode.

    What is decoded is cached by the rule `also` as well, which saves reading it again.
    """
    store = _cached(images, digests, rule, cache, progress)
    missing = np.flatnonzero(store.pack_of == _NOT_CACHED)
    missing = np.sort(missing[np.unique(digests[missing], return_index=True)[1]])
    if not len(missing):
        return store, {}
    writers = [_PackWriter(store, cache)]
    if also and also != rule:
        cache.make_room(len(missing) * writers[0].each)  # First, because the other packs are about to be in use.
        second = _cached(images, digests, also, cache, progress)
        if (second.pack_of[missing] == _NOT_CACHED).any():
            writers.append(_PackWriter(second, cache))
    room = cache.make_room(len(missing) * sum(writer.each for writer in writers))
    for writer in writers:
        room -= writer.reserve(len(missing), room)

    failures: dict[int, str] = {}
    # What is not cached is still decoded once, to find damage before training.
    results = store.decode_each(missing, [writer.store.rule for writer in writers])
    with ExitStack() as open_packs:
        for writer in writers:
            open_packs.enter_context(writer.open_pack)
        for done, (index, result) in enumerate(zip(missing.tolist(), results, strict=True)):
            progress("decoding", done, len(missing))
            if isinstance(result, str):
                failures[int(digests[index])] = result
            else:
                for writer, pixels in zip(writers, result, strict=True):
                    writer.add(index, pixels)
        for writer in writers:
            writer.finish()
    failed = np.flatnonzero(np.isin(digests, np.array(list(failures), np.uint64)))
    return store, {int(index): failures[int(digests[index])] for index in failed}


def _prefix(rule: DecodeRule) -> str:
    return hashlib.sha256(f"crc{decode.RULE_VERSION}{rule}".encode()).hexdigest()[:16]


def _bytes_per_image(rule: DecodeRule) -> int:
    return math.prod(rule.shape) + 8


def _cached(
    images: Sequence[Any], digests: NDArray[np.uint64], rule: DecodeRule, cache: Cache, progress: Progress
) -> PixelStore:
    nowhere = np.full(len(images), _NOT_CACHED)
    store = PixelStore(rule, images, digests, [], nowhere, nowhere.copy())
    for path in sorted(cache.path("pixels").glob(f"{_prefix(rule)}-*.pack")):
        progress("checking the cache", 0, 0)
        with suppress(FileNotFoundError):
            _attach(store, path, verify=True)
    return store


class _PackWriter:
    """Fills one pack after another with what a store lacks, until its room is used up or the disk is full."""

    def __init__(self, store: PixelStore, cache: Cache) -> None:
        self.store, self._cache, self.each = store, cache, _bytes_per_image(store.rule)
        self.open_pack = ExitStack()
        self._room, self._checksum = 0, 0
        self._digests: list[int] = []

    def reserve(self, images: int, free_bytes: int) -> int:
        """Take room for as many of the images as fit, and return its size."""
        self._room = min(images, free_bytes // self.each)
        return self._room * self.each

    def add(self, index: int, pixels: Pixels) -> None:
        if not self._room or self.store.pack_of[index] != _NOT_CACHED:
            return
        self._room -= 1
        try:
            if not self._digests:
                self._scratch = self.open_pack.enter_context(self._cache.building("pixels"))
                self._file = self.open_pack.enter_context(open(self._scratch, "wb", buffering=2**20))  # noqa: SIM115
            self._write(pixels.tobytes())
            self._digests.append(int(self.store.digests[index]))
        except OSError as error:
            self._give_up(error)
        if (len(self._digests) + 1) * self.each > PACK_BYTES:
            self.finish()

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._checksum = zlib.crc32(data, self._checksum)

    def finish(self) -> None:
        if not self._digests:
            return
        try:
            tail = np.array(self._digests, "<u8").tobytes()
            self._write(tail)
            self._file.flush()
            name = f"{_prefix(self.store.rule)}-{hashlib.sha256(tail).hexdigest()[:24]}-{self._checksum:08x}.pack"
            _attach(self.store, self._scratch.rename(self._scratch.with_name(name)), verify=False)
        except OSError as error:
            self._give_up(error)
        self._close()

    def _give_up(self, error: OSError) -> None:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise error
        self._room = 0
        self._close()

    def _close(self) -> None:
        self._digests, self._checksum = [], 0
        with suppress(OSError):  # Closing tries a failed write again.
            self.open_pack.close()


def _attach(store: PixelStore, path: Path, *, verify: bool) -> None:
    """Map a pack, if it holds any image that the store still lacks. A damaged one is deleted."""
    each = _bytes_per_image(store.rule)
    count = path.stat().st_size // each
    with open(path, "rb") as file:
        file.seek(count * (each - 8))
        tail = file.read(count * 8)
    lacking = np.flatnonzero(store.pack_of == _NOT_CACHED)
    rows = look_up(store.digests[lacking], np.frombuffer(tail, "<u8"))
    if (rows < 0).all():
        return
    with open(hold(path), "rb") as file:  # The map keeps the lock for as long as it lives.
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if verify and not path.stem.endswith(f"{zlib.crc32(mapped):08x}"):
        with suppress(OSError):  # Another user's, in a shared cache.
            path.unlink()
        return
    pixels = np.frombuffer(mapped, np.uint8, count * (each - 8))
    store.pack_of[lacking[rows >= 0]], store.row_of[lacking[rows >= 0]] = len(store.packs), rows[rows >= 0]
    store.packs.append(pixels.reshape(count, *store.rule.shape))
