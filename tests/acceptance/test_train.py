import os
import pty
import signal
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from support.images import colour_folder
from support.shell import install, until

RUN_KEYS = {"id", "kind", "status", "plugin", "dataset", "attempt", "epoch", "classes", "counts", "metrics"}


def test_a_first_command_trains_the_demo_and_says_what_to_do_next(fresh):
    result = fresh.run("submit", "train", "--plugin", "resnet_small", "-D", "count=120", "--epochs", 2)
    assert result.code == 0
    assert "demo images" in result.err
    assert "Epoch 2/2: train loss" in result.err
    assert "Test accuracy" in result.out
    assert "95% interval" in result.out
    assert fresh.json("runs", "show", 1)["checkpoint"] in result.out
    assert "Next" in result.out
    assert "claimed after a Celery message" in (fresh.home / "worker.log").read_text()
    assert "Warning" not in result.err + (fresh.home / "worker.log").read_text()


def test_a_run_records_what_it_did(vision, trained):
    assert trained.keys() >= RUN_KEYS | {"checkpoint", "config", "error", "children"}
    assert (trained["status"], trained["attempt"], trained["epoch"], trained["dataset"]) == (
        "succeeded",
        1,
        6,
        "folder",
    )
    assert trained["classes"] == ["blue", "green", "red"]
    assert trained["counts"] == {"train": 42, "val": 9, "test": 9, "skipped": 0}
    assert trained["metrics"]["test_accuracy"] == 1
    assert trained["provenance"].keys() >= {"host", "device", "threads", "versions", "model_source"}
    history = vision.json("runs", "show", trained["id"])["history"]
    assert [epoch["epoch"] for epoch in history] == [1, 2, 3, 4, 5, 6]
    assert history[trained["best_epoch"] - 1]["val_loss"] == trained["metrics"]["val_loss"]
    assert len(vision.json("runs", "show", trained["id"])["step_losses"]) == 36
    assert "def tiny(" in vision("runs", "show", trained["id"], "--source")
    folder = Path(trained["checkpoint"]).parent
    until(
        lambda: {path.name for path in folder.iterdir()} == {"best.safetensors", "last.safetensors", "samples.csv.gz"}
    )


def test_the_printed_config_repeats_the_run_and_a_flag_beats_it(vision, trained, tmp_path):
    (config := tmp_path / "run.toml").write_text(vision("runs", "show", trained["id"], "--config"))
    again = vision.json("submit", "train", "--config", config)
    assert Path(again["checkpoint"]).read_bytes() == Path(trained["checkpoint"]).read_bytes()
    changed = tomllib.loads(
        vision("submit", "train", "--config", config, "--epochs", 2, "--set", "model.width=4", "--dry-run")
    )
    assert (changed["epochs"], changed["model"]["width"], changed["lr"]) == (2, 4, trained["config"]["lr"])
    assert vision.json("runs", "list")[0]["id"] == again["id"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--plugin", "resnet_smal"], "Did you mean 'resnet_small'?"),
        ([], "Name a model with --plugin"),
        (["--plugin", "tiny", "--data", "nowhere"], "nowhere does not exist"),
        (["--plugin", "tiny", "--epochs", -1], "epochs = -1"),
        (["--plugin", "tiny", "--set", "epocs=2"], "Did you mean 'epochs'?"),
        (["--plugin", "tiny", "--config", "nowhere.toml"], "Cannot read the config file"),
        (["--plugin", "tiny", "-P", "widht=2"], "Did you mean 'width'?"),
        (["--plugin", "tiny", "-P", "width=wide"], "valid integer"),
        (["--plugin", "tiny", "-P", "width"], "KEY=VALUE"),
        (["--plugin", "tiny", "-D", "cuont=2"], "Did you mean 'count'?"),
        (["--plugin", "tiny", "--dataset", "mnsit"], "Did you mean 'mnist'?"),
        (["--plugin", "tiny", "--init", 999], "There is no run 999"),
        (["--plugin", "tiny", "--gpus", 64], "this machine has"),
        (["--plugin", "tiny", "--detach", "--foreground"], "Choose one of"),
    ],
)
def test_a_mistake_gets_one_message_and_queues_nothing(fresh, words, message):
    said = fresh.refuses("submit", "train", *words)
    assert message in said
    assert len(said.splitlines()) == 1
    assert fresh.json("runs", "list") == []


def test_an_unreachable_database_is_named_without_its_password(shells, tmp_path):
    urls = {"VISION_BROKER_URL": "redis://127.0.0.1:1", "VISION_ARTIFACTS_URL": str(tmp_path)}
    said = shells(VISION_DATABASE_URL="postgresql://me:secret@127.0.0.1:1/x", **urls).refuses(
        "submit", "train", "--plugin", "tiny"
    )
    assert "Cannot use the database at postgresql://me:***@127.0.0.1:1/x" in said
    assert "secret" not in said


def test_a_plugin_that_raises_fails_its_run_once_and_the_worker_takes_the_next(vision, trained, colours):
    [before] = vision.json("workers", "list")
    assert vision.run("submit", "train", "--plugin", "tiny", "--data", colours, "-P", "fault=raise").code == 1
    failed = vision.json("runs", "show", "latest")
    assert (failed["status"], failed["attempt"], failed["error"]) == ("failed", 1, "ValueError: this plugin is broken")
    assert "in on_step" in failed["traceback"]
    assert "in on_step" in vision("runs", "logs", failed["id"])
    assert "did not finish" in vision.refuses("predict", "latest", colours)
    assert vision.train("--data", colours)["worker"] == before["name"]


def test_running_out_of_memory_names_the_settings_to_try(vision, colours):
    said = vision.refuses("submit", "train", "--plugin", "tiny", "--data", colours, "-P", "fault=memory")
    assert "--batch-size 4 --accumulate 2" in said


def test_what_a_plugin_prints_is_logged_as_text(vision, colours):
    run = vision.json("submit", "train", "--plugin", "tiny", "--data", colours, "-P", "fault=print", "--detach")
    assert "hello from the plugin \\x1b[31m" in vision("runs", "logs", run["id"], "-f")
    assert vision.json("runs", "watch", run["id"])["status"] == "succeeded"


def test_a_plugin_installed_or_edited_while_the_worker_lives_is_picked_up(fresh, extra_site, colours):
    source = "import sample_plugins, vision_cli\n@vision_cli.model_plugin(img_size=8, epochs=1)\ndef late():\n"
    source += "    print('version {}')\n    return sample_plugins.tiny(3, 3)\n"
    worker = fresh.train("--data", colours)["worker"]
    install(extra_site, "late", source.format(1), "[vision_cli.models]\nlate = late:late")
    first = fresh.train("--data", colours, plugin="late")
    (extra_site / "late.py").write_text(source.format(22))
    second = fresh.train("--data", colours, plugin="late")
    assert first["worker"] == second["worker"] == worker
    assert "version 22" in fresh("runs", "logs", second["id"])
    assert "The code of the plugin 'late' differs (runs 2 against 3)" in fresh("runs", "compare", 2, 3)


def test_ctrl_c_stops_following_and_not_the_run(vision, colours, tmp_path):
    process = vision.start(
        "submit", "train", "--plugin", "tiny", "--data", colours, "-P", f"control={tmp_path}", "--epochs", 8
    )
    until((tmp_path / "slow").exists)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 130
    assert "goes on" in process.log.read_text()
    assert vision.json("runs", "watch", "latest")["attempt"] == 1


def test_in_the_foreground_a_breakpoint_works_and_ctrl_c_cancels(fresh, colours, tmp_path):
    ours, terminal = pty.openpty()
    words = ("submit", "train", "--plugin", "tiny", "--data", colours, "--foreground")
    process = fresh.start(*words, "-P", "fault=breakpoint", stdin=terminal)
    until(lambda: "(Pdb)" in process.log.read_text())
    os.write(ours, b"p step * 1001\ncontinue\n")
    assert process.wait() == 0
    assert "12012" in process.log.read_text()

    process = fresh.start(*words, "-P", f"control={tmp_path}", "--epochs", 500)
    until((tmp_path / "slow").exists)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 1
    assert [(run["status"], bool(run["checkpoint"])) for run in fresh.json("runs", "list")] == [
        ("cancelled", True),
        ("succeeded", True),
    ]
    until(lambda: not fresh.processes())


def test_names_that_databases_reject_are_kept_readable(either, tmp_path):
    data = colour_folder(tmp_path / "data", 6, ["red", os.fsdecode(b"caf\xe9")])
    (data / os.fsdecode(b"red/bad\xff.png")).touch()
    either.worker()
    run = either.train("--data", data, "--name", "nul\0name")
    assert run["name"] == "nul\\x00name"
    assert run["skipped"] == [{"path": "red/bad\\udcff.png", "reason": "an empty file"}]
    assert "caf\\udce9" in either("runs", "show", run["id"])
    assert either.json("submit", "eval", run["id"])["metrics"]["test_loss"] == pytest.approx(
        run["metrics"]["test_loss"]
    )
    assert len(either.json("predict", run["id"], data)) == 13
    assert either.client.predictor(run["id"]).classes == run["classes"] == ["caf\\udce9", "red"]
    assert either.json("runs", "list", "--dataset", "data", "--sort", "val_loss")[0]["id"] == run["id"]
    assert b"caf\\udce9" in either.client.report(run["id"])


def test_listing_submitting_and_supervising_import_no_torch(vision, trained):
    code = "import sys\nfrom vision_cli.cli.app import main\ntry: main()\n"
    code += "finally: assert not {'torch', 'alembic'} & set(sys.modules)"
    for words in (["runs", "list"], ["submit", "train", "--plugin", "resnet_small", "--queue", "nobody", "--detach"]):
        subprocess.run([sys.executable, "-c", code, *words], env=os.environ | vision.variables, check=True)
    vision("runs", "cancel", "latest")
    [worker] = vision.json("workers", "list")
    subprocess.run(
        [sys.executable, "-c", "import sys, vision_workers.__main__; assert 'torch' not in sys.modules"], check=True
    )
    if (maps := Path(f"/proc/{worker['pid']}/maps")).exists():
        assert "libtorch" not in maps.read_text()


def test_the_home_can_be_moved_and_a_newer_database_is_refused(shells, colours):
    old, new = shells(), shells()
    old.train("--data", colours)
    old("workers", "stop")
    until(lambda: not old.processes())
    old.home.rename(new.home)
    assert new.json("predict", 1, colours / "red/0.png")[0]["label"] == "red"
    with closing(sqlite3.connect(new.home / "vision.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    assert "written by a newer vision-cli" in new.refuses("runs", "list")
    assert "written by a newer vision-cli" in new.refuses("db", "upgrade")
