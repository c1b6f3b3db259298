"""Numbers and names as the terminal and the pages show them."""

import re
from typing import TYPE_CHECKING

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
