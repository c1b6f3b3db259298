import gc
import shutil

import pytest

from support.engine import plan_of
from support.images import encoded, photo
from vision_cli.data import decode


@pytest.fixture
def photos(tmp_path):
    for seed in range(60):
        path = tmp_path / "photos" / ("train" if seed < 50 else "val") / "ab"[seed % 2] / f"{seed}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(seed).save(path)
    return tmp_path / "photos"


def test_clean_data_has_no_findings(fresh, photos):
    report = fresh.json("data", "check", photos)
    assert report["classes"] == ["a", "b"]
    assert report["counts"] == {"train": 50, "val": 10, "test": 0, "skipped": 0}
    assert report["duplicates"] == report["skipped"] == report["outliers"] == []


def test_each_kind_of_problem_is_found(fresh, photos, tmp_path):
    shutil.copy(photos / "train/a/0.png", photos / "train/b/<i>same.png")
    photo(2).resize((80, 60)).save(photos / "val/a/small.jpg", quality=50)
    photo(100, (16, 12)).save(photos / "train/a/tiny.png")
    photo(101, (800, 30)).save(photos / "train/a/long.png")
    (photos / "train/a/cut.jpg").write_bytes(encoded(photo(102), "JPEG")[:1200])
    report = fresh.json("data", "check", photos, "--html", tmp_path / "page.html", "--augment", "strong")
    same, alike = ["train/a/0.png", "train/b/<i>same.png"], ["train/a/2.png", "val/a/small.jpg"]
    assert report["duplicates"] == [same, alike]
    assert report["conflicting_labels"] == report["exact_duplicates"] == [same]
    assert report["across_splits"] == [alike]
    assert [item["path"] for item in report["outliers"]] == ["train/a/long.png", "train/a/tiny.png"]
    assert [item["path"] for item in report["skipped"]] == ["train/a/cut.jpg", "val/a/small.jpg"]
    page = (tmp_path / "page.html").read_text()
    assert page.count("data:image/jpeg") > 50
    assert "&lt;i&gt;same.png" in page
    assert "<i>" not in page
    assert "Duplicates with conflicting labels: 1" in fresh("data", "check", photos)


def test_data_that_training_would_refuse_is_still_described(fresh, photos):
    shutil.rmtree(photos / "train/b")
    result = fresh.run("data", "check", photos)
    assert result.code == 1
    assert "Training would stop: The training data has only one class" in result.out


def test_training_reuses_what_the_audit_decoded(fresh, photos, monkeypatch):
    fresh("data", "check", photos)
    monkeypatch.delattr(decode, "decode_each")
    with fresh.active():
        uncached = plan_of(photos, plugin="resnet_small").pixels.uncached
    assert uncached == 0
    assert fresh.json("cache", "show")["kinds"]["pixels"] == 60 * (64 * 64 * 3 + 8 + 32 * 32 * 3 + 8)
    gc.collect()  # The audit ran in this process, which would count as still using its pixels.
    assert fresh.json("cache", "clear")["bytes"] > 0
