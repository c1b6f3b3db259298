import os
import subprocess
import sys

import numpy as np
import pytest

from support.engine import fit, plan_of
from support.images import colour_folder, put
from support.shell import ROOT
from vision_cli import VisionError
from vision_cli.data import decode, index, pixels
from vision_cli.data.cache import Cache
from vision_cli.settings import load_settings


@pytest.fixture
def calls(monkeypatch):
    """Counts headers read and images decoded. Files count as settled at once."""
    counts = {"inspect": 0, "decode_each": 0}
    monkeypatch.setattr(index, "_SETTLED_NANOSECONDS", -(10**9))
    for name in counts:

        def counted(*arguments, name=name, real=getattr(decode, name)):  # noqa: B008
            counts[name] += 1
            return real(*arguments)

        monkeypatch.setattr(decode, name, counted)
    return counts


def all_pixels(plan):
    return plan.pixels.take(np.arange(len(plan.dataset.targets)))


def fresh_pixels(plan):
    return np.stack([decode.decode(decode.read(image), plan.pixels.rule) for image in plan.dataset.catalog.images])


def test_only_what_changed_is_redone(tmp_path, calls):
    plan_of(colour_folder(tmp_path, 10))
    plan_of(tmp_path)
    assert calls == {"inspect": 30, "decode_each": 30}

    put(tmp_path, "red/new.png", "other.png")
    (tmp_path / "other.png").replace(tmp_path / "red/0.png")
    (tmp_path / "red/1.png").unlink()
    (tmp_path / "red/2.png").rename(tmp_path / "blue/was_red.png")
    plan = plan_of(tmp_path)
    assert calls == {"inspect": 33, "decode_each": 32}
    assert np.bincount(plan.dataset.targets).tolist() == [11, 10, 9]
    assert (all_pixels(plan) == fresh_pixels(plan)).all()


def test_a_replacement_with_the_same_size_and_time_is_noticed(tmp_path, calls):
    path = colour_folder(tmp_path, 4) / "red/x.ppm"
    path.write_bytes(b"P6 1 1 255 aaa")
    before, first = path.stat(), plan_of(tmp_path)
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(b"P6 1 1 255 zzz")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (all_pixels(first)[-1] == ord("a")).all()
    assert (all_pixels(plan_of(tmp_path))[-1] == ord("z")).all()


@pytest.mark.parametrize("gigabytes", ["0", "0.000006"])
def test_what_the_cache_has_no_room_for_is_decoded_as_it_goes(colours, monkeypatch, tmp_path, gigabytes):
    expected = fit(colours).files["best"]
    monkeypatch.setenv("VISION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("VISION_CACHE_GB", gigabytes)
    monkeypatch.setattr(pixels, "PACK_BYTES", 2000)
    record = fit(colours)
    assert 20 < record.plan.pixels.uncached <= 60
    assert record.files["best"] == expected
    assert Cache(load_settings()).usage()["kinds"]["pixels"] <= float(gigabytes) * 1e9


def test_a_file_that_changes_under_a_run_stops_it(tmp_path, monkeypatch):
    monkeypatch.setenv("VISION_CACHE_GB", "0")
    plan = plan_of(colour_folder(tmp_path, 4))
    (tmp_path / "red/1.png").replace(tmp_path / "blue/0.png")
    with pytest.raises(VisionError, match=r"blue/0\.png became unreadable: it changed"):
        all_pixels(plan)


def test_eviction_and_clearing_spare_what_is_in_use(colours, monkeypatch):
    monkeypatch.setenv("VISION_CACHE_GB", "0.00005")
    cache, held = Cache(load_settings()), plan_of(colours, img_size=8)
    for size in (12, 13, 12):
        assert plan_of(colours, img_size=size).pixels.uncached == 0
        assert cache.usage()["bytes"] <= cache.limit
    assert cache.clear() > 0
    assert cache.usage()["bytes"] == 60 * (8 * 8 * 3 + 8)
    del held
    cache.clear()
    assert cache.usage()["bytes"] == 0


BUILD = """
import os, sys
from vision_cli.data import cache, catalog, decode, pixels
from vision_cli.settings import load_settings
from vision_cli.spec import DataSpec
def progress(phase, done, total):
    if (phase, str(done)) == ("decoding", sys.argv[2]):
        os.kill(os.getpid(), 9)
store = cache.Cache(load_settings())
found = catalog.scan(DataSpec(data=sys.argv[1], dataset="folder"), store, progress)
pixels.load_pixels(found.images.tolist(), found.digests, decode.DecodeRule(128, 3), store, progress)
"""


def test_builds_at_once_killed_builds_and_damaged_packs_leave_the_right_pixels(colours):
    builds = [subprocess.Popen([sys.executable, "-c", BUILD, colours, at], cwd=ROOT) for at in ("40",)]
    assert [build.wait() for build in builds] == [-9]
    cache = Cache(load_settings())
    assert [path.suffix for path in cache.path("pixels").iterdir()] == [".partial"]
    builds = [subprocess.Popen([sys.executable, "-c", BUILD, colours, "never"], cwd=ROOT) for _ in range(3)]
    assert [build.wait() for build in builds] == [0, 0, 0]
    [pack] = cache.path("pixels").iterdir()
    plan = plan_of(colours, img_size=128)
    assert (all_pixels(plan) == fresh_pixels(plan)).all()
    del plan
    os.truncate(pack, pack.stat().st_size // 2)
    plan = plan_of(colours, img_size=128)
    assert (all_pixels(plan) == fresh_pixels(plan)).all()


@pytest.mark.parametrize(
    "damage",
    [
        # A whole image's worth, so that the remaining digests still lie where a shorter pack's would.
        lambda data: data[8 * 8 * 3 : -8],
        lambda data: bytes(len(data) // 2) + data[len(data) // 2 :],
    ],
    ids=["shortened", "zeroed"],
)
def test_a_damaged_pack_is_decoded_again(tmp_path, damage):
    plan_of(colour_folder(tmp_path, 4))
    pack = min(Cache(load_settings()).path("pixels").iterdir(), key=os.path.getsize)
    pack.write_bytes(damage(pack.read_bytes()))
    plan = plan_of(tmp_path)
    assert (all_pixels(plan) == fresh_pixels(plan)).all()
