"""Lowering for accelerators, which needs none. It does not show that the code runs on them."""

import functools

import jax
import numpy as np
import optax
import pytest
import scipy.sparse
from devices.problems import GRID, sinogram, tof_scan

import jaxpet as jp

VOLUME, TOF = jp.ImageGrid((3, 6, 6), 4.0), jp.TOF(3, 20.0, 30.0)
SCANNER = jp.Scanner.cylinder(radius_mm=30, crystals_per_ring=12, rings=2, ring_spacing_mm=4.0)
ENDS = np.random.default_rng(0).uniform(-20, 20, (2, 9, 3))
PRIOR = jp.priors.RelativeDifference(GRID, beta=0.1, epsilon=0.01)


def pair(make_operator):
    def problem():
        A = make_operator()
        return lambda x: A.T(A(x)), np.ones(A.in_shape, np.float32)

    return problem


def solver(solve, scan=lambda: sinogram(dense=True)):
    def problem():
        model, counts, *others = scan()
        return lambda counts: solve(model, counts, *others).image, counts

    return problem


def network(kind):
    small = functools.partial(jp.nn.ConvNet, width=2)
    return solver(lambda *scan: kind(2, 1, network=small, start_iterations=0, key=jax.random.key(0))(*scan))


PROBLEMS = {
    "parallel beam": pair(lambda: sinogram()[0].operator),
    "sinogram": pair(lambda: jp.projector(jp.SinogramGeometry(SCANNER, radial_bins=5), VOLUME)),
    "tof sinogram": pair(lambda: jp.projector(jp.SinogramGeometry(SCANNER, radial_bins=5, tof=TOF), VOLUME)),
    "bin by bin": pair(
        lambda: jp.projectors.bin_lines.BinProjector.of(
            jp.SinogramGeometry(SCANNER, radial_bins=5), VOLUME, np.arange(4), np.arange(5)
        )
    ),
    "tof events": pair(lambda: jp.projector(jp.Lines(*ENDS, TOF, np.arange(9) % 3), VOLUME)),
    "sparse matrix": pair(lambda: jp.MatrixOperator(scipy.sparse.eye_array(8))),
    "sparse views": pair(lambda: jp.MatrixOperator(scipy.sparse.eye_array(8)).take_views(np.arange(2))),
    "mlem": solver(jp.mlem),
    "osem": solver(lambda *scan: jp.osem(*scan, 2)),
    "sharded osem": solver(lambda model, counts: jp.osem(jp.shard(model), counts, 2)),
    "maxent": solver(jp.maxent),
    "svrg": solver(lambda *scan: jp.map_estimate(*scan, PRIOR)),
    "bsrem": solver(lambda *scan: jp.map_estimate(*scan, PRIOR, method=jp.solvers.BSREM())),
    "optax": solver(lambda *scan: jp.map_estimate(*scan, PRIOR, method=optax.adam(0.1))),
    "mlaa": solver(functools.partial(jp.mlaa, total_activity=1.0), tof_scan),
    "fbp": solver(lambda *scan: jp.fbp(*scan, jp.ParallelBeam(10, 15, 4.0), GRID)),
    "unrolled em": network(jp.nn.UnrolledEM),
    "primal dual": network(jp.nn.LearnedPrimalDual),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_lowers_for_cuda_and_tpu(name):
    function, argument = PROBLEMS[name]()
    exported = jax.export.export(jax.jit(function), platforms=("cuda", "tpu"))(argument)
    assert exported.platforms == ("cuda", "tpu")
    assert exported.out_avals[0].dtype == np.float32


def test_the_tuning_that_an_accelerator_gets_lowers_too(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    # Projectors and traced kernels are cached, and this grid is used nowhere else.
    A = jp.projector(jp.SinogramGeometry(SCANNER, radial_bins=5, tof=TOF), jp.ImageGrid((3, 5, 7), 4.0))
    function, image = pair(lambda: A)()
    exported = jax.export.export(jax.jit(function), platforms=("cuda", "tpu"))(image)
    assert "optimization_barrier" not in exported.mlir_module()
