"""95% intervals. Images of one unit, such as a patient's, are not independent and count for less."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Z = 1.959963984540054


def student_t(freedom: int) -> float:
    """The 97.5% point of Student's t: exact for one and two degrees of freedom, then by Fisher's series."""
    if freedom < 3:
        return 12.7062 if freedom < 2 else 4.3027
    z = _Z
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def _by_unit(values: NDArray[Any], units: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    unit_of = np.unique(units, return_inverse=True)[1]
    return np.bincount(unit_of, values.astype(float)), np.bincount(unit_of).astype(float)


def _variance_of_mean(sums: NDArray[Any], sizes: NDArray[Any]) -> float:
    residuals = sums - sizes * sums.sum() / sizes.sum()
    return float(np.square(residuals).sum() / sizes.sum() ** 2)


def accuracy_interval(right: NDArray[np.bool_], units: NDArray[Any]) -> tuple[float, float]:
    """Wilson's interval, on the number of independent images that these are worth (Korn and Graubard, 1998)."""
    (sums, sizes), share, worth = _by_unit(right, units), float(right.mean()), float(len(right))
    if len(sizes) < len(right):
        least = float(sizes.sum() ** 2 / np.square(sizes).sum())  # If each unit stands or falls as one.
        variance = _variance_of_mean(sums, sizes) * len(sizes) / max(len(sizes) - 1, 1)
        estimate = share * (1 - share) / variance if variance else least
        worth = min(worth, max(least, estimate * (student_t(len(right) - 1) / student_t(len(sizes) - 1)) ** 2))
    centre = (share * worth + _Z**2 / 2) / (worth + _Z**2)
    reach = _Z * math.sqrt(share * (1 - share) * worth + _Z**2 / 4) / (worth + _Z**2)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def difference_interval(differences: NDArray[Any], units: NDArray[Any]) -> tuple[float, float]:
    """For the mean of paired differences of -1, 0 and 1.

    One made-up unit on each side keeps a few disagreements from looking certain (Bonett and Price, 2012).
    """
    sums, sizes = _by_unit(differences, units)
    # As large as the disagreements that were seen, so that large units which mostly agree are not swamped.
    made_up = np.abs(sums[sums != 0]).mean() if sums.any() else 1.0
    sums, sizes = np.append(sums, [made_up, -made_up]), np.append(sizes, [made_up, made_up])
    reach = student_t(len(sizes) - 1) * math.sqrt(_variance_of_mean(sums, sizes) * len(sizes) / (len(sizes) - 1))
    centre, plain = float(sums.sum() / sizes.sum()), float(differences.mean())
    return max(-1.0, min(centre - reach, plain)), min(1.0, max(centre + reach, plain))
