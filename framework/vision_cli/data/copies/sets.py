"""From pairs that look alike to sets of copies. The labels show where likeness does not make a copy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vision_cli.data.index import look_up
from vision_cli.data.split import Codes, components


def copies_among(pairs: NDArray[Any], digests: NDArray[np.uint64], labels: Codes) -> tuple[Codes, NDArray[np.bool_]]:
    """The pairs that count as copies, as 2×N positions among the distinct `digests`, and which of them are sure."""
    links = np.stack([look_up(pairs[end], digests) for end in ("first", "second")])
    pairs, links = pairs[(links >= 0).all(0)], links[:, (links >= 0).all(0)]
    # A crowd is one scene that many images share, as from a fixed camera. In it, only a pair that stands out counts.
    crowded = _in_a_crowd(links, labels)
    sure = pairs["sure"] & ~crowded
    # An edit that changes the label, such as mirroring an arrow, is the very thing to learn.
    consistent = (labels[links[0]] == labels[links[1]]) | (pairs["same"] & sure)
    kept = pairs["copy"] & consistent & (pairs["distinct"] | ~crowded)
    kept[kept] = ~_in_a_crowd(links[:, kept], labels)
    return links[:, kept], sure[kept]


def _in_a_crowd(links: Codes, labels: Codes) -> NDArray[np.bool_]:
    """Whether each link is in a set that takes up much of a class, or is large and cuts across the classes."""
    sets, classes = components(len(labels), links), labels.max() + 1
    cells, counts = np.unique(sets * classes + labels, return_counts=True)
    set_of, label_of = np.divmod(cells, classes)
    sizes, shares = np.bincount(sets, minlength=len(labels)), counts / np.bincount(labels)[label_of]
    crowds: NDArray[np.bool_] = np.zeros(len(labels), bool)
    crowds[set_of[((counts > 3) & (shares > 0.5)) | ((counts > 16) & (shares > 0.26))]] = True
    commonest = np.zeros(len(labels), np.int64)
    np.maximum.at(commonest, set_of, counts)
    crowds |= (sizes > 8) & (commonest < 0.8 * sizes)
    set_of_link: Codes = sets.take(links[0])
    return crowds.take(set_of_link)
