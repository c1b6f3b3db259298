import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from support.images import colour_folder
from support.services import PASSWORD, free_port, works
from support.shell import ROOT, need, until
from vision_cli import VisionError
from vision_cli.jobs import broker
from vision_cli.settings import load_settings
from vision_cli.store.artifacts import Artifacts

pytestmark = pytest.mark.slow


def test_a_laptop_trains_on_remote_workers_through_s3_and_predicts_from_the_result(
    shells, cluster_urls, s3, colours, tmp_path
):
    shared = (
        cluster_urls
        | s3.variables
        | {"VISION_ARTIFACTS_URL": "s3://bucket/lab", "VISION_LEASE_SECONDS": "3", "VISION_CHECKPOINT_SECONDS": "0"}
    )
    laptop, first, second = (shells(**shared) for _ in range(3))
    laptop("db", "upgrade")
    data = colour_folder(tmp_path / "photos")
    pushed, again = (
        laptop.json("data", "push", data),
        laptop.json("data", "push", shutil.copytree(data, tmp_path / "copy")),
    )
    assert (pushed["uploaded"], again["uploaded"], again["url"]) == (True, False, pushed["url"])
    s3.files().put(str(data), "bucket/plain", recursive=True)
    shutil.rmtree(data)

    worker = first.worker()
    run = laptop.train("--data", pushed["url"], "--epochs", 8, "-P", f"control={tmp_path}", "--detach")["id"]
    until((tmp_path / "slow").exists)
    worker.kill()
    (tmp_path / "slow").unlink()
    second.worker()
    resumed, unbroken = laptop.json("runs", "watch", run), laptop.train("--data", "s3://bucket/plain", "--epochs", 8)
    assert resumed["attempt"] == 2
    assert "Resuming at step" in laptop("runs", "logs", run)
    assert resumed["metrics"] == unbroken["metrics"]
    assert resumed["checkpoint"].startswith("s3://bucket/lab/runs/1/attempt-2/")
    assert len(s3.files().find("bucket/lab/runs/1")) == 3
    assert [row["label"] for row in laptop.json("predict", run, colours / "red")] == ["red"] * 20

    laptop("export", run, "-o", tmp_path / "m.safetensors")
    assert laptop.json("submit", "eval", tmp_path / "m.safetensors", "--data", pushed["url"])["counts"]["test"] == 9
    assert all(finding["ok"] for finding in laptop.json("doctor"))
    laptop("runs", "delete", run, "--yes")
    assert [name for name in s3.files().find("bucket/lab/runs") if "/1/" in name] == []
    assert "nothing at s3://bucket/typo" in laptop.refuses(
        "submit", "train", "--plugin", "tiny", "--data", "s3://bucket/typo"
    )
    assert second.start("worker", env={"VISION_ARTIFACTS_URL": "s3://bucket/other"}).wait() == 1


def test_a_delete_that_s3_refuses_is_reported(shells, cluster_urls, s3):
    s3.files().pipe("bucket/kept/runs/1/best.safetensors", b"weights")
    reader = {"VISION_ARTIFACTS_URL": "s3://bucket/kept", "AWS_ACCESS_KEY_ID": "reader"}
    code = "from vision_cli import Client; Client().store.artifacts.delete('runs/1')"
    shell = shells(**cluster_urls | s3.variables | reader)
    shell("db", "upgrade")
    deleting = shell.start("-c", code, program=sys.executable)  # s3fs keeps the credentials that it first saw.
    assert deleting.wait() == 1
    assert "Cannot delete s3://bucket/kept/runs/1" in deleting.log.read_text()


def test_a_delete_that_s3fs_passes_over_is_reported(shells, cluster_urls, monkeypatch):
    """Amazon refuses single keys inside a reply of 200, which s3fs does not read."""
    with shells(**cluster_urls | {"VISION_ARTIFACTS_URL": "memory:///kept"}).active():
        artifacts = Artifacts(load_settings())
    artifacts.write("runs/1/best.safetensors", b"weights")
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.rm", lambda *_, **__: None)
    with pytest.raises(VisionError, match="Allow s3:DeleteObject"):
        artifacts.delete("runs/1")


def compose_config(**variables):
    program = need(shutil.which("docker-compose"), "docker-compose")
    command = [program, "--env-file", os.devnull, "--profile", "gpu", "config", "--format", "json"]
    return subprocess.run(
        command, cwd=ROOT, env={"PATH": os.environ["PATH"], **variables}, capture_output=True, text=True
    )


def test_the_compose_file_has_no_built_in_secret_and_opens_nothing(colours):
    secrets = {
        "POSTGRES_PASSWORD": PASSWORD,
        "REDIS_PASSWORD": PASSWORD,
        "VISION_TOKEN": PASSWORD,
        "VISION_DATA": str(colours),
    }
    for missing in secrets:
        assert missing in compose_config(**{k: v for k, v in secrets.items() if k != missing}).stderr
    services = json.loads(compose_config(**secrets).stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["migrate"]
    assert [volume.get("read_only") for volume in services["gpu-worker"]["volumes"] if volume["target"] == "/data"] == [
        True
    ]


def test_the_compose_file_s_own_commands_make_a_working_cluster(shells, postgres, colours, tmp_path):
    secrets = {
        "POSTGRES_PASSWORD": PASSWORD,
        "REDIS_PASSWORD": "other-secret",
        "VISION_TOKEN": "third-secret",
        "VISION_DATA": str(colours),
    }
    ui_port, redis_port = free_port(), free_port()
    text = compose_config(**secrets).stdout.replace("$$", "$")
    # What the containers' network and volumes would provide.
    stand_ins = {
        "@postgres:": "@127.0.0.1:",
        "@redis:": "@127.0.0.1:",
        "0.0.0.0": "127.0.0.1",
        '"/artifacts"': f'"{tmp_path}/artifacts"',
    }
    stand_ins |= {"5432": str(postgres.port), "6379": str(redis_port), "8080": str(ui_port)}
    services = json.loads(re.sub("|".join(map(re.escape, stand_ins)), lambda match: stand_ins[match[0]], text))[
        "services"
    ]
    postgres.new_database(services["postgres"]["environment"]["POSTGRES_DB"])
    homes = {
        name: shells(**{key: value for key, value in services[name]["environment"].items() if value is not None})
        for name in ("postgres", "redis", "migrate", "worker", "ui")
    }

    def healthy(name):
        kind, *words = services[name]["healthcheck"]["test"]
        variables = os.environ | homes[name].variables
        variables["PATH"] = f"{Path(sys.executable).parent}:{postgres.bin}:{variables['PATH']}"
        return subprocess.run(words, shell=kind == "CMD-SHELL", env=variables, capture_output=True).returncode == 0

    program, *words = services["redis"]["command"]
    homes["redis"].start(*words, "--bind", "127.0.0.1", "--set-proc-title", "no", program=program, cwd=tmp_path)
    until(lambda: healthy("redis") and healthy("postgres"))
    assert homes["migrate"].start(*services["migrate"]["command"]).wait() == 0
    assert not healthy("worker")
    for name in ("worker", "ui"):
        homes[name].start(*services[name]["command"])
        until(lambda name=name: healthy(name))
    assert homes["migrate"].train("--data", colours)["status"] == "succeeded"
    assert (
        "succeeded"
        in httpx2.get(f"http://127.0.0.1:{ui_port}/?token=third-secret", follow_redirects=True, trust_env=False).text
    )
    assert (tmp_path / "appendonlydir").exists()


def test_a_redis_certificate_is_verified(shells, cluster_urls, tmp_path):
    port, key, certificate = free_port(), tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    words = f"--port 0 --bind 127.0.0.1 --set-proc-title no --tls-port {port} --tls-auth-clients no".split()
    files = ("--tls-cert-file", certificate, "--tls-key-file", key)
    shells().start(*words, *files, program=need(shutil.which("redis-server"), "Redis"), cwd=tmp_path)

    def wake(options):
        with shells(**cluster_urls | {"VISION_BROKER_URL": f"rediss://127.0.0.1:{port}/0{options}"}).active():
            broker.wake(load_settings(), ["default"])

    works(lambda: wake(f"?ssl_ca_certs={certificate}"))
    with pytest.raises(broker.BrokerDown, match="certificate verify failed"):
        wake("")
