"""Labels in a CSV, TSV or xlsx table."""

from collections.abc import Iterator
from pathlib import Path

from vision_cli import GroupHint, Note, Sample, Skipped, VisionError, dataset_plugin, find_images, quoted
from vision_plugins.datasets.table import choosing, columns, grouping, rows
from vision_plugins.datasets.table.matching import Images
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
) -> Iterator[Sample | Skipped | Note | GroupHint]:
    """Labels in a CSV, TSV or xlsx table. The options name its columns, by title or by number."""
    paths, files = choosing.choose(root, file, images, encoding)
    layout, *others = (_open(path, files, image, sheet, encoding) for path in paths)
    label_at, group_at = (None if name is None else layout.column(name) for name in (label, group))
    split_at, splits = columns.split_column(layout, split, [layout.image, label_at, group_at], files)
    sure = label_at is not None or root.is_file() or file is not None
    if label_at is None:
        label_at = columns.label_column(layout, [layout.image, split_at, group_at])
    parts = [rows.Part(layout, label_at, group_at, splits)]
    for other in others:
        cure = f"To go without it, add {quoted('-D', f'file={layout.path.relative_to(root)}')}."
        if part := rows.held_out(other, parts[0], group, files, cure):
            parts.append(part)
        else:
            yield Note(f"{other.path.relative_to(root)} is not used: it has no labels, or the same one in every row.")

    used = {"images": layout.image, "labels": label_at, "split": split_at, "groups": group_at}
    names = ", ".join(dict.fromkeys(part.table.path.name for part in parts))
    roles = ", ".join(f"{role} in {layout.title(index)}" for role, index in used.items() if index is not None)
    yield Note(f"Layout: {f'a table for each split ({names})' if len(parts) > 1 else names}, with {roles}.")
    listed, unmatched = rows.match(parts, files)
    rows.refuse_reused_ids(listed, parts, files)
    if not sure:
        choosing.refuse_rival_folders(layout.path, layout.titles[label_at], listed, files)
    pooled = split is not None and split.casefold() == "none"
    for item in rows.one_each(listed, by_folder=split_at is None and split is None and len(parts) == 1):
        yield item._replace(split=None) if pooled and isinstance(item, Sample) else item
    yield from grouping.hints([part.table for part in parts], files, list(used.values()))
    yield from unmatched
    yield from files.skipped
    if root in files.folder.parents and file is None and images is None:  # Beside a wrapper that was stepped into.
        outside = find_images(root, [files.folder])
        yield from (
            Skipped(name, "outside the table's folder") for f in outside.folders for _, name in outside.files(f)
        )


def _open(path: Path, files: Images, image: str | None, sheet: str | None, encoding: str) -> columns.Table:
    try:
        ways = readings(path, encoding)
    except VisionError as error:
        raise VisionError(f"{error}{choosing.OR_FOLDERS * files.has_classes}") from None
    if sheet is not None and (sheet not in ways or path.suffix.lower() != ".xlsx"):
        has = f"Its sheets are {', '.join(ways)}" if path.suffix.lower() == ".xlsx" else "Only a workbook has any"
        raise VisionError(f"{path} has no sheet '{sheet}'. {has}.")
    found = columns.choose_reading(path, ways if sheet is None else {sheet: ways[sheet]}, files)
    if not found:
        raise VisionError(
            f"No column of {path} names an image in {files.folder}. Expected a column of file names and one of "
            "labels. If the images are elsewhere, give -D images=FOLDER; if the text is not UTF-8, -D encoding=."
        )
    return columns.lay_out(path, found, files, image)
