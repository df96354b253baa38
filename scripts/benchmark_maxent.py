"""Measure what `maxent` costs: projection pairs, the default bound, wall time, batching and memory.

Run `python scripts/benchmark_maxent.py [pairs] [levels] [time] [memory]`, which are the default.
`clinical`, which needs 16 GB, runs only when it is named, and should be named alone.
"""

import argparse
import functools
import itertools
import math
import resource
import time
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxpet as jp
from jaxpet.solvers.maximum_entropy import MaxEntWarning, expected_deviance, maxent

REPLICATES = 64


def brain_scan(total: float, background: float, side: int = 128) -> tuple[jp.EmissionModel, jax.Array, float]:
    """A brain in as many bins as voxels, and its expected deviance. A background brings attenuation."""
    grid = jp.ImageGrid((side, side), voxel_mm=256 / side)
    phantom = jp.phantoms.brain(grid)
    projector = jp.projector(jp.ParallelBeam(views=side, bins=side, bin_mm=256 / side), grid)
    model = jp.EmissionModel(projector, jp.attenuation_factors(projector, phantom.mu * (background > 0)))
    model = model.with_total_counts(total, phantom.activity, background)
    return model, phantom.activity, float(expected_deviance(model.mean(phantom.activity)).sum())


def error(image: jax.Array, reference: jax.Array) -> float:
    return float(jnp.linalg.norm(image - reference) / jnp.linalg.norm(reference))


def seconds(function: Callable[[jax.Array], Any], counts: jax.Array, repeats: int) -> tuple[float, Any]:
    """The best wall time, after a call that compiles, and the result."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = jax.block_until_ready(function(counts))
        times.append(time.perf_counter() - start)
    return min(times[1:]), result


def pairs() -> None:
    print("| Counts | Background | Pairs, bound given | Solver's error | Pairs by default ", end="")
    print("| Error from the truth | EM's best (iteration) |\n" + "|---" * 7 + "|")
    for total, background in itertools.product((1e5, 1e6, 1e7), (0.0, 0.3)):
        model, truth, bound = brain_scan(total, background)
        counts = model.sample(jax.random.key(0), truth)
        with jax.enable_x64(True):
            converged = maxent(model, counts.astype(float), bound, tolerance=1e-5)
            assert converged.status == jp.Status.OK
            reference = converged.image.astype(jnp.float32)
        result, default = maxent(model, counts, bound), maxent(model, counts)
        record = eqx.Partial(distance_from, truth)
        em = jp.mlem(model, counts, 200, record=record).history / jnp.linalg.norm(truth)
        print(
            f"| {total:.0e} | {background:.0%} | {result.pairs} | {error(result.image, reference):.0e} "
            f"| {default.pairs} | {error(default.image, truth):.3f} | {em.min():.3f} ({em.argmin() + 1}) |"
        )


def distance_from(truth: jax.Array, iterate: jp.solvers.Iterate) -> jax.Array:
    return jnp.linalg.norm(iterate.image - truth)


def levels() -> None:
    """The default bound over the truth's expected deviance, and the body's mean over that of `mlem`."""
    for background, total in itertools.product((0.0, 0.3), (20, 100, 300, 1e3, 1e4, 1e6, 1e9)):
        model, truth, expected = brain_scan(total, background, side=48)
        scans = [model.sample(key, truth) for key in jax.random.split(jax.random.key(0), 20)]
        results, fits = ([solve(model, counts) for counts in scans] for solve in (maxent, jp.mlem))
        ours, theirs = (np.mean([run.image[truth > 0] for run in runs]) for runs in (results, fits))
        bound, used = np.mean([(run.bound, run.pairs) for run in results], axis=0)
        print(
            f"{total:g} counts, {background:.0%} background: bound {bound / expected:.2f}, "
            f"body {ours / theirs:.2f}, {used:.0f} pairs, {sum(int(run.status == 0) for run in results)} OK"
        )


def wall_time() -> None:
    model, truth, bound = brain_scan(1e6, 0.3)
    counts = jax.vmap(model.sample, (0, None))(jax.random.split(jax.random.key(0), REPLICATES), truth)
    solvers = {
        "mlem": lambda model, counts: jp.mlem(model, counts, 24),
        "maxent": lambda model, counts: maxent(model, counts, bound),
    }
    print(f"| Solver | A pair | One run | Each of {REPLICATES} | Ratio |\n" + "|---" * 5 + "|")
    for name, solve in solvers.items():
        first, _ = seconds(functools.partial(jax.jit(solve), model), counts[0], 8)
        batch, results = seconds(functools.partial(jax.jit(jax.vmap(solve, (None, 0))), model), counts, 2)
        # EM's sensitivity and the last entry of its history make one more pair.
        used = results.pairs if name == "maxent" else results.iterations + 1
        pair = first / used[0]
        one, each = pair * used.mean(), batch / REPLICATES
        print(
            f"| `{name}` | {1e3 * pair:.2f} ms | {1e3 * one:.0f} ms "
            f"| {1e3 * each:.0f} ms | {each / one:.2f} |"
        )


def clinical_projector() -> jp.LinearOperator:
    geometry = jp.SinogramGeometry(jp.scanners.mmr(), radial_bins=344, span=11, max_ring_difference=60)
    grid = jp.ImageGrid((127, 285, 285), voxel_mm=(2.03125, 2.08626, 2.08626))
    return jp.projector(geometry, grid)


def clinical() -> None:
    """Run a few pairs of a clinical reconstruction. All its memory is allocated before the first."""
    projector = clinical_projector()
    random, shape = np.random.default_rng(0), projector.out_shape
    factors, background = (jnp.asarray(random.random(shape, np.float32) + 0.5) for _ in range(2))
    counts = jnp.asarray(random.poisson(np.linspace(1, 3, shape[-1]), shape).astype(np.float32))
    model = jp.EmissionModel(projector, factors, background)
    with warnings.catch_warnings(action="ignore", category=MaxEntWarning):
        result = maxent(model, counts, counts.size, max_pairs=4, progress=False)
    # Linux counts in KiB.
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{result.pairs} pairs, with a peak of {peak / 1e9:.1f} GB, or {peak / counts.nbytes:.1f} sinograms"
    )


def memory() -> None:
    """What XLA plans for a whole clinical reconstruction, every regime included. Nothing is run."""
    projector = clinical_projector()
    sinogram = jax.ShapeDtypeStruct(projector.out_shape, jnp.float32)

    def solve(solver: Callable[..., Any], projector: Any, counts: Any, factors: Any, background: Any) -> Any:
        return solver(jp.EmissionModel(projector, factors, background), counts)

    for solver in (jp.mlem, maxent):
        compiled = jax.jit(functools.partial(solve, solver)).lower(projector, *[sinogram] * 3).compile()
        plan: Any = compiled.memory_analysis()
        peak = plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes
        sinograms = peak / (4 * math.prod(projector.out_shape))
        print(f"{solver.__name__} plans {peak / 1e9:.1f} GB, or {sinograms:.1f} sinograms")


if __name__ == "__main__":
    parts = {"pairs": pairs, "levels": levels, "time": wall_time, "memory": memory, "clinical": clinical}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*parts, []])
    for name in parser.parse_args().parts or ("pairs", "levels", "time", "memory"):
        parts[name]()
