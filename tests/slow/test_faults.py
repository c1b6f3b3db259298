"""Each fault strikes real processes, and the run must end as an unbroken one does."""

import os
import shutil
import signal
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from support.shell import COMMAND, alive, install, need, until
from vision_cli.jobs import broker

pytestmark = pytest.mark.slow
LEASE = 3
QUICK = {
    "VISION_LEASE_SECONDS": str(LEASE),
    "VISION_SWEEP_SECONDS": "0.5",
    "VISION_CHECKPOINT_SECONDS": "0",
}


# For faults that the supervisor deals with alike on either database.
ONE_DATABASE = pytest.mark.parametrize("either", ["cluster"], ids=["postgres"], indirect=True)


def outcome(shell, run_id):
    run = shell.client.wait(run_id, timeout=120)
    assert run.status == "succeeded", shell.client.logs(run_id)
    weights = {kind: {k: v.tobytes() for k, v in load_file(run.checkpoints[kind]).items()} for kind in ("best", "last")}
    store = shell.client.store
    return weights, run.metrics, store.history(run_id), store.step_losses(run_id), store.predictions(run_id)


@pytest.fixture(scope="module")
def unbroken(vision, colours):
    return outcome(vision, vision.train("--data", colours, "--epochs", 8, "--split-from", "none")["id"])


class Scene:
    def __init__(self, shell, data, control):
        self.shell, self.data, self.control = shell, data, control
        shell.variables |= QUICK

    def submit(self, fault=""):
        options = ("-P", f"control={self.control}", "-P", f"fault={fault}")
        self.id = self.shell.train("--data", self.data, "--epochs", 8, *options, "--detach")["id"]

    def begin(self, fault=""):
        """Start a worker and a run, and return once the run is part of the way through."""
        self.worker = self.shell.worker()
        self.submit(fault)
        until((self.control / "slow").exists)
        self.job = int((self.control / "reached").read_text())

    @property
    def run(self):
        return self.shell.client.run(self.id)

    def end(self):
        """The run's outcome, once no process and no spare file is left."""
        (self.control / "slow").unlink(missing_ok=True)
        result = outcome(self.shell, self.id)
        self.shell("workers", "stop", "--drain")
        until(lambda: not self.shell.processes())
        folder = Path(self.run.checkpoint).parents[1]
        assert sorted(path.name for path in folder.rglob("*") if path.is_file()) == [
            "best.safetensors",
            "last.safetensors",
            "samples.csv.gz",
        ]
        return result


@pytest.fixture
def scene(either, colours, tmp_path):
    (tmp_path / "control").mkdir()
    return Scene(either, colours, tmp_path / "control")


def test_a_killed_worker_takes_its_job_s_children_along_and_another_resumes(scene, unbroken):
    scene.begin("child")
    scene.worker.kill()
    until(lambda: not alive(scene.job) and not alive(int((scene.control / "child").read_text())))
    until(lambda: scene.run.stalled)
    assert "stalled" in scene.shell("runs", "list")
    scene.shell.worker()
    assert scene.end() == unbroken
    assert scene.run.attempt == 2
    assert "Resuming at step 1" in scene.shell.client.logs(scene.id)


def test_watching_restarts_a_local_worker_that_was_killed(fresh, colours, tmp_path, unbroken):
    scene = Scene(fresh, colours, tmp_path)
    fresh.variables["VISION_LEASE_SECONDS"] = "3600"
    scene.submit()
    until((tmp_path / "slow").exists)
    os.kill(fresh.client.workers()[0].pid, signal.SIGKILL)
    assert fresh.json("runs", "watch", scene.id)["attempt"] == 2
    assert scene.end() == unbroken


@ONE_DATABASE
@pytest.mark.parametrize(("victim", "number"), [("job", signal.SIGKILL), ("job", 40), ("nursery", signal.SIGKILL)])
def test_a_killed_job_is_resumed_by_the_same_worker(scene, unbroken, victim, number):
    scene.begin()
    os.kill(scene.job if victim == "job" else psutil.Process(scene.job).ppid(), number)
    assert scene.end() == unbroken
    assert scene.run.attempt == 2


@ONE_DATABASE
@pytest.mark.parametrize(
    ("fault", "said"), [("die saving", "SIGKILL"), ("segfault once", "Segmentation fault"), ("hang once", "in on_step")]
)
def test_a_job_that_dies_in_a_save_crashes_or_hangs_is_resumed(scene, unbroken, fault, said):
    scene.shell.worker(VISION_HANG_SECONDS="8")
    scene.submit(fault)
    assert scene.end() == unbroken
    assert scene.run.attempt == 2
    assert said in scene.shell.client.logs(scene.id)


@ONE_DATABASE
def test_a_plugin_that_always_crashes_is_given_up_on(scene):
    scene.shell.worker()
    scene.submit("segfault")
    run = scene.shell.client.wait(scene.id, timeout=120)
    assert (run.status, run.attempt) == ("failed", 3)
    assert "SIGSEGV" in run.error
    assert scene.shell.train("--data", scene.data)["worker"] == run.worker


@ONE_DATABASE
def test_sigterm_hands_the_run_back_without_using_up_an_attempt(scene, unbroken):
    scene.shell.variables |= {"VISION_MAX_ATTEMPTS": "1", "VISION_CHECKPOINT_SECONDS": "3600"}
    scene.begin()
    scene.worker.terminate()
    assert scene.worker.wait() == 0
    assert scene.run.status == "queued"
    assert scene.shell.client.store.checkpoint(scene.id, "resume").step >= 11
    scene.shell.worker()
    assert scene.end() == unbroken


@ONE_DATABASE
def test_draining_finishes_the_current_run_and_takes_no_other(scene):
    scene.begin()
    waiting = scene.shell.train("--data", scene.data, "--detach")["id"]
    scene.shell("workers", "stop", "--drain")
    assert (scene.run.status, scene.run.attempt, scene.shell.client.run(waiting).attempt) == ("succeeded", 1, 0)


def pause_outside_a_transaction(scene, pids):
    """SQLite cannot take a lock away from a stopped process, so nothing could go on until it woke."""
    with scene.shell.client.store.database.write() as connection:
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("COMMIT")
            connection.exec_driver_sql("BEGIN EXCLUSIVE")
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(0.1)


def test_a_worker_paused_past_its_lease_is_fenced_out_when_it_wakes(scene, unbroken):
    scene.begin()
    pause_outside_a_transaction(scene, paused := [scene.worker.pid, scene.job])
    scene.shell.worker()
    until(lambda: scene.run.attempt == 2)
    for pid in paused:
        os.kill(pid, signal.SIGCONT)
    until(lambda: not alive(scene.job))
    assert scene.end() == unbroken
    assert scene.run.attempt == 2


def test_stopping_all_workers_reaches_one_that_is_out_of_touch(cluster):
    worker = cluster.worker(**QUICK)
    worker.send_signal(signal.SIGSTOP)
    until(lambda: not cluster.client.workers())
    cluster("workers", "stop")
    worker.send_signal(signal.SIGCONT)
    assert worker.wait(30) == 0


def test_a_database_down_for_longer_than_a_lease_costs_no_attempt(scene, unbroken, request):
    scene.shell.worker("--queue", "other")  # It would reap, if it trusted the leases that lapse in an outage.
    time.sleep(LEASE)  # It trusts them only after this much contact.
    scene.begin()
    if scene.shell.client.settings.embedded:
        with closing(sqlite3.connect(scene.shell.home / "vision.db", isolation_level=None)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            time.sleep(2 * LEASE)
    else:
        (server := request.getfixturevalue("postgres")).stop()
        time.sleep(2 * LEASE)
        server.start()
    assert scene.end() == unbroken
    assert scene.run.attempt == 1


@pytest.mark.parametrize("fault", ["flushed", "restarted", "frozen"])
def test_trouble_with_redis_loses_no_run(cluster, redis, colours, tmp_path, unbroken, fault, caplog):
    scene = Scene(cluster, colours, tmp_path)
    scene.begin()
    {"flushed": bool, "restarted": redis.stop, "frozen": lambda: redis.process.send_signal(signal.SIGSTOP)}[fault]()
    try:
        second = cluster.train("--data", colours, "--epochs", 8, "--detach")["id"]
        assert ("queued all the same" in caplog.text) == (fault != "flushed")
        if fault != "frozen":
            {"flushed": redis.flush, "restarted": redis.start}[fault]()
        assert outcome(cluster, second) == scene.end() == unbroken
    finally:
        redis.process.send_signal(signal.SIGCONT)
    assert scene.run.attempt == 1


def test_duplicate_messages_finish_a_run_once(scene, unbroken):
    scene.begin()
    scene.shell.worker()
    broker.wake(scene.shell.client.settings, ["default"], times=30)
    assert scene.end() == unbroken
    assert scene.run.attempt == 1


@ONE_DATABASE
@pytest.mark.parametrize("damaged", [["resume"], ["resume", "resume-previous"]])
def test_a_damaged_checkpoint_falls_back_to_an_earlier_point(scene, unbroken, damaged):
    scene.begin()
    files = scene.shell.client.cancel(scene.id).checkpoints
    for kind in damaged:
        data = bytearray(Path(files[kind]).read_bytes())
        data[len(data) // 2] ^= 1
        Path(files[kind]).write_bytes(data)
    scene.shell("runs", "resume", scene.id, "--detach")
    assert scene.end() == unbroken
    assert scene.shell.client.logs(scene.id).count("is damaged") == len(damaged)


def test_data_that_changed_meanwhile_fails_the_resume_and_is_named(fresh, colours, tmp_path):
    scene = Scene(fresh, shutil.copytree(colours, tmp_path / "copy"), tmp_path)
    scene.begin()
    fresh("runs", "cancel", scene.id)
    (scene.data / "red/3.png").rename(scene.data / "blue/moved.png")
    assert "(added: blue/moved.png; removed: red/3.png)" in fresh.refuses("runs", "resume", scene.id)


def test_a_plugin_edited_meanwhile_fails_the_resume(fresh, extra_site, site, colours, tmp_path):
    source = (site / "sample_plugins.py").read_text()
    install(extra_site, "mine", source, "[vision_cli.models]\nmine = mine:tiny")
    run = fresh.train("--data", colours, "--epochs", 99, "-P", f"control={tmp_path}", "--detach", plugin="mine")["id"]
    until((tmp_path / "slow").exists)
    fresh("runs", "cancel", run)
    (extra_site / "mine.py").write_text(source.replace("ReLU", "Tanh"))
    assert "'mine' has been edited" in fresh.refuses("runs", "resume", run)


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", folder], capture_output=True)
    need(mounted.returncode == 0, "the right to mount a small disk")
    yield folder
    subprocess.run(["umount", "-l", folder], check=True)


def test_a_full_disk_ends_in_the_right_result_once_there_is_room(scene, unbroken, small_disk):
    if scene.shell.client.settings.embedded:
        scene.shell.home = small_disk / "home"
        scene.shell.variables["VISION_HOME"] = str(scene.shell.home)
    else:
        scene.shell.variables["VISION_ARTIFACTS_URL"] = str(small_disk)
    del scene.shell._client
    scene.begin()
    with open(small_disk / "filler", "wb", buffering=0) as filler:
        for _ in range(40):  # Whatever the job frees is taken again.
            with pytest.raises(OSError, match="No space"):
                list(map(filler.write, [bytes(4096)] * 20_000))
            time.sleep(0.05)
    (small_disk / "filler").unlink()
    if (run := scene.shell.client.wait(scene.id, timeout=120)).status == "failed":
        assert "The disk is full" in run.error
        scene.shell("runs", "resume", scene.id, "--detach")
    assert scene.end() == unbroken


def test_eight_first_ever_submits_at_once(either, colours):
    words = ("submit", "train", "--plugin", "tiny", "--data", colours, "--epochs", 1, "--detach")
    submits = [either.start(*words) for _ in range(8)]
    assert [(process.wait(), len(process.log.read_text().splitlines())) for process in submits] == [(0, 1)] * 8
    if not either.client.settings.embedded:
        either.worker()
    assert [(run.status, run.attempt) for run in map(either.client.wait, range(1, 9))] == [("succeeded", 1)] * 8
    assert len(either.client.workers()) == 1


@ONE_DATABASE
def test_a_sweep_goes_on_through_killed_workers_with_no_client(scene):
    words = ("--plugin", "tiny", "--data", scene.data, "--epochs", 8, "-P", f"control={scene.control}", "--no-prune")
    workers = [scene.shell.worker(), scene.shell.worker()]
    sweep = scene.shell.json("submit", "sweep", *words, "--search", "lr=0.001..0.1:log", "--trials", 3, "--detach")[
        "id"
    ]
    until((scene.control / "slow").exists)
    for worker in workers:
        worker.kill()
    (scene.control / "slow").unlink()
    scene.shell.worker()
    until(lambda: scene.shell.client.run(sweep).finished)
    assert [run.status for run in [scene.shell.client.run(sweep), *scene.shell.client.runs(parent=sweep)]] == [
        "succeeded"
    ] * 4


def test_two_processes_take_the_steps_of_one_and_score_each_image_once(fresh):
    words = ("-D", "count=130", "-D", "size=8", "--epochs", 2, "--optimizer", "sgd", "--lr", 0.02, "--batch-size", 13)
    words += ("--accumulate", 2, "--set", "precision=fp32", "--device", "cpu")
    one, two = fresh.train(*words, plugin="mlp"), fresh.train(*words, "--gpus", 2, plugin="mlp")
    assert "2 × cpu" in fresh("runs", "logs", two["id"])
    for ours, theirs in zip(*(fresh.client.history(run["id"]) for run in (one, two)), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert [row["sample"] for row in fresh.client.predictions(two["id"])] == [
        row["sample"] for row in fresh.client.predictions(one["id"])
    ]
    assert (
        fresh.train("--gpus", 2, "--device", "cpu", "--dataset", "patients", plugin="pretrained")["best_epoch"]
        is not None
    )
    failed = fresh.train("--gpus", 2, "--device", "cpu", "-P", "fault=raise", "--detach")["id"]
    assert (fresh.client.wait(failed).error, fresh.client.run(failed).attempt) == (
        "ValueError: this plugin is broken",
        1,
    )


def test_two_processes_cross_validate_and_refit(fresh, colours):
    run = fresh.train("--data", colours, "--gpus", 2, "--device", "cpu", "--folds", 2, "--epochs", 8)
    assert run["metrics"]["test_accuracy"] == 1


@pytest.mark.parametrize(("fault", "said"), [("memory on rank 1", "--batch-size 4"), ("raise on rank 1", "this rank")])
def test_an_error_in_another_rank_becomes_the_run_s_own(fresh, fault, said):
    run = fresh.client.wait(fresh.train("--gpus", 2, "--device", "cpu", "-P", f"fault={fault}", "--detach")["id"])
    assert (said in run.error, run.attempt) == (True, 1)


def test_a_killed_rank_is_resumed_bit_for_bit(fresh, colours, tmp_path):
    fresh.variables |= QUICK
    words = ("--data", colours, "--epochs", 8, "--gpus", 2, "--device", "cpu")
    expected = outcome(fresh, fresh.train(*words)["id"])
    run = fresh.train(*words, "-P", f"control={tmp_path}", "--detach")["id"]
    until((tmp_path / "slow").exists)
    max(fresh.processes(), key=lambda process: len(process.parents())).kill()
    (tmp_path / "slow").unlink()
    assert outcome(fresh, run) == expected
    assert fresh.client.run(run).attempt == 2


def test_a_worker_cut_off_from_the_artifacts_leaves_the_queue_alone(cluster, colours, tmp_path):
    cluster.worker()
    (tmp_path / "artifacts").rename(tmp_path / "unmounted")
    run = cluster.train("--data", colours, "--detach")["id"]
    until(lambda: "cut off from the artifacts" in cluster.client.run(run).waiting_for)
    (tmp_path / "unmounted").rename(tmp_path / "artifacts")
    assert cluster.json("runs", "watch", run)["attempt"] == 1


def test_a_worker_under_nohup_outlives_a_hang_up(fresh, colours):
    worker = fresh.start(COMMAND, "worker", program="nohup")
    until(fresh.client.workers)
    fresh.train("--data", colours)
    worker.send_signal(signal.SIGHUP)
    assert fresh.train("--data", colours)["worker"].split("-")[-2] == str(worker.pid)
    assert worker.poll() is None


def test_an_s3_outage_in_mid_run_costs_no_attempt(shells, cluster_urls, s3, colours, tmp_path, unbroken):
    stored = {"VISION_ARTIFACTS_URL": "s3://bucket/outage", "VISION_MAX_ATTEMPTS": "1", "AWS_MAX_ATTEMPTS": "1"}
    scene = Scene(shells(**cluster_urls | s3.variables | stored), colours, tmp_path)
    scene.shell("db", "upgrade")
    scene.begin()
    with s3.unplugged():
        until(lambda: scene.shell.client.workers()[0].problem)
        assert scene.run.status == "queued"
    (tmp_path / "slow").unlink()
    assert scene.shell.client.wait(scene.id, timeout=120).metrics == unbroken[1]
    assert "Resuming at step" in scene.shell.client.logs(scene.id)


def test_data_on_an_s3_that_never_answers_fails_the_run_in_the_end(shells, s3):
    shell = shells(**s3.variables, AWS_MAX_ATTEMPTS="1", VISION_MAX_ATTEMPTS="2")
    with s3.unplugged():
        said = shell.refuses("submit", "train", "--plugin", "tiny", "--data", "s3://bucket/photos")
    assert "Cannot list s3://bucket/photos" in said
    assert "Gave up after attempt 2" in said


@pytest.mark.parametrize("victims", ["all", "one reader"])
def test_a_signal_while_many_small_files_are_read_fails_no_run(fresh, tmp_path, victims):
    random = np.random.default_rng(0)
    for number in range(12_000):
        (folder := tmp_path / "d" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.ppm").write_bytes(b"P6 4 4 255 " + random.bytes(48))
    worker = fresh.worker()
    run = fresh.train("--data", tmp_path / "d", "--epochs", 1, "--batch-size", 2000, "--detach")["id"]

    def readers():
        with suppress(psutil.Error):
            return [p for p in psutil.Process(worker.pid).children(True) if "vision_cli.data.readers" in p.cmdline()]

    reader = until(readers)[0]
    if victims == "all":
        for process in fresh.processes():
            with suppress(psutil.Error):
                process.terminate()
        assert (worker.wait(), fresh.client.run(run).status) == (0, "queued")
        assert fresh.client.store.read_row(run).strikes == 0
    else:
        reader.kill()
        assert (fresh.client.wait(run).status, fresh.client.run(run).attempt) == ("succeeded", 2)
