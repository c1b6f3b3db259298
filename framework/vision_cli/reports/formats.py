"""Numbers and names as the terminal and the pages show them."""

import re
from typing import TYPE_CHECKING

from vision_cli.errors import plural

if TYPE_CHECKING:
    from vision_cli.store.records import Run


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def shown_metric(name: str, value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if name.endswith("loss") else percent(value)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def data_name(run: Run) -> str | None:
    """The folder's or file's name where the plugin only reads a layout, and otherwise the plugin's."""
    general = run.dataset in (None, "folder", "table", "filenames")
    if not (general and run.config.get("data")):
        return run.dataset
    # What `data push` uploads is named by its digest, of which the start is enough.
    return re.sub(r"^([0-9a-f]{8})[0-9a-f]{24}\.", r"\1.", run.config["data"].rstrip("/").rpartition("/")[2])


def caveats(run: Run, split: str) -> list[str]:
    """What to know before trusting a split's accuracy."""
    results, lines = run.results[split], []

    def score(name: str) -> str:
        return percent(run.metrics.get(f"{split}_{name}"))

    if copies := results.get("copies"):
        counted = f"{copies:,} {'copy' if copies == 1 else 'copies'}"
        lines.append(f"With {counted} of images that the model has seen, {split} is {score('accuracy_with_copies')}.")
    if count := results.get("lookalikes"):
        doubted = "that look like seen images or share their groups"
        if f"{split}_accuracy_without_lookalikes" in run.metrics:
            without = score("accuracy_without_lookalikes")
            lines.append(f"Without {plural(count, 'image')} {doubted}, {split} is {without}.")
        else:
            lines.append(f"The {split} set holds only images {doubted}, so its score runs high.")
    sizes = {row["class"]: row["support"] for row in results["per_class"] if row["support"]}
    largest = max(sizes, key=sizes.__getitem__)
    baseline, low = sizes[largest] / sum(sizes.values()), run.metrics[f"{split}_accuracy_low"] or 0
    if split == run.scored_splits[-1] and (baseline >= 1.5 / len(sizes) or baseline >= low):
        verdict = ", and the model is not clearly better" if baseline >= low else ""
        lines.append(f"The baseline of always naming '{largest}' is {percent(baseline)} on {split}{verdict}.")
    return lines
