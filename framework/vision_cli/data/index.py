"""Each image's digest, size and depth, remembered per file so that an unchanged one is not read again."""

import hashlib
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vision_cli.data import decode
from vision_cli.data.cache import Cache
from vision_cli.data.parallel import spread_images
from vision_cli.data.progress import Progress

FACTS = np.dtype([("digest", "u8"), ("width", "u4"), ("height", "u4"), ("colour", "?"), ("low", "f8"), ("high", "f8")])
_RECORD = np.dtype([("stamp", "u8"), ("facts", FACTS)])
# A file this new could change again within one tick of the file system's clock and keep its stamp.
_SETTLED_NANOSECONDS = 2_000_000_000


def look_up(keys: NDArray[Any], known: NDArray[Any]) -> NDArray[np.int64]:
    """Each key's position among the known ones, or -1."""
    if not len(known):
        return np.full(len(keys), -1)
    order = np.argsort(known)
    positions = order[np.searchsorted(known, keys, sorter=order).clip(max=len(known) - 1)]
    return np.where(known[positions] == keys, positions, -1)


def _stamp(image: Any, settled: int) -> int:
    """A number that changes whenever the file does, or 0 where there is none to trust."""
    if not isinstance(image, str | os.PathLike):
        return 0
    try:
        status = os.stat(image)
    except OSError:
        return 0
    # The change time catches a replacement that kept the size and the modification time.
    if status.st_ctime_ns > settled:
        return 0
    text = f"{image}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}\0{status.st_ino}"
    return int.from_bytes(hashlib.blake2b(os.fsencode(text), digest_size=8).digest())


def _inspect(image: Any) -> decode.Facts | str:
    try:
        return decode.inspect(decode.read(image))
    except decode.Unreadable as error:
        return str(error)


def inspect_all(
    images: Sequence[Any], key: str, cache: Cache, progress: Progress
) -> tuple[NDArray[Any], dict[int, str]]:
    """The facts of each image, and the reason for each that is unreadable. `key` names the dataset."""
    name = hashlib.sha256(os.fsencode(f"{decode.RULE_VERSION}{key}")).hexdigest()
    known = cache.load_array(name)
    if known is None:
        known = np.empty(0, _RECORD)

    settled = time.time_ns() - _SETTLED_NANOSECONDS
    records = np.zeros(len(images), _RECORD)
    records["stamp"] = np.fromiter((_stamp(image, settled) for image in images), "u8", len(images))
    found = look_up(records["stamp"], known["stamp"])
    facts = records["facts"]
    facts[found >= 0] = known["facts"][found[found >= 0]]

    new, unreadable = np.flatnonzero(found < 0).tolist(), {}
    for done, (row, result) in enumerate(zip(new, spread_images(_inspect, [images[i] for i in new]), strict=True)):
        progress("reading", done, len(new))
        if isinstance(result, str):
            unreadable[row], records["stamp"][row] = result, 0
        else:
            facts[row] = result

    if records["stamp"][new].any():
        cache.save_array(name, records[records["stamp"] != 0])
    return facts.copy(), unreadable
