"""Columns of repeating ids, such as patients', which may tie images together."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from vision_cli import GroupHint, VisionError
from vision_plugins.datasets.layouts import tables_near
from vision_plugins.datasets.table import columns
from vision_plugins.datasets.table.columns import Table, words
from vision_plugins.datasets.table.matching import Images, narrowed
from vision_plugins.datasets.table.reading import Row, readings

# A column titled by one of these alone, or with a word for an id, is taken at its word.
_SOURCES = {
    "patient",
    "subject",
    "participant",
    "person",
    "video",
    "clip",
    "track",
    "sender",
    "lesion",
    "study",
    "case",
}
_ID_WORDS = {"id", "uid", "uuid", "no", "nr", "number", "name", "code"}
_MAYBE_SOURCES = {"user", "session", "group", "id", "uid"}
# Facts about a person or a photo, which are neither groups nor, beside class folders, the labels.
_FACTS = {"age", "sex", "gender", "date", "time", "year", "timestamp", "width", "height", "size", "weight"}


def _names_a_source(title: str) -> bool:
    said = {re.sub("u?id$", "", word) or word for word in words(title)} - _ID_WORDS
    return len(said) == 1 and said <= _SOURCES


def _holds_ids(table: Table, index: int) -> bool:
    values, said = list(filter(None, table.values(index))), set(words(table.titles[index]))
    distinct = set(values)
    if not 1 < len(distinct) < len(values) or said & _FACTS or columns.says_labels(table.titles[index]):
        return False
    titled = _names_a_source(table.titles[index]) or said & (_SOURCES | _MAYBE_SOURCES)
    return bool(titled) or all(re.fullmatch(r"(?=.*\d)(?=.*[^\W\d])[\w-]+", value) for value in distinct)


def hints(tables: Sequence[Table], files: Images, taken: Sequence[int | None] = ()) -> Iterator[GroupHint]:
    """A hint for each unused column of ids in the first table, and its like in the others."""
    first = tables[0]
    for index in (i for i in range(len(first.titles)) if i not in (*taken, first.image) and _holds_ids(first, i)):
        groups = {}
        for table in tables:
            cells = table.values(index if table is first else table.counterpart(first, index))
            for image, group in zip(table.values(table.image), cells, strict=True):
                if len(names := narrowed(files.named(image), [files.split_named_for(table.path)])) == 1:
                    groups[names[0]] = group
        yield GroupHint(first.titles[index] or str(index + 1), groups, _names_a_source(first.titles[index]))


def hints_beside(root: Path) -> Iterator[GroupHint]:
    """The hints in any tables that lie beside images whose labels come from elsewhere."""
    home, paths = tables_near(root)
    if not paths:
        return
    files, prefix = Images(home), "".join(f"{part}/" for part in home.relative_to(root).parts)
    merged: dict[str, GroupHint] = {}
    for path in paths:
        with suppress(VisionError, OSError):  # The labels do not depend on it.
            if rows := columns.choose_reading(path, readings(path, "utf-8"), files):
                for hint in hints([columns.lay_out(path, rows, files, None)], files):
                    earlier = merged.get(hint.name, hint._replace(groups={})).groups
                    merged[hint.name] = hint._replace(
                        groups={**earlier, **{prefix + k: v for k, v in hint.groups.items()}}
                    )
    yield from merged.values()


def only_describes(path: Path, rows: list[Row], files: Images) -> bool:
    """Whether a table gives ids that group the images, and nothing that could be their labels or split."""
    try:
        table = columns.lay_out(path, rows, files, None)
    except VisionError:
        return False
    others = [i for i in range(len(table.titles)) if i != table.image and any(table.values(i))]
    ids = [i for i in others if _holds_ids(table, i) and set(words(table.titles[i])) & (_SOURCES | _MAYBE_SOURCES)]
    ids += [i for i in others if _names_a_source(table.titles[i])]
    return bool(ids) and all(i in ids or _FACTS & set(words(table.titles[i])) for i in others)
