import io
import itertools
import os
import shutil
import struct
import tarfile
import unicodedata
import zipfile
import zlib

import pytest

from support.engine import catalog_of, dataset_of, listing, plan_of
from support.images import colour_folder, put
from vision_cli import VisionError
from vision_cli.data import sources


def labels(path, **options):
    return sorted(listing(path, **options).values(), key=str)


@pytest.mark.parametrize("wrapper", ["", "photos/", "archive/photos/"])
def test_class_folders_are_read_at_any_depth(tmp_path, wrapper):
    put(tmp_path, *(wrapper + name for name in ("cat/1.JPG", "cat/2020/june/2.jfif", "dog/3.jpeg", "dog/no_ending")))
    assert labels(tmp_path) == [("cat", None)] * 2 + [("dog", None)] * 2


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("Train", "VALID", "Test"),
        ("training", "validation", "testing"),
        ("seg_train/seg_train", "seg_val", "test1"),
        ("traindata", "valdata", "holdout"),
        ("trainval", "dev", "testdataset"),
        ("train_val", "dev", "test"),
        ("train_val/train", "train_val/val", "test"),
    ],
)
def test_split_folders_are_recognised_by_their_usual_names(tmp_path, names):
    put(tmp_path, *(f"top/{split}/{label}/1.png" for split in names for label in ("a", "b")))
    assert labels(tmp_path) == [(label, split) for label in "ab" for split in ("test", "train", "val")]


def test_class_folders_are_read_beside_a_table_that_may_not_be_opened(tmp_path, monkeypatch):
    def guarded(path, *arguments, opener=io.open, **options):  # Permissions would not stop root.
        if str(path).endswith("private.csv"):
            raise PermissionError(path)
        return opener(path, *arguments, **options)

    put(tmp_path, "a/1.png", "b/2.png")
    (tmp_path / "private.csv").write_text("file,label\na/1.png,x\nb/2.png,y\n")
    monkeypatch.setattr("io.open", guarded)
    monkeypatch.setattr("builtins.open", guarded)
    assert labels(tmp_path) == [("a", None), ("b", None)]


@pytest.mark.parametrize("names", [("train", "test"), ("train_set", "test_set")])
def test_splits_inside_classes_are_respected(tmp_path, names):
    put(tmp_path, "b/extra/1.png", *(f"{label}/{split}/1.png" for split in names for label in "ab"))
    assert labels(tmp_path) == [(label, split) for label in "ab" for split in ("test", "train")]
    assert catalog_of(tmp_path).skipped == [("b/extra/1.png", "outside the split folders")]


def test_a_folder_of_train_and_val_together_is_left_out_beside_those_two(tmp_path):
    put(tmp_path, *(f"{split}/{label}/1.png" for split in ("train", "valid", "train_valid") for label in "ab"))
    assert labels(tmp_path) == [(label, split) for label in "ab" for split in ("train", "val")]


def test_masks_beside_images_are_left_out_but_a_class_may_be_called_mask(tmp_path):
    put(tmp_path, "mask/images/1.png", "mask/masks/1.png", "none/images/1.png", "none/masks/1.png")
    assert list(listing(tmp_path)) == ["mask/images/1.png", "none/images/1.png"]


def test_classes_that_all_hold_the_same_folders_are_pointed_out(tmp_path):
    put(tmp_path, *(f"{site}/{animal}/1.png" for site in ("north", "south") for animal in ("cat", "dog")))
    assert "Every class holds the folders cat, dog." in catalog_of(tmp_path).notes[-1]


@pytest.mark.parametrize(
    "names",
    [
        ["bus/1.png", "car/train.png", "train/1.png"],
        ["bus/1.png", "train/steam/1.png", "train/diesel/1.png"],
        ["freight_train/1.png", "passenger_train/1.png"],
        ["control/1.png", "test/1.png"],
    ],
)
def test_a_class_called_train_is_not_a_split(tmp_path, names):
    assert listing(put(tmp_path, *names)) == {name: (name.split("/")[0], None) for name in names}


def test_junk_is_neither_a_class_nor_a_damaged_image(tmp_path):
    put(tmp_path, "a/1.png", "b/1.png", ".ipynb_checkpoints/1.png", "a/.ipynb_checkpoints/2.png", "__MACOSX/a/1.png")
    for name in ("a/._1.jpg", ".DS_Store", "b/Thumbs.db", "README", "a/README.md"):
        (tmp_path / name).write_text("junk")
    catalog = catalog_of(tmp_path)
    assert (list(catalog.ids), catalog.skipped) == (["a/1.png", "b/1.png"], [])


def test_an_unlabelled_test_folder_is_left_out_and_said_so(tmp_path):
    dataset = dataset_of(put(colour_folder(tmp_path / "train").parent, "test/1.png", "test/2.png"))
    assert dataset.describe()["counts"] == {"train": 51, "val": 9, "test": 0, "skipped": 2}
    assert "Left out 2 (in no class folder, so unlabelled): test/1.png, test/2.png." in dataset.in_words()


def test_classes_are_matched_by_name_across_splits(tmp_path):
    put(tmp_path, "train/a/1.png", "train/b/1.png", "train/c/1.png", "val/c/1.png", "val/aa/1.png")
    dataset = dataset_of(tmp_path)
    assert [dataset.classes[target] for target in dataset.targets[dataset.rows(1)]] == ["c"]
    assert dataset.catalog.skipped == [("val/aa/1.png", "class 'aa' has no training images")]
    assert "The val set has no images of: a, b." in dataset.catalog.notes


def test_class_names_come_in_natural_order_and_as_typed(tmp_path):
    names = [*map(str, range(12)), "a, b [c]", "café", "猫"]
    put(tmp_path, *(f"train/{name}/1.png" for name in names), f"val/{unicodedata.normalize('NFD', 'café')}/1.png")
    dataset = dataset_of(tmp_path)
    assert dataset.classes == names
    assert dataset.targets[dataset.rows(1)].tolist() == [13]


def test_linked_folders_are_followed_and_loops_end(tmp_path):
    put(tmp_path, "data/a/1.png", "elsewhere/1.png")
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/a/up").symlink_to(tmp_path)
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    (tmp_path / "data/a/self").symlink_to("self")
    os.mkfifo(tmp_path / "data/a/pipe.jpg")
    catalog = catalog_of(tmp_path / "data")
    assert list(catalog.ids) == ["a/1.png", "b/1.png"]
    assert dict(catalog.skipped) == {
        "a/self": "a broken link",
        "a/pipe.jpg": "not a regular file",
        "b/back": "a link to a folder that is read already",
    }


def test_classes_that_link_to_their_siblings_keep_their_own_images(tmp_path):
    put(tmp_path, *(f"{label}/{n}.png" for label in range(10) for n in range(3)))
    for one, other in itertools.permutations(range(10), 2):
        (tmp_path / f"{one}/see-{other}").symlink_to(tmp_path / str(other))
    assert listing(tmp_path) == {f"{label}/{n}.png": (str(label), None) for label in range(10) for n in range(3)}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "No images in .* Expected one folder per class"),
        (["cats/1.png", "cats/2.png"], "only one class, 'cats'"),
        (["1.png", "2.png"], "not in class folders"),
        (["train/1.png", "test/2.png"], "not in class folders"),
        (["IMG_01.png", "IMG_02.png", "DSC_01.png", "DSC_02.png"], "not in class folders"),
        (["a/1.png", "b/1.png"], "No image is left for validation"),
    ],
)
def test_data_that_cannot_train_says_what_was_found(tmp_path, names, message):
    with pytest.raises(VisionError, match=message):
        plan_of(put(tmp_path, *names))


def test_the_dataset_is_never_written_to(tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    before = colour_folder(tmp_path, 4) and state()
    plan_of(tmp_path)
    assert state() == before


@pytest.mark.parametrize("folder", ["", "wrapper/"])
def test_labels_are_read_from_file_names(tmp_path, folder):
    names = {"cat.0.jpg": "cat", "cat.12.jpg": "cat", "dog_12.png": "dog", "dog (3).png": "dog"}
    names |= {"great_dane_1.jpg": "great_dane", "great_dane_1 (1).jpg": "great_dane"}
    catalog = catalog_of(put(tmp_path, *(folder + name for name in [*names, "7.jpg"])))
    assert catalog.plugin.name == "filenames"
    assert listing(tmp_path) == {folder + name: (label, None) for name, label in names.items()}
    assert catalog.skipped == [(f"{folder}7.jpg", "no label in its name")]


def test_file_names_go_with_split_folders_and_with_a_pattern(tmp_path):
    put(tmp_path / "a", "train/cat.0.jpg", "train/cat.1.jpg", "train/dog.0.jpg", "train/dog.1.jpg", "test1/1.jpg")
    assert labels(tmp_path / "a") == [("cat", "train")] * 2 + [("dog", "train")] * 2
    put(tmp_path / "b", "01-cat.jpg", "02-dog.jpg")
    found = labels(tmp_path / "b", dataset="filenames", dataset_options={"pattern": r"^\d+-(\w+)"})
    assert found == [("cat", None), ("dog", None)]


def test_class_folders_beat_file_names(tmp_path):
    put(tmp_path, *(f"{label}/{site}_{n}.png" for label in "ab" for site in ("north", "south") for n in range(3)))
    assert catalog_of(tmp_path).classes == ["a", "b"]


def test_classes_can_be_excluded_and_merged(tmp_path):
    put(tmp_path, "Cat/1.png", "cat/1.png", "dog/1.png", "Not sure/1.png")
    if len(list(tmp_path.iterdir())) < 4:
        pytest.skip("this file system ignores letter case")
    assert "look alike" in catalog_of(tmp_path).notes[-1]
    rules = {"exclude_class": ["Not sure"], "rename_class": {"Cat": "cat"}}
    assert labels(tmp_path, **rules) == [("cat", None), ("cat", None), ("dog", None)]
    with pytest.raises(VisionError, match=r"no class 'dgo' .* Did you mean 'dog'"):
        catalog_of(tmp_path, exclude_class=["dgo"])


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "zstdtar"])
def test_an_archive_reads_as_its_folder_does(tmp_path, kind):
    folder = put(colour_folder(tmp_path / "in/photos", 4), "猫/1.png")
    archive = shutil.make_archive(tmp_path / "photos", kind, tmp_path / "in")
    assert dataset_of(archive).fingerprint() == dataset_of(folder).fingerprint()


def test_a_zip_from_macos_keeps_its_accents(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("caf--/1.png", "tea/1.png"):
            archive.write(put(tmp_path, name) / name, name)
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"caf--", "café".encode()))
    assert catalog_of(tmp_path / "a.zip").classes == ["café", "tea"]


def test_a_zip_that_holds_each_name_twice_keeps_its_script(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, stand_in in (("猫/1.png", "---/1.png"), ("tea/1.png", "tea/1.png")):
            info, raw = zipfile.ZipInfo(stand_in), name.encode()
            info.extra = struct.pack("<HHBI", 0x7075, 5 + len(raw), 1, zlib.crc32(raw)) + raw
            archive.writestr(info, (put(tmp_path, name) / name).read_bytes())
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"---/", "猫/".encode()))
    assert catalog_of(tmp_path / "a.zip").classes == ["tea", "猫"]


def test_an_error_names_the_archive_and_not_the_cache(tmp_path):
    archive = shutil.make_archive(tmp_path / "flat", "zip", put(tmp_path / "in", "1.png"))
    with pytest.raises(VisionError, match=f"The images in {archive} are not in class folders"):
        catalog_of(archive)


@pytest.mark.parametrize("kind", ["zip", "tar", "link"])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, kind):
    path, escape = tmp_path / f"a.{kind.replace('link', 'tar')}", f"{'../' * 30}{tmp_path}/escaped.png"
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(escape, b"x")
    else:
        with tarfile.open(path, "w") as archive:
            link = tarfile.TarInfo("out")
            link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
            for member in [link, tarfile.TarInfo("out/escaped.png")] if kind == "link" else [tarfile.TarInfo(escape)]:
                archive.addfile(member, io.BytesIO())
    with pytest.raises(VisionError, match=r"points outside|holds the link"):
        catalog_of(path)
    assert not (tmp_path / "escaped.png").exists()


def test_an_archive_past_a_limit_or_cut_short_is_refused(tmp_path, monkeypatch):
    claim = tarfile.TarInfo("huge.png")
    claim.size = 10**11
    (tmp_path / "bomb.tar").write_bytes(claim.tobuf() + bytes(2048))
    with pytest.raises(VisionError, match="past the limit"):
        catalog_of(tmp_path / "bomb.tar")
    for kind in ("zip", "tar", "gztar"):
        archive = shutil.make_archive(tmp_path / "photos", kind, colour_folder(tmp_path / "in", 8))
        with monkeypatch.context() as patch, pytest.raises(VisionError, match="past the limit"):
            patch.setattr(sources, "MAX_ENTRIES", 5) or catalog_of(archive)
        # On the edge of a tar's block, where its reader sees a clean end.
        os.truncate(archive, 512 * 18 if kind != "tar" else tarfile.open(archive).getmembers()[9].offset)  # noqa: SIM115
        with pytest.raises(VisionError, match="damaged or incomplete"):
            catalog_of(archive)


@pytest.mark.parametrize(
    ("beside", "splits"),
    [("eval/a/1.png", {"train", "val"}), ("testSet/a/1.png", {"train", "test"}), ("unlabeled/1.png", {"train"})],
)
def test_a_train_folder_of_classes_never_becomes_a_class_beside_its_companions(tmp_path, beside, splits):
    found = labels(put(tmp_path, "trainingSet/a/1.png", "trainingSet/b/1.png", beside))
    assert ({label for label, _ in found}, {split for _, split in found}) == ({"a", "b"}, splits)


def test_a_stray_image_does_not_undo_splits_inside_classes(tmp_path):
    put(tmp_path, "a/cover.png", *(f"{label}/{split}/1.png" for split in ("train", "test") for label in "ab"))
    assert {split for _, split in labels(tmp_path)} == {"train", "test"}
    assert catalog_of(tmp_path).skipped == [("a/cover.png", "outside the split folders")]


def test_file_names_with_several_numbers_keep_one_label_and_a_sample_submission_is_no_table(tmp_path):
    put(
        tmp_path, *(f"train/{label}_{clip}_{n}.png" for label in ("photo", "sketch") for clip in (0, 1) for n in (0, 1))
    )
    (put(tmp_path, "test/1.png", "test/2.png") / "sample_submission.csv").write_text("id,label\n1,0\n2,1\n")
    assert catalog_of(tmp_path).classes == ["photo", "sketch"]
