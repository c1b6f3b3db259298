"""From the rows of one table, or of one for each split, to a sample for each image."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from vision_cli import Sample, Skipped, VisionError
from vision_plugins.datasets.layouts import split_of
from vision_plugins.datasets.table.columns import Table
from vision_plugins.datasets.table.matching import Images, narrowed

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
    stand_in = len(kinds) == 1 and len(table.rows) > _FEW_ROWS
    if label is not None and kinds and not stand_in:
        return Part(table, label, None if group is None else table.column(group), [split] * len(table.rows))
    if split != "test":
        raise VisionError(f"{table.path} lacks labels like train's in {train.table.title(train.label)}. {cure}")
    return None


def _split_of(path: str) -> str | None:
    return split_of(path.replace("\\", "/").split("/")[:-1])


def _confinement(part: Part, named: list[list[str]], files: Images) -> Callable[[str, str], bool]:
    """Whether a row of some split may name an image. If its file is missing, it must not take another split's."""
    table, own = part.table, files.split_named_for(part.table.path)
    if home := files.split_around(table.path):
        return lambda _, name: _split_of(name) in (home, None)
    rivals = set[tuple[str, str | None]]()  # A row's split, and a split whose folder uses the same ids.
    for names, side in zip(named, part.splits, strict=True):
        if (own or side) and len(names) > 1 and (found := set(map(_split_of, names))) & {own, side}:
            rivals |= {(side, split) for split in found - {own, side, None}}
    return lambda side, name: not rivals or (side, _split_of(name)) not in rivals


def match(parts: list[Part], files: Images) -> tuple[Listed, list[Skipped]]:
    """The images that the rows name, and the rows and files that have no partner."""
    listed: Listed = {}
    skipped, mentioned = [], set[str]()
    for part in parts:
        table, label, group, splits = part
        ids, own = table.values(table.image), files.split_named_for(table.path)
        files.allow_prefixes(ids)
        named = list(map(files.named, ids))
        may_name = _confinement(part, named, files)
        cells = zip(table.rows, ids, named, table.values(label), table.values(group), splits, strict=True)
        for (line, _), cell, fitting, text, member_of, side in cells:
            if "\n" in cell + text or "\r" in cell + text:
                raise VisionError(
                    f"{table.path}, line {line}: a cell runs over several lines. Look for a quote that is never closed."
                )
            allowed = [name for name in fitting if may_name(side, name) or _split_of(cell)]
            names = narrowed(allowed, (side, text, table.path.stem, own))
            mentioned.update(names)
            if len(names) == 1:
                if len(parts) > 1 and not side:  # In train's table, which may cover val too.
                    side = "val" if _split_of(names[0]) == "val" else "train"
                listed.setdefault(names[0], []).append(Sample(files.path(names[0]), text, side, member_of, names[0]))
            else:
                reason = f"an ambiguous name: it fits {' and '.join(names[:3])}" if names else "a row with no such file"
                skipped.append(Skipped(cell or f"line {line}", reason))
    return listed, skipped + [Skipped(n, "a file with no row in the table") for n in files.paths if n not in mentioned]


def refuse_reused_ids(listed: Listed, parts: list[Part], files: Images) -> None:
    """Where ids start again in each split and one split's images are absent, its rows name the wrong ones."""
    for part in parts[1:]:
        split = files.split_named_for(part.table.path)
        own = [samples for samples in listed.values() if any(sample.split == split for sample in samples)]
        shared = [samples for samples in own if any(sample.split != split for sample in samples)]
        if len(shared) > len(own) / 2 and any(len({sample.label for sample in samples}) > 1 for samples in shared):
            raise VisionError(
                f"{part.table.path} names the same images as another table, with other labels. Put its own images "
                f"in a folder named {split}, or name the one table to use with -D file=NAME."
            )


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
        elif len(held := {sample.split for sample in samples} - {"", "train"}) > 1:
            yield Skipped(name, "listed in two splits")
        else:
            if held and any(sample.split == "train" for sample in samples):
                yield Skipped(name, "a training row for an image that is held out")
            sample = max(samples, key=lambda s: (bool(s.label), s.split, s.group))
            sample = sample._replace(split=held.pop()) if held else sample
            yield sample._replace(split=sides[name.rpartition("/")[0]]) if by_folder else sample
