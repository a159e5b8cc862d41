"""The GPU against the CPU. With no GPU, test_cuda.py runs these under CUDA's simulator."""

import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import distampi as da
from distampi.core.batch import Batch
from distampi.data.simulated import Simulated
from distampi.data.source import Fixed
from distampi.rkhs import devices, nystrom
from distampi.rkhs.actions import ActionKernel, OneHot
from distampi.rkhs.features import KernelFeatures, Mix
from distampi.rkhs.function import QFunction
from distampi.rkhs.preconditioner import Preconditioner
from distampi.runtime.pool import Pooled
from distampi.runtime.starting import open_pool
from toys import KERNELS

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
if SIMULATED:  # it polls its threads, and would hold the GIL for 5 ms at each turn
    sys.setswitchinterval(2e-4)


def has_gpu():
    try:
        devices.require("cuda")
    except devices.NoGpuError:
        return False
    return True


pytestmark = needs_gpu = pytest.mark.skipif(
    not has_gpu(), reason="no GPU; test_cuda.py runs it under the simulator"
)
hardware_only = pytest.mark.skipif(SIMULATED, reason="too slow for the simulator")
slow = pytest.mark.skipif(
    SIMULATED and not os.environ.get("DISTAMPI_SLOW"), reason="slow here; set DISTAMPI_SLOW=1"
)

LINE, RING = da.Box([-1], [1]), da.Box([-1, 0, 5], [1, 10, 6], periodic=[0, 2])
MATERN = da.Matern(nu=2.5, lengthscale=0.4)
TOLERANCE = {"float32": 3e-6, "float64": 1e-13}
PROBLEM = da.problems.Replacement()


def cube(dim):
    return da.Box([0] * dim, [1] * dim)


def on_both(function):
    """What a function returns on the GPU, and on the CPU."""
    return [devices.using(device)(function)() for device in ("cuda", "cpu")]


def assert_close(found, expected, tolerance):
    assert found.shape == expected.shape
    assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=1))


@pytest.fixture
def gpu():
    with devices.using("cuda"):
        return devices.gpu()


@pytest.fixture
def whole_blocks(gpu, monkeypatch):
    """Have the simulator run as many threads in a block as a GPU does."""
    from distampi.cuda.tiles import THREADS

    monkeypatch.setattr(gpu._runtime, "threads", THREADS)


class Own(da.Kernel):
    """It has each operation that the package's own kernels lack."""

    def profile(self, square):
        return np.maximum(1 / (1 + square), 1e-3) * (1 + square) ** -0.7


@pytest.mark.parametrize("kernel", [*KERNELS, Own(lengthscale=0.4)], ids=str)
@pytest.mark.parametrize("precision", TOLERANCE)
def test_every_profile_is_the_cpus(kernel, precision):
    rng = np.random.default_rng(0)
    features = KernelFeatures(RING, kernel, RING.sample(5, rng), precision)
    states, weights = np.vstack([features.centers, RING.sample(6, rng)]), rng.normal(size=(2, 5))
    assert_close(*on_both(lambda: features.evaluator(weights)(states)), TOLERANCE[precision])


#: A GPU's tile has up to 512 points on a side, and the first two cases spill over one.
SWEEPS = [
    (LINE, "float32", 515, 3, 1, False, 1, 1),
    (LINE, "float64", 3, 517, 1, False, 1, 1),
    (RING, "float32", 53, 19, 3, False, 2, 3),
    (LINE, "float64", 19, 5, 5, True, 1, 2),
    (cube(50), "float64", 7, 2, 1, False, 0, 1),
    (LINE, "float32", 1, 1, 1, False, 1, 1),
    *(
        pytest.param(cube(dim), precision, 3001, 1103, *rest, marks=hardware_only)
        for dim in (8, 21)
        for precision in TOLERANCE
        for rest in [(3, False, 1, 1), (3, False, 3, 3), (11, True, 1, 1)]
    ),
]


@pytest.mark.parametrize("box, precision, n, m, actions, mixed, weighted, columns", SWEEPS, ids=str)
def test_a_sweep_is_the_cpus(request, box, precision, n, m, actions, mixed, weighted, columns):
    if max(n, m) > 512:
        request.getfixturevalue("whole_blocks")
    rng = np.random.default_rng(n)
    kernel = MATERN.replace(lengthscale=0.4 * box.dim**0.5)
    features = KernelFeatures(box, kernel, box.sample(m, rng), precision)
    states, weights = box.sample(n, rng), rng.normal(size=(weighted, actions, m))
    mix = Mix(rng.integers(actions, size=n), rng.random((n, 1)))
    mix, targets = Mix.dense(rng.random((n, actions))) if mixed else mix, rng.random((columns, n))

    def run():
        sweep = features.sweep(weights, columns)
        return sweep.add(states, mix, targets), sweep.sums()

    for found, expected in zip(*on_both(run), strict=True):
        assert_close(found, expected, 4 * TOLERANCE[precision])


def test_no_states_give_no_values():
    features = KernelFeatures(LINE, MATERN, np.zeros((1, 1)))
    with devices.using("cuda"):
        assert features.evaluator(np.ones((3, 1)))(np.empty((0, 1))).shape == (0, 3)


def test_long_sums_in_float32_move_into_float64(whole_blocks):
    """Summed in float32 alone, these equal terms would be off by 5 parts in a million."""
    features, n = KernelFeatures(LINE, MATERN, np.zeros((1, 1)), "float32"), 511
    with devices.using("cuda"):
        sweep = features.sweep(np.empty((0, 1, 1)), 1)
        sweep.add(np.zeros((n, 1)), Mix.dense(np.ones((n, 1))), np.full((1, n), 0.1))
        assert sweep.sums().item() == pytest.approx(0.1 * n, rel=5e-7)


@pytest.mark.parametrize(("precision", "shared"), [("float32", True), ("float64", False)])
def test_the_preconditioner_is_the_cpus(precision, shared):
    rng, (n, m) = np.random.default_rng(0), (61, 7) if SIMULATED else (3001, 531)
    features = KernelFeatures(RING, MATERN, RING.sample(m, rng), precision)
    sample = Fixed(Batch(RING.sample(n, rng), rng.integers(2, size=n)))  # the third is never taken
    gradient = rng.normal(size=(3, m))

    def run():
        with open_pool(da.Local(), Simulated(PROBLEM)) as pool:
            actions = OneHot(da.Discrete(3))
            built = Preconditioner(features, actions, 1e-3, Pooled(pool, sample), shared=shared)
            return built(gradient), np.array([built.freedom, built.dimension])

    for found, expected in zip(*on_both(run), strict=True):
        assert_close(found, expected, 1e-5)  # the system is ill-conditioned


@pytest.mark.parametrize(
    ("continuous", "spilled", "room", "uploads_again"),
    [(False, False, 2**20, 0), (True, True, 2**20, 0), (False, False, 0, 10)],
)
def test_batches_stay_on_the_gpu_or_stream(
    gpu, monkeypatch, continuous, spilled, room, uploads_again
):
    rng, n = np.random.default_rng(0), 21
    actions = ActionKernel.build(LINE, [MATERN], 2) if continuous else OneHot(da.Discrete(2))
    taken = LINE.sample(n, rng) if continuous else rng.integers(2, size=n)
    features = KernelFeatures(LINE, MATERN, LINE.sample(2, rng))
    q = QFunction(features, actions, rng.normal(size=(2, 2)), 0.5)
    uploads, put = [], gpu._runtime.put
    monkeypatch.setattr(gpu, "room", room)
    monkeypatch.setattr(gpu._runtime, "put", lambda *given: uploads.append(0) or put(*given))
    cluster = da.Local(threads=1, memory=1e-9 if spilled else None)
    with open_pool(cluster, Simulated(PROBLEM), device="cuda") as pool:
        for _ in range(2):  # the second draw must not meet the first one's blocks
            batch = Batch(LINE.sample(n, rng), taken, targets=rng.random(n))
            draw = Fixed(batch)
            draw.block_size = 11
            samples = Pooled(pool, draw, keep=True)
            samples.sum(nystrom._residual_sums, q, True)
        uploads.clear()
        found = samples.sum(nystrom._residual_sums, q, True)
    assert len(uploads) == 3 + uploads_again  # the centres, the weights and the merged pieces go
    for part, expected in zip(found, nystrom._residual_sums([batch], q, True), strict=True):
        assert_allclose(part, expected, rtol=1e-11)


def test_a_gpu_that_disagrees_with_the_cpu_is_refused(monkeypatch):
    from distampi.cuda import gpu, products

    sums = products.GpuSweep.sums
    monkeypatch.setattr(products.GpuSweep, "sums", lambda self: sums(self) * 1.001)
    with pytest.raises(devices.GpuError, match=r"differ by 0\.001 on a small tile in float32"):
        gpu.Gpu()


@pytest.fixture
def few_probes(monkeypatch):
    if SIMULATED:
        monkeypatch.setattr("distampi.schemes.base.PROBES", 33)


def small(**settings):
    n, centers = (101, 5) if SIMULATED else (40_001, 131)
    basis = da.Nystrom(centers=centers, precision="float64", tolerance=1e-3 if SIMULATED else 1e-7)
    given = {"n": n, "iterations": 2, "kernel": MATERN, "ridge": 1e-3, "literal": True}
    return da.AMPI(**given | {"basis": basis} | settings)


def test_a_run_moves_between_devices_and_stores_the_same(few_probes, tmp_path):
    def stop(solution):
        raise KeyboardInterrupt

    method, states = small(), np.linspace(0, 10, 7)
    expected = da.solve(PROBLEM, method, cluster=da.Local())
    with pytest.raises(KeyboardInterrupt):
        da.solve(PROBLEM, method, cluster=da.Local(), out=tmp_path, callback=stop)
    found = da.solve(PROBLEM, method, cluster=da.Local(), out=tmp_path, device="cuda")
    loaded = [da.load(tmp_path, device=device) for device in ("cuda", "cpu")]
    assert [solution.device for solution in (found, *loaded)] == ["cuda", "cuda", "cpu"]
    for solution in (found, *loaded):
        assert_allclose(solution.q(states), expected.q(states), rtol=1e-6)
    assert_allclose(loaded[0].value(states), expected.value(states), rtol=1e-6)
    assert not [path for path in tmp_path.rglob("*.json") if "cuda" in path.read_text()]


VARIANTS = [
    (PROBLEM, {"evaluation": da.LSTD(), "backup": da.Entropy(temperature=1.0)}),
    (PROBLEM, {"evaluation": da.BRM()}),
    (PROBLEM, {"evaluation": da.Rollout(steps=3), "backup": da.KL(temperature=1.0)}),
    (PROBLEM, {"backup": da.MirrorDescent(temperature=1.0)}),
    (da.problems.Pursuit(), {}),
    (da.problems.Inventory(), {}),
    (da.problems.Growth(), {}),
]


def test_hints_and_a_kernel_of_ones_own_give_the_cpus_answer(few_probes):
    class Hinted(type(PROBLEM)):
        def known_reward(self, states, actions):
            return -30.0 * actions

        def afterstate(self, states, actions):
            return states * (actions == 0)[:, None]

    method = small(kernel=Own(lengthscale=0.4))
    found, expected = (
        da.solve(Hinted(), method, cluster=da.Local(), device=device) for device in ("cuda", "cpu")
    )
    assert_close(found.q([1.0, 7.0]), expected.q([1.0, 7.0]), 1e-4)


@slow
@pytest.mark.parametrize(("problem", "settings"), VARIANTS)
def test_every_backup_and_evaluation_gives_the_cpus_answer(few_probes, problem, settings):
    found, expected = (
        da.solve(problem, small(**settings), cluster=da.Local(), device=device)
        for device in ("cuda", "cpu")
    )
    states = problem.domain.states.sample(9, np.random.default_rng(0))
    assert_close(found.value(states), expected.value(states), 1e-4)


@slow
def test_the_default_method_gives_the_cpus_answer(few_probes):
    method = small(literal=False, iterations=4, basis=da.Nystrom(centers=small().basis.count))
    found, expected = (
        da.solve(PROBLEM, method, cluster=da.Local(), device=device) for device in ("cuda", "cpu")
    )
    assert found.history["precision"][0].as_py() == "float32"
    assert_close(found.q([1.0, 7.0]), expected.q([1.0, 7.0]), 1e-2)


@slow
@pytest.mark.ray
def test_a_private_ray_gives_each_worker_and_each_run_of_a_study_a_gpu(gpu, few_probes):
    method, cluster = small(iterations=1), da.Ray(address="local")
    expected = da.solve(PROBLEM, method, cluster=da.Local())
    found = da.solve(PROBLEM, method, cluster=cluster, device="cuda")
    assert found.history["threads"].to_pylist() == [gpu.count]
    assert_close(found.q([1.0, 7.0]), expected.q([1.0, 7.0]), 1e-6)
    errors = [
        da.sweep(PROBLEM, method, seeds=1, effort=0, **where)["sup_error"].to_numpy()
        for where in ({"cluster": cluster, "device": "cuda"}, {"cluster": da.Local()})
    ]
    assert_close(*errors, 1e-6)
    with pytest.raises(da.ClusterError, match=f"this machine has {gpu.count}"):
        da.solve(PROBLEM, method, cluster=cluster.replace(workers=gpu.count + 1), device="cuda")


def test_a_grid_never_leaves_the_gpu_idle_in_silence(tmp_path):
    method = da.AMPI(n=20_000, iterations=1, literal=True)
    with pytest.warns(UserWarning, match="leaves the GPU idle"):
        da.solve(PROBLEM, method, cluster=da.Local(), out=tmp_path, device="cuda")
    with pytest.raises(da.SettingsError, match="solution on a Grid"):
        da.load(tmp_path, device="cuda")
