"""Edited copies are found, and images that merely look alike are not taken for them."""

import gzip
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from support.engine import dataset_of, fit
from support.images import photo, put
from vision_cli import Predictor
from vision_cli.data.cache import Cache
from vision_cli.data.copies.neighbours import nearest
from vision_cli.data.copies.planes import unit
from vision_cli.data.dataset import Origin
from vision_cli.data.manifest import Pin, pinned_dataset
from vision_cli.data.progress import silent
from vision_cli.data.split import TEST, TRAIN, VAL
from vision_cli.data.ties import find_ties
from vision_cli.settings import load_settings

EDITS = {
    "resized": lambda image: image.resize((70, 52)),
    "mirrored": ImageOps.mirror,
    "quarter-turned": lambda image: image.rotate(90, expand=True),
    "turned": lambda image: image.rotate(-14, Image.BILINEAR),
    "cropped": lambda image: image.crop((20, 4, 156, 108)),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.35),
}


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=60)


def sizes_of_units(dataset):
    return np.unique(dataset.units, return_counts=True)[1]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_copy_stays_on_its_original_s_side(tmp_path, edit):
    for seed in range(40):
        save(photo(seed), tmp_path / "ab"[seed % 2] / f"{seed:02}.png")
        save(EDITS[edit](photo(seed)), tmp_path / "ab"[seed % 2] / f"{seed + 50}.jpg")
    dataset = dataset_of(tmp_path, group_by="none")
    photos = [int(name[2:4]) % 50 for name in dataset.catalog.ids]
    assert len(set(dataset.units)) == len(set(zip(photos, dataset.units, dataset.splits, strict=True))) == 40


def test_random_labels_score_near_chance_in_the_split_and_in_the_folds(tmp_path):
    for seed, label in enumerate(np.random.default_rng(0).integers(4, size=100)):
        for number, edit in enumerate([Image.Image.copy, EDITS["resized"], EDITS["brightened"]]):
            save(edit(photo(seed)), tmp_path / str(label) / f"{seed + 100 * number}.jpg")
    options = {"plugin": "mlp", "img_size": 8, "epochs": 15, "group_by": "none"}
    record = fit(tmp_path, **options)
    assert record.epochs[15]["train_accuracy"] > 0.8
    assert record.outcome.scores["test"].metrics["accuracy"] < 0.55
    assert fit(tmp_path, **options, folds=3, fold=1).outcome.scores["val"].metrics["accuracy"] < 0.55


def test_in_a_given_split_held_out_copies_leave_the_score_which_is_also_given_with_them(tmp_path):
    for seed in range(48):
        save(
            photo(seed),
            tmp_path / ("train" if seed < 32 else "val" if seed < 40 else "test") / "ab"[seed % 2] / f"{seed}.png",
        )
    save(ImageOps.mirror(photo(0)), tmp_path / "test/a/mirrored.jpg")
    save(EDITS["cropped"](photo(1)), tmp_path / "val/b/cropped.jpg")
    shutil.copy(tmp_path / "train/a/2.png", tmp_path / "test/a/same.png")
    shutil.copy(tmp_path / "val/a/32.png", tmp_path / "test/a/of_val.png")
    record = fit(tmp_path)
    dataset, outcome = record.plan.dataset, record.outcome
    assert dataset.describe()["counts"] == {"train": 32, "val": 8, "test": 8, "skipped": 4}
    assert [item.path for item in dataset.skipped] == [
        "val/b/cropped.jpg",
        *(f"test/a/{n}" for n in ("mirrored.jpg", "of_val.png", "same.png")),
    ]
    assert (len(outcome.predictions["test"]), outcome.details["test"]["copies"]) == (8, 3)
    right = Predictor(record.save(tmp_path / "m")).predict(tmp_path / "test")
    assert outcome.metrics["test_accuracy_with_copies"] == np.mean([p.label == p.path.split("/")[-2] for p in right])


def test_held_out_sets_that_are_all_copies_give_no_score_and_choose_nothing(tmp_path):
    put(tmp_path / "train", *(f"{label}/{n}.png" for label in ("red", "blue") for n in range(10)))
    for split in ("val", "test"):
        shutil.copytree(tmp_path / "train", tmp_path / split)
    record = fit(tmp_path)
    assert all(name.startswith("train/") for name in record.plan.dataset.catalog.ids[record.plan.dataset.rows(VAL)])
    assert "test" not in record.outcome.scores
    assert "There is no test score, because all 20 images" in record.outcome.notes[0]


def test_a_run_that_was_split_before_copies_were_sought_resumes_with_a_true_test_score(tmp_path):
    for seed in range(12):
        save(photo(seed), tmp_path / "ab"[seed % 2] / f"{seed:02}.png")
    save(ImageOps.mirror(photo(0)), tmp_path / "a/mirrored.png")
    catalog, sides = dataset_of(tmp_path).catalog, {"08": "val", "09": "val", "10": "test", "11": "test", "mi": "test"}
    rows = [
        f"{name},{digest:016x},{name[0]},{sides.get(name[2:4], 'train')}"
        for name, digest in zip(catalog.ids, catalog.digests.tolist(), strict=True)
    ]
    pin = Pin(1, gzip.compress("\n".join(["id,digest,label,split", *rows]).encode()), [], [], Origin())
    dataset = pinned_dataset(catalog, pin, lambda found: find_ties(found, None, Cache(load_settings()), silent))
    assert dataset.describe()["counts"] == {"train": 8, "val": 2, "test": 2, "skipped": 1}
    assert dataset.skipped[0].path == "a/mirrored.png"


def on_a_fixed_camera(seed):
    random, frame = np.random.default_rng(seed), photo(0, (96, 96))
    x, y = divmod(np.random.default_rng(0).permutation(70 * 70)[seed].item(), 70)
    ImageDraw.Draw(frame).ellipse([x + 10, y + 10, x + 16, y + 16], ["white", "black"][seed % 2])
    return Image.fromarray((np.asarray(frame) + random.normal(0, 3, (96, 96, 3))).clip(0, 255).astype(np.uint8))


def with_or_without_a_flaw(seed):
    frame = np.asarray(on_a_fixed_camera(seed) if seed % 2 else photo(0, (96, 96)))
    return Image.fromarray(
        (frame + np.random.default_rng(seed).normal(0, 2, frame.shape)).clip(0, 255).astype(np.uint8)
    )


def on_a_plain_ground(seed):
    random, frame = np.random.default_rng(seed), Image.new("RGB", (96, 96), "white")
    centre, radius = random.uniform(35, 60, 2).tolist(), random.uniform(14, 30)
    ImageDraw.Draw(frame).regular_polygon((*centre, radius), [3, 30][seed % 2], random.uniform(0, 360), "navy")
    return frame


def mirrored_in_the_other_class(seed):
    return ImageOps.mirror(photo(seed // 2)) if seed % 2 else photo(seed // 2)


@pytest.mark.parametrize(
    "draw", [on_a_fixed_camera, with_or_without_a_flaw, on_a_plain_ground, mirrored_in_the_other_class]
)
def test_lookalikes_lose_nothing_and_swallow_no_class(tmp_path, draw):
    for seed in range(200):
        save(draw(seed), tmp_path / ("test" if seed % 7 == 0 else "train") / "ab"[seed % 2] / f"{seed}.png")
    assert dataset_of(tmp_path).skipped == []
    drawn = dataset_of(tmp_path, "70/15/15")
    assert sizes_of_units(drawn).max() <= 16
    for label in (0, 1):
        assert np.bincount(drawn.splits[drawn.targets == label])[[TRAIN, VAL, TEST]] == pytest.approx(
            [70, 15, 15], abs=4
        )


def test_the_nearest_neighbours_are_found_among_many_and_among_equals():
    random = np.random.default_rng(0)
    vectors = unit(random.normal(size=(3000, 48)))
    twins = unit(vectors + random.normal(0, 0.05, vectors.shape))
    found = nearest(np.concatenate([vectors, twins, vectors[:1].repeat(5000, 0)]), 4, lambda *_: None)
    assert (found[1:3000, 0] == np.arange(3001, 6000)).mean() > 0.95
    assert (found != np.arange(len(found))[:, None]).all()
