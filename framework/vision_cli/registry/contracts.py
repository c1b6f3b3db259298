"""What a plugin is: one decorated function, and the records that it exchanges with the framework."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

Kind = Literal["model", "dataset"]
MARK = "_vision_plugin"


class Sample(NamedTuple):
    """One labelled image.

    `image` is a path, encoded bytes, an array, a PIL image, or a callable that returns one of these.
    Samples that share a `group` stay on one side of a split. `id` defaults to the path below the root.
    """

    image: Any
    label: str | int
    split: str | None = None
    group: str | int | None = None
    id: str | None = None


class Skipped(NamedTuple):
    """Something that a dataset left out, to be counted and named on the run."""

    path: str
    reason: str


class Note(NamedTuple):
    """A sentence about how the data was understood, printed at the start of the run."""

    text: str


class GroupHint(NamedTuple):
    """Ids that may tie samples together, by each sample's `id`. They are used if the images bear them out.

    A `firm` hint, such as a column of patients, needs no such proof.
    """

    name: str
    groups: Mapping[str, str]
    firm: bool = False


Listing = Iterable[Sample | Skipped | Note | GroupHint]


@dataclass(frozen=True)
class DataSummary:
    """What a model's defaults may depend on. `side` is the median image's side in pixels."""

    num_classes: int
    train_images: int
    side: int
    channels: int


Defaults = Callable[[Mapping[str, Any], DataSummary], Mapping[str, Any]]


@dataclass(frozen=True)
class Plugin:
    kind: Kind
    function: Callable[..., Any]
    training: Mapping[str, Any]
    name: str = ""
    defaults: Defaults | None = None
    head: str | None = None
    loss: Callable[[Any, Any], Any] | None = None
    recognises: Callable[[Path], bool] | None = None
    downloads: bool = False

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").strip().partition("\n")[0]


def model_plugin[Function: Callable[..., Any]](
    *,
    defaults: Defaults | None = None,
    head: str | None = None,
    loss: Callable[[Any, Any], Any] | None = None,
    **training: Any,
) -> Callable[[Function], Function]:
    """Mark a function that builds a network which returns logits.

    Any training option may be given a default here. `defaults(options, data)` returns more of them.
    `head` names the last layer, and `loss(logits, targets)` replaces cross-entropy.
    """

    def mark(function: Function) -> Function:
        setattr(function, MARK, Plugin("model", function, training, defaults=defaults, head=head, loss=loss))
        return function

    return mark


def dataset_plugin[Function: Callable[..., Any]](
    *, recognises: Callable[[Path], bool] | None = None, downloads: bool = False, **training: Any
) -> Callable[[Function], Function]:
    """Mark a function that yields a Sample per image, and any Skipped and Note records.

    `recognises(path)` lets `--data` choose this plugin. With `downloads`, `--data` is optional and the
    root defaults to a folder in the cache. Any training option may be given a default here.
    """

    def mark(function: Function) -> Function:
        setattr(function, MARK, Plugin("dataset", function, training, recognises=recognises, downloads=downloads))
        return function

    return mark
