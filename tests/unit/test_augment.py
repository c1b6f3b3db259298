import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vision_cli.data.augment import augment, epoch_draws
from vision_cli.data.batches import batch_edges, epoch_order
from vision_cli.spec import TrainSpec

COUNT = 200


def run(pixels, epoch=0, **options):
    batch = torch.from_numpy(np.repeat(pixels[None], COUNT, 0))
    return augment(batch, epoch_draws(0, epoch, np.arange(COUNT), COUNT), TrainSpec(**options)).numpy()


def dots(**options):
    """Where a single bright pixel, at row 8 and column 10, ends up."""
    pixels = np.zeros((32, 32, 3), np.uint8)
    pixels[8, 10] = (255, 0, 9)
    return [divmod(int(image[..., 0].argmax()), 32) for image in run(pixels, **options)]


def test_a_shift_reaches_every_offset_and_no_further():
    assert set(dots()) == {(8, 10)}
    assert set(dots(shift=1 / 16)) == {(8 + y, 10 + x) for y in range(-2, 3) for x in range(-2, 3)}


@pytest.mark.parametrize("warped", [{}, {"rotate": 0.01}])
def test_each_mirror_is_set_singly(warped):
    assert set(dots(hflip=True, **warped)) == {(8, 10), (8, 21)}
    assert set(dots(vflip=True, **warped)) == {(8, 10), (23, 10)}


def test_an_image_is_mirrored_in_every_other_epoch():
    assert all(a != b for a, b in zip(dots(hflip=True), dots(hflip=True, epoch=1), strict=True))


def test_rotation_stays_within_its_angle():
    angles = np.degrees([np.angle(complex(x - 15.5, y - 15.5) / complex(-5.5, -7.5)) for y, x in dots(rotate=30)])
    assert -35 < angles.min() < -24
    assert 24 < angles.max() < 35


def test_crop_jitter_and_erase_change_what_they_say():
    ramp = np.tile(np.linspace(0, 248, 32).astype(np.uint8)[None, :, None], (32, 1, 1))
    spans = np.ptp(run(ramp, crop=0.25), axis=(1, 2, 3)) / 248
    assert 0.4 < spans.min() < 0.6 < 0.9 < spans.max()
    grey = np.full((32, 32, 1), 100, np.uint8)
    assert np.ptp(run(grey, jitter=0.2)) == pytest.approx(40, abs=2)
    assert 49 <= (run(grey, erase=0.25) == 128).sum((1, 2, 3)).max() <= 64


@given(st.integers(2, 3000), st.integers(2, 300))
def test_batches_cover_the_epoch_evenly_and_none_is_a_single_image(count, batch_size):
    sizes = np.diff(batch_edges(count, batch_size))
    assert sizes.sum() == count
    assert 2 <= sizes.min() <= sizes.max() <= max(batch_size, 3)
    assert np.ptp(sizes) <= 1


def test_an_epoch_shows_each_image_once_or_each_class_equally():
    rows, targets = np.arange(10, 110), np.array([0] * 105 + [1] * 5)
    assert sorted(epoch_order(rows, targets, False, np.random.default_rng(0))) == list(rows)
    assert np.bincount(targets[epoch_order(rows, targets, True, np.random.default_rng(0))]).tolist() == [50, 50]
