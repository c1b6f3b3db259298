"""The one path from an image to its pixels, shared by training, evaluation and prediction."""

import hashlib
import io
import math
import os
import stat
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from vision_cli.data import deep
from vision_cli.errors import VisionError

# Part of the cache's keys and of model files: raise it when the same file would give other pixels.
RULE_VERSION = 1
MAX_PIXELS = 300_000_000
MAX_FILE_BYTES = 2**31
# Grey, so that both black and white strokes on a transparent ground stay visible.
BACKGROUND = 128
REDUCING_GAP = 3.0

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
_DRAFTING_FORMATS = ("JPEG", "MPO", "HEIF")
_GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HUGE_PIXELS = 40_000_000
_one_huge_image_at_a_time = threading.Lock()

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses at twice this, and warns in between.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

Pixels = NDArray[np.uint8]
Box = tuple[float, float, float, float]
Source = bytes | NDArray[Any]


class Unreadable(VisionError):
    """The message is the reason, to be shown beside the file's name."""


@dataclass(frozen=True)
class DecodeRule:
    """`value_range` maps images of more than 8 bits to black and white; without it each uses its own."""

    size: int
    channels: int
    value_range: tuple[float, float] | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, self.channels


class Facts(NamedTuple):
    """What is known without resizing. `low` and `high` are NaN for ordinary 8-bit images."""

    digest: int
    width: int
    height: int
    colour: bool
    low: float = math.nan
    high: float = math.nan


def read(image: Any) -> Source:
    """A sample's image as encoded bytes or as an H×W×C array."""
    if isinstance(image, str | os.PathLike):
        return _read_file(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        with _reasons():
            if image.mode.startswith(("I", "F")):
                return read(np.asarray(image))
            return read(np.asarray(_upright(_as_shown(_flattened(image), image), image)))
    if callable(image):
        return read(image())
    if hasattr(image, "detach"):  # Tensors put channels first.
        image = image.detach().cpu().numpy()
        image = np.moveaxis(image, 0, -1) if image.ndim == 3 and image.shape[0] <= 4 else image
    array = np.asarray(image)
    array = array[..., None] if array.ndim == 2 else array
    if array.ndim != 3 or array.shape[2] > 4 or not array.size or array.dtype.kind not in "buif":
        raise Unreadable(f"not an image array: expected H×W or H×W×C with up to 4 channels, not {array.shape}")
    return np.ascontiguousarray(array * np.uint8(255) if array.dtype == bool else array)


def _read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
            raise Unreadable("not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise Unreadable(f"larger than the limit of {MAX_FILE_BYTES // 2**30} GiB per file")
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        raise Unreadable(f"cannot be opened: {error.strerror}") from None


def digest_of(source: Source) -> int:
    """The first 64 bits of the content's SHA-256."""
    if isinstance(source, bytes):
        hashed = hashlib.sha256(source)
    else:
        hashed = hashlib.sha256(f"{source.shape}{source.dtype.str}".encode())
        hashed.update(source.data)
    return int.from_bytes(hashed.digest()[:8])


def looks_like_an_image(path: str) -> bool:
    if os.path.isfile(path):
        with suppress(Exception), Image.open(path, formats=_FORMATS):
            return True
    return False


def inspect(source: Source) -> Facts:
    """Read an image's header, and the range of its values if it has more than 8 bits."""
    with _reasons():
        opened = _open(source)
        if isinstance(opened, Image.Image):
            return Facts(digest_of(source), *opened.size, opened.mode not in _GREY_MODES)
        height, width, channels = opened.shape
        extremes = () if opened.dtype == np.uint8 else deep.extremes(opened)
        return Facts(digest_of(source), width, height, channels >= 3, *extremes)


def draft_size(size: int) -> int:
    """The least side to decode at. A margin over the target keeps the resize smooth."""
    return size * 3 // 2


def decode(source: Source, rule: DecodeRule, max_pixels: int = MAX_PIXELS) -> Pixels:
    """The whole picture as a viewer shows it, resized to size×size×channels."""
    return decode_each(source, [rule], max_pixels)[0]


def decode_each(source: Source, rules: Sequence[DecodeRule], max_pixels: int = MAX_PIXELS) -> list[Pixels]:
    """What `decode` gives for each rule, unpacking the file once where that makes no difference.

    The rules must share their `value_range`.
    """
    if isinstance(source, np.ndarray) and source.dtype == np.uint8 and {r.shape for r in rules} == {source.shape}:
        return [source] * len(rules)
    with _reasons(max_pixels):
        image = _open_8_bits(source, rules[0].value_range, max_pixels)
        # JPEG can decode at a fraction of its size, and HEIC may hold a smaller copy.
        box = _draft(image, rules[0])
        if image.format in _DRAFTING_FORMATS and isinstance(source, bytes):
            for rule in rules[1:]:
                other = Image.open(io.BytesIO(source), formats=_FORMATS)
                if (_draft(other, rule), other.size) != (box, image.size):
                    return [decode(source, rule, max_pixels) for rule in rules]
        with _one_huge_image_at_a_time if image.width * image.height > _HUGE_PIXELS else nullcontext(), closing(image):
            flat = _flattened(image)
            return [_resized(flat, box, image, rule) for rule in rules]


def _open_8_bits(source: Source, value_range: tuple[float, float] | None, max_pixels: int) -> Image.Image:
    opened = _open(source, max_pixels)
    if isinstance(opened, Image.Image):
        return opened
    if opened.dtype != np.uint8:
        usual = None if isinstance(source, bytes) else deep.usual_range(opened)
        opened = deep.to_8_bits(opened, value_range or usual)
    return Image.fromarray(opened[..., 0] if opened.shape[2] == 1 else opened)


def _draft(image: Image.Image, rule: DecodeRule) -> Box | None:
    drafted = image.draft(None, (draft_size(rule.size),) * 2)
    return drafted[1] if drafted else None


def _resized(flat: Image.Image, box: Box | None, original: Image.Image, rule: DecodeRule) -> Pixels:
    if flat.size != rule.shape[:2] or box:
        flat = flat.resize(rule.shape[:2], Image.Resampling.BILINEAR, box, reducing_gap=REDUCING_GAP)
    small, mode = _upright(_as_shown(flat, original), original), "L" if rule.channels == 1 else "RGB"
    return np.asarray(small if small.mode == mode else small.convert(mode)).reshape(rule.shape)


@contextmanager
def _reasons(max_pixels: int = MAX_PIXELS) -> Iterator[None]:
    try:
        yield
    except Unreadable, MemoryError:
        raise
    except Image.DecompressionBombError:
        raise Unreadable(f"larger than the limit of {max_pixels // 10**6} megapixels") from None
    except VisionError as error:
        raise Unreadable(str(error)) from None
    except Exception as error:  # Decoders raise every kind of error on damaged files.
        raise Unreadable(f"damaged: {error}") from None


def _open(source: Source, max_pixels: int = MAX_PIXELS) -> Image.Image | NDArray[Any]:
    """A lazy 8-bit image, or an array of anything deeper."""
    if not isinstance(source, bytes):
        return source
    try:
        image = Image.open(io.BytesIO(source), formats=_FORMATS)
    except UnidentifiedImageError:
        if source[:4] in deep.TIFF_SIGNATURES:
            return deep.read_tiff(source, max_pixels)
        if source.lstrip()[:15].lower().startswith((b"<!doctype html", b"<html")):
            raise Unreadable("a web page, not an image") from None
        raise Unreadable("not an image in a known format" if source else "an empty file") from None
    if image.width * image.height > max_pixels:
        raise Image.DecompressionBombError
    image.decodermaxblock = 2**24  # The GIL is taken back after each block.
    if image.format == "JPEG" or not deep.is_deep(image):
        return image
    with _one_huge_image_at_a_time if image.width * image.height > _HUGE_PIXELS else nullcontext():
        return deep.read(image, source)


def _flattened(image: Image.Image) -> Image.Image:
    """The image without transparency or a palette."""
    image.load()
    if image.has_transparency_data:
        mode = "L" if image.mode in _GREY_MODES else "RGB"
        layer = image if image.mode == f"{mode}A" else image.convert(f"{mode}A")
        ground = Image.new(mode, image.size, (BACKGROUND,) * len(mode))
        ground.paste(layer, mask=layer)
        return ground
    if image.mode in ("RGB", "L", "CMYK"):
        return image
    return image.convert("L" if image.mode == "1" else "RGB")


def _as_shown(small: Image.Image, original: Image.Image) -> Image.Image:
    """Apply the file's colour profile. After the resize, where it costs next to nothing."""
    profile = original.info.get("icc_profile")
    transform = _to_srgb(profile, small.mode) if profile and small.mode != "L" else None
    if transform:
        return transform.apply(small)
    return small.convert("RGB") if small.mode == "CMYK" else small


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        srgb = ImageCms.createProfile("sRGB")
        # Without its cache, a transform can be shared between threads.
        return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except ImageCms.PyCMSError:  # Viewers ignore a damaged or mismatched profile too.
        return None


def _upright(small: Image.Image, original: Image.Image) -> Image.Image:
    try:
        turn = _UPRIGHT.get(original.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged EXIF does not spoil the picture.
        return small
    return small if turn is None else small.transpose(turn)
