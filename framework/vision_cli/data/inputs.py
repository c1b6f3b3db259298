"""The images that a prediction is asked about, named and decoded. No torch, so this can start while it loads."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from vision_cli.data import decode
from vision_cli.data.files import find_images
from vision_cli.data.parallel import spread, spread_images
from vision_cli.registry.contracts import Skipped

_AHEAD_BYTES, _AHEAD_IMAGES = 2**27, 1024
Named = tuple[str, decode.Pixels | str]  # With the reason, where there are no pixels.


class Inputs:
    """One input or many. A folder stands for all its images, but for those in the folders to `ignore`."""

    def __init__(self, images: Any, rule: decode.DecodeRule, ignore: Sequence[Path] = ()) -> None:
        work, self._ready = partial(_decoded, rule), deque[Named]()
        self._most_ahead = min(_AHEAD_IMAGES, _AHEAD_BYTES // (rule.size**2 * rule.channels))
        if isinstance(images, Iterator):  # Counting it first would hold all its images in memory.
            self.total, self._rest = 0, spread(lambda item: work(*item), _expand(images, ignore))
        else:
            items = list(_expand(images, ignore))
            self.total = len(items)
            self._rest = spread_images(work, [image for image, _ in items], [name for _, name in items])

    def __iter__(self) -> Iterator[Named]:
        while self._ready:
            yield self._ready.popleft()
        yield from self._rest

    @contextmanager
    def decoding_ahead(self) -> Iterator[None]:
        """Start on the images in another thread, for as long as the block lasts."""
        enough = threading.Event()

        def fill() -> None:
            for item in islice(self._rest, self._most_ahead):
                self._ready.append(item)
                if enough.is_set():
                    return

        with ThreadPoolExecutor(1) as thread:
            filling = thread.submit(fill)
            try:
                yield
            finally:
                enough.set()
        filling.result()


def _expand(images: Any, ignore: Sequence[Path]) -> Iterator[tuple[Any, str]]:
    """Images with names: their paths, or their positions if they have none."""
    single = isinstance(images, str | bytes) or not isinstance(images, Iterable) or getattr(images, "ndim", 4) < 4
    for position, image in enumerate([images] if single else images):
        if not isinstance(image, str | os.PathLike):
            yield image, f"#{position}"
        elif not os.path.isdir(image):
            yield image, os.fspath(image)
        else:
            tree = find_images(Path(image), ignore)
            if not tree.folders:
                yield Skipped("", "a folder with no images"), os.fspath(image)
            for folder in sorted(tree.folders):
                yield from ((path, path) for path, _ in tree.files(folder))
            yield from ((item, os.path.join(image, item.path)) for item in tree.skipped)


def _decoded(rule: decode.DecodeRule, image: Any, name: str) -> Named:
    try:
        return name, image.reason if isinstance(image, Skipped) else decode.decode(decode.read(image), rule)
    except decode.Unreadable as error:
        return name, str(error)
