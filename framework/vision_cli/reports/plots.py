"""Charts, drawn without pyplot so that they need no screen and are safe in threads."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from vision_cli.errors import VisionError
from vision_cli.store.records import Run

History = Sequence[Mapping[str, float]]


def curves(runs: Sequence[tuple[Run, History]]) -> Figure:
    """Loss and accuracy by epoch: a colour per run, dashed for train and solid for val."""
    figure = Figure((10, 3.8), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for index, (run, history) in enumerate(runs):
            for split, style in (("train", "--"), ("val", "-")):
                name = f"{split}_{metric}"
                points = [(epoch["epoch"], epoch[name]) for epoch in history if name in epoch]
                title = (
                    split if len(runs) == 1 else f"{run.id} {(run.name or run.plugin or '')[:30]}, {split}"
                )
                if points:
                    marker = "o" if len(points) < 20 else None
                    axes.plot(
                        *zip(*points, strict=True),
                        style,
                        color=f"C{index % 10}",
                        marker=marker,
                        ms=3,
                        label=title,
                    )
        axes.set(title=metric.capitalize(), xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend = figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A run's name may hold dollar signs.
    return figure


def save_curves(runs: Sequence[tuple[Run, History]], path: Path) -> Path:
    if path.suffix.lower() not in (".png", ".svg"):
        raise VisionError(f"Cannot tell what to write from the name {path}. End it in .png or .svg.")
    for run, history in runs:
        if not history:
            raise VisionError(f"Run {run.id} has no epochs to plot.")
    curves(runs).savefig(path, dpi=150)
    return path
