import os
import signal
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
from vision_cli.data.readers import ReaderLost

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(parallel, "_WORTH_PROCESSES_FILES", 64)
    monkeypatch.setattr(parallel, "_WORTH_PROCESSES_SECONDS", 60)
    monkeypatch.setattr(parallel, "usable_cores", lambda: 2)


def own_pids(count, last="/proc/self"):
    """Each path leads to the process that follows it."""
    return parallel.spread_images(os.readlink, ["/proc/self"] * count + [last])


def test_many_paths_go_to_processes_in_order(eager):
    paths = [f"folder/{number}" for number in range(3000)]
    assert list(parallel.spread_images(os.path.basename, paths)) == [str(number) for number in range(3000)]


@needs_proc
def test_readers_are_not_forks_and_other_images_stay_here(eager, monkeypatch):
    monkeypatch.delattr(os, "fork")
    assert str(os.getpid()) not in set(own_pids(300))
    assert set(own_pids(300, b"/proc/self")) == {str(os.getpid()), b"%d" % os.getpid()}


@needs_proc
def test_a_reader_s_error_is_raised_here_and_its_death_is_told_apart(eager):
    with pytest.raises(FileNotFoundError):
        list(own_pids(301, "/nowhere"))
    pids = own_pids(50_000)
    os.kill(int(next(pids)), signal.SIGKILL)
    with pytest.raises(ReaderLost):
        list(pids)


def test_processes_give_the_same_pixels_and_name_the_same_damage(eager, tmp_path):
    colour_folder(tmp_path, 30)
    (tmp_path / "red/cut.png").write_bytes(encoded(noisy((1, 2, 3), 0))[:200])
    plan = plan_of(tmp_path)
    expected = [decode.decode(decode.read(image), plan.pixels.rule) for image in plan.dataset.catalog.images]
    assert (plan.pixels.take(np.arange(90)) == expected).all()
    assert [item.path for item in plan.dataset.catalog.skipped] == ["red/cut.png"]


@needs_proc
def test_readers_do_not_run_the_user_s_script_again_and_end_when_it_is_killed(tmp_path):
    script = """
import os, time
from vision_cli.data import parallel
parallel.usable_cores = lambda: 2
for found in parallel.spread_images(os.readlink, ["/proc/self"] * 5000):
    print(found, flush=True)
    time.sleep(600)
"""
    (tmp_path / "unguarded.py").write_text(script)
    with subprocess.Popen([sys.executable, tmp_path / "unguarded.py"], stdout=subprocess.PIPE) as parent:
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
