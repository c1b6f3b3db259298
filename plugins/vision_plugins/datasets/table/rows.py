"""From the rows of one table, or of one for each split, to a sample for each image."""

from collections.abc import Iterator
from typing import NamedTuple

from vision_cli import Sample, Skipped, VisionError
from vision_plugins.datasets.layouts import split_of
from vision_plugins.datasets.table.columns import Table
from vision_plugins.datasets.table.matching import Images, within

_FEW_ROWS = 5
Listed = dict[str, list[Sample]]  # What the rows say of each image.


class Part(NamedTuple):
    """A table, the columns to read from it, and the split of each row."""

    table: Table
    label: int
    group: int | None
    splits: list[str]


def held_out(table: Table, train: Part, group: str | None, files: Images, cure: str) -> Part | None:
    """A val or test table, read as train's is. A competition's test table has no labels, or one stand-in for all."""
    label, split = table.counterpart(train.table, train.label), files.split_named_for(table.path)
    kinds = set(table.values(label)) - {""}
    if len(kinds) == 1 and len(table.rows) > _FEW_ROWS:
        raise VisionError(f"Every label in {table.path} is '{kinds.pop()}', which may be only a stand-in. {cure}")
    if label is not None and kinds:
        return Part(table, label, None if group is None else table.column(group), [split] * len(table.rows))
    if split != "test":
        raise VisionError(f"{table.path} has no labels in {train.table.title(train.label)}, as train has. {cure}")
    return None


def match(parts: list[Part], files: Images) -> tuple[Listed, list[Skipped]]:
    """The images that the rows name, and the rows and files that have no partner."""
    listed: Listed = {}
    skipped, mentioned = [], set[str]()
    for table, label, group, splits in parts:
        ids, own = table.values(table.image), files.split_named_for(table.path)
        files.allow_prefixes(ids)
        confined = own and files.numbers_anew(ids, own)
        cells = zip(table.rows, ids, table.values(label), table.values(group), splits, strict=True)
        for (line, _), cell, text, member_of, side in cells:
            if "\n" in cell + text or "\r" in cell + text:
                raise VisionError(
                    f"{table.path}, line {line}: a cell runs over several lines. Look for a quote that is never closed."
                )
            names = files.named(cell, (side, text, table.path.stem, own))
            if confined:  # A row whose file is missing must not take that of another split.
                names = within(names, cell, (own, side))
            mentioned.update(names)
            if len(names) == 1:
                listed.setdefault(names[0], []).append(Sample(files.path(names[0]), text, side, member_of, names[0]))
            else:
                reason = f"an ambiguous name: it fits {' and '.join(names[:3])}" if names else "a row with no such file"
                skipped.append(Skipped(cell or f"line {line}", reason))
    return listed, skipped + [Skipped(n, "a file with no row in the table") for n in files.paths if n not in mentioned]


def one_each(listed: Listed, *, by_folder: bool) -> Iterator[Sample | Skipped]:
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
