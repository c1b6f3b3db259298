"""Two models on the same images: those that neither has seen, with the labels that the data has today."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vision_cli.data import manifest
from vision_cli.data.cache import Cache
from vision_cli.data.catalog import scan_again
from vision_cli.data.progress import Progress
from vision_cli.data.seen import Seen, ties_to_seen
from vision_cli.data.ties import Doubt
from vision_cli.errors import VisionError, plural, storable
from vision_cli.inference.model_file import read_info
from vision_cli.jobs import history, references
from vision_cli.reports.compare import Changed, Comparison, Paired, compare
from vision_cli.reports.pictures import Pictures
from vision_cli.settings import Settings
from vision_cli.spec import DataSpec, data_spec_of
from vision_cli.store.queries import Store
from vision_cli.store.records import Run, Status
from vision_cli.tasks.intervals import difference_interval


@dataclass(frozen=True)
class _Model:
    """A run's model, and the answers that the run recorded on test, by digest."""

    run: Run
    reference: str
    seen: Seen
    rules: DataSpec
    group_by: str | None
    recorded: dict[int, str]


@dataclass(frozen=True)
class _Image:
    path: str
    digest: int
    label: str
    unit: int
    source: Any  # None if the data cannot be reached.


def compare_and_pair(
    store: Store, settings: Settings, runs: list[Run], mean_over: str | None, device: str, progress: Progress
) -> tuple[Comparison, Pictures]:
    """Also gives the pictures of the images whose answers changed."""
    comparison, no_pictures = compare(store, runs, mean_over), Pictures({}, None)
    if not (len(runs) == len(comparison.groups) == 2 and all(run.status == Status.SUCCEEDED for run in runs)):
        return comparison, no_pictures
    try:
        paired, pictures = _pair(store, settings, runs[0], runs[1], device, progress)
    except VisionError as error:
        return replace(comparison, warnings=[*comparison.warnings, f"They cannot be paired. {error}"]), no_pictures
    return replace(comparison, paired=paired), pictures


def _pair(store: Store, settings: Settings, a: Run, b: Run, device: str, progress: Progress) -> tuple[Paired, Pictures]:
    """Raises VisionError, with the reason, if there is nothing to compare them on."""
    models = [_model_of(store, run) for run in (a, b)]
    newer, notes = max(models, key=lambda model: model.run.id), list[str]()
    try:
        images, value_range = _held_out_today(store, models, newer, Cache(settings), progress)
    except VisionError as error:
        images, value_range = _held_out_then(store, models, newer), None
        notes.append(f"The labels are those of run {newer.run.id}, because its data cannot be read now. {error}")

    # The older model's classes go by their newer names.
    renames = [{} if model is newer else newer.rules.rename_class for model in models]
    known = [
        {new.get(name, name) for name in model.run.classes or []} for model, new in zip(models, renames, strict=True)
    ]
    shared = [image for image in images if image.label in known[0] & known[1]]
    if shared and len(shared) < len(images):
        notes.append(f"Left out: {plural(len(images) - len(shared), 'image')} of classes that only one model knows.")
    first, second = (
        {
            digest: new.get(name, name)
            for digest, name in _answers(store, model, shared, device, progress, notes).items()
        }
        for model, new in zip(models, renames, strict=True)
    )
    scored = [image for image in shared if image.digest in first and image.digest in second]
    if not scored:
        raise VisionError(" ".join(["No image of a class that both know is held out from both.", *notes]))
    if any(model.seen.unknown for model in models):
        notes.append("Overlap unknown: there is no full record of what one of the models has seen.")

    right = np.array([(first[image.digest] == image.label, second[image.digest] == image.label) for image in scored])
    differences = right[:, 1].astype(int) - right[:, 0]
    low, high = difference_interval(differences, np.array([image.unit for image in scored], np.uint64))
    changed = [image for image in scored if first[image.digest] != second[image.digest]]
    paired = Paired(
        [a.id, b.id],
        len(scored),
        right.mean(0).tolist(),
        float(differences.mean()),
        low,
        high,
        [Changed(image.path, image.label, first[image.digest], second[image.digest]) for image in changed],
        notes,
    )
    reachable = {image.path: (image.source, image.digest) for image in changed if image.source is not None}
    return paired, Pictures(reachable, value_range)


def _model_of(store: Store, run: Run) -> _Model:
    reference = run.config["model"] if run.kind == "eval" else str(run.trained_by)
    if reference.isdecimal():
        trainer = store.run(int(reference))
        seen, rules = history.seen_by_run(store, trainer), data_spec_of(trainer.config)
        group_by = trainer.config.get("group_by")
    else:
        model = references.stored_model(store, reference)
        info, seen, group_by = read_info(model.path), history.seen_by(store, model), None
        rules = DataSpec(exclude_class=info.exclude_class, rename_class=info.rename_class)
    digests = {storable(row.id): int(row.digest, 16) for row in history.samples_of(store, run.trained_by)}
    recorded = {digests[row["sample"]]: row["predicted"] for row in store.predictions(run.id, "test")}
    return _Model(run, reference, seen, rules, group_by, recorded)


def _held_out_today(
    store: Store, models: list[_Model], newer: _Model, cache: Cache, progress: Progress
) -> tuple[list[_Image], tuple[float, float] | None]:
    source = data_spec_of(store.run(newer.run.trained_by).config)
    rules = DataSpec(
        exclude_class=[*newer.rules.exclude_class, *source.exclude_class],
        rename_class=newer.rules.rename_class | source.rename_class,
    )
    catalog = scan_again(source, rules, cache, progress)
    if not len(catalog):
        raise VisionError("It has no images.")
    ties = ties_to_seen(catalog, [model.seen for model in models], newer.group_by, cache, progress)
    doubts = ties.doubts(np.union1d(*(model.seen.all for model in models)))
    # A lookalike that a given split puts in both test sets counts here, as it does in both test scores.
    in_both = np.isin(catalog.digests, np.array(list(models[0].recorded.keys() & models[1].recorded), np.uint64))
    rows = np.flatnonzero((doubts == Doubt.NONE) | ((doubts == Doubt.LOOKALIKE) & in_both))
    labels = np.array(catalog.names, object)[catalog.labels]
    columns = (column[rows].tolist() for column in (catalog.ids, catalog.digests, labels, ties.units, catalog.images))
    return [_Image(*values) for values in zip(*columns, strict=True)], catalog.value_range


def _held_out_then(store: Store, models: list[_Model], newer: _Model) -> list[_Image]:
    rows = [row for row in history.samples_of(store, newer.run.trained_by) if row.split == "test"]
    seen = np.isin(manifest.digests_of(rows), np.union1d(*(model.seen.all for model in models)))
    return [
        _Image(row.id, int(row.digest, 16), row.label, int(row.unit or row.digest, 16), None)
        for row, is_seen in zip(rows, seen, strict=True)
        if not is_seen
    ]


def _answers(
    store: Store, model: _Model, images: list[_Image], device: str, progress: Progress, notes: list[str]
) -> Mapping[int, str]:
    """The model is run only on the images that its run did not score."""
    lacking = [image for image in images if image.digest not in model.recorded and image.source is not None]
    if not lacking:
        return model.recorded
    try:
        found = references.stored_model(store, model.reference)
        from vision_cli.inference.predictor import Predictor

        predictor = Predictor(found.path, device, versions=found.versions)
    except VisionError as error:
        notes.append(f"Left out: {plural(len(lacking), 'image')} that run {model.run.id} did not score. {error}")
        return model.recorded
    predictions = predictor.stream([image.source for image in lacking], 1, progress=progress)
    return model.recorded | {image.digest: p.label for image, p in zip(lacking, predictions, strict=True) if p.label}
