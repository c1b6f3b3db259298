"""Labels in a CSV, TSV or xlsx table."""

from collections.abc import Iterator
from pathlib import Path

from vision_cli import Note, Sample, Skipped, VisionError, dataset_plugin, find_images
from vision_plugins.datasets.layouts import split_of
from vision_plugins.datasets.table import choosing, columns
from vision_plugins.datasets.table.reading import readings


@dataset_plugin(recognises=choosing.recognises)
def table(
    root: Path,
    file: str | None = None,
    image: str | None = None,
    label: str | None = None,
    split: str | None = None,
    group: str | None = None,
    images: str | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8",
) -> Iterator[Sample | Skipped | Note]:
    """Labels in a CSV, TSV or xlsx table. The options name its columns, by title or by number."""
    path, files = choosing.choose(root, file, images, encoding)
    try:
        ways = readings(path, encoding)
    except VisionError as error:
        raise VisionError(f"{error}{choosing.OR_FOLDERS * files.has_classes}") from None
    if sheet is not None and (sheet not in ways or path.suffix.lower() != ".xlsx"):
        has = f"Its sheets are {', '.join(ways)}" if path.suffix.lower() == ".xlsx" else "Only a workbook has any"
        raise VisionError(f"{path} has no sheet '{sheet}'. {has}.")
    rows = columns.choose_reading(path, ways if sheet is None else {sheet: ways[sheet]}, files)
    if not rows:
        raise VisionError(
            f"No column of {path} names an image in {files.folder}. Expected a column of file names and one of "
            "labels. If the images are elsewhere, give -D images=FOLDER; if the text is not UTF-8, -D encoding=."
        )

    layout = columns.lay_out(path, rows, files, image)
    label_at, group_at = (None if name is None else layout.column(name) for name in (label, group))
    split_at, splits = columns.split_column(layout, split, [layout.image, label_at, group_at], files)
    sure = label_at is not None or root.is_file() or file is not None
    if label_at is None:
        label_at = columns.label_column(layout, [layout.image, split_at, group_at])
    used = {"images": layout.image, "labels": label_at, "split": split_at, "groups": group_at}
    yield Note(
        f"Layout: {path.name}, with {', '.join(f'{k} in {layout.title(i)}' for k, i in used.items() if i is not None)}."
    )
    for index in columns.group_like(layout, list(used.values())) if group_at is None else ():
        yield Note(
            f"{layout.title(index)} holds repeating ids. If images that share one belong together, scores will "
            f'run high unless you add -D "group={layout.titles[index] or index + 1}"'
        )

    files.allow_prefixes(layout.values(layout.image))
    listed: dict[str, list[Sample]] = {}
    mentioned: set[str] = set()
    cells = zip(layout.rows, *map(layout.values, (layout.image, label_at, group_at)), splits, strict=True)
    for (line, _), cell, text, member_of, side in cells:
        names = files.named(cell, (side, text, path.stem))
        mentioned.update(names)
        if "\n" in cell + text or "\r" in cell + text:
            raise VisionError(
                f"{path}, line {line}: a cell runs over several lines. Look for a quote that is never closed."
            )
        if len(names) == 1:
            listed.setdefault(names[0], []).append(Sample(files.path(names[0]), text, side, member_of, names[0]))
        else:
            reason = f"an ambiguous name: it fits {' and '.join(names[:3])}" if names else "a row with no such file"
            yield Skipped(cell or f"line {line}", reason)
    if not sure:
        choosing.refuse_rival_folders(path, layout.titles[label_at], listed, files)
    yield from _one_each(listed, by_folder=split_at is None and split is None)
    yield from (Skipped(name, "a file with no row in the table") for name in files.paths if name not in mentioned)
    yield from files.skipped
    if root in files.folder.parents and file is None and images is None:  # Beside a wrapper that was stepped into.
        outside = find_images(root, [files.folder])
        yield from (
            Skipped(name, "outside the table's folder") for f in outside.folders for _, name in outside.files(f)
        )


def _one_each(listed: dict[str, list[Sample]], *, by_folder: bool) -> Iterator[Sample | Skipped]:
    folders = {name.rpartition("/")[0] for name in listed}
    sides = {folder: split_of(folder.split("/")) for folder in folders}
    # Among many class folders, freight_train and test_tube are no split.
    placed = sum(sides[name.rpartition("/")[0]] is not None for name in listed)
    by_folder = by_folder and len(set(sides.values()) - {None}) > 1 and placed > len(listed) / 2
    for name, samples in listed.items():
        labels = sorted({str(sample.label) for sample in samples} - {""})
        if len(labels) > 1:
            yield Skipped(name, f"listed with two labels: {' and '.join(labels)}")
        elif len({sample.split for sample in samples} - {""}) > 1:
            yield Skipped(name, "listed in two splits")
        else:
            sample = max(samples, key=lambda sample: (bool(sample.label), sample.split, sample.group))
            yield sample._replace(split=sides[name.rpartition("/")[0]]) if by_folder else sample
