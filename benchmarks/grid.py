"""The grid basis against the simulator's own cost, and against FINUFFT.

python benchmarks/grid.py [floor] [finufft]
"""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import reduce
from multiprocessing import get_context

import numpy as np
from harness import blocks, table, test_states, timed
from scipy import fft
from scipy.sparse.linalg import LinearOperator, cg

import distampi as da
from distampi.data.simulated import block_size
from distampi.data.source import generator
from distampi.system import machine
from distampi.tuning import rules

KERNEL = da.Matern(nu=2.5, lengthscale=0.4)
RIDGE = da.PaperRidge(c0=0.003)


class Drift:
    """A simulator of a few NumPy lines. Its rewards are built so that Q* is known."""

    def __init__(self, dim):
        self.domain = da.Domain(
            states=da.Box([0] * dim, [1] * dim), actions=da.Discrete(3), gamma=0.5
        )

    def step(self, states, actions, rng):
        following = 0.5 * (states + rng.random(states.shape))
        x, y = states[:, 0], states[:, -1]
        rewards = self.bump(x, y) - 0.1 * actions * x + 0.3 * rng.standard_normal(len(x))
        rewards -= 0.5 * self.bump(following[:, 0], following[:, -1])
        return following, rewards, np.zeros(len(x), bool)

    @staticmethod
    def bump(x, y):
        return 1 / (1 + 20 * (x - 0.3) ** 2 + 10 * (y - 0.6) ** 2)

    def optimal_q(self, states):
        x, y = states[:, :1], states[:, -1:]
        return self.bump(x, y) - 0.1 * np.arange(3) * x


def on_all_cores(work):
    """work(core, cores) on a thread for each core."""
    cores = machine.cores()
    with ThreadPoolExecutor(cores) as threads:
        return list(threads.map(work, range(cores), [cores] * cores))


def simulate_only(problem, n):
    def work(core, cores):
        size = block_size(n)
        for block in range(core, n // size, cores):
            rng = generator(0, "rollouts", 0, block)
            states = rng.random((size, problem.domain.states.dim))
            problem.step(states, rng.integers(3, size=size), rng)

    on_all_cores(work)


def method(n, **more):
    return da.AMPI(
        n=n, iterations=1, kernel=KERNEL, ridge=RIDGE, basis=da.Grid(), literal=True
    ).replace(**more)


def one_iteration(problem, n):
    """A whole iteration with its set-up, from a Q₀ on the same grid, which it must evaluate."""
    full = method(n)
    used = rules.completed(full, problem.domain)
    start = da.solve(problem, used.replace(n=2_000_000, iterations=8))
    seconds, solution = timed(da.solve, problem, full.replace(initial_q=start))
    return seconds, solution, start


def floor_row(dim, n):
    problem = Drift(dim)
    ours, solution, _ = one_iteration(problem, n)
    floor, _ = timed(simulate_only, problem, n)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return dim, f"{n:.0e}", solution.settings["basis"]["cells"][0], floor, ours, ours / floor, peak


def floor(sizes=((1, 10**9), (2, 10**9), (3, 10**8))):
    row = table("d", "n", "cells per axis", "simulating, s", "iteration, s", "ratio", "peak GiB")
    for dim, n in sizes:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            row(*process.submit(floor_row, dim, n).result())


class Fourier:
    """Equispaced Fourier regression (Greengard, Rachh and Barnett) for the same kernel, in 2-D."""

    PERIOD, CHUNK, ACCURACY = 2.5, 2**20, 1e-5

    def __init__(self, half):
        self.shape = (2 * half + 1,) * 2
        omega = 2 * np.pi / self.PERIOD * np.arange(-half, half + 1) / KERNEL.scales(2)[0]
        spectrum = KERNEL.spectrum(np.add.outer(omega**2, omega**2), 2)
        self.root = np.sqrt(spectrum / np.prod(KERNEL.scales(2)) / self.PERIOD**2)

    def angles(self, states):
        return np.ascontiguousarray(2 * np.pi / self.PERIOD * (states.T - 0.5))

    def evaluate(self, modes, states):
        """Q is real, so the three actions need only two complex transforms."""
        import finufft

        packed = np.stack([modes[0] + 1j * modes[1], modes[2]])
        both = finufft.nufft2d2(
            *self.angles(states), packed, eps=self.ACCURACY, isign=1, nthreads=1
        )
        return np.stack([both[0].real, both[0].imag, both[1].real])

    def sums(self, problem, n, modes, core, cores):
        """One transform per action gives both ΦᵀΦ's Toeplitz vector and Φᵀy."""
        import finufft

        wide, total = tuple(2 * size - 1 for size in self.shape), 0
        share = blocks(problem, n, 0, part=slice(core, None, cores))
        while chunk := [b for _, b in zip(range(self.CHUNK // block_size(n)), share, strict=False)]:
            states, actions, rewards, following = map(np.concatenate, zip(*chunk, strict=True))
            values = reduce(np.maximum, self.evaluate(modes, following))
            strengths = 1 + 1j * (rewards + problem.domain.gamma * values)
            total += np.stack(
                [
                    finufft.nufft2d1(
                        *self.angles(states[rows]),
                        strengths[rows],
                        wide,
                        eps=self.ACCURACY,
                        isign=-1,
                        nthreads=1,
                    )
                    for rows in (np.flatnonzero(actions == a) for a in range(3))
                ]
            )
        return total

    def solve(self, packed, ridge):
        mirrored, half = packed[::-1, ::-1].conj(), self.shape[0] // 2
        toeplitz, moment = (packed + mirrored) / 2, (packed - mirrored)[half:-half, half:-half] / 2j
        torus = [fft.next_fast_len(len(toeplitz))] * 2
        symbol = fft.fft2(toeplitz, torus)

        def product(x):
            full = fft.ifft2(symbol * fft.fft2(self.root * x.reshape(self.shape), torus))
            return (
                self.root * full[2 * half : 4 * half + 1, 2 * half : 4 * half + 1]
            ).ravel() + ridge * x

        system = LinearOperator((self.root.size,) * 2, product, dtype=complex)
        x, _ = cg(system, (self.root * moment).ravel(), rtol=1e-7, maxiter=4000)
        return self.root * x.reshape(self.shape)

    def iteration(self, problem, n, modes, ridge):
        seconds, parts = timed(on_all_cores, lambda *share: self.sums(problem, n, modes, *share))
        return seconds, np.stack([self.solve(packed / n, ridge) for packed in sum(parts)])


def sup_error(problem, q):
    states = test_states(problem)
    return np.abs(q(states) - problem.optimal_q(states)).max()


def finufft_ratio(n=10**8):
    problem = Drift(2)
    ours, solution, start = one_iteration(problem, n)
    peer, ridge = Fourier(half=40), solution.settings["ridge"]
    # Its Q₀ is its own fit to ours.
    echo = Drift(2)
    echo.step = lambda s, a, rng: (s, start.q(s, a), None)
    _, modes = peer.iteration(echo, 2**21, np.zeros((3, *peer.shape), complex), 1e-3 * ridge)
    whole, (transforms, modes) = timed(peer.iteration, problem, n, modes, ridge)
    errors = sup_error(problem, solution.q), sup_error(problem, lambda s: peer.evaluate(modes, s).T)
    row = table(
        "n",
        "FINUFFT, s",
        "without its solver",
        "distampi, s",
        "speed-up over that",
        "our error",
        "its error",
    )
    row(f"{n:.0e}", whole, transforms, ours, transforms / ours, *errors)


if __name__ == "__main__":
    parts = {"floor": floor, "finufft": finufft_ratio}
    for name in sys.argv[1:] or parts:
        parts[name]()
