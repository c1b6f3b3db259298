"""Every other command, through the command line and through the Python API."""

import shutil
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import Bench, Home
from vision_cli import Client, check_plugin

# The command's words, and the call that does the same.
Pairs = dict[str, tuple[list[object], Callable[[], object]]]


def commands(bench: Bench) -> None:
    """Each command once, on 398 and on 60,000 images, and among 100,000 runs."""
    out = bench.work / "out"
    for size, data in (("398 images", bench.data / "hymenoptera"), ("60,000 images", bench.data / "cifar10")):
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        with bench.home() as home:
            for seed in range(2):
                home("submit", "train", "--plugin", "cifar_cnn", "--data", data, "--epochs", 2, "--seed", seed)
            _time(bench, home, size, _on_data(home.client(), data, out))
    with bench.home() as home:
        inputs.many_runs(home, 100_000)
        _time(bench, home, "100,000 runs", _on_runs(home.client()))


def _time(bench: Bench, home: Home, size: str, pairs: Pairs) -> None:
    """The call is timed the second time that it is made, when its imports are done."""
    for name, (words, call) in pairs.items():
        seconds = home(*words).seconds
        call()
        started = time.perf_counter()
        call()
        bench.report("commands", f"{name}, {size}", [seconds], python=f"{time.perf_counter() - started:.3f} s")


def _on_data(client: Client, data: Path, out: Path) -> Pairs:
    one = next(data.glob("*/*/*"))
    return {
        "submit eval": (["submit", "eval", 1], lambda: client.evaluate(1)),
        "submit --dry-run": (
            ["submit", "train", "--plugin", "mlp", "--data", data, "--dry-run"],
            lambda: client.dry_run(plugin="mlp", data=data),
        ),
        "data check": (["data", "check", data], lambda: client.check_data(data)),
        "data push": (["data", "push", data], lambda: client.push_data(data)),
        "runs show": (["runs", "show", 1], lambda: (client.run(1), client.history(1))),
        "runs logs": (["runs", "logs", 1], lambda: client.logs(1)),
        "runs predictions": (["runs", "predictions", 1], lambda: client.predictions(1)),
        "runs compare": (["runs", "compare", 1, 2], lambda: client.compare([1, 2])),
        "runs plot": (["runs", "plot", 1, 2, "-o", out / "a.png"], lambda: client.plot([1, 2], out / "b.png")),
        "runs report": (["runs", "report", 1, "-o", out / "a.html"], lambda: client.report(1)),
        "predict one": (["predict", 1, one], lambda: client.predictor(1).predict(one)),
        "predict all": (["predict", 1, data], lambda: client.predictor(1).predict(data)),
        "export": (["export", 1, "-o", out / "a.safetensors"], lambda: client.export(1, out / "b.safetensors")),
        "export to ONNX": (["export", 1, "-o", out / "a.onnx"], lambda: client.export(1, out / "b.onnx")),
        "cache show": (["cache", "show"], client.cache_usage),
    }


def _on_runs(client: Client) -> Pairs:
    return {
        "runs list --json": (["runs", "list", "--json"], lambda: sum(1 for _ in client.each_run())),
        "runs prune --dry-run": (
            ["runs", "prune", "--older-than", "0s", "--dry-run"],
            lambda: client.prune(timedelta(0), dry_run=True),
        ),
        "runs alias": (["runs", "alias", 1, "best"], lambda: client.alias(1, "best")),
        "runs prune of none": (["runs", "prune", "--older-than", "1d"], lambda: client.prune(timedelta(days=1))),
        "runs delete": (["runs", "delete", 2, "--yes"], lambda: client.delete(client.runs(limit=1)[0].id)),
        "workers list": (["workers", "list"], client.workers),
        "plugins check": (["plugins", "check", "resnet_small"], lambda: check_plugin("resnet_small")),
        "doctor": (["doctor"], client.doctor),
    }
