"""Which table holds the labels, and whether the folders do instead."""

import pytest

from support.engine import catalog_of, listing
from support.images import put
from support.tables import NAMES, labels, table
from vision_cli import VisionError


@pytest.fixture
def folder(tmp_path):
    return put(tmp_path, *NAMES)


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


@pytest.mark.parametrize("title", ["label", "species"])
def test_a_table_beats_folders_that_are_only_shards(tmp_path, title):
    put(tmp_path, "train/0/p.png", "train/0/q.png", "train/1/r.png", "train/1/s.png", "test/0/t.png")
    table(tmp_path, f"id,{title}\np,x\nq,y\nr,x\ns,y\n", "train.csv")
    assert list(labels(tmp_path).values()) == ["x", "y", "x", "y"]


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


def test_predictions_beside_a_train_table_are_no_test_table(folder):
    table(folder, "file,label\n000,a\n001,b\n", "train.csv")
    table(folder, "file,label\n002,a\n003,b\n", "test_preds.csv")
    with pytest.raises(VisionError, match="Name the one with the labels"):
        listing(folder)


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
