"""Splits and groups that tables give."""

import pytest

from support.engine import catalog_of, dataset_of, listing
from support.images import put
from support.tables import NAMES, labels, table
from vision_cli import VisionError


@pytest.fixture
def folder(tmp_path):
    return put(tmp_path, *NAMES)


def test_a_competition_layout_matches_ids_in_the_folder_that_the_table_is_named_for(tmp_path):
    put(tmp_path, *(f"{split}/{n}.png" for split in ("train", "test") for n in range(4)))
    path = table(tmp_path, ",id,label\n0,3,1\n1,2,0\n2,1,1\n3,0,0\n", "train.csv")
    assert labels(path) == {"train/3.png": "1", "train/2.png": "0", "train/1.png": "1", "train/0.png": "0"}


def test_a_split_column_is_respected_and_a_strange_value_refused(folder):
    path = table(folder, "file,label,Set\n000,train,Train\n001,bus,train\n002,bus,VALID\n003,train,test\n")
    assert list(listing(path).values()) == [("train", "train"), ("bus", "train"), ("bus", "val"), ("train", "test")]
    with pytest.raises(VisionError, match="'spare', which is not a split"):
        listing(table(folder, "file,label,split\n000,a,train\n001,b,spare\n"))


@pytest.mark.parametrize("options", [{}, {"group": "patient"}])
def test_a_group_stays_on_one_side_named_or_not(tmp_path, options):
    put(tmp_path, *(f"{n}.png" for n in range(60)))
    path = table(tmp_path, "file,label,patient\n" + "".join(f"{n}.png,{'ab'[n % 2]},P{n // 5}\n" for n in range(60)))
    dataset = dataset_of(path, dataset_options=options)
    sides = {(int(name[:-4]) // 5, side) for name, side in zip(dataset.catalog.ids, dataset.splits, strict=True)}
    assert len(sides) == 12
    assert {side for _, side in sides} == {0, 1, 2}


def test_a_split_inside_a_train_val_folder_holds_and_a_flag_for_trains_is_no_split(tmp_path):
    put(tmp_path, "train_val/train/1.png", "train_val/train/2.png", "train_val/val/3.png")
    found = listing(table(tmp_path, "file,label,car,train\n1,a,0,0\n2,b,1,0\n3,a,0,1\n"))
    assert [split for _, split in found.values()] == ["train", "train", "val"]


def test_split_folders_hold_beside_a_stray_folder(tmp_path):
    put(tmp_path, "train/1.png", "train/2.png", "test/3.png", "extra/4.png")
    found = listing(table(tmp_path, "file,label\n1,a\n2,b\n3,a\n4,b\n"))
    assert [split for _, split in found.values()] == [None, "test", "train", "train"]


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


def test_a_train_table_that_covers_val_leaves_it_held_out(tmp_path):
    put(tmp_path, "train/p.png", "train/q.png", "val/r.png", "images/s.png")
    table(tmp_path, "file,label\np,a\nq,b\nr,a\ns,b\n", "train.csv")
    table(tmp_path, "file,label\ns,b\n", "test.csv")
    assert [split for _, split in listing(tmp_path).values()] == ["test", "train", "train", "val"]
    assert catalog_of(tmp_path).skipped == [("images/s.png", "a training row for an image that is held out")]


@pytest.mark.parametrize(("name", "side"), [("train.csv", ""), ("train/labels.csv", ""), ("labels.csv", "train")])
def test_a_missing_file_is_never_taken_from_another_split(tmp_path, name, side):
    put(tmp_path, "train/p.png", "extra/q.png", "test/p.png", "test/r.png")
    table(tmp_path, f"id,label,set\np,a,{side}\nq,b,{side}\nr,a,{side}\n", name)
    catalog = catalog_of(tmp_path, dataset="table")
    assert list(catalog.ids) == ["extra/q.png", "train/p.png"]
    assert ("r", "a row with no such file") in catalog.skipped
