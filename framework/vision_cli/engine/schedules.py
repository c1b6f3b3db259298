"""Learning-rate schedules, as pure functions of the step so that resuming has nothing to restore."""

import math
from collections.abc import Sequence

from vision_cli.spec import TrainSpec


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
    import os

    gone = step / total
    sizes = [float(x) for x in os.environ.get("SIZES", "0.75").split(",")]
    return (
        round(config.img_size * sizes[int(gone / config.progressive * len(sizes))])
        if gone < config.progressive
        else config.img_size
    )


def _half_cosine(gone: float) -> float:
    return (1 + math.cos(math.pi * gone)) / 2


def _plateaus(losses: Sequence[float], patience: int) -> int:
    best, waited, cuts = math.inf, 0, 0
    for loss in losses:
        best, waited = (loss, 0) if loss < best * (1 - 1e-4) else (best, waited + 1)
        if waited > patience:
            cuts, waited = cuts + 1, 0
    return cuts
