"""Real PostgreSQL, Redis and S3 servers on loopback."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
import uuid
from glob import glob
from pathlib import Path

import psycopg
import redis

from support.shell import need, until

PASSWORD = "hunter2secret"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def works(attempt):
    def ready():
        with contextlib.suppress(Exception):
            attempt()
            return True

    return until(ready)


class Server:
    stop_signal = signal.SIGKILL
    user = None

    def __init__(self):
        self.port, self.folder = free_port(), Path(tempfile.mkdtemp(prefix="vision-test-"))

    def start(self):
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(self.command(), stdout=log, stderr=log, cwd=self.folder, user=self.user)
        works(self.ping)
        return self

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)


class Postgres(Server):
    stop_signal = signal.SIGQUIT  # As a crash would leave it, but with its children ended.
    user = "nobody" if os.geteuid() == 0 else None  # It will not run as root.

    def __init__(self):
        initdb = need(max(glob("/usr/lib/postgresql/*/bin/initdb"), default=shutil.which("initdb")), "PostgreSQL")
        super().__init__()
        self.bin = Path(initdb).resolve().parent
        (self.folder / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(self.folder, self.user)
        setup = [initdb, "-D", "data", "-U", "vision", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "-N"]
        subprocess.run([*setup, "--no-locale"], cwd=self.folder, user=self.user, check=True, capture_output=True)

    def command(self):
        return [self.bin / "postgres", "-D", "data", "-p", str(self.port), "-h", "127.0.0.1", "-k", "", "-F"]

    def url(self, name):
        return f"postgresql://vision:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def ping(self):
        psycopg.connect(self.url("postgres")).close()

    def new_database(self, name=None):
        name = name or f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)


class Redis(Server):
    def __init__(self):
        need(shutil.which("redis-server"), "Redis")
        super().__init__()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"

    def command(self):
        return [
            "redis-server",
            "--port",
            str(self.port),
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            "--requirepass",
            PASSWORD,
        ]

    def ping(self):
        redis.from_url(self.url).ping()

    def flush(self):
        redis.from_url(self.url).flushall()


class Cable(socketserver.ThreadingTCPServer):
    """Passes bytes to a port on loopback, and drops every connection while it is not plugged in."""

    daemon_threads = plugged = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.target = ("127.0.0.1", port)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _address):
        with contextlib.suppress(OSError), socket.create_connection(self.target) as server:
            while self.plugged:
                for source in select.select([client, server], [], [], 0.1)[0]:
                    if not (data := source.recv(2**16)):
                        return
                    (server if source is client else client).sendall(data)


class S3(Server):
    def __init__(self):
        need(shutil.which("weed"), "SeaweedFS (weed) as an S3 server")
        super().__init__()
        self.cable = Cable(self.port)
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.cable.server_address[1]}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def command(self):
        users = {"tester": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
        identities = [
            {"name": name, "actions": actions, "credentials": [{"accessKey": name, "secretKey": PASSWORD}]}
            for name, actions in users.items()
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))
        ports = [
            f"-{part}.port{grpc}={free_port()}" for part in ("master", "volume", "filer") for grpc in ("", ".grpc")
        ]
        ports += [f"-s3.port={self.port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
        place = ["-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
        return ["weed", "server", "-s3", "-s3.config=s3.json", "-master.telemetry=false", *place, *ports]

    @contextlib.contextmanager
    def unplugged(self):
        self.cable.plugged = False
        try:
            yield
        finally:
            self.cable.plugged = True

    def files(self):
        import s3fs

        endpoint = self.variables["AWS_ENDPOINT_URL"]
        return s3fs.S3FileSystem(key="tester", secret=PASSWORD, endpoint_url=endpoint, use_listings_cache=False)

    def ping(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        if not self.files().exists("bucket"):
            self.files().mkdir("bucket")
        self.files().pipe("bucket/ready", b"yes")
