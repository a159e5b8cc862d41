"""Time and peak memory of three Nyström iterations as n grows, each size in a new process."""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from falkon_ratio import setting
from harness import table, timed

import distampi as da


def run(n):
    da.solve(*setting(4, n=20_000, iterations=2))
    seconds, _ = timed(da.solve, *setting(4, n=n, iterations=3))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


if __name__ == "__main__":
    row = table("n", "seconds", "µs per sample and iteration", "peak GiB")
    for n in (10**6, 3 * 10**6, 10**7):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            seconds, peak = process.submit(run, n).result()
        row(n, seconds, 1e6 * seconds / (3 * n), peak)
