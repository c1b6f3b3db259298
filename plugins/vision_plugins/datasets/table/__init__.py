"""Labels in a CSV, TSV or xlsx table."""

from collections.abc import Iterator
from pathlib import Path

from vision_cli import Note, Sample, Skipped, VisionError, dataset_plugin, split_named
from vision_plugins.datasets.table import columns
from vision_plugins.datasets.table.matching import Images
from vision_plugins.datasets.table.reading import readings
from vision_plugins.datasets.table_files import SUFFIXES, tables_in


def _tables_in(folder: Path) -> list[Path]:
    """The tables at the top of a folder, or of the lone folder in it."""
    for _ in range(4):
        entries = [path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__MACOSX"))]
        if len(entries) != 1 or not entries[0].is_dir():
            break
        folder = entries[0]
    return tables_in(folder)


def _recognises(root: Path) -> bool:
    if root.is_file():
        return root.suffix.lower() in SUFFIXES
    tables = _tables_in(root)
    if len(tables) != 1:
        return False
    try:
        files = Images(tables[0].parent)
        rows = columns.choose_reading(tables[0], readings(tables[0], "utf-8"), files)
    except VisionError:  # It may well hold the labels, so the user should hear what is wrong with it.
        return True
    # Beside class folders, a short list of class numbers can name files such as 1.jpg by chance.
    folders = {name.rpartition("/")[0] for name in files.paths}
    rivalled = sum(split_named(folder) is None for folder in folders) > 1
    return columns.images_named(rows, files) > (len(files.paths) / 2 if rivalled else 0)


@dataset_plugin(recognises=_recognises)
def table(
    root: Path,
    file: str | None = None,
    image: str | None = None,
    label: str | None = None,
    split: str | None = None,
    group: str | None = None,
    images: str = ".",
    sheet: str | None = None,
    encoding: str = "utf-8",
) -> Iterator[Sample | Skipped | Note]:
    """Labels in a CSV, TSV or xlsx table. The options name its columns, by title or by number."""
    found = [root] if root.is_file() else _tables_in(root)
    if file is not None:
        found = [root / file] if (root / file).is_file() else [path for path in found if path.name == file]
    if len(found) != 1:
        raise VisionError(f"{root} holds {len(found)} such tables. Name the one with the labels: -D file=NAME.")
    path, ways = found[0], readings(found[0], encoding)
    if sheet is not None and (sheet not in ways or path.suffix.lower() != ".xlsx"):
        raise VisionError(f"{path} has no sheet '{sheet}'.")
    files = Images(path.parent / images)
    rows = columns.choose_reading(path, ways if sheet is None else {sheet: ways[sheet]}, files)
    if not rows:
        raise VisionError(
            f"No column of {path} names an image in {files.folder}. Expected a column of file names and one of "
            "labels. If the images are elsewhere, give -D images=FOLDER; if the text is not UTF-8, -D encoding=."
        )

    layout = columns.lay_out(path, rows, files, image)
    label_at, group_at = (None if name is None else layout.column(name) for name in (label, group))
    split_at, splits = columns.split_column(layout, split, [layout.image, label_at, group_at])
    sure = label_at is not None or root.is_file() or file is not None
    if label_at is None:
        label_at, titled = columns.label_column(layout, [layout.image, split_at, group_at])
        sure = sure or titled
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
        _refuse_rival_folders(path, listed)
    yield from _one_each(listed, by_folder=split_at is None and split is None)
    yield from (Skipped(name, "a file with no row in the table") for name in files.paths if name not in mentioned)
    yield from files.skipped


def _refuse_rival_folders(path: Path, listed: dict[str, list[Sample]]) -> None:
    """A table of photographers, lying in a folder of classes, should not quietly become the labels."""
    pairs = {(Path(name).parent.name, samples[0].label) for name, samples in listed.items()}
    folders = {folder for folder, _ in pairs if not split_named(folder)}
    if len(folders) > 1 and len(pairs) > len({folder for folder, _ in pairs}):
        raise VisionError(
            f"Both {path.name} and the folders could be the labels. Use --data {path}, or --dataset folder."
        )


def _one_each(listed: dict[str, list[Sample]], *, by_folder: bool) -> Iterator[Sample | Skipped]:
    folders = {name.rpartition("/")[0] for name in listed}
    sides = {folder: next(filter(None, map(split_named, folder.split("/"))), None) for folder in folders}
    by_folder = by_folder and None not in sides.values() and len(set(sides.values())) > 1
    for name, samples in listed.items():
        labels = sorted({str(sample.label) for sample in samples} - {""})
        if len(labels) > 1:
            yield Skipped(name, f"listed with two labels: {' and '.join(labels)}")
        elif len({sample.split for sample in samples} - {""}) > 1:
            yield Skipped(name, "listed in two splits")
        else:
            sample = max(samples, key=lambda sample: (bool(sample.label), sample.split, sample.group))
            yield sample._replace(split=sides[name.rpartition("/")[0]]) if by_folder else sample
