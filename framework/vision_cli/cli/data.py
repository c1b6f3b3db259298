"""`vision-cli data` and `vision-cli cache`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vision_cli.cli.flags import with_flags
from vision_cli.cli.output import AsJson, client, command, print_json, print_table, progress_line, say, size, tell
from vision_cli.errors import VisionError, plural, some
from vision_cli.spec import SPLITS, DataSpec, TrainSpec

if TYPE_CHECKING:
    from vision_cli.data.audit import Audit

app = typer.Typer(help="Audit a dataset, or upload one for the workers.", no_args_is_help=True)
cache = typer.Typer(help="Inspect or clear the cache of decoded images.", no_args_is_help=True)

_AUDIT_FLAGS = {*DataSpec.model_fields, "split", "split_from", "group_by", "img_size", "augment"} - {"data"}
_MOST_LISTED, _MOST_CLASSES = 10, 50


@app.command()
@with_flags(TrainSpec, without=[name for name in TrainSpec.model_fields if name not in _AUDIT_FLAGS])
def check(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder, archive, label table or s3:// URL.")],
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page with thumbnails.")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Audit a dataset without training. Exits 1 if training would refuse it."""
    if "augment" in options and html is None:
        raise VisionError("--augment only changes the preview in the page. Add --html FILE.")
    with progress_line() as progress:
        audit = client().check_data(path, progress=progress, **options)
    print_json(audit.as_dict()) if as_json else _print(audit)
    if html:
        from vision_cli.reports.audit_page import audit_page

        html.write_bytes(audit_page(audit))
        tell(f"Wrote {html}")
    raise typer.Exit(audit.refusal is not None)


def _listed(title: str, lines: Sequence[str]) -> None:
    if lines:
        say("", f"{title}: {len(lines):,}")
        for line in lines[:_MOST_LISTED]:
            say(f"  {line}")
        if len(lines) > _MOST_LISTED:
            say(f"  and {len(lines) - _MOST_LISTED:,} more, which --json lists")


def _print(audit: Audit) -> None:
    counts = audit.counts
    images = sum(counts[split] for split in SPLITS)
    say(f"Dataset {audit.catalog.plugin.name}: {plural(images, 'image')} in {plural(len(audit.by_class), 'class')}.")
    for note in audit.notes:
        say(note)
    say("Sizes: " + ", ".join(f"{name} {width}×{height}" for name, (width, height) in audit.sizes.items()) + ".")
    say(f"The largest class is {audit.imbalance:.1f} times the smallest.", "")
    rows = [
        [name, *(f"{n:,}" for n in (*by_split.values(), sum(by_split.values())))]
        for name, by_split in audit.by_class.items()
    ]
    print_table(["Class", "Train", "Val", "Test", "All"], rows[:_MOST_CLASSES])
    if len(rows) > _MOST_CLASSES:
        say(f"and {len(rows) - _MOST_CLASSES:,} more classes, which --json lists")

    _listed("Left out", [f"{item['path']}: {item['reason']}" for item in audit.skipped])
    sections: dict[str, list[str]] = {
        "Duplicates with conflicting labels": [],
        "Duplicates across splits": [],
        "Other duplicates": [],
    }
    for group in audit.duplicates:
        details = group.labels if group.conflicting else group.splits
        named = some([f"{path} ({detail})" for path, detail in zip(group.paths, details, strict=True)], 4)
        title = list(sections)[0 if group.conflicting else 1 if group.across_splits else 2]
        sections[title].append(f"{group.kind}: {named}")
    for title, lines in sections.items():
        _listed(title, lines)
    _listed("Odd sizes and shapes", [f"{item.path}: {item.reason}" for item in audit.outliers])
    if audit.refusal:
        say("", f"Training would stop: {audit.refusal}")
    elif not (audit.skipped or audit.duplicates or audit.outliers):
        say("", "No unreadable files, duplicates or outliers.")


@app.command()
def push(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder or an archive.")], as_json: AsJson = False
) -> None:
    """Upload a dataset to the shared storage, once, and print its URL for --data."""
    with progress_line() as progress:
        pushed = client().push_data(path, progress=progress)
    if as_json:
        return print_json(asdict(pushed))
    tell(f"{'Uploaded' if pushed.uploaded else 'Already there:'} {plural(pushed.files, 'file')}, {size(pushed.bytes)}.")
    tell(f"Next: {command('submit', 'train', '--plugin', 'resnet_small', '--data', pushed.url)}")
    return say(pushed.url)


@cache.command()
def show(as_json: AsJson = False) -> None:
    """Show where the cache is, and how full."""
    usage = client().cache_usage()
    if as_json:
        print_json(usage)
    else:
        say(f"{usage['path']} holds {size(usage['bytes'])} of at most {size(usage['limit'])} (VISION_CACHE_GB).")
        print_table(["Kind", "Size"], ([kind, size(count)] for kind, count in usage["kinds"].items()))


@cache.command()
def clear(as_json: AsJson = False) -> None:
    """Remove the decoded images and unpacked archives that no job is using."""
    freed = client().clear_cache()
    print_json({"bytes": freed}) if as_json else say(f"Freed {size(freed)}.")
