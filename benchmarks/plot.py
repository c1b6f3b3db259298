"""Accuracy against time, from the results that the training jobs left in the work folder."""

import json

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from benchmarks.harness import ROOT, Bench
from vision_cli.reports.plots import render

_TITLES = {
    "cifar10": "CIFAR-10, resnet_small",
    "cifar10_cnn": "CIFAR-10, cifar_cnn",
    "ants_bees": "Ants and bees",
    "trashnet": "TrashNet",
}


def plot(bench: Bench) -> None:
    """Draw docs/accuracy-time.svg from the latest results."""
    latest = {
        (row["job"], row["side"]): row
        for row in map(json.loads, (bench.work / "results.jsonl").read_text().splitlines())
    }

    def draw() -> Figure:
        figure = Figure((9, 5.6), layout="constrained")
        for axes, (job, title) in zip(figure.subplots(2, 2).flat, _TITLES.items(), strict=True):
            for row in (row for (name, _), row in latest.items() if name == job):
                axes.scatter(row["seconds"], row["scores"], label=row["side"], s=24)
            axes.set(title=title, xlabel="Seconds", xlim=(0, None))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.set_ylim(top=1.7 * axes.get_ylim()[1] - 0.7 * axes.get_ylim()[0])  # Room for the legend.
            axes.legend(fontsize=8, loc="upper right", frameon=True, facecolor="none")
        return figure

    (ROOT / "docs/accuracy-time.svg").write_bytes(render(draw))
