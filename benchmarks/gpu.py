"""What needs a real GPU: the tests, compute-sanitizer, and the speed of passes and iterations.

python benchmarks/gpu.py [--n N] [--centers M] [--only STEP ...]

It exits with 1 if a step fails, misses its target, or lacks a tool. The targets are an H100's.
"""

import argparse
import importlib.util
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import table, test_states, timed, transitions

import distampi as da
from distampi.core.batch import Batch
from distampi.data.simulated import Simulated, block_size
from distampi.data.source import Fixed
from distampi.rkhs import devices, nystrom
from distampi.rkhs.actions import OneHot
from distampi.rkhs.features import KernelFeatures
from distampi.rkhs.function import QFunction
from distampi.rkhs.preconditioner import FLOAT32_FLOOR
from distampi.runtime.pool import Pooled
from distampi.runtime.starting import open_pool

ROOT = Path(__file__).parents[1]
PROBLEM, RIDGE, ITERATIONS = da.problems.Manufactured(dim=8), 1e-7, 3
BOX, ACTIONS = PROBLEM.domain.states, PROBLEM.domain.actions
KERNEL = da.Matern(nu=2.5, lengthscale=0.3 * BOX.dim**0.5)
VALUES_PER_SECOND, SPEED_UP = 5e11, 5.0
#: The entries of the kernel matrix that PyTorch holds at once: 2 GiB in float32.
BLOCK = 2**29
#: CuPy's pool would hide a read past the end of one array inside the next.
UNPOOLED = "import cupy, pytest, sys; cupy.cuda.set_allocator(None); sys.exit(pytest.main())"


def tests(n, centers):
    files = "tests/test_cuda_device.py", "tests/test_basis.py"
    command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda", *files]
    return subprocess.run(command, cwd=ROOT).returncode == 0


def sanitizer(n, centers):
    if not (program := shutil.which("compute-sanitizer")):
        print("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit.")
        return False
    options = ["--error-exitcode=1", "--kernel-name", "kns=distampi", "--report-api-errors=no"]
    command = [sys.executable, "-c", UNPOOLED, "-q", "tests/test_cuda_device.py", "-k"]
    command.append("profile or a_sweep or preconditioner or batches")
    runs = [
        subprocess.run([program, f"--tool={tool}", *options, *command], cwd=ROOT)
        for tool in ("memcheck", "racecheck", "synccheck")
    ]
    return all(run.returncode == 0 for run in runs)


def one_pass(n, centers):
    """The normal product Φᵀ(Φw) over stored blocks, as the solver calls it. It counts n·M."""
    rng = np.random.default_rng(0)
    batch = Batch(BOX.sample(n, rng), rng.integers(ACTIONS.n, size=n), targets=rng.random(n))
    draw, weights = Fixed(batch), rng.normal(size=(ACTIONS.n, len(centers)))
    draw.block_size = block_size(n)
    row, rates = table("precision", "first pass, s", "later passes, s", "kernel values / s"), {}
    with open_pool(da.Local(), Simulated(PROBLEM), device="cuda") as pool:
        for precision in ("float32", "float64"):
            q = QFunction(KernelFeatures(BOX, KERNEL, centers, precision), OneHot(ACTIONS), weights)
            samples = Pooled(pool, draw, keep=True)
            first, later = (
                timed(samples.sum, nystrom._residual_sums, q, False, repeats=repeats)[0]
                for repeats in (1, 3)
            )
            rates[precision] = n * len(centers) / later
            row(precision, first, later, rates[precision])
    return rates["float32"] >= VALUES_PER_SECOND


class Blocked:
    """Fitted Q-iteration in PyTorch. A block of the kernel matrix serves both its products."""

    def __init__(self, centers):
        import torch

        self.torch, self.device = torch, "cuda" if torch.cuda.is_available() else "cpu"
        self.features = KernelFeatures(BOX, KERNEL, centers)
        exact = self.points(centers, torch.float64)
        self.centers, self.penalty = exact.float(), self.kernel(exact, exact)
        self.penalty.diagonal().add_(FLOAT32_FLOOR / RIDGE)
        pilot = BOX.sample(6 * len(centers), np.random.default_rng(2))
        system = RIDGE * self.penalty
        for part in self.points(pilot, torch.float64).split(len(centers)):
            rows = self.kernel(part, exact)
            system.addmm_(rows.T, rows, alpha=1 / (len(pilot) * ACTIONS.n))
        self.factor = torch.linalg.cholesky(system)

    def tensor(self, array, dtype=None):
        return self.torch.as_tensor(array, dtype=dtype, device=self.device)

    def points(self, states, dtype=None):
        return self.tensor(self.features.embed(states), dtype or self.torch.float32)

    def kernel(self, x, z):
        t = self.torch.cdist(x, z)
        return (t + 1).addcmul_(t, t, value=1 / 3).mul_(t.neg_().exp_())

    def blocks(self, points):
        step = max(1, BLOCK // len(self.centers))
        for start in range(0, len(points), step):
            yield (
                slice(start, start + step),
                self.kernel(points[start : start + step], self.centers),
            )

    def q(self, states, weights):
        narrow = self.tensor(weights, self.torch.float32)
        return self.torch.cat([k @ narrow for _, k in self.blocks(self.points(states))])

    def targets(self, samples, weights):
        _, _, rewards, following = samples
        best = self.q(following, weights).max(dim=1).values
        return self.tensor(rewards, best.dtype) + PROBLEM.domain.gamma * best

    def iterate(self, samples, weights, passes):
        """The next (M, A) weights, by preconditioned conjugate gradients from these."""
        torch, targets = self.torch, self.targets(samples, weights)
        points, weights = self.points(samples[0]), self.tensor(weights.copy())
        taken = torch.nn.functional.one_hot(self.tensor(samples[1]), ACTIONS.n).float()

        def residual(w, y):
            total, narrow = torch.zeros_like(w), w.float()
            for rows, k in self.blocks(points):
                total += k.T @ (taken[rows] * (y[rows, None] - k @ narrow))
            return total / len(points) - RIDGE * (self.penalty @ w)

        left = residual(weights, targets)
        direction = step = torch.cholesky_solve(left, self.factor)
        size = (left * step).sum()
        for _ in range(passes - 1):
            product = -residual(direction, torch.zeros_like(targets))
            length = size / (direction * product).sum()
            weights, left = weights + length * direction, left - length * product
            step = torch.cholesky_solve(left, self.factor)
            size, before = (left * step).sum(), size
            direction = step + size / before * direction
        return weights.cpu().numpy()

    def by_falkon(self, samples, weights, passes):
        """The same targets, and a fit for each action. Falkon has to factor anew in each."""
        import falkon

        on_cpu, centers = self.device == "cpu", self.centers.cpu()
        options = falkon.FalkonOptions(use_cpu=on_cpu, keops_active="no" if on_cpu else "auto")
        peer = falkon.kernels.MaternKernel(math.sqrt(5), 2.5, opt=options)  # points are scaled
        points, targets = self.points(samples[0]).cpu(), self.targets(samples, weights).cpu()
        columns = []
        for action in range(ACTIONS.n):
            rows, selector = samples[1] == action, falkon.center_selection.FixedSelector(centers)
            penalty = RIDGE / rows.mean()
            model = falkon.Falkon(peer, penalty, len(centers), selector, passes, options=options)
            columns.append(model.fit(points[rows], targets[rows, None]).alpha_.cpu().numpy())
        return np.hstack(columns)


def iteration(n, centers):
    """The last iteration of a run, and the same one by each peer, with as many passes.

    Our time includes the simulation, and the peers are handed its samples for nothing.
    """
    if not importlib.util.find_spec("torch"):
        print("PyTorch is not installed, so there is nothing to compare with.")
        return False
    basis, seen = da.Nystrom(centers=centers, precision="float32"), []
    method = da.AMPI(
        n=n, iterations=ITERATIONS, kernel=KERNEL, basis=basis, ridge=RIDGE, literal=True
    )
    ours = da.solve(PROBLEM, method, cluster=da.Local(), device="cuda", callback=seen.append)
    last, states = ours.history.to_pylist()[-1], test_states(PROBLEM, min(n, 20_000))
    samples, start = tuple(transitions(PROBLEM, n, ITERATIONS - 1)), seen[-2].policy.q.weights.T
    torch, expected = Blocked(centers), ours.q(states)
    peers = {f"blocked PyTorch ({torch.device})": torch.iterate}
    if importlib.util.find_spec("falkon"):
        peers[f"Falkon ({torch.device})"] = torch.by_falkon
    else:
        print("Falkon is not installed, and is left out.")
    row = table("solver", "passes", "iteration, s", "its time / ours", "largest gap to our Q")
    row("distampi", last["passes"], last["seconds"], 1.0, 0.0)
    ratios = []
    for name, peer in peers.items():
        peer([column[: 20 * len(centers)] for column in samples], start, 2)  # it loads its code
        seconds, weights = timed(peer, samples, start, last["passes"])
        gap = float(np.abs(torch.q(states, weights).cpu().numpy() - expected).max())
        ratios.append(seconds / last["seconds"])
        row(name, last["passes"], seconds, ratios[-1], gap)
    return torch.device == "cuda" and ratios[0] >= SPEED_UP


STEPS = {
    "tests": (tests, "the tests pass on the GPU"),
    "sanitizer": (sanitizer, "compute-sanitizer is clean"),
    "pass": (one_pass, f"a float32 pass reaches {VALUES_PER_SECOND:g} kernel values per second"),
    "iteration": (iteration, f"an iteration is {SPEED_UP:g} times as fast as PyTorch on the GPU"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=10_000_000)
    parser.add_argument("--centers", type=int, default=20_000)
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS))
    given = parser.parse_args()
    try:
        devices.require("cuda")  # or the tests would all be skipped, and pass
    except devices.NoGpuError as error:
        sys.exit(str(error))
    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"])
    centers = BOX.sample(given.centers, np.random.default_rng(1))
    verdicts = {STEPS[name][1]: STEPS[name][0](given.n, centers) for name in given.only}
    row = table(f"at n = {given.n:,} and M = {given.centers:,}", "holds")
    for claim, holds in verdicts.items():
        row(claim, "yes" if holds else "NO")
    sys.exit(0 if all(verdicts.values()) else 1)


if __name__ == "__main__":
    main()
