"""A path that cannot be read gets its real cause, and is never taken for one that is not there."""

import errno
import io
import os
import shutil
import tempfile
import zipfile
from contextlib import contextmanager
from pathlib import Path

import openpyxl
import pytest

from support.engine import catalog_of
from support.images import colour_folder
from vision_cli import Client, VisionError, find_images
from vision_cli.data.sources import local_root
from vision_cli.inference.model_file import is_model_file, read_info
from vision_cli.jobs.locks import is_held
from vision_cli.jobs.slots import Slot
from vision_cli.settings import load_settings
from vision_workers.worker import Worker


@contextmanager
def not_root():
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.fixture
def top():
    """A folder that anyone may enter. Nobody may enter `private` in it, or read `m.safetensors`."""
    with tempfile.TemporaryDirectory() as name:
        top = colour_folder(Path(name) / "private/photos", 2).parents[1]
        (top / "m.safetensors").touch(0)
        (top / "linked").mkdir()
        (top / "linked/red").symlink_to(top / "private/photos/red")
        top.chmod(0o755)
        (top / "private").chmod(0)
        yield top


@pytest.mark.parametrize(
    "attempt",
    [
        lambda top: Client().check_data(top / "private/photos"),
        lambda top: Client().push_data(top / "private/photos"),
        lambda top: local_root(f"file://{top}/private/photos", None, None),
        lambda top: find_images(top / "private/photos"),
        lambda top: find_images(top / "linked"),
        lambda top: Client().model_file(top / "private/m.safetensors"),
        lambda top: read_info(top / "m.safetensors"),
        lambda top: is_model_file(top / "m.safetensors"),
    ],
)
def test_a_path_that_the_user_may_not_read_says_so(top, attempt):
    import vision_cli.data.audit
    import vision_cli.jobs.push  # noqa: F401 (Another user may not be able to import them.)

    with not_root(), pytest.raises(VisionError, match="Permission denied"):
        attempt(top)


def test_an_io_error_on_the_home_stops_no_worker_and_declares_none_dead(monkeypatch):
    monkeypatch.setattr("vision_workers.launcher.Launcher.warm_up", lambda _: None)
    monkeypatch.setattr(Worker, "_stop_on", lambda *_: None)
    settings = load_settings()
    worker, real = Worker(settings, Slot(["cpu"], ["default"], 1, "cpu"), None, False), os.stat

    def failing(path, **options):
        if str(path).startswith(str(settings.home)) and Path(path).name != "locks":
            raise OSError(errno.EIO, "Input/output error")
        return real(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", failing)
        assert not worker._done()
        with pytest.raises((VisionError, OSError)):
            is_held(settings, "any")
    shutil.rmtree(settings.home)
    assert worker._done()


def with_a_damaged_member(path, members, victim):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_ZSTANDARD) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
        start = archive.getinfo(victim).header_offset + 30 + len(victim)
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(b"oops")
    return path


def test_a_damaged_zstandard_member_gets_the_usual_message(tmp_path):
    archive = with_a_damaged_member(tmp_path / "a.zip", {"red/1.png": bytes(999)}, "red/1.png")
    with pytest.raises(VisionError, match="damaged or incomplete"):
        catalog_of(archive)


@pytest.mark.parametrize("victim", ["xl/workbook.xml", "xl/worksheets/sheet1.xml"])
def test_so_does_a_damaged_workbook(tmp_path, victim):
    book = openpyxl.Workbook()
    book.active.append(["red/0.png", "red"])
    book.save(data := io.BytesIO())
    with zipfile.ZipFile(data) as whole:
        members = {name: whole.read(name) for name in whole.namelist()}
    table = with_a_damaged_member(colour_folder(tmp_path, 2) / "labels.xlsx", members, victim)
    with pytest.raises(VisionError, match=r"not a readable \.xlsx workbook"):
        catalog_of(table)
