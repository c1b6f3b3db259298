import io

import numpy as np
from PIL import Image

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def noisy(colour, seed, size=16):
    """A different picture for each seed, whose class any model can learn."""
    noise = np.random.default_rng([seed, *colour]).normal(0, 25, (size, size, 3))
    return Image.fromarray((colour + noise).clip(0, 255).astype(np.uint8))


def photo(seed, size=(160, 120)):
    """Shapes at several scales, which survive resizing as a photo's do."""
    random = np.random.default_rng(seed)
    layers = [
        np.asarray(Image.fromarray(random.integers(256, size=(n, n, 3), dtype=np.uint8)).resize(size, Image.BICUBIC))
        for n in (3, 6, 14)
    ]
    return Image.fromarray(np.average(layers, axis=0, weights=[2, 2, 1]).astype(np.uint8))


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def put(root, *names):
    """Write a different image to each relative path."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        seed = int.from_bytes(name.encode(errors="surrogateescape"))
        colour = next((value for key, value in COLOURS.items() if key in name), (120, 120, 120))
        path.write_bytes(encoded(noisy(colour, seed)))
    return root


def colour_folder(root, each=20, classes=COLOURS):
    return put(root, *(f"{name}/{index}.png" for name in classes for index in range(each)))
