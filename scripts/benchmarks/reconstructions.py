"""Whole reconstructions: an OSEM pass in 3D, and EM-ML in 2D."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from benchmarks.cases import Case, probe_images
from benchmarks.timing import Rival, Row, compiled, difference, peak_gb, side_by_side, timed

import jaxpet as jp

Map = Callable[[np.ndarray], np.ndarray]
ITERATIONS = 20


def numpy_em(
    forward: Map, back: Map, counts: np.ndarray, factors: Any, background: Any, image: np.ndarray, steps: int
) -> np.ndarray:
    """The loop that a peer's user would write, its sensitivity included."""
    sensitivity = back(np.ascontiguousarray(np.broadcast_to(factors, counts.shape), np.float32))
    seen = sensitivity > 0
    for _ in range(steps):
        correction = back(factors * counts / (factors * forward(image) + background))
        image = np.where(seen, image * correction / np.where(seen, sensitivity, 1), image)
    return image


def osem_pass(case: Case, peer_subsets: int | None, peer_class: Any, rounds: int) -> Iterator[Row]:
    """One pass with its sensitivities. The peer does the first `peer_subsets` subsets, or all."""
    geometry, rng, subsets = case.geometry(), np.random.default_rng(2), case.subsets
    factors, background = (jnp.asarray(0.5 + rng.random(geometry.shape, np.float32)) for _ in range(2))
    counts = jnp.asarray(rng.integers(8, size=geometry.shape, dtype=np.uint8), jnp.float32)
    start = (probe_images(case.grid)["noise"] > 0) * np.float32(0.01)
    model, set_up = timed(lambda: jp.EmissionModel(jp.projector(geometry, case.grid), factors, background))
    run, compiling = compiled(lambda *args: jp.osem(*args[:2], subsets, 1, args[2]), model, counts, start)
    result = jax.block_until_ready(run())
    peak, differences, peer_seconds = peak_gb(), (), None
    seconds, _ = side_by_side(run, None, min(rounds, 2))
    if peer_class:
        done, peer_seconds, theirs, ours = peer_subsets or subsets, 0.0, start.T.copy(), start
        for q in range(done):
            peer = peer_class.of_sinogram(geometry.subset(q, subsets), case.grid)
            data = [peer.data(np.asarray(part[:, q::subsets])) for part in (counts, factors, background)]
            theirs, spent = timed(functools.partial(numpy_em, peer.forward, peer.back, *data, theirs, 1))
            peer_seconds += spent * subsets / done
            if peer_subsets:
                ours = jp.em_step(model.subset(q, subsets), counts[:, q::subsets], ours)
        differences = (difference(ours if peer_subsets else result.image, theirs.T),)
    yield Row("pass", seconds, peer_seconds, set_up, compiling, peak, differences)


def em_2d(replicates: int, peer_class: Any, rounds: int) -> Iterator[Row]:
    geometry, grid = jp.ParallelBeam(180, 185, 2.0), jp.ImageGrid((128, 128), 2.0)
    model, set_up = timed(lambda: jp.EmissionModel(jp.projector(geometry, grid), background=1.0))
    truth, keys = probe_images(grid)["noise"], jax.random.split(jax.random.key(0), replicates)
    counts, start = jax.vmap(lambda key: model.sample(key, truth))(keys), (truth > 0).astype(np.float32)

    def solve(model: jp.EmissionModel, counts: jax.Array) -> jp.Reconstruction:
        return jax.vmap(lambda one: jp.mlem(model, one, ITERATIONS, start))(counts)

    run, compiling = compiled(solve, model, counts)
    images, counts, one = run().image, np.asarray(counts), np.float32(1)
    peak, name = peak_gb(), f"{ITERATIONS} iterations"
    if peer_class:
        # Each replicate is one more call to the peer, so four stand for all.
        peer, some = peer_class.of_sinogram(geometry, grid), counts[:4]

        def on_peer() -> list[np.ndarray]:
            return [
                numpy_em(peer.forward, peer.back, y, one, one, peer.image(start), ITERATIONS) for y in some
            ]

        differences = (difference(peer.image(np.asarray(images[0])), on_peer()[0]),)
        times = side_by_side(run, Rival([on_peer], len(some) / replicates), rounds)
        yield Row(name, *times, set_up, compiling, peak, differences)

    matrix = _joseph_matrix(geometry, grid)
    columns = (counts.reshape(replicates, -1).T.copy(), one, one, start.reshape(-1, 1).repeat(replicates, 1))
    on_scipy = functools.partial(numpy_em, matrix.dot, matrix.T.tocsr().dot, *columns, ITERATIONS)
    differences = (difference(images.reshape(replicates, -1).T, on_scipy()),)
    times = side_by_side(run, Rival([on_scipy]), rounds)
    yield Row(f"{name}, against SciPy CSR", *times, set_up, compiling, peak, differences)


def _joseph_matrix(geometry: jp.ParallelBeam, grid: jp.ImageGrid) -> scipy.sparse.csr_array:
    """The same system matrix, for a square grid."""
    size, voxel_mm = grid.shape[0], grid.voxel_mm[0]
    start, end = ((point.reshape(-1, 2) - grid.origin_mm) / voxel_mm for point in geometry.endpoints())
    along_x = np.diff(np.abs(end - start).round(6), axis=1) > 0
    (a0, b0), (a1, b1) = (np.hsplit(np.where(along_x, point[:, ::-1], point), 2) for point in (start, end))
    slope, step = (b1 - b0) / (a1 - a0), np.arange(size)
    across = b0 + slope * (step - a0)
    near = np.floor(across) + np.arange(2)[:, None, None]
    weight = (1 - np.abs(across - near)) * np.hypot(1, slope) * voxel_mm
    kept = (near >= 0) & (near < size) & (weight > 1e-9)
    pixel = np.where(along_x, near * size + step, step * size + near).astype(np.int32)
    entries = (np.nonzero(kept)[1].astype(np.int32), pixel[kept])
    return scipy.sparse.csr_array((weight[kept].astype(np.float32), entries), (len(start), size**2))
