"""Charts, drawn without pyplot so that they need no screen. Their greys suit light and dark pages alike."""

import io
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from vision_cli.errors import VisionError
from vision_cli.reports.leaderboard import Leaderboard
from vision_cli.store.records import Run
from vision_cli.tasks.calibration import reliability

History = Sequence[Mapping[str, float]]
_GREY = "#7b8494"
_STYLE: Any = {
    "axes.prop_cycle": "cycler(color=['#4f7cff', '#f08c2e', '#1fa88a', '#e0527a', '#9a6bf0', '#b8a01f', '#2fb3d6'])",
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), _GREY
    ),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "font.size": 8.5,
    "grid.alpha": 0.2,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "text.parse_math": False,  # A run's name may hold dollar signs.
}
_drawing = threading.Lock()  # Matplotlib's settings and fonts are shared by all threads.


def render(draw: Callable[[], Figure], kind: str = "svg", *, transparent: bool = True) -> bytes:
    buffer = io.BytesIO()
    with _drawing, rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw().savefig(buffer, format=kind, dpi=150, transparent=transparent)
    return buffer.getvalue()


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = min(max(count, 2), 3)
    rows = -(-count // columns)
    figure = Figure((10.5, 3.2 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def curves(runs: Sequence[tuple[Run, History]]) -> Figure:
    """Loss and accuracy by epoch: a colour per run, dashed for train and solid for val."""
    figure, panels = _panels(2)
    for axes, metric in zip(panels, ("loss", "accuracy"), strict=True):
        for index, (run, history) in enumerate(runs):
            for split, style in (("train", "--"), ("val", "-")):
                name = f"{split}_{metric}"
                points = np.array([(epoch["epoch"], epoch[name]) for epoch in history if name in epoch])
                title = split if len(runs) == 1 else f"{run.id} {(run.name or run.plugin or '')[:24]}, {split}"
                if len(points):
                    marker = "o" if len(points) < 20 else None
                    axes.plot(*points.T, style, color=f"C{index}", marker=marker, ms=3, lw=1.5, label=title)
        axes.set(title=metric.capitalize(), xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    return figure


def confidence(predictions: Sequence[Mapping[str, Any]]) -> Figure:
    """Whether confidence matches accuracy, and what answering only above a threshold gains."""
    sure = np.array([row["confidence"] for row in predictions])
    right = np.array([row["label"] == row["predicted"] for row in predictions])
    figure, (left, axes) = _panels(2)
    claimed, actual, counts = np.array(reliability(sure, right)).T
    left.plot([0, 1], [0, 1], ":", color=_GREY, lw=1)
    left.plot(claimed, actual, lw=1.5)
    left.scatter(claimed, actual, 12 + 160 * counts / counts.max(), clip_on=False, zorder=3)
    left.set(title="Accuracy by confidence", xlabel="Confidence", xlim=(0, 1), ylim=(0, 1.02))

    order = np.argsort(-sure, kind="stable")
    answered = np.arange(1, len(sure) + 1)
    shown = np.unique(np.linspace(len(sure) // 20, len(sure) - 1, 200).astype(int))
    axes.plot(answered[shown] / len(sure), (np.cumsum(right[order]) / answered)[shown], lw=1.5)
    axes.set(title="Accuracy against coverage", xlabel="Share of images answered", xlim=(0, 1))
    for axis in (left.xaxis, left.yaxis, axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return figure


def settings(board: Leaderboard) -> Figure:
    """Each trial's score against each searched setting. Trials that were stopped early are hollow."""
    figure, panels = _panels(len(board.settings))
    for axes, name in zip(panels, board.settings, strict=True):
        points = board.against(name)
        numeric = all(type(value) in (int, float) for value, _, _ in points)
        points.sort(key=lambda point: point[0] if numeric else str(point[0]))
        fills = ["C0" if whole else "none" for _, _, whole in points]
        values = [value if numeric else str(value) for value, _, _ in points]
        axes.scatter(values, [score for _, score, _ in points], facecolors=fills, edgecolors="C0")
        axes.set(title=name)
        if numeric and points and 0 < 30 * points[0][0] < points[-1][0]:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.tick_params(which="minor", labelbottom=False)
        if not board.metric.endswith("loss"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    panels[0].set(ylabel=board.metric)
    return figure


def save_curves(runs: Sequence[tuple[Run, History]], path: Path) -> Path:
    if (kind := path.suffix.lower()[1:]) not in ("png", "svg"):
        raise VisionError(f"Cannot tell what to write from the name {path}. End it in .png or .svg.")
    for run, history in runs:
        if not history:
            raise VisionError(f"Run {run.id} has no epochs to plot.")
    path.write_bytes(render(lambda: curves(runs), kind, transparent=False))
    return path
