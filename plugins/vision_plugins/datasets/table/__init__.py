"""Labels in a CSV, TSV or xlsx table."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from vision_cli import Note, Sample, Skipped, VisionError, dataset_plugin, find_images, split_named
from vision_plugins.datasets.table import columns
from vision_plugins.datasets.table.matching import Images
from vision_plugins.datasets.table.reading import readings
from vision_plugins.datasets.table_files import STORAGE, SUFFIXES, tables_near

_OR_FOLDERS = " If the folders are the labels, use --dataset folder."


def _class_like(names: Iterable[str]) -> set[str]:
    """The folders that hold these images, where their names could be labels."""
    folders = {_folder_of(name) for name in names}
    return {folder for folder in folders if not split_named(folder) and not STORAGE.fullmatch(folder)}


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0].rpartition("/")[2]


def _naming_images(tables: list[Path], files: Images, encoding: str) -> list[Path]:
    """Among several tables, such as a list of classes and one of labels, those that are about the images."""
    return tables if len(tables) < 2 else [path for path in tables if columns.top_names_images(path, encoding, files)]


def _recognises(root: Path) -> bool:
    if root.is_file():
        return root.suffix.lower() in SUFFIXES
    home, tables = tables_near(root)
    if not tables:
        return False
    files = Images(home)
    return any(_beats_the_folders(path, files) for path in _naming_images(tables, files, "utf-8"))


def _beats_the_folders(path: Path, files: Images) -> bool:
    try:
        rows = columns.choose_reading(path, readings(path, "utf-8"), files)
    except VisionError:  # It may well hold the labels, so the user should hear what is wrong with it.
        return True
    named = columns.images_named(rows, files)
    if len(_class_like(files.paths)) < 2:
        return bool(named)
    # One that only repeats the folders' names, and leaves whole folders out, would lose a split.
    repeats = all(_folder_of(name) in cells for name, cells in named.items())
    covered = {name.rpartition("/")[0] for name in named}
    if repeats and _class_like(name for name in files.paths if name.rpartition("/")[0] not in covered):
        return False
    # A short list of class numbers can name files such as 1.jpg by chance.
    return len(named) > len(files.paths) / 2


def _choose(root: Path, file: str | None, images: str | None, encoding: str) -> tuple[Path, Images]:
    """The table, and the images that it may name."""
    home, found = (root.parent, [root]) if root.is_file() else tables_near(root)
    if file is not None:
        found = [path for path in found if path.name == file or path == root / file]
        if (root / file).is_file() and root / file not in found:
            home, found = (root / file).parent, [root / file]
    if not found:
        raise VisionError(f"{root} holds no such table. Name the one with the labels: -D file=NAME.")
    files = Images(home if images is None else found[0].parent / images)
    if len(found := _naming_images(found, files, encoding) or found) > 1:
        names = " and ".join(path.name for path in found)
        raise VisionError(f"{root} holds {names}. Name the one with the labels: -D file=NAME.{_OR_FOLDERS}")
    return found[0], files


@dataset_plugin(recognises=_recognises)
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
    path, files = _choose(root, file, images, encoding)
    try:
        ways = readings(path, encoding)
    except VisionError as error:
        raise VisionError(f"{error}{_OR_FOLDERS * (len(_class_like(files.paths)) > 1)}") from None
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
    split_at, splits = columns.split_column(layout, split, [layout.image, label_at, group_at])
    sure = label_at is not None or root.is_file() or file is not None
    if label_at is None:
        label_at, plainly = columns.label_column(layout, [layout.image, split_at, group_at])
        sure = sure or plainly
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
    if root in files.folder.parents and file is None and images is None:  # Beside a wrapper that was stepped into.
        outside = find_images(root, [files.folder])
        yield from (
            Skipped(name, "outside the table's folder") for f in outside.folders for _, name in outside.files(f)
        )


def _refuse_rival_folders(path: Path, listed: dict[str, list[Sample]]) -> None:
    """A table of photographers, lying in a folder of classes, should not quietly become the labels."""
    folders = _class_like(listed)
    pairs = {(_folder_of(name), samples[0].label) for name, samples in listed.items() if _folder_of(name) in folders}
    if len(pairs) > len(folders) > 1:
        raise VisionError(
            f"Both {path.name} and the folders could be the labels. Add -D file={path.name}, or --dataset folder."
        )


def _one_each(listed: dict[str, list[Sample]], *, by_folder: bool) -> Iterator[Sample | Skipped]:
    folders = {name.rpartition("/")[0] for name in listed}
    sides = {folder: next(filter(None, map(split_named, folder.split("/"))), None) for folder in folders}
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
