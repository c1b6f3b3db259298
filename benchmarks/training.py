"""Time to a trained model."""

import csv
import random
import shutil
import statistics
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, Bench, ratio

EXAMPLES = ROOT / "examples"
Peers = dict[str, tuple[float, list[object]]]  # The target ratio, and the script with its arguments.


def _as_published(run: dict[str, Any], metric: str) -> Any:
    """Peers and published figures score the whole of a given split, with its copies of training images."""
    return run["metrics"].get(f"{metric}_with_copies", run["metrics"][metric])


def _race(
    bench: Bench, job: str, ours: Sequence[object], metric: str, peers: Peers, folder: Sequence[object] = ()
) -> None:
    """Each seed runs us with an empty cache and with a full one, then on any `folder`, and then each peer."""
    results: dict[str, list[tuple[float, float]]] = {}
    sides = {"vision-cli, cold cache": [], "vision-cli, warm cache": []}
    sides |= {"vision-cli, PNG files, cold": folder} if folder else {}
    for seed in bench.seeds:
        with bench.home(**_with_rebuilt_cifar(bench)) as home:
            for side, words in sides.items():
                timing = home.train(*ours, *words, "--seed", seed)
                results.setdefault(side, []).append((timing.seconds, _as_published(timing.json, metric)))
        for side, (_, (script, *words)) in peers.items():
            timing = bench.peer(str(script), *words, seed)
            results.setdefault(side, []).append((timing.seconds, float(timing.output)))
    times = {side: bench.report(job, side, *zip(*rows, strict=True)) for side, rows in results.items()}
    for (peer, (target, _)), side in product(peers.items(), sides):
        ratio(job, f"{side.partition(', ')[2]}: {peer}", times[peer] / times[side], target)


def _with_rebuilt_cifar(bench: Bench) -> dict[str, str]:
    """The variables that install rebuilt_cifar.py as a plugin."""
    (info := bench.work / "site/rebuilt_cifar-1.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Name: rebuilt_cifar\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vision_cli.datasets]\nrebuilt_cifar10 = rebuilt_cifar:rebuilt_cifar10\n")
    shutil.copy(ROOT / "benchmarks/rebuilt_cifar.py", info.parent)
    return {"PYTHONPATH": str(info.parent)}


def _race_on_cifar10(bench: Bench, job: str, config: str, peers: Peers) -> None:
    ours = ["--config", EXAMPLES / config, "--data", bench.data / "torchvision", "--dataset", "rebuilt_cifar10"]
    _race(bench, job, ours, "test_accuracy", peers, ["--data", bench.data / "cifar10", "--dataset", "folder"])


def cifar10(bench: Bench) -> None:
    """CIFAR-10 to 86.5%, against Lightning with the same net."""
    peer: list[object] = ["lightning_small", "CIFAR10", bench.data / "torchvision", 6, 0.012]
    peers = {"Lightning, bf16": (3.0, [*peer, "bf16-mixed"]), "Lightning, fp32": (5.0, [*peer, "32-true"])}
    _race_on_cifar10(bench, "cifar10", "cifar10_fast.toml", peers)


def cifar10_cnn(bench: Bench) -> None:
    """CIFAR-10 to 57%, against the tutorial's settings in plain PyTorch."""
    peers: Peers = {"the tutorial": (8, ["tutorial_cnn", bench.data / "torchvision"])}
    _race_on_cifar10(bench, "cifar10_cnn", "cifar10_cnn.toml", peers)


def ants_bees(bench: Bench) -> None:
    """Ants and bees to 93%, against fastai with the same weights."""
    data = bench.data / "hymenoptera"
    peers = {"fastai fine_tune(1)": (4.0, ["fastai_tune", data, 1, 224, 0.008])}
    _race(bench, "ants_bees", ["--config", EXAMPLES / "ants_bees.toml", "--data", data], "val_accuracy", peers)


def _split_trashnet(bench: Bench) -> Path:
    """Our split of TrashNet as folders, so that the peer gets the same one."""
    root = bench.work / "trashnet"
    if not root.exists():
        with bench.home() as home:
            home.train("--plugin", "mlp", "--data", bench.data / "trashnet", "--epochs", 1)
            rows = csv.DictReader(home("runs", "predictions", 1, "--csv").output.splitlines())
        sides = {row["sample"]: row["split"] for row in rows}
        for path in (bench.data / "trashnet").glob("*/*"):
            name = f"{path.parent.name}/{path.name}"
            (target := root / sides.get(name, "train") / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    return root


def trashnet(bench: Bench) -> None:
    """A whole pretrained ResNet-18 tuned on TrashNet, against fastai at the same image size."""
    data = _split_trashnet(bench)
    ours = ["--plugin", "resnet18", "--data", data, "--img-size", 160, "--epochs", 1]
    _race(bench, "trashnet", ours, "test_accuracy", {"fastai fine_tune(3)": (2.5, ["fastai_tune", data, 3, 160, 0.02])})


def gpu(bench: Bench) -> None:
    """On a CUDA card: Fashion-MNIST to 93% against Lightning, and CIFAR-10 to 94%."""
    data, on_gpu = bench.data / "torchvision", ["--device", "cuda"]
    ours = ["--plugin", "resnet_small", "--dataset", "fashion_mnist", "--data", data, "--epochs", 3, *on_gpu]
    peer = ["lightning_small", "FashionMNIST", data, 6, 0.01, "bf16-mixed"]
    _race(bench, "fashion_mnist_gpu", ours, "test_accuracy", {"Lightning, bf16": (5, peer)})
    with bench.home() as home:
        words = ["--config", EXAMPLES / "cifar10_94.toml", "--data", bench.data / "cifar10", "--dataset", "folder"]
        runs = [home.train(*words, *on_gpu, "--seed", seed).json for seed in bench.seeds]
    seconds = [run["results"]["timings"]["training"] for run in runs]
    bench.report(
        "cifar10_94", "training alone; target 94% in 10 s", seconds, [_as_published(r, "test_accuracy") for r in runs]
    )


def recipes(bench: Bench) -> None:
    """The defaults and the examples, once each, with an empty cache."""
    torchvision, small = ["--data", bench.data / "torchvision"], ["--plugin", "resnet_small"]
    cifar, insects = ["--data", bench.data / "cifar10", "--dataset", "folder"], ["--data", bench.data / "hymenoptera"]
    # Each with the accuracy that it should reach, if it has one.
    jobs: dict[str, tuple[float | None, list[object]]] = {
        "demo": (0.95, small),
        "trashnet": (0.84, [*small, "--data", bench.data / "trashnet"]),
        "fashion_mnist, 2 epochs": (None, [*small, "--dataset", "fashion_mnist", *torchvision, "--epochs", 2]),
        "cifar10, 5 epochs": (None, [*small, *cifar, "--epochs", 5]),
        "cifar10_fast": (0.855, [*_example("cifar10_fast"), *cifar]),
        "cifar10_cnn": (0.57, [*_example("cifar10_cnn"), *cifar]),
        "ants_bees": (0.93, [*_example("ants_bees"), *insects]),
        "ants_bees, convnext_tiny": (0.97, [*_example("ants_bees"), *insects, "--plugin", "convnext_tiny"]),
        "ants_bees_tutorial": (None, [*_example("ants_bees_tutorial"), *insects]),
        "mnist_lenet": (0.992, [*_example("mnist_lenet"), *torchvision]),
        "mnist_lenet_tutorial": (None, [*_example("mnist_lenet_tutorial"), *torchvision]),
        "cifar10_cnn_tutorial": (None, [*_example("cifar10_cnn_tutorial"), *cifar]),
    }
    for name, (least, words) in jobs.items():
        with bench.home() as home:
            timing = home.train(*words)
        accuracy = _as_published(timing.json, "test_accuracy") or _as_published(timing.json, "val_accuracy")
        verdict = {"target": f"{least:.1%}: {'met' if accuracy >= least else 'MISSED'}"} if least else {}
        bench.report("recipes", name, [timing.seconds], [accuracy], **verdict)


def _example(name: str) -> list[object]:
    return ["--config", EXAMPLES / f"{name}.toml"]


def sweep(bench: Bench) -> None:
    """24 trials on Fashion-MNIST with early stopping, against the same trials in full."""
    words = ["--plugin", "lenet5", "--dataset", "fashion_mnist", "--data", bench.data / "torchvision", "--epochs", 6]
    words += ["--img-size", 28, "--trials", 24, "--method", "random", "--search", "lr=0.002..0.3:log"]
    words += ["--search", "weight_decay=0.001..0.3:log", "--search", "augment=none,light"]
    times = {}
    for side in ("--prune", "--no-prune"):
        with bench.home() as home:
            timing = home("submit", "sweep", *words, side, "--json")
        metrics = timing.json["metrics"]
        times[side] = bench.report(
            "sweep", side, [timing.seconds], [metrics["val_accuracy"]], test=metrics["test_accuracy"]
        )
    ratio("sweep", "against every trial in full", times["--no-prune"] / times["--prune"], 2)


def wrong_labels(bench: Bench) -> None:
    """Flip 5% of TrashNet's labels, and see how many the folds rank in their top 10%."""
    recalls, seconds = [], []
    for seed in bench.seeds:
        paths, chance = sorted((bench.data / "trashnet").glob("*/*")), random.Random(seed)
        classes, flipped = sorted({path.parent.name for path in paths}), set(chance.sample(paths, len(paths) // 20))
        with open(table := bench.work / "flipped.csv", "w") as file:
            for path in paths:
                others = [name for name in classes if name != path.parent.name]
                print(f"{path},{chance.choice(others) if path in flipped else path.parent.name}", file=file)
        with bench.home() as home:
            words = [
                "--plugin",
                "resnet18",
                "--freeze",
                "--folds",
                5,
                "--split",
                "80/20",
                "-D",
                f"images={paths[0].parents[1]}",
            ]
            seconds.append(home.train("--data", table, *words).seconds)
            rows = sorted(home("runs", "predictions", 1, "--json").json, key=lambda row: row["label_confidence"])
        found = sum(bench.data / "trashnet" / row["sample"] in flipped for row in rows[: len(rows) // 10])
        recalls.append((found / len(flipped), found / (len(rows) // 10)))
    recall, precision = (f"{statistics.median(values):.1%}" for values in zip(*recalls, strict=True))
    bench.report("wrong_labels", "top 10%; target recall 70%", seconds, recall=recall, precision=precision)
