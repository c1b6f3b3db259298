import os
import shutil
import signal
import sqlite3
import sys
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import insert, update

from support.services import PASSWORD
from support.shell import COMMAND, install, until
from vision_cli.jobs import broker, leases
from vision_cli.jobs.slots import Slot, make_slots
from vision_cli.jobs.submit import insert_run
from vision_cli.store import tables
from vision_cli.store.database import DatabaseDown
from vision_workers.reaper import Reaper

CPU = Slot(["cpu"], ["default"], 1, "cpu")
OFFERED = {"model": ["tiny"], "dataset": ["folder"]}


def add(shell, request=None, **values):
    """A queued row, with no message sent."""
    row = {
        "kind": "train",
        "user": "me",
        "queue": "default",
        "priority": 0,
        "device": "auto",
        "gpus": 1,
        "plugin": "tiny",
    }
    with shell.client.store.database.write() as connection:
        return insert_run(connection, row | {"request": request or {}} | values, [])


def claim(shell, slot=CPU, seconds=60):
    row = leases.claim(shell.client.store.database, "someone", slot, OFFERED, seconds)
    return row and row.id


def test_the_celery_message_alone_starts_a_run(either, colours):
    worker = either.worker(VISION_SWEEP_SECONDS="100000", VISION_LEASE_SECONDS="2")
    run = add(either, {"plugin": "tiny", "data": str(colours)})
    # Two heartbeats show that the worker has been round its loop many times, and has left the run alone.
    beats = set()
    until(lambda: beats.add(either.client.store._rows(tables.workers.select())[0].live_until) or len(beats) > 3)
    assert either.client.run(run).status == "queued"
    broker.wake(either.client.settings, ["default"])
    until(lambda: either.client.run(run).status == "succeeded")
    assert "claimed after a Celery message" in worker.log.read_text()

    [listed] = either.json("workers", "list")
    assert (listed["pid"], listed["device"], listed["queues"], listed["run"]) == (worker.pid, "cpu", ["default"], None)
    assert all(finding["ok"] for finding in either.json("doctor"))
    either("workers", "stop")
    assert worker.wait() == 0
    assert either.json("workers", "list") == []
    until(lambda: not either.processes())


def test_the_migrations_make_the_schema_that_the_code_expects(either):
    database = either.client.store.database
    assert database.revision() == tables.SCHEMA
    with database.read() as connection:
        context = MigrationContext.configure(connection, opts={"compare_type": False})
        assert [
            change for change in compare_metadata(context, tables.metadata) if "ix_runs_line" not in str(change)
        ] == []


def test_a_shared_database_is_migrated_only_on_request_and_not_under_older_workers(shells, cluster_urls, monkeypatch):
    shell = shells(**cluster_urls)
    assert "Run `vision-cli db upgrade`" in shell.refuses("runs", "list")
    assert shell.json("db", "upgrade") == {"from": None, "to": tables.SCHEMA}
    assert "No worker is live" in shell.run("doctor").out
    shell.worker()
    monkeypatch.setattr("vision_cli.jobs.health.SCHEMA", "9999")
    assert "Workers of an older version are live" in shell.refuses("db", "upgrade")


def test_runs_are_claimed_by_priority_and_only_by_a_worker_that_fits(either):
    unfit = [
        add(either, **values)
        for values in ({"queue": "other"}, {"plugin": "big"}, {"dataset": "odd"}, {"device": "mps"})
    ]
    one_gpu, two_gpus = add(either, device="cuda", priority=9), add(either, device="cuda", gpus=2, priority=9)
    first, urgent, last = add(either), add(either, priority=5), add(either, device="cpu")
    assert [claim(either) for _ in range(4)] == [urgent, first, last, None]
    assert [claim(either, Slot(["GPU-a"], ["default"], 1, "")) for _ in range(2)] == [one_gpu, None]
    assert claim(either, Slot(["GPU-a", "GPU-b"], ["default"], 1, "")) == two_gpus
    assert [run.id for run in either.client.runs(status="queued", reverse=True)] == unfit


def test_a_local_run_keeps_to_the_gpus_that_its_submitter_saw(fresh):
    run = add(fresh, local={}, local_devices="GPU-b")
    assert (
        claim(fresh, Slot(["GPU-a"], ["default"], 1, "", True))
        is claim(fresh, Slot(["cpu"], ["default"], 1, "", True))
        is None
    )
    assert claim(fresh, Slot(["GPU-b"], ["default"], 1, "", True)) == run


def test_each_run_is_claimed_once_however_many_try(either):
    runs = [add(either) for _ in range(40)]
    with ThreadPoolExecutor(8) as pool:
        claimed = list(pool.map(lambda _: claim(either), range(60)))
    assert sorted(filter(None, claimed)) == runs


def test_an_old_attempt_can_write_nothing_and_lost_attempts_are_capped(either):
    run, database, settings = add(either), either.client.store.database, either.client.settings
    for attempt in (1, 2, 3):
        assert claim(either, seconds=-1) == run
        assert either.client.run(run).stalled
        with database.write() as connection:
            leases.fence(connection, leases.Lease(run, attempt), epoch=attempt)
            with pytest.raises(leases.LeaseLost):
                leases.fence(connection, leases.Lease(run, attempt - 1), epoch=99)
        assert leases.reap(database, settings, tables.runs.c.lease_until < database.now, "its worker went away") == 1
        with pytest.raises(leases.LeaseLost), database.write() as connection:
            leases.fence(connection, leases.Lease(run, attempt), epoch=99)
    ended = either.client.run(run)
    assert (ended.status, ended.epoch) == ("failed", 3)
    assert "Gave up after attempt 3: its worker went away" in ended.error


def test_a_lease_that_lapses_while_the_reaper_is_held_up_gets_time_to_be_renewed(fresh, monkeypatch):
    database, settings, clock = fresh.client.store.database, fresh.client.settings, [0.0]
    monkeypatch.setattr("vision_workers.reaper.time", SimpleNamespace(time=lambda: clock[0]))
    monkeypatch.setattr("vision_workers.reaper.is_held", lambda *_: True)
    run, reaper = add(fresh), Reaper(database, settings)
    assert claim(fresh) == run

    def reaped_in(quarters_of_a_lease):
        total = 0
        for _ in range(quarters_of_a_lease):
            clock[0] += settings.lease_seconds / 4
            total += reaper.reap()
        return total

    def outage(*_):
        with database.write() as connection:
            connection.execute(update(tables.runs).values(lease_until=database.now))
        time.sleep(0.01)  # SQLite's clock counts milliseconds.
        clock[0] += 2 * settings.lease_seconds
        return True

    assert reaped_in(6) == 0
    with monkeypatch.context() as patch:
        patch.setattr("vision_workers.reaper.is_held", outage)
        assert reaped_in(1) == 0
    assert reaped_in(4) == 0
    assert reaped_in(2) == 1


def test_the_list_says_why_a_run_waits(cluster):
    slot = {"devices": ["cpu"], "queues": ["default"], "threads": 1, "label": "cpu"}
    row = {"name": "w", "host": "h", "pid": 1, "version": "1", "schema": "0001", "slot": slot, "plugins": OFFERED}
    with cluster.client.store.database.write() as connection:
        connection.execute(insert(tables.workers).values(live_until=1e12, **row))
    for values in ({"queue": "other"}, {"plugin": "big"}, {"device": "cuda", "gpus": 2}, {}, {"priority": 1}):
        add(cluster, **values)
    reasons = [
        "no worker on queue 'other'",
        "no worker with plugin big",
        "no worker with 2 GPUs",
        "number 4 in line",
        "number 1 in line",
    ]
    assert [run["waiting_for"] for run in cluster.json("runs", "list", "--reverse")] == reasons
    assert "waiting: no worker with plugin big" in cluster("runs", "list")
    assert [run.unmet for run in cluster.client.runs(reverse=True)] == ["queue", "plugin", "device", None, None]
    assert "Run 3 is stuck: no worker with 2 GPUs" in cluster.run("doctor").out
    with cluster.client.store.database.write() as connection:
        connection.execute(update(tables.workers).values(live_until=0))
    assert cluster.json("workers", "list") == []


def test_a_client_can_submit_a_plugin_that_only_a_worker_has(cluster, colours, tmp_path):
    source = "from sample_plugins import tiny"
    site = install(tmp_path / "theirs", "theirs", source, "[vision_cli.models]\ntheirs = theirs:tiny")
    assert "No model plugin is named 'theirs'" in cluster.refuses("submit", "train", "--plugin", "theirs")
    worker = cluster.worker("--queue", "a,b", PYTHONPATH=f"{os.environ['PYTHONPATH']}:{site}")
    run = cluster.train("--data", colours, "-P", "width=5", "--queue", "b", plugin="theirs")
    assert run["config"]["model"]["width"] == 5
    assert "Did you mean 'width'" in cluster.refuses(
        "submit", "train", "--plugin", "theirs", "-P", "widht=5", "--queue", "a"
    )
    said = cluster.refuses("submit", "train", "--plugin", "tiny", "--data", "file:///not/here", "--queue", "a")
    assert f"does not exist on {os.uname().nodename}" in said
    assert "data push" in said
    assert PASSWORD not in worker.log.read_text() + cluster("runs", "list", "--json") + cluster.run("doctor").out


def test_a_worker_that_sees_other_artifacts_refuses_to_start(cluster, tmp_path):
    cluster.worker()
    stranger = cluster.start("worker", env={"VISION_ARTIFACTS_URL": str(tmp_path / "elsewhere")})
    assert stranger.wait() == 1
    assert "is not the storage that this database's workers use" in stranger.log.read_text()
    cluster.variables["VISION_ARTIFACTS_URL"] = str(tmp_path / "elsewhere")
    assert "is not the storage" in cluster.refuses("runs", "prune", "--older-than", "0s")


def test_an_idle_local_worker_is_replaced_when_credentials_change(fresh, colours):
    first = fresh.train("--data", colours)
    fresh.variables["HF_TOKEN"] = "new-secret"
    assert fresh.train("--data", colours)["worker"] != first["worker"]
    assert b"new-secret" not in (fresh.home / "vision.db").read_bytes()


def test_a_run_gets_its_submitter_s_profile_whatever_its_worker_began_with(fresh, extra_site, colours):
    source = "import os\nfrom sample_plugins import tiny\nprint('profile', os.environ['HF_PROFILE'])"
    install(extra_site, "nosy", source, "[vision_cli.models]\nnosy = nosy:tiny")
    fresh.worker(HF_PROFILE="old")
    fresh.variables["HF_PROFILE"] = "new"
    assert "profile new" in fresh("runs", "logs", fresh.train("--data", colours, plugin="nosy")["id"])


def test_a_worker_low_on_disk_claims_nothing_and_says_so(fresh, colours):
    fresh.worker(VISION_MIN_FREE_GB="1e9")
    run = fresh.json("submit", "train", "--plugin", "tiny", "--data", colours, "--detach")
    assert "low on disk" in until(lambda: "paused" in (why := fresh.client.run(run["id"]).waiting_for) and why)
    assert [worker["state"][:11] for worker in fresh.json("workers", "list")] == ["low on disk"]
    assert "Check the disk" in fresh.run("doctor").out


def test_cancel_keeps_checkpoints_and_resume_ends_with_the_same_weights(vision, colours, tmp_path):
    words = ("--data", colours, "--epochs", 12, "-P", f"control={tmp_path}")
    run = vision.train(*words, "--detach")["id"]
    queued = vision.train(*words, "--detach")["id"]
    until((tmp_path / "slow").exists)
    assert vision.json("runs", "cancel", queued)["attempt"] == 0
    assert "Cancel it first" in vision.refuses("runs", "delete", run, "--yes")
    cancelled = vision.json("runs", "cancel", run)
    assert cancelled["status"] == "cancelled"
    assert cancelled["epoch"] < 12
    assert Path(cancelled["checkpoint"]).exists()
    (tmp_path / "slow").unlink()
    resumed, unbroken = vision.json("runs", "resume", run), vision.json("runs", "resume", queued)
    assert "Resuming at step" in vision("runs", "logs", run)
    assert Path(resumed["checkpoint"]).read_bytes() == Path(unbroken["checkpoint"]).read_bytes()
    assert vision.client.history(run) == vision.client.history(queued)
    assert "Only a failed or cancelled run" in vision.refuses("runs", "resume", run)


def test_an_idle_local_worker_leaves_and_the_next_submit_starts_another(shells, colours):
    shell = shells(VISION_IDLE_SECONDS="1")
    first = shell.train("--data", colours)
    until(lambda: not shell.processes())
    assert shell.train("--data", colours)["worker"] != first["worker"]


def test_a_local_run_uses_its_submitter_s_interpreter(vision, colours, tmp_path):
    worker = vision.train("--data", colours)["worker"]
    venv.create(tmp_path / "other", symlinks=True)
    [packages] = (tmp_path / "other").glob("lib/*/site-packages")
    ours = next(path for path in sys.path if path.endswith("site-packages"))
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({ours!r})")
    source = "import sys\nfrom sample_plugins import tiny\nprint('running in', sys.prefix)"
    install(packages, "theirs", source, "[vision_cli.models]\ntheirs = theirs:tiny")
    words = [COMMAND, "submit", "train", "--plugin", "theirs", "--data", colours]
    process = vision.start(*words, program=tmp_path / "other/bin/python")
    assert process.wait() == 0, process.log.read_text()
    assert f"running in {tmp_path / 'other'}" in process.log.read_text()
    assert vision.json("runs", "show", "latest")["worker"] == worker


def test_one_command_runs_a_worker_per_device_and_shares_out_the_cores(fresh, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b; echo GPU-c; echo GPU-d\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr("vision_cli.jobs.slots.usable_cores", lambda: 8)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [(slot.devices, slot.threads) for slot in make_slots(["q"], gpus=2)] == [
        (["GPU-a", "GPU-b"], 4),
        (["GPU-c", "GPU-d"], 4),
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-b")
    assert [slot.devices for slot in make_slots(["q"])] == [["GPU-d"], ["GPU-b"]]
    assert "the choices are 0, 1, cpu" in fresh.refuses("worker", "--devices", "2")
    process = fresh.start("worker")
    until(lambda: sorted(worker.slot.label for worker in fresh.client.workers()) == ["cuda:0", "cuda:1"])
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 0
    until(lambda: not fresh.processes())


def test_a_long_lived_client_outlives_its_home_being_made_again(fresh):
    for _ in range(2):
        broker.wake(fresh.client.settings, ["default"])
        with closing(sqlite3.connect(fresh.home / "broker.db")) as connection:
            assert connection.execute("SELECT count(*) FROM kombu_message").fetchone() == (1,)
        shutil.rmtree(fresh.home)


def test_another_project_s_celery_settings_are_ignored_and_left_alone(shells, colours, caplog):
    theirs = {"CELERY_CONFIG_MODULE": "theirs.settings", "CELERY_BROKER_URL": "theirs://", "CELERY_LOADER": "a:b"}
    shell = shells(VISION_SWEEP_SECONDS="3600", **theirs)
    with shell.active():
        assert shell.client.wait(shell.client.submit_train(plugin="tiny", data=colours).id, 60).status == "succeeded"
        assert theirs.items() <= os.environ.items()
    assert not caplog.records
    assert "Warning" not in (shell.home / "worker.log").read_text()


def test_a_database_role_that_may_not_write_is_told_so(shells, cluster_urls):
    url = cluster_urls["VISION_DATABASE_URL"]
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE ROLE guest LOGIN PASSWORD '{PASSWORD}'; REVOKE ALL ON SCHEMA public FROM PUBLIC")
        connection.execute("GRANT USAGE ON SCHEMA public TO guest")
    guest = shells(**cluster_urls | {"VISION_DATABASE_URL": url.replace("//vision:", "//guest:")})
    assert "GRANT" in guest.refuses("db", "upgrade")
    standby = shells(**cluster_urls | {"VISION_DATABASE_URL": f"{url}?options=-cdefault_transaction_read_only%3Don"})
    with pytest.raises(DatabaseDown, match="read-only"):
        standby.client.upgrade()


def test_a_run_says_why_it_is_on_the_cpu_when_torch_cannot_use_the_card(shells, colours, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    shell = shells(PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert "cannot use it. Install the torch build" in shell("runs", "logs", shell.train("--data", colours)["id"])
