"""MNIST, Fashion-MNIST, CIFAR-10 and CIFAR-100, through torchvision."""

import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from vision_cli import Sample, VisionError, dataset_plugin


def _holds(folder: str) -> Callable[[Path], bool]:
    return lambda root: (root / folder).is_dir()


def _open(name: str, root: Path, train: bool) -> Any:
    from torchvision import datasets  # Here, so that asking whether a path is ours stays quick.

    kind = getattr(datasets, name)
    with suppress(RuntimeError, AssertionError, ValueError):  # Not there, or not whole.
        return kind(root, train=train)
    patience = socket.getdefaulttimeout()
    try:
        socket.setdefaulttimeout(60)  # torchvision would wait on a silent mirror for ever.
        with FileLock(root / ".download.lock"):  # It unpacks in place, and two first runs may start at once.
            return kind(root, train=train, download=True)
    except (AssertionError, ValueError, EOFError) as error:
        raise VisionError(f"The files in {root / name} are damaged. Delete that folder, and try again.") from error
    except (OSError, RuntimeError) as error:
        if hasattr(kind, "resources"):
            files = ", ".join(file for file, _ in kind.resources)
            cure = f"Get {files} from {kind.mirrors[0]} and put them in {root / name / 'raw'}"
        else:
            cure = f"Get {kind.url} and put it in {root}"
        raise VisionError(
            f"Could not download {name}. {cure}, or give --data the torchvision root that already has it."
        ) from error
    finally:
        socket.setdefaulttimeout(patience)


def _samples(name: str, root: Path, classes: list[str] | None = None) -> Iterator[Sample]:
    for split in ("train", "test"):
        data = _open(name, root, split == "train")
        names = classes or data.classes
        for index, (image, target) in enumerate(zip(np.asarray(data.data), np.asarray(data.targets), strict=True)):
            yield Sample(image, names[target], split, None, f"{split}/{index:05}")


@dataset_plugin(recognises=_holds("MNIST/raw"), downloads=True)
def mnist(root: Path) -> Iterator[Sample]:
    """70,000 handwritten digits (LeCun, Cortes and Burges)."""
    return _samples("MNIST", root, list("0123456789"))


@dataset_plugin(recognises=_holds("FashionMNIST/raw"), downloads=True)
def fashion_mnist(root: Path) -> Iterator[Sample]:
    """70,000 grey pictures of clothes in 10 classes (Zalando Research)."""
    return _samples("FashionMNIST", root)


@dataset_plugin(recognises=_holds("cifar-10-batches-py"), downloads=True, hflip=True)
def cifar10(root: Path) -> Iterator[Sample]:
    """60,000 photos of 32 pixels in 10 classes (Krizhevsky, Nair and Hinton)."""
    return _samples("CIFAR10", root)


@dataset_plugin(recognises=_holds("cifar-100-python"), downloads=True, hflip=True)
def cifar100(root: Path) -> Iterator[Sample]:
    """60,000 photos of 32 pixels in 100 classes (Krizhevsky, Nair and Hinton)."""
    return _samples("CIFAR100", root)
