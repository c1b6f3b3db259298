"""Working out, from the images that its cells name, how a table is laid out."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path

from vision_cli import VisionError, split_named
from vision_plugins.datasets.table.matching import Images, narrowed
from vision_plugins.datasets.table.reading import Reading, Row, readings

_IMAGE_WORDS = {"image", "img", "file", "filename", "fname", "path", "filepath", "photo", "picture", "name", "id"}
_LABEL_WORDS = {
    *("label", "labels", "class", "classname", "category", "target"),
    *("species", "breed", "diagnosis", "dx", "tag", "tags"),
}
_GROUP_WORDS = {"patient", "subject", "video", "sender", "lesion", "user", "session", "group", "study", "case", "id"}
_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0", "0.0"), False
)
_TRIAL_ROWS = 300
_FILE_NAME = re.compile(r"(?i).+\.(jpe?g|png|bmp|gif|tiff?|webp|avif|hei[cf])")


def words(title: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", title).casefold())


def _cell(cells: Sequence[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


@dataclass(frozen=True)
class Table:
    path: Path
    titles: list[str]
    has_header: bool
    rows: list[Row]
    image: int

    def values(self, index: int | None) -> list[str]:
        return ["" if index is None else _cell(cells, index) for _, cells in self.rows]

    def title(self, index: int) -> str:
        return f"'{self.titles[index]}'" if self.has_header and self.titles[index] else f"column {index + 1}"

    def listing(self, indices: Iterable[int]) -> str:
        return ", ".join(f"{self.title(i)} (such as '{next(filter(None, self.values(i)), '')[:30]}')" for i in indices)

    def column(self, name: str) -> int:
        """A column by its title, or by its number from 1."""
        found = [i for i, title in enumerate(self.titles) if title == name]
        found = found or [i for i, title in enumerate(self.titles) if words(title) == words(name) and title]
        if not found and name.isdecimal() and 1 <= int(name) <= len(self.titles):
            return int(name) - 1
        if len(found) != 1:
            raise VisionError(
                f"{self.path} has {'several columns' if found else 'no column'} named '{name}'. "
                f"Give one of these, or its number: {self.listing(range(len(self.titles)))}."
            )
        return found[0]

    def counterpart(self, other: Table, index: int) -> int | None:
        """The column here that matches one of another table: by title, or else by place in a table of like shape."""
        if self.has_header and other.has_header and (said := words(other.titles[index])):
            return next((i for i, title in enumerate(self.titles) if words(title) == said), None)
        return index if (len(self.titles), self.image) == (len(other.titles), other.image) else None


def _matches(rows: Sequence[Row], images: Images) -> list[int]:
    """How many different images each column names, over an even sample of the rows."""
    rows = rows[:: len(rows) // _TRIAL_ROWS + 1]
    width = min(max((len(cells) for _, cells in rows), default=0), 200)
    return [len({name for _, cells in rows for name in images.named(_cell(cells, i))[:1]}) for i in range(width)]


def images_named(rows: list[Row], images: Images, hint: str) -> dict[str, list[str]]:
    """The images in the column that names most, each with its row's cells."""
    counts = _matches(rows, images)
    column = counts.index(max(counts)) if counts else 0
    return {name: cells for _, cells in rows for name in narrowed(images.named(_cell(cells, column)), [hint])[:1]}


def _score(reading: Reading, most: int | None, images: Images) -> int:
    return max(_matches([row for row in islice(reading(), most) if len(row[1]) > 1], images), default=0)


def may_name_images(path: Path, encoding: str, images: Images, *, labelled: bool = False) -> bool:
    """Judged by its top rows. One that cannot be read might, so it must not lose quietly to another."""
    try:
        return any(
            _score(reading, _TRIAL_ROWS, images)
            and (not labelled or any(says_labels(cell) for _, cells in islice(reading(), 5) for cell in cells))
            for reading in readings(path, encoding).values()
        )
    except VisionError:
        return True


def choose_reading(path: Path, ways: dict[str, Reading], images: Images) -> list[Row]:
    """The rows by the separator or sheet that names the most images. Empty if none names any."""
    for most in (_TRIAL_ROWS, None):  # The top of a table may list only images that are missing.
        scores = {}
        for name, reading in ways.items():
            try:
                scores[name] = _score(reading, most, images)
            except VisionError:
                if most is None:
                    raise
        if good := [name for name in scores if scores[name]]:
            if len(good) > 1 and path.suffix.lower() == ".xlsx":
                raise VisionError(
                    f"The sheets {', '.join(good)} of {path} all name images. Choose one with -D sheet=NAME."
                )
            return list(ways[max(good, key=scores.__getitem__)]())
    return []


def lay_out(path: Path, rows: list[Row], images: Images, image: str | None) -> Table:
    """Find the header, if there is one, and the column of images."""
    counts = _matches(rows, images)
    likely = [i for i, count in enumerate(counts) if count >= max(counts) / 2]
    files = [i for i in likely if any(_FILE_NAME.fullmatch(_cell(cells, i)) for _, cells in rows[-5:])]
    table = _with_header(path, rows, images, (files or likely)[0])
    if image is not None:
        return Table(path, table.titles, table.has_header, table.rows, table.column(image))
    # A row number or a numeric label can match files called 1.jpg, 2.jpg and so on by chance.
    for narrower in (
        files,
        [i for i in likely if not _LABEL_WORDS & set(words(table.titles[i]))],
        [i for i in likely if counts[i] >= 0.9 * max(counts)],
        [i for i in likely if (_IMAGE_WORDS - {"id"}) & set(words(table.titles[i]))],
        [i for i in likely if table.titles[i]],
    ):
        likely = [i for i in likely if i in narrower] or likely
    if len({tuple(tuple(images.named(v)) for v in table.values(i)[:_TRIAL_ROWS]) for i in likely}) > 1:
        raise VisionError(
            f"Several columns of {path} name images: {table.listing(likely)}. Choose one with -D image=COLUMN."
        )
    return Table(path, table.titles, table.has_header, table.rows, likely[0])


def _with_header(path: Path, rows: list[Row], images: Images, image: int) -> Table:
    first = next(i for i, (_, cells) in enumerate(rows) if len(cells) > 1 and images.named(_cell(cells, image)))
    below = rows[first : first + 2000]
    known = {
        (i, cell) for _, cells in below if images.named(_cell(cells, image)) for i, cell in enumerate(cells) if cell
    }

    def is_data(cells: list[str]) -> bool:  # A row whose image is missing.
        return bool(_FILE_NAME.fullmatch(_cell(cells, image)) or known & set(enumerate(cells)))

    above = [i for i in range(first) if len(rows[i][1]) > 1 and not is_data(rows[i][1])]
    worded = [i for i in above if (_IMAGE_WORDS | _LABEL_WORDS) & {w for cell in rows[i][1] for w in words(cell)}]
    wide = [i for i in above if len(rows[i][1]) >= min(len(cells) for _, cells in below[:5])]
    header = max(worded or wide, default=None)
    if header is None:
        body = [row for i, row in enumerate(rows) if i >= first or is_data(row[1])]
        return Table(path, [""] * max(len(cells) for _, cells in body), False, body, image)
    titles, body = rows[header][1], [row for row in rows[header + 1 :] if row[1] != rows[header][1]]
    longer = [row for row in body if len(row[1]) > len(titles)]
    if longer and len(longer) < len(body) / 2 and path.suffix.lower() != ".xlsx":
        raise VisionError(
            f"{path}, line {longer[0][0]} has more cells than the header: {longer[0][1]}. Put quotes around "
            "any cell that holds the separator, and give every column a title."
        )
    width = max(len(titles), *(len(cells) for _, cells in body))
    return Table(path, [_cell(titles, i) for i in range(width)], True, body, image)


def split_column(
    table: Table, name: str | None, taken: Sequence[int | None], images: Images
) -> tuple[int | None, list[str]]:
    """The column that gives each row's split, if there is one, and the splits."""
    none: tuple[None, list[str]] = None, table.values(None)
    if name is not None and name.casefold() == "none":
        return none
    real = [bool(images.named(cell)) for cell in table.values(table.image)]  # Not a row of totals or of units.
    for index in range(len(table.titles)) if name is None else [table.column(name)]:
        said, values = words(table.titles[index]), table.values(index)
        if name is None and (index in taken or _LABEL_WORDS & set(said)):
            continue
        meaning: dict[str, str | None] = {value: split_named(value) for value in set(compress(values, real)) - {""}}
        # A column such as is_valid or is_training_image says yes or no.
        bare = said == ["train"] and not _has_other_flags(table, index)  # Or it is one of many objects.
        asks = said[:1] == ["is"] or bare or name is not None
        flag = split_named(table.titles[index]) if asks and not any(meaning.values()) else None
        if flag:
            sides = {True: flag, False: "test" if flag == "train" else "train"}
            meaning = {
                value: sides[_FLAGS[value.casefold()]] if value.casefold() in _FLAGS else None for value in meaning
            }
        strange = sorted(value for value, split in meaning.items() if split is None)
        plain = {split for value, split in meaning.items() if split and value.isalpha()}
        flags = flag and len(meaning) < 6
        titled = name is not None or "split" in said or flags or (len(plain) > 1 and len(meaning) < 6)
        if strange and titled:
            raise VisionError(
                f"{table.title(index)} of {table.path} holds '{strange[0]}', which is not a split. Use "
                f"{'yes and no' if flag else 'train, val and test'}, or ignore the column with -D split=none."
            )
        if not strange and (titled or all(len(words(value)) == 1 for value in meaning)) and meaning:
            return index, [meaning.get(value) or "" for value in values]
    return none


def _are_flags(values: Iterable[str]) -> bool:
    return all(value.casefold() in _FLAGS for value in values)


def _has_other_flags(table: Table, index: int) -> bool:
    others = (i for i, title in enumerate(table.titles) if i not in (index, table.image) and not says_labels(title))
    return any(_are_flags(table.values(i)) for i in others)


def says_labels(title: str, *, plainly: bool = False) -> bool:
    """'class_name' and 'true label' are about labels, but 'label_source' is about something else."""
    if plainly:
        return words(title) in (["label"], ["labels"], ["class"])
    return bool(_LABEL_WORDS & set([word for word in words(title) if word not in ("id", "name", "idx")][-1:]))


def label_column(table: Table, taken: Sequence[int | None]) -> int:
    free = [
        i
        for i in range(len(table.titles))
        if i not in taken and (any(table.values(i)) or _LABEL_WORDS & set(words(table.titles[i])))
    ]
    titled = [i for i in free if says_labels(table.titles[i])]
    exact = [i for i in titled if says_labels(table.titles[i], plainly=True)]
    # 'level_id' may well be the labels, though 'id' and 'patient_id' are not.
    said = {i: set(words(table.titles[i])) for i in free}
    guesses = [i for i in free if not _GROUP_WORDS & (said[i] - {"id"} or said[i])]
    repeating = [i for i in guesses if len(set(table.values(i))) < len(table.rows)]
    choices = exact or titled or [i for i in repeating if len(set(table.values(i))) > 1] or guesses
    # Columns such as class_id and class_name say the same, and the name reads better.
    if choices and titled and _say_the_same(table, choices):
        same = [i for i in titled if _say_the_same(table, [choices[0], i])]
        named = [i for i in same if not all(value.isdecimal() for value in table.values(i))]
        choices = named if len(named) == 1 else choices
    if set(choices) & set(marks := _one_hot(table, free)):  # One of the classes may be called 'tag' or 'target'.
        raise VisionError(
            f"{table.path} seems to have a column for each class: {', '.join(map(table.title, marks))}. Put the "
            "class names in one column. If one column does hold the labels, name it with -D label=COLUMN. "
            "If the folders are the labels, use --dataset folder."
        )
    if len(choices) != 1:
        others = table.listing(free) if free else "it has no other column"
        raise VisionError(
            f"Cannot tell which column of {table.path} holds the labels: {others}. Name it with -D label=COLUMN. "
            "If the folders are the labels, use --dataset folder."
        )
    return choices[0]


def _one_hot(table: Table, indices: list[int]) -> list[int]:
    """The columns of flags, if there are three or more and no row says yes in two."""
    flags = [i for i in indices if _are_flags(filter(None, table.values(i)))]
    rows = set(zip(*map(table.values, flags), strict=True))
    exclusive = all(sum(_FLAGS.get(value.casefold(), False) for value in row) < 2 for row in rows)
    return flags if len(flags) > 2 and exclusive else []


def _say_the_same(table: Table, indices: list[int]) -> bool:
    rows = len(set(zip(*map(table.values, indices), strict=True)))
    return all(len(set(table.values(i))) == rows for i in indices)
