"""A table file as rows of trimmed text."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, time
from functools import partial
from pathlib import Path
from typing import Any

from vision_cli import VisionError

MAX_BYTES = 256 * 2**20
MAX_SHEET_BYTES = 4 * MAX_BYTES
MAX_ROWS, MAX_CELLS = 5_000_000, 50_000_000
_SHRINK = "Keep only the rows and columns that you need."
_SEPARATORS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar"}

Row = tuple[int, list[str]]  # Its line number, and its cells.
Reading = Callable[[], Iterator[Row]]


def readings(path: Path, encoding: str) -> dict[str, Reading]:
    """The ways in which a file could be read: one per separator, or one per sheet."""
    if path.stat().st_size > MAX_BYTES:
        raise VisionError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB for a table. {_SHRINK}")
    data = path.read_bytes()
    if path.suffix.lower() == ".xlsx":
        return {sheet.title: partial(_tidy, path, partial(_sheet_rows, path, sheet)) for sheet in _sheets(path, data)}
    cure = "Save it as CSV UTF-8, or name its encoding, as in -D encoding=cp1252 or -D encoding=utf-16."
    try:
        text = data.decode(encoding)
    except UnicodeError:
        raise VisionError(f"{path} is not {encoding.upper()} text. {cure}") from None
    except LookupError:
        raise VisionError(f"'{encoding}' is not an encoding. {cure}") from None
    return {name: partial(_tidy, path, partial(_text_rows, path, text, mark)) for mark, name in _SEPARATORS.items()}


def _tidy(path: Path, rows: Reading) -> Iterator[Row]:
    cells_so_far = 0
    for line, cells in rows():
        cells_so_far += len(cells)
        if line > MAX_ROWS or cells_so_far > MAX_CELLS:
            raise VisionError(f"{path} is past the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells. {_SHRINK}")
        cells = [unicodedata.normalize("NFC", cell).strip("\ufeff\u200b\0").strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells


def _text_rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text.removeprefix("\ufeff"), newline=""), delimiter=separator, skipinitialspace=True
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise VisionError(f"{path}, line {line}: {error}. Look for a quote that is never closed.") from None


@contextmanager
def _workbook_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except VisionError, MemoryError:
        raise
    except Exception:  # The zip, its compression and the XML each have their own.
        raise VisionError(f"{path} is not a readable .xlsx workbook. Save it again, or as CSV UTF-8.") from None


def _sheets(path: Path, data: bytes) -> list[Any]:
    import openpyxl

    with _workbook_errors(path):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(info.file_size for info in archive.infolist()) > MAX_SHEET_BYTES:
                raise VisionError(f"{path} unpacks to more than the limit of {MAX_SHEET_BYTES // 2**20} MiB. {_SHRINK}")
        return list(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets)


def _sheet_rows(path: Path, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # The size that a sheet declares is often wrong.
    with _workbook_errors(path):  # A sheet is unpacked only as its rows are read.
        for line, cells in enumerate(sheet.iter_rows(), 1):
            yield line, [_as_shown(cell) for cell in cells]


def _as_shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        padded = re.fullmatch("0+", cell.number_format or "")
        return str(int(value)).zfill(len(padded[0]) if padded else 0)
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value)
