"""Scrambled Sobol points: those of `scipy.stats.qmc.Sobol`, without its import for a few axes.

Importing `scipy.stats` takes longer than a small solve.
"""

import numpy as np
from numpy.typing import NDArray

_BITS = 30
#: Joe and Kuo's primitive polynomials and first direction numbers, from the second axis on.
_AXES = (
    (3, [1]),
    (7, [1, 3]),
    (11, [1, 3, 1]),
    (13, [1, 1, 1]),
    (19, [1, 1, 3, 3]),
    (25, [1, 3, 5, 13]),
    (37, [1, 1, 5, 5, 17]),
)


def _directions(polynomial: int, first: list[int]) -> list[int]:
    numbers, degree = list(first), len(first)
    while len(numbers) < _BITS:
        following = numbers[-degree]
        for lag in range(1, degree + 1):
            following ^= (polynomial >> (degree - lag) & 1) * (numbers[-lag] << lag)
        numbers.append(following)
    return numbers


def sobol(dim: int, power: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """2^power points of the unit cube, with a random linear scramble and a digital shift."""
    if dim > len(_AXES) + 1:
        from scipy.stats import qmc

        return qmc.Sobol(dim, rng=rng).random_base2(power)
    rng, places = rng.spawn(1)[0], np.arange(_BITS)
    points = rng.integers(2, size=(1, dim, _BITS), dtype=np.uint32) @ 2**places
    scramble = np.tril(rng.integers(2, size=(dim, _BITS, _BITS), dtype=np.uint32))
    scramble[:, places, places] = 1
    numbers = np.array([[1] * _BITS, *(_directions(*axis) for axis in _AXES[: dim - 1])])
    digits = (numbers << places[::-1])[:, None, :power] >> places[::-1, None] & 1
    for direction in (2 ** places[::-1] @ (scramble @ digits & 1)).T:
        points = np.vstack([points, points[::-1] ^ direction])  # the order of a Gray code
    return points / 2**_BITS
