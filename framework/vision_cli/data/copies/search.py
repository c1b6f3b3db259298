"""The pairs of images in a dataset that show the same picture, from their pixels alone."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from vision_cli.data.cache import Cache
from vision_cli.data.copies import alignment
from vision_cli.data.copies.embedding import FITTED_EDITS, fit_embedding
from vision_cli.data.copies.neighbours import nearest
from vision_cli.data.copies.planes import SIDE, Floats, planes_of, texture
from vision_cli.data.decode import RULE_VERSION, DecodeRule
from vision_cli.data.parallel import in_threads
from vision_cli.data.pixels import Indices, PixelStore, load_pixels
from vision_cli.data.progress import Progress

# A pair that is no `copy` only shares a scene. `sure` copies leave no doubt, `same` ones differ only by resizing or
# compression, and `distinct` ones are far more alike than either is to its other neighbours.
PAIRS = np.dtype([("first", "u8"), ("second", "u8"), *((flag, "?") for flag in ("copy", "sure", "same", "distinct"))])
_VERSION = 2  # Part of the cache's key: raise it when the same images would give other pairs.
_CHUNK = 128
_LEAST_LIKENESS = 0.78
_DRAWING, _PLAIN, _TEXTURED = range(3)


def thumbnail_rule(value_range: tuple[float, float] | None) -> DecodeRule:
    return DecodeRule(SIDE, 3, value_range)


def find_pairs(
    images: Sequence[Any], digests: NDArray[np.uint64], rule: DecodeRule, cache: Cache, progress: Progress
) -> NDArray[Any]:
    """Pairs of digests. They depend on the set of images, and not on its names, labels or order."""
    distinct, rows = np.unique(digests, return_index=True)
    key = hashlib.sha256(f"pairs{_VERSION}{RULE_VERSION}{rule}".encode() + distinct.tobytes()).hexdigest()
    pairs = cache.load_array(key)
    if pairs is None:
        thumbnails, damaged = load_pixels(images, digests, rule, cache, progress)
        readable = rows[~np.isin(rows, list(damaged))]
        with threadpool_limits(1):  # The work is shared out in chunks, and BLAS's own threads would only spin.
            pairs = _search(thumbnails.select(readable), progress) if len(readable) > 1 else np.empty(0, PAIRS)
        cache.save_array(key, pairs)
    return pairs


def _search(store: PixelStore, progress: Progress) -> NDArray[Any]:
    count = len(store.digests)

    def by_chunk[Result](work: Callable[[Indices], Result], total: int, phase: str) -> Iterator[Result]:
        starts = range(0, total, _CHUNK)
        chunks = (np.arange(start, min(start + _CHUNK, total)) for start in starts)
        for start, result in zip(starts, in_threads(work, chunks), strict=True):
            progress(phase, start, total)
            yield result

    embed = fit_embedding(store.take(np.arange(0, count, count // FITTED_EDITS + 1)))

    def describe(rows: Indices) -> tuple[Floats, Floats]:
        planes = planes_of(store.take(rows))
        return embed(planes), alignment.spectra(planes[0])

    vectors, spectra = map(np.concatenate, zip(*by_chunk(describe, count, "describing"), strict=True))
    neighbours = min(count - 1, 16 if count < 20_000 else 6)  # More find larger sets of copies, and take longer.
    others = nearest(vectors, neighbours, lambda done, total: progress("searching", done, total))

    def fit(rows: Indices) -> tuple[NDArray[Any], NDArray[np.int8]]:
        fits, kinds = alignment.rough_fits(spectra[rows], spectra[others[rows]]), np.zeros(len(rows), np.int8)
        if (matched := fits["likeness"].max(1) > _LEAST_LIKENESS).any():
            kinds[matched] = _kinds(planes_of(store.take(rows[matched]))[0])
        return fits, kinds

    fits, kinds = map(np.concatenate, zip(*by_chunk(fit, count, "comparing"), strict=True))
    own_margins = 1 - np.sort(fits["likeness"], 1)[:, neighbours // 4]
    firsts, places, tolerances, margins = _worth_measuring(others, fits["likeness"], own_margins, kinds)
    near = fits["likeness"] > _LEAST_LIKENESS
    in_scene, place = np.nonzero(near & (near.mean(1, keepdims=True) >= 0.5))
    scenes = np.zeros(len(in_scene), PAIRS)
    scenes["first"], scenes["second"] = store.digests[in_scene], store.digests[others[in_scene, place]]
    seconds, fits = others[firsts, places], fits[firsts, places]

    def measure(pairs: Indices) -> NDArray[Any]:
        return alignment.measure(store.take(firsts[pairs]), store.take(seconds[pairs]), fits[pairs])

    measures = np.concatenate([np.empty(0, alignment.MEASURES), *by_chunk(measure, len(firsts), "aligning")])
    distance, spot, colour = measures["distance"], measures["spot"], measures["colour"]
    # Where the tolerance is low, chance matches lie close to it, so a sure pair must be far inside it.
    well_within = (distance < tolerances * np.minimum(0.8, 50 * tolerances)) & (tolerances > 0.005)
    pairs = np.zeros(len(measures), PAIRS)
    pairs["first"], pairs["second"] = store.digests[firsts], store.digests[seconds]
    pairs["sure"] = well_within & (spot < 0.8) & (colour < 12)
    pairs["same"] = ~measures["edited"] & (spot < 0.05) & (colour < 5)
    pairs["distinct"] = distance < 0.1 * margins
    # A copy may have been made grey or tinted, but then nothing else may differ.
    pairs["copy"] = (distance < tolerances) & ((colour < 12) | (distance < 0.1 * tolerances))
    return np.concatenate([pairs[pairs["copy"]], scenes])


def _kinds(planes: Floats) -> NDArray[np.int8]:
    """A drawing, such as a digit, lies on a perfectly even ground. A plain photo has little detail."""
    even = (np.abs(planes - planes[:, :1, :1]) < 1).mean((1, 2)) > 0.4
    return np.where(texture(planes) > 0.24, _TEXTURED, np.where(even, _DRAWING, _PLAIN)).astype(np.int8)


def _worth_measuring(
    others: Indices, likeness: Floats, own_margins: Floats, kinds: NDArray[np.int8]
) -> tuple[Indices, Indices, Floats, Floats]:
    """The pairs that may be copies, once each: an image, its neighbour's place, their tolerance and their margin.

    An image's margin is how far it is from its lesser neighbours, which are probably no copies of it. Simple pictures
    such as digits match by chance, so the distance that they are allowed falls steeply with their margin.
    """
    rows = np.arange(len(others))[:, None]
    margins = (own_margins[:, None] + own_margins[others]) / 2
    kind = np.maximum(kinds[:, None], kinds[others])
    tolerances = np.clip(np.where(kind == _DRAWING, 0.15, 0.8) * margins**3, 0.0007, 0.05) + 0.03 * (kind == _TEXTURED)
    # Where every neighbour is a near match, as in a video, the best few are enough to link them all.
    needed = (margins > 0.1) | (np.argsort(np.argsort(-likeness, 1), 1) < 3)
    firsts, places = np.nonzero(
        needed & (others != rows) & (likeness > np.maximum(1 - 12 * tolerances, _LEAST_LIKENESS))
    )
    best_first = np.argsort(-likeness[firsts, places], kind="stable")
    low, high = np.sort([firsts, others[firsts, places]], 0)[:, best_first]
    chosen = best_first[np.unique(low * len(others) + high, return_index=True)[1]]
    firsts, places = firsts[chosen], places[chosen]
    return firsts, places, tolerances[firsts, places], margins[firsts, places]
