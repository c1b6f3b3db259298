"""Groups of images that must stay on one side of a split, such as a patient's or a clip's."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vision_cli.data.catalog import Catalog
from vision_cli.data.copies.planes import Floats, blur, planes_of
from vision_cli.data.split import Codes
from vision_cli.errors import VisionError, plural, quoted
from vision_cli.registry.contracts import GroupHint

LEAST_GROUPS = 8
_TRIALS, _STRANGERS = 400, 8
_SEPARATOR = r"[._ -]"
# Parts of a file's name that frames and edits of one source may share.
_NAME_PARTS = [
    *(re.compile(rf"(?:[^._ -]+{_SEPARATOR}+){{{before}}}[^._ -]+") for before in range(3)),
    re.compile(rf".+(?={_SEPARATOR}[^._ -]+$)"),
    re.compile(r".*\D(?=\d+$)"),
]
_CAMERA = re.compile(r"(?i)(img|image|dsc[nf]?|pxl|dji|gopr|mvi|vid|frame|photo|pic|p)?[._ -]*")
_ROBOFLOW = ".rf."
Thumbnails = Callable[[Codes], NDArray[np.uint8]]


class GroupingUnfit(VisionError):
    """--group-by cannot be obeyed on this data."""


@dataclass(frozen=True)
class Grouping:
    """A code per image, with -1 for none. `by` names the rule, and `example` shows one group."""

    codes: Codes
    by: str | None = None
    example: str = ""
    found: bool = False

    @property
    def note(self) -> list[str]:
        if self.by is None:
            return []
        groups = plural(len(np.unique(self.codes[self.codes >= 0])), "group")
        undo = " To undo that: --group-by none" if self.found else ""
        return [f"Grouped by {self.by}{self.example}: {groups}, each kept on one side.{undo}"]


def group_images(catalog: Catalog, group_by: str | None, thumbnails: Thumbnails) -> Grouping:
    ids, nothing = catalog.ids.tolist(), Grouping(np.full(len(catalog), -1))
    if group_by == "none":
        return nothing
    column = catalog.options.get("group")
    if group_by not in (None, "auto"):
        if column and column != group_by:
            raise GroupingUnfit("Both --group-by and -D group say how to group. Remove one of the two.")
        if not column:
            return _as_asked(ids, catalog.hints, str(group_by))
    if (catalog.groups >= 0).any():
        return Grouping(catalog.groups, f"the column '{column}'" if column else "the dataset's own groups")
    candidates = [*_columns(catalog), *_parts_of_paths(ids)]
    usable = (found for keys, by, firm in candidates if (found := _tried(catalog, keys, by, firm, thumbnails)))
    # The coarsest rule is the safest: a patient holds all of that patient's visits.
    return min(usable, key=lambda grouping: _count_units(grouping.codes), default=nothing)


def _as_asked(ids: list[str], hints: list[GroupHint], group_by: str) -> Grouping:
    keys: Sequence[str | None]
    if group_by == "folder":
        keys, by = list(map(posixpath.dirname, ids)), "folder"
    elif hint := next((hint for hint in hints if hint.name == group_by), None):
        keys, by = list(map(hint.groups.get, ids)), f"the column '{hint.name}'"
    else:
        pattern = re.compile(group_by)
        matches = map(pattern.search, ids if "/" in group_by else map(posixpath.basename, ids))
        keys, by = [match and match[min(pattern.groups, 1)] for match in matches], f"the pattern {group_by}"
    if not any(keys):
        raise GroupingUnfit(
            f"{quoted('--group-by', group_by)} fits no image, such as {ids[0]}. Give auto, none, folder, or a regular "
            "expression whose first group is the part of the name that images share. For a column, use -D group=."
        )
    return Grouping(_coded(keys), by, _example(keys))


def _coded(keys: Sequence[object]) -> Codes:
    codes: dict[object, int] = {None: -1, "": -1}
    return np.array([codes.setdefault(key, len(codes) - 2) for key in keys], np.int64)


def _example(keys: Sequence[str | None]) -> str:
    return f" (such as {next(filter(None, keys))})"


def _count_units(codes: Codes) -> int:
    return len(np.unique(codes[codes >= 0])) + int(np.count_nonzero(codes < 0))


def _columns(catalog: Catalog) -> Iterator[tuple[Sequence[str | None], str, bool]]:
    for hint in catalog.hints:
        yield list(map(hint.groups.get, catalog.ids.tolist())), f"the column '{hint.name}'", hint.firm


def _parts_of_paths(ids: list[str]) -> Iterator[tuple[Sequence[str | None], str, bool]]:
    """Each way in which the paths may name groups: the keys, the rule in words, and whether it needs no proof."""

    def by_name(pattern: re.Pattern[str]) -> Callable[[str], str | None]:
        def key(path: str) -> str | None:
            match = pattern.match(path.rpartition("/")[2].rpartition(".")[0])
            return match[0] if match and not _CAMERA.fullmatch(match[0]) else None

        return key

    def folders_down_to(depth: int) -> Callable[[str], str | None]:
        return lambda path: parts[depth] if len(parts := path.split("/")[:-1]) > depth else None

    def before_roboflow_s_hash(path: str) -> str | None:
        return path.rpartition("/")[2].partition(_ROBOFLOW)[0] if _ROBOFLOW in path else None

    deepest = max(path.count("/") for path in ids)
    rules: list[tuple[Callable[[str], str | None], str, bool]] = [
        (before_roboflow_s_hash, f"the name before {_ROBOFLOW}", True)
    ]
    rules += [(folders_down_to(depth), "folder", False) for depth in range(deepest)]
    rules += [(by_name(pattern), "the start of the file name", False) for pattern in _NAME_PARTS]
    # The ids are sorted, so a sample of neighbours shows cheaply whether a rule joins any and leaves enough apart.
    neighbours = [(ids[row], ids[row + 1]) for row in range(0, len(ids) - 1, len(ids) // 2000 + 1)]
    tried: list[list[str | None]] = []
    for key, by, firm in rules:
        sampled = [key(path) for pair in neighbours for path in pair]
        repeats = any(a and a == b for a, b in zip(sampled[::2], sampled[1::2], strict=True))
        if (repeats or len(ids) < 20_000) and len(set(sampled)) >= 3 and sampled not in tried:
            tried.append(sampled)
            yield list(map(key, ids)), by, firm


def _tried(
    catalog: Catalog, keys: Sequence[str | None], by: str, firm: bool, thumbnails: Thumbnails
) -> Grouping | None:
    """A key may mean one source wherever it occurs, or start again in each class and split, as track numbers do."""
    everywhere = _coded(keys)
    places = catalog.labels * 4 + catalog.given + 1
    locally = np.unique(everywhere * (places.max() + 1) + places, return_inverse=True)[1]
    locally[everywhere < 0] = -1
    named_apart = _count_units(everywhere) >= LEAST_GROUPS
    if firm and by.startswith("the column"):
        ways: list[tuple[Codes, Codes | None]] = [(everywhere, None)]
    else:
        images = np.unique(catalog.digests, return_inverse=True)[1]
        ways = [(everywhere, locally), (locally, None if firm else images)]
    for codes, finer in ways:
        # Two folders of the same names in each class are batches, and could not fill three sides.
        enough = _can_be_split(codes, catalog.labels, least_per_class=2 if named_apart else 3)
        if enough and (finer is None or _borne_out(codes, finer, catalog.labels, thumbnails)):
            return Grouping(codes, by, _example(keys), found=True)
    return None


def _can_be_split(codes: Codes, labels: Codes, least_per_class: int) -> bool:
    if not LEAST_GROUPS <= _count_units(codes) < len(codes):
        return False
    units = np.where(codes >= 0, codes, len(codes) + np.arange(len(codes)))
    per_class = np.bincount(np.unique(labels * 2 * len(codes) + units) // (2 * len(codes)))
    largest = np.bincount(codes[codes >= 0]).max()
    return bool(np.median(per_class[per_class > 0]) >= least_per_class and largest <= len(codes) / 2)


def _borne_out(codes: Codes, finer: Codes, labels: Codes, thumbnails: Thumbnails) -> bool:
    """Whether an image looks clearly more like another of its group than like others of that one's class.

    The two must differ in `finer`, so that likeness which that explains does not count.
    """
    random = np.random.default_rng(0)

    def random_member(sets: Codes, rows: Codes) -> Codes:
        order = np.argsort(sets, kind="stable")
        starts, ends = (np.searchsorted(sets[order], sets[rows], side) for side in ("left", "right"))
        return np.asarray(order[random.integers(starts, ends)])

    rows = random.permutation(np.flatnonzero(codes >= 0).repeat(4))
    mates = random_member(codes, rows)
    apart = finer[rows] != finer[mates]
    rows, mates = rows[apart][:_TRIALS], mates[apart][:_TRIALS]
    strangers = random_member(labels, mates[:, None].repeat(_STRANGERS, 1))
    fair = codes[strangers] != codes[rows, None]
    if not fair.any():
        return False
    needed, places = np.unique(np.column_stack([rows, mates, strangers]), return_inverse=True)
    looks = blur(planes_of(thumbnails(needed)), 2.0)[:, :, 2::4, 2::4].transpose(1, 0, 2, 3).reshape(len(needed), -1)
    gaps: Floats = looks.take(places[:, 1:], 0) - looks.take(places[:, :1], 0)
    distances = np.linalg.norm(gaps, axis=2)
    nearer = (distances[:, :1] < distances[:, 1:])[fair].mean()
    # By chance the share is a half, give or take 0.29 over the root of the number of independent pairs.
    pairs = len(np.unique(rows[fair.any(1)])) / 2
    return bool(nearer > 0.5 + max(0.2, 3.5 * 0.29 / np.sqrt(pairs)))
