"""The data path and the engine, called directly."""

import torch
from safetensors.torch import load

from vision_cli.data.cache import Cache
from vision_cli.data.catalog import scan
from vision_cli.data.progress import silent
from vision_cli.data.splitting import split_catalog
from vision_cli.data.ties import find_ties
from vision_cli.engine.events import Listener, Stopped
from vision_cli.engine.plan import Past, make_plan, read_start
from vision_cli.engine.train import train
from vision_cli.jobs.history import seen_in_file
from vision_cli.settings import load_settings
from vision_cli.spec import SPLITS, DataSpec, TrainSpec, validate


def catalog_of(path, **options):
    return scan(validate(DataSpec, {"data": str(path), **options}), Cache(load_settings()), silent)


def listing(path, **options):
    """Each sample's label and given split, by id."""
    found = catalog_of(path, **options)
    rows = zip(found.ids, found.labels, found.given, strict=True)
    return {name: (found.names[label], SPLITS[given] if given >= 0 else None) for name, label, given in rows}


def dataset_of(path, split=None, group_by=None, history=tuple, **options):
    catalog, spec = catalog_of(path, **options), TrainSpec(split=split, group_by=group_by, **options)
    return split_catalog(catalog, find_ties(catalog, group_by, Cache(load_settings()), silent), spec, history=history)


def plan_of(data=None, init=None, **options):
    values = {"plugin": "tiny", "data": data and str(data), "init": init and str(init), **options}
    start = init and read_start(init, seen_in_file(init))
    return make_plan(validate(TrainSpec, values), Past(start), Cache(load_settings()), silent)


class Record(Listener):
    def __init__(self, stop_at=None):
        self.epochs, self.losses, self.files, self.stop_at = {}, {}, {}, stop_at

    def progress(self, phase, done, total):
        if (phase, done) == self.stop_at:
            raise Stopped

    def epoch(self, epoch, metrics):
        self.epochs[epoch] = metrics

    def step_loss(self, step, loss):
        self.losses[step] = loss

    def checkpoint(self, checkpoint):
        self.files |= checkpoint.files

    def weights(self, kind="last"):
        return load(self.files[kind])

    def save(self, path, kind="best"):
        path.write_bytes(self.files[kind])
        return path


def fit(data=None, *, record=None, resume=None, device="cpu", **options):
    record = record or Record()
    record.plan = plan_of(data, **options)
    record.outcome = train(record.plan, torch.device(device), record, resume=resume)
    return record
