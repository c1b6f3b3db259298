import csv
import io

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.engine import catalog_of, dataset_of, listing
from support.images import put
from vision_cli import VisionError
from vision_plugins.datasets.table import reading

NAMES = [f"images/{n:03}.png" for n in range(6)]


@pytest.fixture
def folder(tmp_path):
    return put(tmp_path, *NAMES)


def table(folder, text, name="labels.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def labels(path, **options):
    return {name: label for name, (label, _) in listing(path, dataset_options=options).items()}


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


def test_a_competition_layout_matches_ids_in_the_folder_that_the_table_is_named_for(tmp_path):
    put(tmp_path, *(f"{split}/{n}.png" for split in ("train", "test") for n in range(4)))
    path = table(tmp_path, ",id,label\n0,3,1\n1,2,0\n2,1,1\n3,0,0\n", "train.csv")
    assert labels(path) == {"train/3.png": "1", "train/2.png": "0", "train/1.png": "1", "train/0.png": "0"}


def test_ambiguous_columns_are_listed_with_the_option(folder):
    path = table(folder, "file,colour,shape\n000,red,round\n001,red,flat\n002,blue,flat\n")
    with pytest.raises(VisionError, match=r"'colour' \(such as 'red'\), 'shape' .* -D label=COLUMN"):
        labels(path)
    assert (
        labels(path, label="SHAPE")
        == labels(path, label="3")
        == dict(zip(NAMES, ["round", "flat", "flat"], strict=False))
    )


def test_a_split_column_is_respected_and_a_strange_value_refused(folder):
    path = table(folder, "file,label,Set\n000,train,Train\n001,bus,train\n002,bus,VALID\n003,train,test\n")
    assert list(listing(path).values()) == [("train", "train"), ("bus", "train"), ("bus", "val"), ("train", "test")]
    with pytest.raises(VisionError, match="'spare', which is not a split"):
        listing(table(folder, "file,label,split\n000,a,train\n001,b,spare\n"))


def test_a_group_stays_on_one_side_and_an_unused_one_is_pointed_out(tmp_path):
    put(tmp_path, *(f"{n}.png" for n in range(60)))
    path = table(tmp_path, "file,label,patient\n" + "".join(f"{n}.png,{'ab'[n % 2]},P{n // 5}\n" for n in range(60)))
    assert any('-D "group=patient"' in note for note in catalog_of(path).notes)
    dataset = dataset_of(path, dataset_options={"group": "patient"})
    sides = {(int(name[:-4]) // 5, side) for name, side in zip(dataset.catalog.ids, dataset.splits, strict=True)}
    assert len(sides) == 12
    assert {side for _, side in sides} == {0, 1, 2}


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


@pytest.mark.parametrize(
    "text", ["class,count\na,2\nb,1\n", "path,label,confidence,error\na/1.png,b,0.9,\nb/1.png,a,0.9,\n"]
)
def test_a_table_that_is_not_the_labels_leaves_the_folders_in_charge(tmp_path, text):
    table(put(tmp_path, "a/1.png", "b/1.png"), text)
    assert labels(tmp_path) == {"a/1.png": "a", "b/1.png": "b"}


@pytest.mark.parametrize("title", ["camera", "tags", "José"])
def test_a_table_of_something_else_does_not_quietly_replace_the_folders(tmp_path, title):
    text = f"file,{title}\n1.png,x\n2.png,y\n3.png,x\n"
    table(put(tmp_path, "a/1.png", "a/2.png", "b/3.png"), text.encode("cp1252"))
    with pytest.raises(VisionError, match="--dataset folder"):
        labels(tmp_path)
    assert list(labels(tmp_path, file="labels.csv", encoding="cp1252").values()) == ["x", "y", "x"]


@pytest.mark.parametrize(
    ("where", "beside"),
    [
        ("top/labels.csv", "README.md"),
        ("top/labels.csv", "top/classes.csv"),
        ("top/annotations/labels.csv", "top/annotations/classes.csv"),
    ],
)
def test_storage_folders_never_become_the_classes_while_a_table_is_near(tmp_path, where, beside):
    put(tmp_path, "top/part_1/p.png", "top/part_1/q.png", "top/part_2/r.png", "top/part_2/s.png")
    (tmp_path / where).parent.mkdir(exist_ok=True)
    table(tmp_path, "image_id,dx\np,x\nq,y\nr,x\ns,y\n", where)
    table(tmp_path, "x,first\ny,second\n", beside)
    assert list(labels(tmp_path).values()) == ["x", "y", "x", "y"]


def test_images_beside_the_folder_that_holds_the_table_are_named(tmp_path):
    table(put(tmp_path, "cover.png", "top/p.png", "top/q.png"), "id,label\np,x\nq,y\n", "top/labels.csv")
    assert catalog_of(tmp_path).skipped == [("cover.png", "outside the table's folder")]


def test_a_table_of_one_split_leaves_whole_class_folders_in_charge(tmp_path):
    trained = [f"train/{label}/{n}.png" for label in "ab" for n in range(3)]
    put(tmp_path / "one", *trained, "test/a/8.png", "test/b/9.png")
    table(tmp_path / "one", "file,label\n" + "".join(f"{name},{ord(name[6])}\n" for name in trained), "train.csv")
    assert listing(tmp_path / "one")["test/b/9.png"] == ("b", "test")
    table(put(tmp_path / "two", *trained, "test/8.png", "test/9.png"), "file,label\n8.png,a\n9.png,b\n", "test.csv")
    assert list(labels(tmp_path / "two")) == trained


@pytest.mark.parametrize(
    ("folders", "tables"),
    [
        (["covid/images", "normal/images"], {"covid.metadata.csv": "file,url\np,x\nq,y\nr,x\n"}),
        (["covid", "normal"], {"annotations/boxes.csv": "file,class\np,head\nq,body\nr,head\ns,body\n"}),
        (["covid", "normal"], {"first.csv": "file,label\np,0\nq,0\ns,1\n", "second.csv": "file,label\nr,0\n"}),
    ],
)
def test_tables_about_part_or_side_of_the_classes_leave_the_folders_in_charge(tmp_path, folders, tables):
    put(tmp_path, *(f"{folders[0]}/{name}.png" for name in "pqr"), f"{folders[1]}/s.png")
    (tmp_path / "annotations").mkdir()
    for name, text in tables.items():
        table(tmp_path, text, name)
    assert list(labels(tmp_path).values()) == ["covid", "covid", "covid", "normal"]


def test_a_split_inside_a_train_val_folder_holds_and_a_flag_for_trains_is_no_split(tmp_path):
    put(tmp_path, "train_val/train/1.png", "train_val/train/2.png", "train_val/val/3.png")
    found = listing(table(tmp_path, "file,label,car,train\n1,a,0,0\n2,b,1,0\n3,a,0,1\n"))
    assert [split for _, split in found.values()] == ["train", "train", "val"]


@pytest.mark.parametrize("title", ["label", "species"])
def test_a_table_beats_folders_that_are_only_shards(tmp_path, title):
    put(tmp_path, "train/0/p.png", "train/0/q.png", "train/1/r.png", "train/1/s.png", "test/0/t.png")
    table(tmp_path, f"id,{title}\np,x\nq,y\nr,x\ns,y\n", "train.csv")
    assert list(labels(tmp_path).values()) == ["x", "y", "x", "y"]


def test_split_folders_hold_beside_a_stray_folder(tmp_path):
    put(tmp_path, "train/1.png", "train/2.png", "test/3.png", "extra/4.png")
    found = listing(table(tmp_path, "file,label\n1,a\n2,b\n3,a\n4,b\n"))
    assert [split for _, split in found.values()] == [None, "test", "train", "train"]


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


def test_a_split_given_by_folders_or_by_a_flag_is_respected_and_a_doubtful_one_refused(tmp_path):
    put(tmp_path, "images/train/1.png", "images/train/2.png", "images/test/3.png")
    found = listing(table(tmp_path, "file,label\n1,a\n2,b\n3,a\n"))
    assert [split for _, split in found.values()] == ["test", "train", "train"]
    for title, no, yes in (
        ("is_test", 0, 1),
        ("is_test", 0.0, 1.0),
        ("isTest", "N", "Y"),
        ("train", True, False),
        ("set", "train", "holdout"),
    ):
        found = listing(table(tmp_path, f"file,label,{title}\n1,a,{yes}\n2,b,{no}\n3,a,{no}\n"))
        assert [split for _, split in found.values()] == ["train", "test", "train"]
    with pytest.raises(VisionError, match="'spare', which is not a split"):
        listing(table(tmp_path, "file,label,set\n1,a,train\n2,b,test\n3,a,spare\n"))


def test_a_row_of_totals_does_not_undo_a_split_and_a_doubtful_flag_is_refused(folder):
    text = "file,label,is_test\n000,a\0,0\n001,b,0\n002,a,1\n003,b,1\n"
    found = listing(table(folder, text + "Total,,2\n"))
    assert list(found.values()) == [("a", "train"), ("b", "train"), ("a", "test"), ("b", "test")]
    with pytest.raises(VisionError, match="'n/a', which is not a split"):
        listing(table(folder, text + "004,a,n/a\n"))


def test_among_several_tables_one_must_be_named(folder):
    put(folder, "test/9.png")
    for name in ("train.csv", "extra.csv"):
        table(folder, "file,label\n000,a\n001,b\nother/images/002.png,a\n", name)
    with pytest.raises(VisionError, match=r"extra.csv and train.csv. Name the one"):
        listing(folder)
    assert list(listing(folder, dataset="table", dataset_options={"file": "train.csv"})) == NAMES[:2]


def test_a_table_that_cannot_be_read_does_not_lose_quietly_to_another(folder):
    table(folder, "file,label\n000,café\n001,thé\n".encode("cp1252"), "train.csv")
    table(folder, "file,camera\n002,a\n003,b\n", "cameras.csv")
    with pytest.raises(VisionError, match="Name the one with the labels"):
        listing(folder)


@pytest.mark.parametrize(
    ("images", "tables"),
    [
        ("images/{id}.png", "{split}.csv"),
        ("{label}/{id}.png", "{split}_labels.tsv"),
        ("{split}/{n}.png", "annotations/{split}.csv"),
        ("{split}/{n}.png", "{split}/metadata.csv"),
        ("top/{split}/part_{n}/{n}.png", "top/{split}/labels.csv"),
    ],
)
def test_a_table_for_each_split_gives_the_split(tmp_path, images, tables):
    expected = {}
    for offset, split in enumerate(("train", "val", "test")):
        text = "file_name,label\n"
        for n in range(3):
            label = ("cat", "dog")[(n + offset) % 2]
            put(tmp_path, name := images.format(split=split, label=label, n=n, id=3 * offset + n))
            expected[name.removeprefix("top/")] = (label, split)
            text += f"{name.rpartition('/')[2]},{label}\n"
        (tmp_path / tables.format(split=split)).parent.mkdir(exist_ok=True)
        table(tmp_path, text, tables.format(split=split))
    assert listing(tmp_path) == expected
    assert catalog_of(tmp_path).skipped == []
    pooled = listing(tmp_path, dataset_options={"split": "none"})
    assert pooled == {name: (label, None) for name, (label, _) in expected.items()}


def test_held_out_tables_use_the_label_column_of_train_and_stay_held_out(folder):
    table(folder, "file,label,is_valid\n000,a,0\n001,b,0\n002,a,1\n", "train.csv")
    table(folder, "is_valid,LABEL,file\n0,b,003\n0,a,004\n", "test.csv")
    assert list(listing(folder).values()) == list(zip("ababa", ["train", "train", "val", "test", "test"], strict=True))


@pytest.mark.parametrize("test", ["file,camera\n002,a\n003,b\n", "file,label,camera\n002,,a\n003,,b\n", "file\n002\n"])
def test_a_test_table_without_labels_gives_no_labels_and_no_split(folder, test):
    table(folder, "file,label,camera\n000,x,a\n001,y,b\n", "train.csv")
    table(folder, test, "test.csv")
    assert listing(folder) == {NAMES[0]: ("x", None), NAMES[1]: ("y", None)}


def test_a_test_table_of_stand_ins_is_left_out_and_a_val_table_without_labels_refused(tmp_path):
    put(tmp_path, *(f"p{n}.png" for n in range(10)))
    table(tmp_path, "p0,a\np1,b\n", "train.csv")
    table(tmp_path, "p2,a\np3,b\n", "val.csv")
    table(tmp_path, "".join(f"p{n},a\n" for n in range(4, 10)), "test.csv")
    assert [split for _, split in listing(tmp_path).values()] == ["train", "train", "val", "val"]
    assert any("test.csv is not used" in note for note in catalog_of(tmp_path).notes)
    table(tmp_path, "p2,3,4\np3,5,6\n", "val.csv")
    with pytest.raises(VisionError, match=r"val.csv lacks labels .* -D file=train.csv"):
        listing(tmp_path)
    assert list(labels(tmp_path, file="train.csv")) == ["p0.png", "p1.png"]


def test_a_test_table_whose_images_are_absent_does_not_take_train_s(folder):
    table(folder, "file,label\n000,a\n001,b\n002,a\n", "train.csv")
    table(folder, "file,label\n000,a\n001,a\n", "test.csv")
    with pytest.raises(VisionError, match=r"test.csv names the same images .* folder named test"):
        listing(folder)


def test_predictions_beside_a_train_table_are_no_test_table(folder):
    table(folder, "file,label\n000,a\n001,b\n", "train.csv")
    table(folder, "file,label\n002,a\n003,b\n", "test_preds.csv")
    with pytest.raises(VisionError, match="Name the one with the labels"):
        listing(folder)


def test_a_train_table_that_covers_val_leaves_it_held_out(tmp_path):
    put(tmp_path, "train/p.png", "train/q.png", "val/r.png", "images/s.png")
    table(tmp_path, "file,label\np,a\nq,b\nr,a\ns,b\n", "train.csv")
    table(tmp_path, "file,label\ns,b\n", "test.csv")
    assert [split for _, split in listing(tmp_path).values()] == ["test", "train", "train", "val"]
    assert catalog_of(tmp_path).skipped == [("images/s.png", "a training row for an image that is held out")]


@pytest.mark.parametrize("image", ["{label}/{n}.png", "{label}.{n}.png"])
@pytest.mark.parametrize(
    ("name", "titles"), [("train/metadata.csv", "file_name,text"), ("test/results.csv", "file,label")]
)
def test_a_side_table_in_a_split_folder_does_not_replace_the_labels(tmp_path, image, name, titles):
    found = {
        f"{split}/{image.format(label=label, n=n)}": (label, split)
        for split in ("train", "test")
        for label in ("cat", "dog")
        for n in range(3)
    }
    rows = (f"{path.partition('/')[2]},text {index}\n" for index, path in enumerate(found) if path[:2] == name[:2])
    table(put(tmp_path, *found), f"{titles}\n{''.join(rows)}", name)
    assert listing(tmp_path) == found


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


@pytest.mark.parametrize(("name", "side"), [("train.csv", ""), ("train/labels.csv", ""), ("labels.csv", "train")])
def test_a_missing_file_is_never_taken_from_another_split(tmp_path, name, side):
    put(tmp_path, "train/p.png", "extra/q.png", "test/p.png", "test/r.png")
    table(tmp_path, f"id,label,set\np,a,{side}\nq,b,{side}\nr,a,{side}\n", name)
    catalog = catalog_of(tmp_path, dataset="table")
    assert list(catalog.ids) == ["extra/q.png", "train/p.png"]
    assert ("r", "a row with no such file") in catalog.skipped


def test_patients_never_stand_in_for_missing_labels(folder):
    assert labels(table(folder, "file,label,patient\n000,,P1\n001,,P1\n002,,P2\n")) == {}
    with pytest.raises(VisionError, match="Cannot tell which column"):
        labels(table(folder, "file,patient\n000,P1\n001,P1\n002,P2\n"))
