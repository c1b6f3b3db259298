"""A sweep's search space: reading it, and refusing what no trial could run."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vision_cli.errors import VisionError
from vision_cli.registry import discovery
from vision_cli.registry.options import options_model, resolve_options
from vision_cli.spec import (
    SCHEDULE_KEYS,
    SINGLE_AUGMENTATIONS,
    DataSpec,
    SweepOptions,
    TrainSpec,
    choices_of,
    flattened,
    known_options,
    length_of,
    unused_keys,
    validate,
)

DEFAULT_TRIALS = 20
MAX_GRID = 10_000
# Trials that differed in these would not be scored alike.
_FIXED = {*DataSpec.model_fields, "split", "split_from", "group_by", "folds", "fold", "init", "best_metric"}
_RANGE = re.compile(r"(.+?)\.\.(.+?)(:log)?")


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool

    @property
    def whole(self) -> bool:
        return isinstance(self.low, int)


Space = dict[str, Range | list[Any]]


def read_space(search: Mapping[str, Any]) -> Space:
    """From the form that `check_space` stores: typed lists, and ranges whose ends are written in their type."""

    def read(value: Any) -> Range | list[Any]:
        if isinstance(value, list):
            return value
        match = _RANGE.fullmatch(value)
        assert match is not None
        low, high = (int(end) if re.fullmatch(r"-?\d+", end) else float(end) for end in match.groups()[:2])
        return Range(low, high, bool(match[3]))

    return {key: read(value) for key, value in flattened(search).items()}


def values_of(dimension: Range | list[Any]) -> Sequence[Any] | None:
    if isinstance(dimension, list):
        return dimension
    return range(int(dimension.low), int(dimension.high) + 1) if dimension.whole else None


def grid_size(space: Space) -> float:
    return math.prod(math.inf if (values := values_of(d)) is None else len(values) for d in space.values())


def check_space(options: SweepOptions, base: TrainSpec, plugins: Mapping[str, bool]) -> SweepOptions:
    """Refuse what no trial could run, and settle the defaults. `plugins` says which are installed here."""
    if not options.search:
        raise VisionError("Say what to search, as in --search lr=1e-4..1e-1:log --search model.width=32,64")
    if base.folds:
        raise VisionError("A sweep cannot use folds. Sweep first, then cross-validate the winner's config.")
    if options.time_limit is not None and not length_of(options.time_limit):
        raise VisionError("--time-limit must be longer than 0.")
    for key, value in base.model.items():
        _typed(f"model.{key}", value, base, plugins)
    search: dict[str, Any] = {}
    for key, text in flattened(options.search).items():
        if match := isinstance(text, str) and _RANGE.fullmatch(text.replace(" ", "")):
            low, high = (_typed(key, end, base, plugins) for end in match.groups()[:2])
            if not all(type(end) in (int, float) for end in (low, high)):
                raise VisionError(f"{key} is not a number, so it has no range. List its values with commas.")
            if low >= high or (match[3] and low <= 0):
                raise VisionError(f"The range {key}={text} is empty. Write LOW..HIGH, and for :log start above 0.")
            low, high = (low, high) if type(low) is type(high) else (float(low), float(high))
            search[key] = f"{low}..{high}{match[3] or ''}"
        elif not choices_of(text) or "" in choices_of(text):
            raise VisionError(f"The list for {key} is empty, or has a gap. Write it as {key}=A,B,C.")
        else:
            typed = [_typed(key, choice, base, plugins) for choice in choices_of(text)]
            search[key] = [value for i, value in enumerate(typed) if value not in typed[:i]]

    space = read_space(search)
    _refuse_the_idle(base, space)
    size = grid_size(space)
    method = options.method or ("grid" if size <= (options.trials or 2 * DEFAULT_TRIALS) else "tpe")
    if method == "grid" and size > MAX_GRID:
        raise VisionError(
            f"A grid needs lists or ranges of whole numbers, with {MAX_GRID:,} points at most. Use --method tpe."
        )
    trials = int(min(options.trials or (size if method == "grid" else DEFAULT_TRIALS), size))
    return validate(SweepOptions, options.given() | {"search": search, "method": method, "trials": trials})


def _typed(key: str, value: Any, base: TrainSpec, plugins: Mapping[str, bool]) -> Any:
    """A value as its option's type, or the reason why it cannot be one."""
    table, _, inner = key.partition(".")
    if table in _FIXED:
        raise VisionError(f"{key} cannot be searched, because all trials must be scored alike on the same images.")
    if table != "model" or not inner:
        # On its own, so that only the value is judged here.
        alone: dict[str, Any] = {table: {inner: value} if inner else value}
        if key in SCHEDULE_KEYS:
            alone["schedule"] = min(SCHEDULE_KEYS[key])
        if key not in (typed_alone := flattened(validate(TrainSpec, alone).given())):
            raise VisionError(
                f"{key} cannot take {value} in a search. List plain values; for a table, search {key}.NAME."
            )
        return typed_alone[key]
    loaded = [discovery.load("model", name) for name, here in plugins.items() if here]
    takers = [plugin for plugin in loaded if inner in options_model(plugin).model_fields]
    if not takers and all(plugins.values()):
        known = [name for plugin in loaded for name in options_model(plugin).model_fields]
        raise VisionError(f"Unknown option '{inner}' of {' or '.join(plugins)}.{known_options(inner, known)}")
    typed = [
        resolve_options(plugin, taken_by(plugin.name, base.model) | {inner: value}).get(inner) for plugin in takers
    ]
    if typed:
        return typed[0]
    with suppress(ValueError, TypeError):  # Only a worker has the plugin, so the text has to tell.
        return int(value) if re.fullmatch(r"-?\d+", str(value)) else float(value)
    return value


def _refuse_the_idle(base: TrainSpec, space: Space) -> None:
    if "augment" in space and base.given().keys() >= SINGLE_AUGMENTATIONS:
        singles = ", ".join(sorted(SINGLE_AUGMENTATIONS))
        raise VisionError(f"augment would have no effect in any trial, because all of {singles} are set. Remove those.")
    switches = {key: space.get(key, [getattr(base, key)]) for key in ("schedule", "freeze")}
    settings = itertools.product(*(values_of(values) or [] for values in switches.values()))
    idle = set.intersection(*(unused_keys(dict(zip(switches, values, strict=True))) for values in settings))
    for key in sorted(idle & {key.partition(".")[0] for key in space}):
        raise VisionError(f"{key} would have no effect in any trial, given the schedule and freeze. Remove it.")


def taken_by(plugin: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that a plugin has, if it is installed here."""
    if plugin not in discovery.names("model"):
        return dict(options)
    known = options_model(discovery.load("model", plugin)).model_fields
    return {key: value for key, value in options.items() if key in known}
