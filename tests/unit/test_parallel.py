import os
import subprocess
import sys
import time

import numpy as np
import pytest

from support.engine import plan_of
from support.images import colour_folder, encoded, noisy
from support.shell import alive, until
from vision_cli.data import decode, parallel
from vision_cli.data.inputs import Inputs

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(parallel, "_WORTH_PROCESSES_FILES", 64)
    monkeypatch.setattr(parallel, "_WORTH_PROCESSES_SECONDS", 60)
    monkeypatch.setattr(parallel, "usable_cores", lambda: 2)


def with_pid(item):
    return item, os.getpid()


@needs_fork
def test_many_paths_go_to_processes_in_order_and_other_images_stay_here(eager):
    paths = [str(number) for number in range(3000)]
    items, pids = zip(*parallel.spread_images(with_pid, paths), strict=True)
    assert list(items) == paths
    assert os.getpid() not in pids
    assert {pid for _, pid in parallel.spread_images(with_pid, [*paths, b"bytes"])} == {os.getpid()}


def test_processes_give_the_same_pixels_and_name_the_same_damage(eager, tmp_path):
    colour_folder(tmp_path, 30)
    (tmp_path / "red/cut.png").write_bytes(encoded(noisy((1, 2, 3), 0))[:200])
    plan = plan_of(tmp_path)
    expected = [decode.decode(decode.read(image), plan.pixels.rule) for image in plan.dataset.catalog.images]
    assert (plan.pixels.take(np.arange(90)) == expected).all()
    assert [item.path for item in plan.dataset.catalog.skipped] == ["red/cut.png"]


@needs_fork
def test_the_processes_end_when_their_parent_is_killed():
    script = """
import os, time
from vision_cli.data import parallel
parallel.usable_cores = lambda: 2
def pid(_): return os.getpid()
for found in parallel.spread_images(pid, ["path"] * 5000):
    print(found, flush=True)
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        parent.kill()
    assert child != parent.pid
    until(lambda: not alive(child))


def test_images_decoded_ahead_come_out_once_and_in_order(tmp_path):
    paths, started = sorted(colour_folder(tmp_path).glob("*/*")), []

    def slowly(path):
        return lambda: (started.append(path), time.sleep(0.002), path)[-1]

    rule = decode.DecodeRule(8, 3)
    inputs = Inputs(list(map(slowly, paths)), rule)
    with inputs.decoding_ahead():
        until(lambda: len(started) > 5)
    assert np.array_equal([pixels for _, pixels in inputs], [decode.decode(decode.read(p), rule) for p in paths])
    assert sorted(started) == paths
