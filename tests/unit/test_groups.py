"""Groups are found in folders, names and tables, where the images bear them out."""

import numpy as np
import pytest
from PIL import Image

from support.engine import dataset_of, fit
from vision_cli import VisionError


def write(root, path_of, scenes=12, frames=5, alike=True):
    """Frames of a scene share a tint, and are no copies. Returns each path's scene."""
    scene_of = {}
    for scene, frame in np.ndindex(scenes, frames):
        random, number = np.random.default_rng([scene, frame]), scene * frames + frame
        tint = np.random.default_rng(scene if alike else [number, 1]).uniform(50, 200, 3)
        name = path_of(label=["cat", "dog"][scene % 2], scene=scene, track=scene // 2, frame=frame, number=number)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.normal(tint, 20, (16, 16, 3)).clip(0, 255).astype(np.uint8)).save(root / name)
        scene_of[name] = scene
    return scene_of


def whole(dataset, scene_of):
    sides = {(scene_of[name], side) for name, side in zip(dataset.catalog.ids, dataset.splits, strict=True)}
    return len(sides) == len(set(scene_of.values())) and len(set(dataset.splits)) == 3


@pytest.mark.parametrize(
    ("path", "by"),
    [
        ("{label}/clip {scene}/{frame}.png", "folder"),
        ("{label}/clip{track}/{frame}.png", "folder"),
        ("{label}/{track:05}_{frame:05}.png", "the start of the file name"),
        ("{label}/{label}_video-{scene}-frame{frame}.png", "the start of the file name"),
        ("{label}/s{scene}f{frame}.png", "the start of the file name"),
        ("{label}/IMG_{scene}_jpg.rf.{number}a{frame}.png", "the name before .rf."),
    ],
)
def test_eight_groups_in_folders_or_names_are_found(tmp_path, path, by):
    scene_of = write(tmp_path, path.format, scenes=8)
    dataset = dataset_of(tmp_path)
    assert dataset.origin.grouped_by == by
    assert whole(dataset, scene_of)
    assert dataset_of(tmp_path, group_by="none").origin.grouped_by is None


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("{label}/IMG_{number:04}.png", {}),
        ("{label}.{number}.png", {}),
        ("{label}/batch{track}/{number}.png", {"scenes": 4, "frames": 20}),
        ("{label}/{scene}_{frame}.png", {"alike": False}),
        ("{label}/box{scene}/{frame}.png", {"alike": False}),
    ],
)
def test_counters_classes_batches_and_chance_are_no_groups(tmp_path, path, options):
    write(tmp_path, path.format, **options)
    assert dataset_of(tmp_path).origin.grouped_by is None


@pytest.mark.parametrize(
    ("folder", "header", "row", "alike", "by"),
    [
        ("images", "label,age,Patient ID", "{label},{scene},{scene}", False, "Patient ID"),
        ("images", "label,roll", "{label},R{scene}", True, "roll"),
        ("images", "label,roll", "{label},R{scene}", False, None),
        ("images", "label,age", "{label},{scene}", True, None),
        ("{label}", "patient_id,age", "{scene},{frame}", False, "patient_id"),
        ("{label}", "label,video", "{label},v{scene}", True, "video"),
    ],
)
def test_a_column_of_repeating_ids_is_a_group(tmp_path, folder, header, row, alike, by):
    lines = [f"file,{header}"]

    def path_of(**facts):
        lines.append(("{number}.png," + row).format(**facts))
        return (folder + "/{number}.png").format(**facts)

    scene_of = write(tmp_path, path_of, alike=alike)
    (tmp_path / "about.csv").write_text("\n".join(lines))
    dataset = dataset_of(tmp_path)
    assert (dataset.classes, dataset.origin.grouped_by) == (["cat", "dog"], by and f"the column '{by}'")
    assert whole(dataset, scene_of) == bool(by)


@pytest.mark.parametrize("rule", ["folder", r"of(\d+)", r"/(box\d+)/"])
def test_group_by_needs_no_proof_and_must_fit(tmp_path, rule):
    scene_of = write(tmp_path, "{label}/box{scene}/{frame}of{scene}.png".format, alike=False)
    assert whole(dataset_of(tmp_path, group_by=rule), scene_of)
    with pytest.raises(VisionError, match="--group-by patient fits no image"):
        dataset_of(tmp_path, group_by="patient")


def test_a_group_that_a_given_split_divides_stays_in_the_score_and_a_second_score_goes_without_it(tmp_path):
    def path_of(label, scene, frame, **_):
        return f"{'test' if scene > 13 or (scene < 3 and frame < 2) else 'train'}/{label}/v{scene}_{frame}.png"

    write(tmp_path, path_of, scenes=16)
    outcome = fit(tmp_path, group_by=r"v\d+").outcome
    clean = [
        row.label == row.predicted
        for row in outcome.predictions["test"]
        if "/v14" in row.sample or "/v15" in row.sample
    ]
    assert (len(outcome.predictions["test"]), outcome.details["test"]["lookalikes"]) == (16, 6)
    assert outcome.scores["test"].metrics["accuracy_without_lookalikes"] == np.mean(clean)
