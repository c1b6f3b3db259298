"""The queue and the record: start-up, overhead, claims, kills and listing."""

import random
import signal
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import torch

from benchmarks import inputs
from benchmarks.harness import Bench, ratio, timed
from vision_cli.authoring.summary import example_config, example_network
from vision_cli.engine.optimizers import make_optimizers
from vision_cli.inference.devices import autocast, fast_dtype, keep_freed_memory
from vision_cli.jobs import leases
from vision_cli.jobs.slots import Slot
from vision_cli.registry import discovery

TINY = {"plugin": "mlp", "epochs": 1, "model": {"widths": [8]}, "dataset_options": {"count": 24, "size": 8}}


def startup(bench: Bench) -> None:
    """From `submit` to the end of a run of a few steps, which bounds the time to the first step."""
    few = ["--plugin", "resnet_small", "--epochs", 1, "--data", bench.work / "few"]
    for path in sorted((bench.data / "cifar10/test").glob("*/*"))[::200]:
        (target := bench.work / "few" / path.parent.name / path.name).parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(path.read_bytes())
    times: dict[str, list[float]] = {}
    for _ in bench.seeds:
        with bench.home() as home:
            for side, words in (
                ("new home; target 4 s", []),
                ("worker up; target 1.5 s", []),
                ("submit --detach", ["--detach"]),
            ):
                times.setdefault(side, []).append(home("submit", "train", *few, *words).seconds)
                time.sleep(3)
            times.setdefault("runs list", []).append(home("runs", "list").seconds)
    for side, seconds in times.items():
        bench.report("startup", side, seconds)


def steps(bench: Bench) -> None:
    """Steps per second in a run, against the same model and optimiser stepping on one fixed batch."""
    keep_freed_memory()  # As in a job.
    for name, epochs in (("resnet_small", 1), ("cifar_cnn", 5)):  # About as long each.
        shares = []
        with bench.home() as home:
            for _ in bench.seeds:
                run = home.train("--plugin", name, "--data", bench.data / "cifar10", "--epochs", epochs).json
                fixed = _steps_on_one_batch(name, 80 * epochs)
                shares.append(run["results"]["timings"]["steps_per_second"] / fixed)
        ratio("steps", f"{name}, of {fixed:.1f} per second", statistics.median(shares), 0.9)


def _steps_on_one_batch(name: str, count: int) -> float:
    plugin = discovery.load("model", name)
    config = example_config(plugin, {}, batch_size=256)
    network, dtype = example_network(plugin, config, 10), fast_dtype(torch.device("cpu"))
    optimizers = make_optimizers(network.module.train(), config, "head", dtype)
    batch, targets = network.inputs(torch.randint(256, (256, 32, 32, 3))), torch.randint(10, (256,))
    for step in range(-10, count):
        if step == 0:
            started = time.perf_counter()
        with autocast(network.device, dtype):
            logits = network.module(batch)
        torch.nn.functional.cross_entropy(logits.float(), targets, label_smoothing=0.1).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return count / (time.perf_counter() - started)


def kills(bench: Bench) -> None:
    """1,000 tiny runs over 4 workers, one of which is killed every 4 seconds; and the overhead with no kills."""
    with bench.home() as home:
        client = home.client()
        client.train(**TINY)
        time.sleep(3)
        started = time.perf_counter()
        last = [client.submit_train(**TINY) for _ in range(50)][-1]
        client.wait(last.id)
        each = (time.perf_counter() - started) / 50
        work = sum(run.results["timings"]["training"] for run in map(client.run, range(2, 52))) / 50
        bench.report("kills", "one tiny run, one worker", [each], overhead=f"{each - work:.3f} s")

    with bench.home(VISION_MAX_ATTEMPTS="10") as home:
        client, chance, killed = home.client(), random.Random(0), 0
        runs = [client.submit_train(**TINY, queue="kills").id for _ in range(1000)]
        started, start = time.perf_counter(), lambda: home.start("worker", "--queue", "kills", "--threads", 1)
        workers = [start() for _ in range(4)]
        while client.runs(status=["queued", "running"], limit=1) and time.perf_counter() - started < 1800:
            time.sleep(4)
            if busy := [worker.pid for worker in client.workers() if worker.run]:
                pid = chance.choice(busy)
                victim = next(worker for worker in workers if worker.pid == pid)
                victim.send_signal(signal.SIGKILL)
                victim.wait()
                workers[workers.index(victim)], killed = start(), killed + 1
        seconds, ended = time.perf_counter() - started, client.runs()
        statuses = dict(Counter(run.state for run in ended))
        twice = sum(len(client.predictions(run)) != 12 for run in runs)
        models = len({Path(str(run.checkpoint)).read_bytes() for run in ended})
        retried = sum(run.attempt > 1 for run in ended)
        bench.report(
            "kills",
            "1,000 runs",
            [seconds],
            kills=killed,
            ended=statuses,
            retried=retried,
            recorded_twice=twice,
            different_models=models,
        )


def listing(bench: Bench) -> None:
    """`runs list` among 100,000 runs against `mlflow runs list` among 1,000; claims; dashboard pages."""
    import httpx2

    if not (store := bench.work / "mlflow.db").exists():
        bench.peer("mlflow_fill", f"sqlite:///{store}", 1000)
    mlflow = [Path(sys.executable).with_name("mlflow"), "runs", "list", "--experiment-id", 0]
    with bench.home() as home:
        inputs.many_runs(home, 100_000)
        theirs = [timed(mlflow, {"MLFLOW_TRACKING_URI": f"sqlite:///{store}"}, bench.work).seconds for _ in range(5)]
        peer = bench.report("listing", "mlflow runs list", theirs)
        for words in ([], ["--sort", "val_accuracy"], ["--status", "failed"], ["--tag", "first"], ["--plugin", "none"]):
            ours = bench.report(
                "listing", " ".join(["runs list", *words]), [home("runs", "list", *words).seconds for _ in range(5)]
            )
            ratio("listing", "against MLflow", peer / ours, 5)

        server = home.start("ui", "--port", 0)
        assert server.stderr is not None
        url = next(word for word in server.stderr.readline().split() if word.startswith("http"))
        pages = [
            "/",
            "/?sort=val_accuracy",
            "/?sort=val_loss&page=100",
            "/?plugin=none",
            "/?dataset=none",
            "/?tag=first&sort=val_loss",
        ]
        with httpx2.Client(base_url=url, trust_env=False) as web:
            for page in [*pages, "/runs/1", "/runs/1/charts/curves", "/compare?run=1&run=2", "/workers"]:
                bench.report(
                    "listing",
                    f"ui {page}",
                    [web.get(page).raise_for_status().elapsed.total_seconds() for _ in range(5)],
                )
        server.terminate()

        client, slot, claims = home.client(), Slot(["cpu"], ["claims"], 1, "cpu"), []
        for _ in range(20):
            client.submit_train(**TINY, queue="claims")
            started = time.perf_counter()
            assert leases.claim(client.store.database, "bench", slot, {"model": [], "dataset": []}, 60)
            claims.append(time.perf_counter() - started)
        bench.report("listing", "one claim", claims)
