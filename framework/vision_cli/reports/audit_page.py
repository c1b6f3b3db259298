"""A dataset's audit as one page."""

from dataclasses import replace

import numpy as np
import torch

from vision_cli.data.audit import Audit
from vision_cli.data.augment import augment, epoch_draws
from vision_cli.engine.resolve import AUGMENTATIONS
from vision_cli.reports.pages import inline, jpeg, make_environment, render_page
from vision_cli.spec import TrainSpec, overlay

_PER_CLASS, _MOST_CLASSES, _PREVIEWS, _VARIANTS, _SIDE = 8, 40, 4, 7, 112


def audit_page(audit: Audit) -> bytes:
    catalog = audit.catalog
    shown = replace(audit.pixels, rule=replace(audit.pixels.rule, size=_SIDE, channels=3))

    def thumbnail(row: int) -> str:
        [pixels] = shown.decode(np.array([row]))
        return "" if isinstance(pixels, str) else inline(jpeg(pixels))

    def evenly(rows: np.ndarray, count: int) -> list[int]:
        return [int(rows[i * len(rows) // count]) for i in range(count)] if len(rows) > count else rows.tolist()

    examples = {
        name: evenly(np.flatnonzero(catalog.labels == catalog.names.index(name)), _PER_CLASS)
        for name in list(audit.by_class)[:_MOST_CLASSES]
    }
    chosen = overlay(catalog.plugin.training, audit.spec.given())
    config = TrainSpec.model_validate(AUGMENTATIONS[chosen.get("augment", "light")] | chosen)
    previews = []
    for row in evenly(np.arange(len(catalog)), _PREVIEWS):
        copies = np.arange(_VARIANTS)
        original = audit.pixels.take(np.full(_VARIANTS, row))
        changed = augment(torch.from_numpy(original), epoch_draws(row, 0, copies, _VARIANTS), config)
        previews.append([inline(jpeg(pixels)) for pixels in (original[0], *changed.to(torch.uint8).numpy())])
    values = {
        "audit": audit,
        "thumbnail": thumbnail,
        "examples": examples,
        "previews": previews,
        "preset": config.augment,
    }
    return render_page(make_environment(), "audit.html", **values)
