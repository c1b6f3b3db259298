"""Learning-rate schedules, as pure functions of the step so that resuming has nothing to restore."""

import math
from collections.abc import Sequence

from vision_cli.spec import TrainSpec

_SMALLEST_SIZE = 24  # Below this, more accuracy is lost than time is saved.


def rate_factor(config: TrainSpec, step: int, steps_per_epoch: int, val_losses: Sequence[float]) -> float:
    """The share of the peak rate at a step, counted from 0."""
    total = config.epochs * steps_per_epoch
    rise = int(config.warmup * total)
    if step < rise:
        risen = (step + 1) / (rise + 1)
        return 1 - 0.96 * _half_cosine(risen) if config.schedule == "one_cycle" else risen
    gone = (step - rise) / (total - rise)
    match config.schedule:
        case "linear":
            return 1 - gone
        case "cosine" | "one_cycle":
            return _half_cosine(gone)
        case "step":
            return config.gamma ** (step // steps_per_epoch // config.step_every)
        case "plateau":
            return config.gamma ** _plateaus(val_losses, config.patience)
        case "constant":
            return 1.0


def size_at(config: TrainSpec, step: int, total: int) -> int:
    """The side that a step trains at. Early steps learn coarse things, which small images show as well."""
    if step >= config.progressive * total:
        return config.img_size
    share = 0.5 if step < config.progressive * total / 2 else 0.75
    return max(round(config.img_size * share), min(config.img_size, _SMALLEST_SIZE))


def _half_cosine(gone: float) -> float:
    return (1 + math.cos(math.pi * gone)) / 2


def _plateaus(losses: Sequence[float], patience: int) -> int:
    best, waited, cuts = math.inf, 0, 0
    for loss in losses:
        best, waited = (loss, 0) if loss < best * (1 - 1e-4) else (best, waited + 1)
        if waited > patience:
            cuts, waited = cuts + 1, 0
    return cuts
