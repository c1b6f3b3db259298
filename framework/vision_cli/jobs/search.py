"""Choosing a sweep's next trial from the trials so far."""

import itertools
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from vision_cli.errors import VisionError
from vision_cli.jobs.space import DEFAULT_TRIALS, Range, Space, read_space, taken_by, values_of
from vision_cli.spec import SINGLE_AUGMENTATIONS, SweepOptions, overlay, unused_keys

Point = dict[str, Any]


class Tried(NamedTuple):
    """`value` is higher for better, and None while the trial runs or if it gave none."""

    point: Point
    value: float | None


def request_for(base: Mapping[str, Any], point: Point) -> dict[str, Any]:
    """A trial's request. Options that its plugin or its schedule lacks are left out."""
    nested: dict[str, Any] = {}
    for key, value in point.items():
        table, _, inner = key.partition(".")
        nested[table] = nested.get(table, {}) | {inner: value} if inner else value
    # A searched preset must not drop the single augmentations that were given beside it.
    request = overlay(base, nested) | {key: base[key] for key in base.keys() & SINGLE_AUGMENTATIONS - nested.keys()}
    unused = unused_keys({"schedule": "linear"} | request)
    request = {key: value for key, value in request.items() if key not in unused}
    with suppress(VisionError):  # A broken plugin fails its own trials.
        request["model"] = taken_by(request["plugin"], request.get("model", {}))
    return request


def next_point(options: SweepOptions, base: Mapping[str, Any], tried: Sequence[Tried]) -> Point | None:
    """The next point to try, or None if only repeats are left. The same trials always give the same one."""
    space, seed = read_space(options.search), base.get("seed", 0)
    done = [request_for(base, trial.point) for trial in tried]
    if options.method == "grid":
        grid = [
            dict(zip(space, values, strict=True))
            for values in itertools.product(*(values_of(d) or [] for d in space.values()))
        ]
        if options.trials and options.trials < len(grid):
            random.Random(seed).shuffle(grid)
        seen = [trial.point for trial in tried]
        return next((point for point in grid if point not in seen and request_for(base, point) not in done), None)
    for attempt in range(200):
        # TPE keeps returning to its favourite in a small space, so repeats are drawn again at random.
        guided = options.method == "tpe" and attempt < 3
        point = _ask_optuna(
            space, tried if guided else [], options, (seed * 1_000_003 + len(tried) * 211 + attempt) % 2**32
        )
        if request_for(base, point) not in done:
            return point
    return None


def _ask_optuna(space: Space, tried: Sequence[Tried], options: SweepOptions, seed: int) -> Point:
    """The study is rebuilt from the rows at each step, so that there is no second store to keep in step."""
    import optuna
    from optuna import distributions

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    kinds: dict[str, distributions.BaseDistribution] = {}
    for key, dimension in space.items():
        if isinstance(dimension, list):  # By position, because a choice may itself be a list.
            kinds[key] = distributions.CategoricalDistribution(range(len(dimension)))
        elif dimension.whole:
            kinds[key] = distributions.IntDistribution(int(dimension.low), int(dimension.high), dimension.log)
        else:
            kinds[key] = distributions.FloatDistribution(dimension.low, dimension.high, dimension.log)
    warm_up = min(10, max(3, (options.trials or DEFAULT_TRIALS) // 3))
    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.TPESampler(n_startup_trials=warm_up, seed=seed)
    )
    worst = min((trial.value for trial in tried if trial.value is not None), default=0.0)
    for trial in tried:
        params = {
            key: d.index(trial.point[key]) if isinstance(d, list) else trial.point[key] for key, d in space.items()
        }
        # A failed or unfinished trial counts as the worst, which steers the next one elsewhere.
        value = worst if trial.value is None else trial.value
        study.add_trial(optuna.trial.create_trial(params=params, distributions=kinds, value=value))

    def value_of(dimension: Range | list[Any], drawn: Any) -> Any:
        if isinstance(dimension, list):
            return dimension[drawn]
        return drawn if dimension.whole else min(max(float(f"{drawn:.3g}"), dimension.low), dimension.high)

    return {key: value_of(space[key], drawn) for key, drawn in study.ask(kinds).params.items()}
