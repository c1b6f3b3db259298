"""An existing `torch.utils.data.Dataset` as a dataset plugin's samples."""

import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from vision_cli.data.decode import digest_of, read
from vision_cli.errors import VisionError
from vision_cli.registry.contracts import Sample

# Images are read in threads, and a Dataset is written for processes: it may seek in one file, or seed a global RNG.
_ONE_AT_A_TIME = threading.RLock()


def samples_from_torch(
    dataset: Any, split: str | None = None, classes: Sequence[str] | None = None
) -> Iterator[Sample]:
    """Yield the (image, label) items of a map-style dataset, loading each image only when it is needed.

    Numeric labels are named from `classes`, or from the dataset's own `classes` if it has them.
    """
    names = classes or getattr(dataset, "classes", None)
    if len(dataset) and len({digest_of(read(_image(dataset, 0))) for _ in range(8)}) > 1:
        raise VisionError(
            "The Dataset returns a different image each time. Remove its random transforms, and use --augment."
        )
    for index in range(len(dataset)):
        label = dataset[index][1]
        if not isinstance(label, str):
            if not float(label).is_integer() or (names and not 0 <= label < len(names)):
                raise VisionError(
                    f"Item {index} of the Dataset has the label {float(label):g}, which is no class's number. Give "
                    "whole numbers from 0, or names."
                )
            label = names[int(label)] if names else int(label)
        yield Sample(partial(_image, dataset, index), label, split, id=f"{split or 'all'}/{index:07}")


def _image(dataset: Any, index: int) -> Any:
    with _ONE_AT_A_TIME:
        return dataset[index][0]
