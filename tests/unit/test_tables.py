"""Reading one table's rows and columns."""

import csv
import io

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.engine import catalog_of, listing
from support.images import put
from support.tables import NAMES, labels, table
from vision_cli import VisionError
from vision_plugins.datasets.table import reading


@pytest.fixture
def folder(tmp_path):
    return put(tmp_path, *NAMES)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    classes=st.lists(
        st.sampled_from(["cat", "NA", "None", "01", "1", "a, b", 'say "x"', "x;y", "猫"]),
        min_size=2,
        max_size=3,
        unique=True,
    ),
    separator=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from([None, ("image", "label"), ("FILENAME", "CLASS"), ("Id", "Species"), ("Bild", "Art")]),
    spell=st.sampled_from(
        [
            str,
            lambda n: n[7:],
            lambda n: n[7:-4],
            lambda n: n.replace("/", "\\"),
            str.upper,
            "./{}".format,
            "C:\\me/{}".format,
        ]
    ),
    habits=st.sets(st.sampled_from(["bom", "title", "blank", "spaces", "quotes", "swap", "extra", "trailing"])),
)
def test_a_table_as_people_save_it_reads_as_a_clean_one(folder, classes, separator, line_end, header, spell, habits):
    expected = {name: classes[index % len(classes)] for index, name in enumerate(NAMES)}
    rows = ([list(header)] if header else []) + [[spell(name), label] for name, label in expected.items()]
    if "spaces" in habits:
        rows = [[f" {cell} " for cell in row] for row in rows]
    if "swap" in habits:
        rows = [row[::-1] for row in rows]
    if "extra" in habits:
        rows = [[*row, "weight" if header and not index else f"{index}.5"] for index, row in enumerate(rows)]
    if "trailing" in habits:
        rows = [[*row, "", ""] for row in rows]
    if "blank" in habits:
        rows = [*rows[:3], [], ["", ""], *rows[3:], []]
    if "title" in habits:
        rows = [["Field survey 2024"], [], *rows]
    text = io.StringIO()
    quoting = csv.QUOTE_ALL if "quotes" in habits else csv.QUOTE_MINIMAL
    csv.writer(text, delimiter=separator, lineterminator=line_end, quoting=quoting).writerows(rows)
    path = table(folder, "\ufeff" * ("bom" in habits) + text.getvalue())
    assert labels(path) == expected
    assert catalog_of(path).skipped == []


def test_a_workbook_reads_as_it_shows(folder):
    book = openpyxl.Workbook()
    book.active.append(["notes", "nothing here"])
    sheet = book.create_sheet("Labels")
    for row in (["Survey"], [], ["id", "label"], [1, 1.0], [2, "NA"], ["003", True]):
        sheet.append(row)
    sheet["A4"].number_format = sheet["A5"].number_format = "000"
    book.save(folder / "labels.xlsx")
    assert labels(folder) == {NAMES[1]: "1", NAMES[2]: "NA", NAMES[3]: "TRUE"}


def test_what_does_not_match_is_counted_and_named(folder):
    put(folder, "other/004.png")
    path = table(folder, "id,label\n999,a\n000,a\n001,b\n001,b\n002,a\n002,b\n003,\n004,a\n5,a\n")
    assert labels(path) == {NAMES[0]: "a", NAMES[1]: "b"}
    assert {name: why.partition(":")[0] for name, why in catalog_of(path).skipped} == {
        "999": "a row with no such file",
        "5": "a row with no such file",
        "004": "an ambiguous name",
        NAMES[2]: "listed with two labels",
        NAMES[3]: "has no label",
        NAMES[5]: "a file with no row in the table",
    }


def test_a_missing_file_is_never_taken_from_another_folder(tmp_path):
    put(tmp_path, "a/1.png", "a/2.png", "b/3.png")
    assert set(labels(table(tmp_path, "file,label\na/1.png,x\na/2.png,y\na/3.png,x\n"))) == {"a/1.png", "a/2.png"}


def test_ambiguous_columns_are_listed_with_the_option(folder):
    path = table(folder, "file,colour,shape\n000,red,round\n001,red,flat\n002,blue,flat\n")
    with pytest.raises(VisionError, match=r"'colour' \(such as 'red'\), 'shape' .* -D label=COLUMN"):
        labels(path)
    assert (
        labels(path, label="SHAPE")
        == labels(path, label="3")
        == dict(zip(NAMES, ["round", "flat", "flat"], strict=False))
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_never_guessed(folder, encoding):
    table(folder, "file,label\n000,café\n001,thé\n".encode(encoding))
    with pytest.raises(VisionError, match=r"not UTF-8 text.*-D encoding="):
        labels(folder)
    assert list(labels(folder, encoding=encoding).values()) == ["café", "thé"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('file,label\n000,a\n001,"b\n002,a\n', "line 3: a cell runs over several lines"),
        ("file,label\n000,a\n001,b, c\n002,a\n", "line 3 has more cells than the header"),
        ("file,label\nx,a\n", "No column of .* names an image"),
        ("", "No column of .* names an image"),
    ],
)
def test_a_broken_table_names_the_cause(folder, text, message):
    with pytest.raises(VisionError, match=message):
        labels(table(folder, text))


def test_a_table_past_a_limit_is_refused(folder, monkeypatch):
    path = table(folder, "file,label\n000,a\n001,b\n")
    monkeypatch.setattr(reading, "MAX_ROWS", 2)
    with pytest.raises(VisionError, match="past the limit"):
        labels(path)
    with open(path, "ab") as file:
        file.truncate(reading.MAX_BYTES + 1)
    with pytest.raises(VisionError, match="limit of 256 MiB"):
        labels(path)


@pytest.mark.parametrize("header", ["file,y,animal", "file,level_id,eye", "file,label_source,grade"])
def test_a_title_that_only_sounds_like_labels_is_not_trusted(folder, header):
    with pytest.raises(VisionError, match="Cannot tell which column"):
        labels(table(folder, f"{header}\n000,1,a\n001,1,b\n002,2,b\n"))


@pytest.mark.parametrize("title", ["tag", "target", "label", "price tag", "cap"])
@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("1.0", "0.0"), ("TRUE", "FALSE"), ("1", "")])
def test_one_class_of_a_one_hot_table_is_not_taken_for_the_labels(folder, title, yes, no):
    rows = "000,Y,N,N\n001,N,Y,N\n002,N,N,Y\n003,Y,N,N\n004,N,N,N\n".replace("Y", yes).replace("N", no)
    table(folder, f"filename, box, {title}, tape\n{rows}")
    with pytest.raises(VisionError, match="a column for each class"):
        listing(folder)
    assert labels(folder, label=title)["images/001.png"] == yes


def test_yes_or_no_labels_hold_beside_other_flags(folder):
    table(folder, "file,target,blurred,indoor\n000,1,1,0\n001,0,0,1\n002,1,0,0\n")
    assert list(labels(folder).values()) == ["1", "0", "1"]


def test_class_names_beat_the_numbers_that_stand_for_them(folder):
    path = table(folder, "Filename,Label,ClassName\n000,0,river\n001,1,forest\n002,0,river\n")
    assert list(labels(path).values()) == ["river", "forest", "river"]
    assert list(labels(path, label="Label").values()) == ["0", "1", "0"]


def test_patients_never_stand_in_for_missing_labels(folder):
    assert labels(table(folder, "file,label,patient\n000,,P1\n001,,P1\n002,,P2\n")) == {}
    with pytest.raises(VisionError, match="Cannot tell which column"):
        labels(table(folder, "file,patient\n000,P1\n001,P1\n002,P2\n"))
