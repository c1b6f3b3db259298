"""Writing files for predictions: sorted copies and heat maps. Nothing is ever moved or overwritten."""

import filecmp
import io
import itertools
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from vision_cli.data.scratch import scratch_for
from vision_cli.inference.predictor import Prediction, Predictor

UNSURE_FOLDER, UNREADABLE_FOLDER = "_unsure", "_unreadable"
_MOST_NAME_BYTES = 255


def folder_names(classes: Sequence[str]) -> dict[str, str]:
    """A folder name of its own for each class, safe on any file system, whatever the class is called."""
    taken, names = {UNSURE_FOLDER, UNREADABLE_FOLDER}, {}
    for name in classes:
        base = re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$', "_", name)[:60]
        tries = itertools.chain([base], (f"{base} ({number})" for number in itertools.count(2)))
        names[name] = next(candidate for candidate in tries if candidate.casefold() not in taken)
        taken.add(names[name].casefold())
    return names


def _numbered(target: Path, number: int) -> Path:
    """The name with any number after its stem, which is cut to fit a file system's limit."""
    stem, ending = target.stem, (f" ({number})" if number > 1 else "") + target.suffix[:20]
    while len(os.fsencode(stem + ending)) > _MOST_NAME_BYTES:
        stem = stem[:-1]
    return target.with_name(stem + ending)


class Shelf:
    """Puts files into folders. A name that other content has taken gets a number, so repeating adds nothing."""

    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    def put(self, target: Path, same: Callable[[Path], bool], write: Callable[[Path], object]) -> Path:
        target.parent.mkdir(exist_ok=True)
        for number in itertools.count(1):
            path = _numbered(target, number)
            if not (path.exists() or path.is_symlink()):
                break
            if path.is_file() and same(path):
                return path
        with scratch_for(path) as scratch:
            write(scratch)
        return path


class Sorter(Shelf):
    def __init__(self, root: Path, classes: Sequence[str]) -> None:
        super().__init__(root)
        self._folders = folder_names(classes)

    def copy(self, prediction: Prediction) -> Path | None:
        """Returns the copy, or None if the original cannot even be opened."""
        source = Path(prediction.path)
        try:
            if not source.is_file():
                return None
            source.open("rb").close()
        except OSError:
            return None
        unlabelled = UNREADABLE_FOLDER if prediction.error else UNSURE_FOLDER if prediction.unsure else None
        target = self.root / (unlabelled or self._folders[prediction.top[0][0]]) / source.name
        return self.put(
            target, lambda there: filecmp.cmp(source, there, shallow=False), lambda to: shutil.copy2(source, to)
        )


class Explainer(Shelf):
    def draw(self, predictor: Predictor, prediction: Prediction) -> Path | None:
        if prediction.error:
            return None
        buffer = io.BytesIO()
        predictor.explain(prediction.path, prediction.top[0][0]).save(buffer, "PNG", compress_level=1)
        data, target = buffer.getvalue(), self.root / f"{Path(prediction.path).stem}.png"
        return self.put(target, lambda there: there.read_bytes() == data, lambda to: to.write_bytes(data))
