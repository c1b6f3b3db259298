"""Reading, auditing and predicting on many or large files."""

import sys

from benchmarks import inputs
from benchmarks.harness import COMMAND, Bench, Home, peak_memory, ratio, timed

# Everything that a run does with its data before training, in a process of its own.
_PREPARE = """
import sys, time
from vision_cli.data import cache, catalog, decode, pixels, progress, splitting, ties
from vision_cli import settings, spec
started, store = time.perf_counter(), cache.Cache(settings.load_settings())
found = catalog.scan(spec.DataSpec(data=sys.argv[1]), store, progress.silent)
rule, thumbnails = decode.DecodeRule(int(sys.argv[2]), 3), ties.thumbnail_rule(None)
pixels.load_pixels(found.images.tolist(), found.digests, rule, store, progress.silent, thumbnails)
splitting.split_catalog(found, ties.find_ties(found, None, store, progress.silent), spec.TrainSpec())
print(time.perf_counter() - started)
"""


def frozen_resnet18(bench: Bench, home: Home) -> str:
    return str(home.train("--plugin", "resnet18", "--freeze", "--data", bench.data / "hymenoptera").json["checkpoint"])


def large_photos(bench: Bench) -> None:
    """The first read of 500 photos of 12 megapixels, and `predict` on them, against a DataLoader."""
    photos, times = inputs.large_photos(bench), dict[str, list[float]]()
    with bench.home() as home:
        model = frozen_resnet18(bench, home)
        for _ in bench.seeds:
            home("cache", "clear")
            turn = {
                "first read": timed([sys.executable, "-c", _PREPARE, photos, 224], home.variables),
                "DataLoader": bench.peer("image_folder", photos, "read"),
                "predict": home("predict", model, photos, "--csv"),
                "DataLoader and ResNet-18": bench.peer("image_folder", photos, "predict"),
            }
            for side, timing in turn.items():
                times.setdefault(side, []).append(timing.seconds)
    read, their_read, predict, their_predict = (bench.report("large_photos", *item) for item in times.items())
    ratio("large_photos", "first read", their_read / read, 3)
    ratio("large_photos", "predict", their_predict / predict, 3)


def many_files(bench: Bench) -> None:
    """Opening, reopening, auditing and predicting on 60,000 and 600,000 files."""
    with bench.home() as home:
        model = home.train("--plugin", "resnet_small", "-D", "count=600", "-D", "size=16", "--epochs", 1).json[
            "checkpoint"
        ]
        for count in (60_000, 600_000):
            root = inputs.small_files(bench, count)
            prepare = [sys.executable, "-c", _PREPARE, root, 16]
            commands = {
                "first read": prepare,
                "reopen": prepare,
                "data check": [COMMAND, "data", "check", root, "--json"],
            }
            if count < 100_000:
                commands["predict a tenth"] = [COMMAND, "predict", model, root / "0", "--csv"]
                commands["predict"] = [COMMAND, "predict", model, root, "--csv"]
            for name, command in commands.items():
                seconds, megabytes = peak_memory(command, home.variables)
                each = f"{seconds / count * 1e6:.0f} µs, {megabytes / count * 1e3:.2f} kB"
                bench.report("many_files", f"{name}, {count:,}", [seconds], peak=f"{megabytes:.0f} MB", per_file=each)
