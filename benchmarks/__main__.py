import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import commands, copies, plot, queueing, reading, serving, training
from benchmarks.harness import Bench

BY_DEFAULT = [
    *(training.cifar10, training.cifar10_cnn, training.ants_bees, training.trashnet, training.recipes),
    *(training.sweep, training.wrong_labels, reading.large_photos, reading.many_files, copies.copies),
    *(queueing.startup, queueing.steps, queueing.kills, queueing.listing, serving.serve, commands.commands),
]
JOBS = {job.__name__: job for job in (*BY_DEFAULT, training.gpu, plot.plot)}

parser = argparse.ArgumentParser(
    "python -m benchmarks",
    epilog="\n".join(f"{name:<14}{job.__doc__}" for name, job in JOBS.items()),
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
parser.add_argument("jobs", nargs="*", help="by default, all but gpu and plot")
parser.add_argument("--data", type=Path, default=os.environ.get("VISION_TEST_DATA"), help="the real datasets")
parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "vision-cli-bench"))
parser.add_argument("--seeds", type=int, default=3)
arguments = parser.parse_args()
if arguments.data is None or set(arguments.jobs) - set(JOBS):
    parser.error("set VISION_TEST_DATA (see CONTRIBUTING.md), and name only jobs that --help lists")
arguments.work.mkdir(parents=True, exist_ok=True)
for job in [JOBS[name] for name in arguments.jobs] or BY_DEFAULT:
    job(Bench(arguments.data.absolute(), arguments.work.absolute(), range(arguments.seeds)))
