"""Images of more than 8 bits: reading them whole, and scaling them with their contrast kept."""

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from vision_cli.errors import VisionError

TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
_MOST_OUT_OF_RANGE = 0.1
_NO_DATA = (-9999, -32768)
_BAND_VALUES = 4_000_000


def is_deep(image: Image.Image) -> bool:
    if image.mode.startswith(("I", "F")):
        return True
    # Pillow opens 16-bit colour as 8-bit. Only the raw mode of its tiles tells.
    tiles: Any = getattr(image, "tile", None)
    return image.format in ("PNG", "TIFF") and image.mode != "CMYK" and ";16" in str(tiles[0].args)


def read(image: Image.Image, data: bytes) -> NDArray[Any]:
    """An upright H×W×C array with the file's own values."""
    if image.mode.startswith(("I", "F")) and "transparency" not in image.info:
        white_is_zero = getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
        array = np.asarray(ImageOps.exif_transpose(image))[..., None]
        return ~array if white_is_zero and array.dtype.kind == "u" else array
    if image.format == "TIFF":
        return read_tiff(data, image.width * image.height)
    import imagecodecs

    return _upright(imagecodecs.png_decode(data), image.getexif().get(ExifTags.Base.Orientation))


def read_tiff(data: bytes, max_pixels: int) -> NDArray[Any]:
    """The first page of a 16-bit or float colour TIFF, which Pillow narrows or cannot open."""
    import imagecodecs

    tags, file = TiffImagePlugin.ImageFileDirectory_v2(data[:8]), io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    if tags[TiffImagePlugin.IMAGEWIDTH] * tags[TiffImagePlugin.IMAGELENGTH] > max_pixels:
        raise Image.DecompressionBombError
    bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    if bands > 4:
        raise VisionError(f"has {bands} bands, and only grey and colour images can be read")
    array = imagecodecs.tiff_decode(data, index=0)
    if array.ndim == 3 and tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2:
        array = np.moveaxis(array, 0, -1)
    if tags.get(TiffImagePlugin.EXTRASAMPLES) == (1,) and array.dtype.kind == "u":  # Premultiplied by alpha.
        opaque = np.iinfo(array.dtype).max
        alpha = np.maximum(array[..., -1:], 1)
        gain = np.float32(opaque) / alpha
        array[..., :-1] = (array[..., :-1] * gain).clip(0, opaque)
    return _upright(np.atleast_3d(array), tags.get(ExifTags.Base.Orientation))


def _upright(array: NDArray[Any], orientation: int | None) -> NDArray[Any]:
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return array[::rows, ::columns]


def _colours(array: NDArray[Any]) -> NDArray[Any]:
    return array[..., :-1] if array.shape[2] in (2, 4) else array


def _measured(values: NDArray[Any]) -> NDArray[np.float32]:
    """A float copy, with NaN for the marks that maps and scans use where they have no data."""
    values = values.astype(np.float32)
    values[np.isin(values, _NO_DATA) | (np.abs(values) > 1e30)] = np.nan
    return values


def extremes(array: NDArray[Any]) -> tuple[float, float]:
    """The least and greatest values, less a few hot or dead pixels that lie far from all the rest."""
    values = _measured(_colours(array)[:: len(array) // 2000 + 1, :: array.shape[1] // 2000 + 1])
    values = values[~np.isnan(values)]
    if not values.size:
        raise VisionError("holds no finite values")
    few = min(2 + values.size // 100_000, values.size // 100)
    low, high = np.partition(values, [few, -1 - few])[[few, -1 - few]]
    if high > low:
        values = values[(values >= low - 2 * (high - low)) & (values <= high + 2 * (high - low))]
    return float(values.min()), float(values.max())


def range_for(low: float, high: float) -> tuple[float, float]:
    """Widen the values seen to round figures, so that one more file seldom changes a dataset's rule."""
    if high <= low:
        return min(low, 0.0), max(high, 1.0)
    for full in (1.0, 255.0, 65535.0):  # Data that fills most of its format's scale is shown as viewers show it.
        if 0 <= low <= high <= full < 2 * (high - low):
            return 0.0, full
    step = 2.0 ** math.ceil(math.log2(high - low)) / 16
    return math.floor(low / step) * step, math.ceil(high / step) * step


def shared_range(lows: NDArray[Any], highs: NDArray[Any]) -> tuple[float, float]:
    """One range for many images. A stray few that would more than double it are not counted."""
    few = min(max(1, len(lows) // 100), (len(lows) - 1) // 3)
    low, high = np.sort(lows)[few], np.sort(highs)[-1 - few]
    usual = (lows >= low - (high - low)) & (highs <= high + (high - low)) if high > low else np.ones(len(lows), bool)
    return range_for(float(lows[usual].min()), float(highs[usual].max()))


def usual_range(array: NDArray[Any]) -> tuple[float, float] | None:
    """An array in memory often holds an 8-bit picture, as floats up to 1 or as numbers up to 255."""
    if array.dtype == np.uint16 or not 0 <= array.min() <= array.max() <= 255:
        return None
    return (0.0, 1.0) if array.dtype.kind == "f" and array.max() <= 1 else (0.0, 255.0)


def to_8_bits(array: NDArray[Any], value_range: tuple[float, float] | None) -> NDArray[np.uint8]:
    least, most = extremes(array)
    low, high = value_range or range_for(least, most)
    mismatch = f"its values run from {least:g} to {most:g}, but the model's scale is {low:g} to {high:g}"
    if array.dtype.kind == "f" and 0 < most <= 1 and high > 1000:  # Scaled already, so it would come out black.
        raise VisionError(mismatch)
    count = _colours(array).shape[2]
    opaque = np.iinfo(array.dtype).max if array.dtype.kind in "ui" else 1.0
    result, outside = np.empty(array.shape, np.uint8), 0
    rows = max(1, _BAND_VALUES // array[0].size)
    for top in range(0, len(array), rows):  # In bands, so that the float copy stays small.
        band = _measured(array[top : top + rows])
        band[..., :count] = (band[..., :count] - low) / (high - low)
        band[..., count:] /= opaque
        outside += int(np.count_nonzero(np.abs(band[..., :count] - 0.5) > 0.55))
        result[top : top + rows] = np.rint(np.nan_to_num(band).clip(0, 1) * 255)
    if outside > _MOST_OUT_OF_RANGE * _colours(array).size:
        raise VisionError(mismatch)
    return result
