"""The job process: one attempt at one run, from its row to its recorded result."""

import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any

import torch

from vision_cli.data.outages import StorageDown
from vision_cli.data.readers import ReaderLost
from vision_cli.engine.events import Stopped
from vision_cli.inference.devices import UNUSABLE_GPU, choose_device, keep_freed_memory
from vision_cli.jobs.leases import LeaseLost
from vision_cli.settings import load_settings
from vision_cli.store.artifacts import Artifacts
from vision_cli.store.database import Database, patiently
from vision_cli.store.queries import Store
from vision_workers.attempt import Attempt
from vision_workers.evaluation import run_evaluation
from vision_workers.failures import CUT_OFF, INTERRUPTED, explain
from vision_workers.ranks import Ranks
from vision_workers.recorder import Pruned, Recorder
from vision_workers.sweeps import run_sweep_step
from vision_workers.training import run_training

_KINDS = {"train": run_training, "eval": run_evaluation, "sweep": run_sweep_step}


def run_job(order: dict[str, Any]) -> int:
    """Returns the process's exit code."""
    started, stop, settings = time.monotonic(), threading.Event(), load_settings()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    keep_freed_memory()
    store = Store(Database(settings), Artifacts(settings))
    run = patiently(lambda: store.read_row(order["run"]))
    if order["folder"]:
        with suppress(OSError):
            os.chdir(order["folder"])
    ranks = Ranks(run.id, run.gpus if run.kind == "train" else 1)  # Forked before there is any thread.
    recorder = Recorder(store, run, order["attempt"], stop)
    try:
        try:
            # The sums in a convolution depend on the thread count, so a resumed run keeps its first one.
            wanted = os.environ.get("OMP_NUM_THREADS", "")
            threads = (run.provenance or {}).get("threads") or (int(wanted) if wanted.isdecimal() else order["threads"])
            torch.set_num_threads(max(1, threads // run.gpus))
            device = choose_device("cpu" if run.device == "auto" and order["slot"] == "cpu" else run.device)
            if run.device == "auto" and order["slot"] == "cuda" != device.type:
                recorder.note(f"{UNUSABLE_GPU} This run uses the CPU.")
            _KINDS[run.kind](Attempt(run, settings, recorder, ranks, device, threads, started))
        except Pruned as why:
            recorder.prune(str(why))
        except Stopped:
            return INTERRUPTED
        except ReaderLost as error:
            recorder.note(str(error))
            return INTERRUPTED if stop.is_set() else 1
        except StorageDown as error:
            recorder.note(str(error))
            return CUT_OFF
        except (Exception, SystemExit) as error:
            if ranks.one_crashed():
                return 1
            # When another rank fails, this one sees only a broken connection.
            recorder.fail(ranks.failure() or explain(error, recorder.config, run.id))
    except LeaseLost:
        return 1
    finally:
        ranks.close()
    return 0
