"""What can be known of the CUDA path with no GPU: its simulation, its PTX, and its refusals."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba import cuda
from typer.testing import CliRunner

import distampi as da
import toys
from distampi import cli
from distampi.cuda import tiles
from distampi.data.simulated import Simulated
from distampi.rkhs import devices
from distampi.runtime.ray.jobs import entrypoint
from distampi.runtime.starting import open_pool
from faults import started
from test_cuda_device import PROBLEM, SIMULATED, Own, has_gpu, small

HERE = Path(__file__).parent
KERNELS = tiles.forward, tiles.adjoint, tiles.matrix
without_gpu = pytest.mark.skipif(has_gpu(), reason="there is a GPU")
not_simulated = pytest.mark.skipif(SIMULATED, reason="this process is the simulator")


@not_simulated
def test_the_simulator_passes_the_tests_of_a_device():
    tests = [HERE / "test_cuda_device.py", HERE / "test_basis.py"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "cuda", *tests],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "no GPU" not in run.stdout  # nothing was skipped for want of one


#: Each kernel in each precision. The profiles, the axes and the sums take turns.
FORMULAS = [kernel.formula for kernel in toys.KERNELS]
SHAPES = zip(itertools.cycle(FORMULAS), [1, 3, 8, 21, 2, 8], [1, 3, 1, 8, 2, 4])
BUILDS = [
    (kernel, tiles.Tile.of(nu, dtype, dim, sums))
    for (dtype, kernel), (nu, dim, sums) in zip(
        itertools.product(["float32", "float64"], KERNELS), SHAPES, strict=True
    )
]
BUILDS += [(tiles.forward, tiles.Tile.of(FORMULAS[2], "float32", 8, 1))]
BUILDS += [(tiles.forward, tiles.Tile.of(Own().formula, t, 3, 1)) for t in ("float32", "float64")]
BUILDS += [(tiles.adjoint, tiles.Tile.of(FORMULAS[3], "float32", 8, 8))]


@not_simulated
@pytest.mark.parametrize("cc", [(8, 0), (9, 0)], ids=str)
@pytest.mark.parametrize(("kernel", "tile"), BUILDS, ids=lambda x: getattr(x, "__name__", str(x)))
def test_every_kernel_compiles_to_lean_ptx(kernel, tile, cc):
    source = kernel(tile)
    ptx, _ = cuda.compile_ptx(source.function, source.signature, cc=cc)
    assert f".target sm_{cc[0]}{cc[1]}" in ptx
    assert ".local" not in ptx  # every array of a thread is in registers
    assert not re.search(r"\bcall\b", ptx)
    if kernel is not tiles.matrix:
        assert ptx.count("bar.sync") == 1
        assert int(re.search(r"\.shared .*\[(\d+)\]", ptx)[1]) <= 48 * 2**10
    if tile.dtype == "float32" and kernel is not tiles.matrix:
        innermost = re.findall(r"(\$L__\w+):([^$]*)bra\s+\1;", ptx)
        loops = [body for _, body in innermost if "ex2.approx.ftz.f32" in body]
        assert loops
        assert tile.dim < 3 or "ld.shared.v4" in "".join(loops)
        assert not re.search(r"\.f64|atom|\.global|div\.(?!approx)|st\.", "".join(loops))


def test_a_tile_shrinks_to_fit_in_shared_memory_or_is_refused():
    assert tiles.Tile.of("", "float64", 184, 99).threads == 32
    with pytest.raises(da.SettingsError, match="185 dimensions"):
        tiles.Tile.of("", "float64", 185, 99)


@without_gpu
def test_with_no_gpu_every_entry_refuses(tmp_path):
    calls = [
        lambda: da.solve(PROBLEM, small(), cluster=da.Local(), device="cuda"),
        lambda: da.sweep(PROBLEM, small(), seeds=1, cluster=da.Local(), device="cuda"),
        lambda: da.load(HERE / "data" / "format-1", device="cuda"),
    ]
    for call in calls:
        with pytest.raises(da.SettingsError, match=r"device='cuda' .*(GPU|CuPy)"):
            call()
    config = tmp_path / "run.toml"
    tables = '[problem]\nkind = "replacement"\n[method]\nn = 1000\n[cluster]\nkind = "local"\n'
    commands = [("solve", ""), ("evaluate", "", "run"), ("study", "[study]\nseeds = 1")]
    for command, more, *words in commands:
        for line, option in [('device = "cuda"\n', []), ("", ["--device", "cuda"])]:
            config.write_text(line + tables + more)
            result = CliRunner().invoke(cli.app, [command, str(config), *words, *option])
            assert isinstance(result.exception, devices.NoGpuError)


@without_gpu
def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    with pytest.raises(da.SettingsError, match=r"pip install 'distampi\[cuda\]'"):
        devices.require("cuda")


@pytest.mark.parametrize(
    ("settings", "device", "message"),
    [
        ({}, "gpu", "must be 'cpu' or 'cuda'; got 'gpu'"),
        ({"basis": da.Grid()}, "cuda", "CPUs only"),
        ({"kernel": da.Matern(nu=2)}, "cuda", "CPUs only"),
    ],
)
def test_a_device_that_would_compute_nothing_is_refused(settings, device, message):
    for entry in (da.solve, da.sweep):
        with pytest.raises(da.SettingsError, match=message):
            entry(PROBLEM, da.AMPI(n=1000, **settings), cluster=da.Local(), device=device)


def test_a_job_gets_the_device():
    assert entrypoint(Path("a.toml"), {}, "/run", device="cuda").endswith(
        "--out=/run --device=cuda"
    )


@pytest.mark.ray
@without_gpu
def test_a_head_without_a_gpu_drives_workers_that_have_one(caplog):
    import ray

    workers = {"env_vars": {"NUMBA_ENABLE_CUDASIM": "1"}}
    options = {"num_cpus": 2, "num_gpus": 1, "object_store_memory": 2**28, "runtime_env": workers}
    method = small(n=101, iterations=1, basis=da.Nystrom(centers=3, tolerance=0.01))
    started(ray.init, "local", include_dashboard=False, **options)
    try:
        with (
            pytest.raises(da.ClusterError, match=r"2 workers of 1 CPU and 1 GPU each; .* for 1"),
            open_pool(da.Ray(workers=2, wait=0.1), Simulated(PROBLEM), device="cuda"),
        ):
            pass
        found = da.solve(PROBLEM, method, cluster=da.Ray(), device="cuda")
    finally:
        ray.shutdown()
    assert "only the workers use GPUs" in caplog.text
    assert (found.device, found.history["threads"].to_pylist()) == ("cpu", [1])
    expected = da.solve(PROBLEM, method, cluster=da.Local())
    np.testing.assert_allclose(found.q([1.0, 7.0]), expected.q([1.0, 7.0]), rtol=1e-6)
