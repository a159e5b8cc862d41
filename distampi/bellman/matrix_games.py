"""Many small zero-sum matrix games at once, by the simplex method, each checked by its gap."""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from distampi.core.errors import DivergenceError
from distampi.core.spaces import Array
from distampi.system.compiling import compiled, reads, writes

#: The largest duality gap accepted, as a share of the game's range of payoffs.
GAP = 1e-9
#: The smallest pivots allowed, tried in turn until the gap is accepted.
_PIVOTS = (1e-11, 1e-8, 1e-14)


class Equilibria(NamedTuple):
    """For each game, both players' mixtures, and its value to the row player, who maximises."""

    rows: Array
    columns: Array
    value: Array


def solve_games(payoffs: Array) -> Equilibria:
    """Solve (n, A, B) games. The mixtures do not depend on the payoffs' scale or shift."""
    payoffs = np.ascontiguousarray(payoffs, dtype=np.float64)
    n, a, b = payoffs.shape
    out, gaps = Equilibria(np.zeros((n, a)), np.zeros((n, b)), np.empty(n)), np.empty(n)
    _solve_all(payoffs, *out, gaps)
    for i in np.flatnonzero(~(gaps <= GAP)):
        out.rows[i], out.columns[i], out.value[i] = _solve_exactly(payoffs[i])
    return out


@register_jitable
def _simplex(table: Array, labels: Array, smallest: float) -> None:
    """Maximise Σy subject to G·y ≤ 1 and y ≥ 0, on the tableau [[G, 1], [−1, 0]].

    labels[:a] names the variable of each row and labels[a:] that of each column: the row
    player's actions are 0 … a − 1 and the column player's follow. The same code runs on exact
    fractions.
    """
    a, b = table.shape[0] - 1, table.shape[1] - 1
    for turn in range(1000 * (a + b)):
        column = -1
        for j in range(b):
            if table[a, j] < -smallest and (
                column < 0
                # The steepest column is fastest; after a while, Bland's rule rules out cycles.
                or (turn < 4 * (a + b) and table[a, j] < table[a, column])
                or (turn >= 4 * (a + b) and labels[a + j] < labels[a + column])
            ):
                column = j
        if column < 0:
            return
        row = -1
        for i in range(a):
            if table[i, column] > smallest:
                if row < 0:
                    row = i
                    continue
                ahead = table[row, b] * table[i, column] - table[i, b] * table[row, column]
                if ahead > 0 or (ahead == 0 and labels[i] < labels[row]):
                    row = i
        if row < 0:
            return
        inverse = 1 / table[row, column]
        table[row, column] = 1
        for j in range(b + 1):
            table[row, j] *= inverse
        for i in range(a + 1):
            if i != row:
                factor = table[i, column]
                table[i, column] = 0
                for j in range(b + 1):
                    table[i, j] -= factor * table[row, j]
        labels[row], labels[a + column] = labels[a + column], labels[row]


@register_jitable
def _mixtures(table: Array, labels: Array, scaled: Array, p: Array, q: Array, pivot: float) -> None:
    """The equilibrium of a game whose payoffs `scaled` lie in [0, 1]."""
    a, b = scaled.shape
    for i in range(a):
        for j in range(b):
            table[i, j] = scaled[i, j] + 1
        table[i, b], p[i] = 1, 0
    for j in range(b):
        table[a, j], q[j] = -1, 0
    table[a, b] = 0
    for k in range(a + b):
        labels[k] = k
    _simplex(table, labels, pivot)
    p_total = q_total = table[a, b] * 0
    for j in range(b):
        if labels[a + j] < a and table[a, j] > 0:
            p[labels[a + j]] = table[a, j]
            p_total += table[a, j]
    for i in range(a):
        if labels[i] >= a and table[i, b] > 0:
            q[labels[i] - a] = table[i, b]
            q_total += table[i, b]
    for i in range(a):
        p[i] /= p_total
    for j in range(b):
        q[j] /= q_total


@compiled(reads("f8", 3), writes("f8", 2), writes("f8", 2), writes("f8", 1), writes("f8", 1))
def _solve_all(payoffs: Array, rows: Array, columns: Array, values: Array, gaps: Array) -> None:
    n, a, b = payoffs.shape
    table, scaled, labels = np.empty((a + 1, b + 1)), np.empty((a, b)), np.empty(a + b, np.int64)
    p, q = np.empty(a), np.empty(b)
    for game in range(n):
        low = high = payoffs[game, 0, 0]
        for i in range(a):
            for j in range(b):
                low, high = min(low, payoffs[game, i, j]), max(high, payoffs[game, i, j])
        shrink = 1 / (high - low) if high - low > 1e-300 else 0.0
        for i in range(a):
            for j in range(b):
                scaled[i, j] = (payoffs[game, i, j] - low) * shrink
        for pivot in _PIVOTS:
            _mixtures(table, labels, scaled, p, q, pivot)
            secured, conceded = np.inf, -np.inf  # what p is sure to get, and q to pay at most
            for j in range(b):
                total = 0.0
                for i in range(a):
                    total += p[i] * scaled[i, j]
                secured = total if total < secured or total != total else secured
            for i in range(a):
                total = 0.0
                for j in range(b):
                    total += scaled[i, j] * q[j]
                conceded = total if total > conceded or total != total else conceded
            gaps[game] = conceded - secured
            values[game] = low + (high - low) * (secured + conceded) / 2
            if gaps[game] <= GAP:
                break
        for i in range(a):
            rows[game, i] = p[i]
        for j in range(b):
            columns[game, j] = q[j]


def _solve_exactly(payoffs: Array) -> tuple[Array, Array, float]:
    """The same method in exact arithmetic, for the rare game that defeats floating point."""
    from fractions import Fraction

    if not np.isfinite(payoffs).all():
        raise DivergenceError(f"A matrix game has payoffs that are not finite: {payoffs.tolist()}.")
    a, b = payoffs.shape
    exact = np.vectorize(Fraction, otypes=[object])(payoffs)
    scaled = (exact - exact.min()) / (exact.max() - exact.min())
    p, q = np.empty(a, object), np.empty(b, object)
    _mixtures(np.empty((a + 1, b + 1), object), np.empty(a + b, np.int64), scaled, p, q, 0)
    return p.astype(float), q.astype(float), float(p @ exact @ q)
