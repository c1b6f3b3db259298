import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageDraw

from support.engine import plan_of
from support.images import colour_folder, encoded, photo
from vision_cli import VisionError
from vision_cli.data import decode
from vision_cli.data.decode import DecodeRule, Unreadable

PHOTO = photo(1)


def pixels(image, size=32, channels=3, value_range=None):
    return decode.decode(decode.read(image), DecodeRule(size, channels, value_range)).astype(int)


def gap(image, expected=PHOTO, **rule):
    return np.abs(pixels(image, **rule) - pixels(expected)).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF", "PPM"])
def test_every_format_is_decoded_by_content(tmp_path, kind):
    (tmp_path / "x.jpg").write_bytes(encoded(PHOTO, kind))
    assert gap(tmp_path / "x.jpg") < 4


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(kind):
    assert gap(encoded(PHOTO, kind, save_all=True, append_images=[photo(2)])) < 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "deep TIFF"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation_is_undone(kind, orientation):
    upright = PHOTO.convert("L") if kind == "deep TIFF" else PHOTO
    turn = Image.Transpose
    undo = [turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM, turn.TRANSPOSE, turn.ROTATE_90]
    stored = upright.transpose([*undo, turn.TRANSVERSE, turn.ROTATE_270][orientation - 2])
    stored = Image.fromarray(np.asarray(stored, np.uint16) * 257) if kind == "deep TIFF" else stored
    exif = Image.Exif()
    exif[274] = orientation
    assert gap(encoded(stored, kind.split()[-1], exif=exif), upright, value_range=(0, 65535)) < 4


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize(("dtype", "top"), [("<u2", 65535), ("<u2", 4095), (">u2", 4095), ("f4", 1), ("f4", 0.001)])
def test_deep_images_keep_their_contrast(colour, dtype, top):
    ramp = np.linspace(0, 1, 32)[:, None, None] * np.ones((32, 32, 3 if colour else 1))
    values = (ramp * top).astype(dtype).squeeze()
    files = [
        imagecodecs.tiff_encode(
            values.astype(dtype[-2:]), byteorder=">" if ">" in dtype else "<", photometric=2 if colour else 1
        )
    ]
    files += [imagecodecs.png_encode(values)] if dtype == "<u2" else []
    for data in files:
        column = pixels(bytes(data))[:, 0, 0]
        assert column[0] == 0
        assert column[-1] > 200
        assert len(set(column)) == 32


def test_a_dataset_has_one_scale_for_its_deep_images_and_a_model_refuses_another(tmp_path):
    for name, level in (("dim", 500), ("bright", 3500)):
        (tmp_path / name).mkdir()
        for index in range(5):
            values = np.random.default_rng(index).integers(level, level + 500, (8, 8), dtype=np.uint16)
            Image.fromarray(values).save(tmp_path / name / f"{index}.png")
    plan = plan_of(tmp_path)
    means = plan.pixels.take(np.arange(10)).mean((1, 2, 3))
    assert plan.info.preprocessing.value_range == (256, 4096)
    assert means[:5].min() > 220 > 60 > means[5:].max()
    with pytest.raises(Unreadable, match="scale is 0 to 4096"):
        pixels(np.full((8, 8), 50_000, np.uint16), value_range=(0, 4096))
    assert not any("levels" in note for note in plan.dataset.catalog.notes)
    Image.fromarray(np.where(np.eye(8), 65535, values).astype(np.uint16)).save(tmp_path / "dim/marked.png")
    marked = plan_of(tmp_path)
    assert marked.info.preprocessing.value_range == (256, 4096)
    assert "the far values of dim/marked.png" in " ".join(marked.dataset.catalog.notes)
    for index in range(5):  # So many are no strays, and may be the very thing to learn.
        Image.fromarray(np.where(np.eye(8), 65535, values + index).astype(np.uint16)).save(
            tmp_path / f"dim/m{index}.png"
        )
    assert "2 levels of 255. dim/m" in " ".join(plan_of(tmp_path).dataset.catalog.notes)


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_strokes_on_nothing_stay_visible(mode, ink):
    drawing = Image.new("RGBA", (32, 32), (ink, ink, ink, 0))
    ImageDraw.Draw(drawing).rectangle([8, 8, 24, 24], (ink, ink, ink, 255))
    result = pixels(encoded(drawing.quantize() if mode == "P" else drawing.convert(mode)))
    assert (result[0, 0] == decode.BACKGROUND).all()
    assert (result[16, 16] == ink).all()


def test_other_colour_spaces_give_the_right_colours():
    assert gap(encoded(PHOTO.convert("CMYK"), "JPEG", quality=95)) < 3
    assert gap(encoded(PHOTO.convert("LAB"), "TIFF")) < 3
    assert gap(encoded(PHOTO.convert("1")), PHOTO.convert("L")) < 8
    assert gap(encoded(PHOTO.convert("L")), PHOTO.convert("L").convert("RGB")) == 0


def test_a_colour_profile_is_applied_and_a_damaged_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    assert gap(encoded(PHOTO, icc_profile=swapped), np.asarray(PHOTO)[..., ::-1]) < 1
    assert gap(encoded(PHOTO, icc_profile=b"not a profile")) == 0


def test_arrays_tensors_and_pil_images_give_the_same_pixels_as_the_file():
    array = np.array(PHOTO)
    for image in (array, torch.from_numpy(array).permute(2, 0, 1), PHOTO, lambda: array):
        assert gap(image, encoded(PHOTO)) == 0
    assert gap(torch.from_numpy(array).permute(2, 0, 1) / 255, value_range=(0, 1)) == 0


@pytest.mark.parametrize("size", [(1, 1), (20_000, 3), (3, 20_000)])
def test_the_whole_of_an_odd_shape_is_used(size):
    image = Image.new("RGB", size, "black")
    image.paste("white", (size[0] * 7 // 8, size[1] * 7 // 8, *size))
    assert pixels(encoded(image))[-1, -1].min() > 250


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    real = encoded(PHOTO)
    return real[:12] + header + struct.pack(">I", zlib.crc32(header)) + real[33:]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html>404</html>", "web page"),
        (encoded(PHOTO, "JPEG")[:1500], "truncated"),
        (encoded(PHOTO)[:4000], "truncated"),
        (png_claiming(20_000, 20_000), "limit of 300 megapixels"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "known format"),
    ],
    ids=["empty", "html", "jpeg", "png", "bomb", "postscript"],
)
def test_a_bad_file_is_left_out_and_named_before_training(tmp_path, data, reason):
    clean = plan_of(colour_folder(tmp_path, 8)).dataset.fingerprint()
    (tmp_path / "red/bad.jpg").write_bytes(data)
    dataset = plan_of(tmp_path).dataset
    [(path, why)] = dataset.catalog.skipped
    assert path == "red/bad.jpg"
    assert reason in why
    assert dataset.fingerprint() == clean
    with pytest.raises(VisionError, match=r"--strict allows none: red/bad\.jpg"):
        plan_of(tmp_path, strict=True)


def test_over_a_tenth_unreadable_stops_the_run(tmp_path):
    colour_folder(tmp_path, 5)
    for index in range(2):
        (tmp_path / f"red/bad{index}.jpg").touch()
    with pytest.raises(VisionError, match="Cannot read 2 of 17 images"):
        plan_of(tmp_path)


def test_a_stray_value_does_not_flatten_a_deep_image():
    ramp = np.linspace(0, 1, 1024, dtype=np.float32).reshape(32, 32)
    ramp[5, 5], ramp[8:20] = 700, -9999
    assert decode.inspect(encoded(Image.fromarray(ramp), "TIFF"))[-2:] == (0, 1)
    assert pixels(ramp, value_range=(0, 1))[-1, -1, 0] == 255


def test_a_few_bright_spots_set_the_scale_and_a_dark_frame_is_still_an_image():
    dark = np.random.default_rng(0).integers(90, 110, (100, 100), dtype=np.uint16)
    spots = dark.copy()
    spots[4:7, 4:7] = 30_000
    assert decode.inspect(decode.read(spots)).high == 30_000
    assert pixels(dark, value_range=(0, 65535)).max() == 0


def test_an_8_bit_picture_in_a_wider_array_is_not_stretched_and_another_scale_is_refused():
    dark = np.asarray(PHOTO) // 4
    assert gap(dark / 255, dark) == gap(dark.astype(np.int64), dark) == 0
    with pytest.raises(Unreadable, match="scale is 0 to 4096"):
        pixels(dark / 255, value_range=(0, 4096))


def test_white_is_zero_in_a_deep_tiff_that_says_so():
    ramp = np.linspace(0, 65535, 1024).astype(np.uint16).reshape(32, 32)
    assert pixels(bytes(imagecodecs.tiff_encode(ramp, photometric=0)))[[0, -1], [0, -1], 0].tolist() == [255, 0]


@pytest.mark.parametrize(("kind", "size"), [("PNG", (300, 200)), ("JPEG", (300, 200)), ("JPEG", (1600, 1200))])
def test_decoding_at_two_sizes_at_once_gives_what_each_gives_alone(kind, size):
    data, rules = encoded(photo(0, size), kind), [decode.DecodeRule(96, 1), decode.DecodeRule(32, 3)]
    for together, rule in zip(decode.decode_each(data, rules), rules, strict=True):
        assert np.array_equal(together, decode.decode(data, rule))
