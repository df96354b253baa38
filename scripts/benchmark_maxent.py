"""Measure what `maxent` costs: projection pairs, wall time, batching and memory.

Run `python scripts/benchmark_maxent.py [pairs] [time] [memory]` on a quiet machine. The default is all three.
"""

import argparse
import functools
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

import jaxpet as jp
from jaxpet.solvers.maximum_entropy import MaxEntWarning, expected_deviance, maxent

REPLICATES = 64


def brain_scan(total: float, background: float) -> tuple[jp.EmissionModel, jax.Array, float]:
    """A 128 x 128 brain in 128 x 128 bins, and its expected deviance. A background brings attenuation."""
    grid = jp.ImageGrid((128, 128), voxel_mm=2.0)
    phantom = jp.phantoms.brain(grid)
    projector = jp.projector(jp.ParallelBeam(views=128, bins=128, bin_mm=2.0), grid)
    model = jp.EmissionModel(projector, jp.attenuation_factors(projector, phantom.mu * (background > 0)))
    model = model.with_total_counts(total, phantom.activity, background)
    return model, phantom.activity, float(expected_deviance(model.mean(phantom.activity)).sum())


def error(image: jax.Array, reference: jax.Array) -> float:
    return float(jnp.linalg.norm(image - reference) / jnp.linalg.norm(reference))


def seconds(function: Callable[[], Any], repeats: int) -> float:
    """The best wall time, after a call that compiles."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return min(times[1:])


def pairs() -> None:
    print(
        "| Counts | Background | Pairs to 1e-3 | Pairs to stop | Error there | With the default bound |",
        end="",
    )
    print(" Error from the truth | EM's best (iteration) |\n" + "|---" * 8 + "|")
    for total in (1e5, 1e6, 1e7):
        for background in (0.0, 0.3):
            model, truth, bound = brain_scan(total, background)
            counts = model.sample(jax.random.key(0), truth)
            with jax.enable_x64(True):
                converged = maxent(model, counts.astype(float), bound, tolerance=1e-7)
                assert converged.status == jp.Status.OK
                reference = converged.image.astype(jnp.float32)
            result, default = maxent(model, counts, bound), maxent(model, counts)
            enough = int(result.pairs)
            with warnings.catch_warnings(action="ignore", category=MaxEntWarning):
                while error(maxent(model, counts, bound, max_pairs=enough - 1).image, reference) <= 1e-3:
                    enough -= 1
            record = functools.partial(lambda truth, it: jnp.linalg.norm(it.image - truth), truth)
            em = jp.mlem(model, counts, 300, record=record).history / jnp.linalg.norm(truth)
            print(
                f"| {total:.0e} | {background:.0%} | {enough} | {result.pairs} "
                f"| {error(result.image, reference):.0e} | {default.pairs} "
                f"| {error(default.image, truth):.3f} | {em.min():.3f} ({em.argmin() + 1}) |"
            )


def wall_time() -> None:
    print("| Counts | Background | EM iteration | Pair | Ratio | One run | Each of 64 | Ratio | EM's ratio |")
    print("|---" * 9 + "|")
    single = eqx.filter_jit(lambda model, counts, bound: maxent(model, counts, bound))
    batched = eqx.filter_jit(eqx.filter_vmap(single, in_axes=(None, 0, None)))
    em = eqx.filter_jit(lambda model, counts: jp.mlem(model, counts, 30).image)
    batched_em = eqx.filter_jit(eqx.filter_vmap(em, in_axes=(None, 0)))
    for total, background in ((1e6, 0.0), (1e6, 0.3), (1e7, 0.3)):
        model, truth, bound = brain_scan(total, background)
        keys = jax.random.split(jax.random.key(0), REPLICATES)
        counts = jax.vmap(model.sample, (0, None))(keys, truth)
        bound = jnp.float32(bound)
        used = batched(model, counts, bound).pairs
        # Thirty iterations, the sensitivity and the last entry of the history make 31 pairs.
        iteration = seconds(functools.partial(em, model, counts[0]), 10) / 31
        pair = seconds(functools.partial(single, model, counts[0], bound), 10) / used[0]
        one = pair * used.mean()
        each = seconds(functools.partial(batched, model, counts, bound), 2) / REPLICATES
        each_em = seconds(functools.partial(batched_em, model, counts), 2) / REPLICATES / 31
        print(
            f"| {total:.0e} | {background:.0%} | {1e3 * iteration:.2f} ms | {1e3 * pair:.2f} ms "
            f"| {pair / iteration:.2f} | {1e3 * one:.0f} ms | {1e3 * each:.0f} ms "
            f"| {each / one:.2f} | {each_em / iteration:.2f} |"
        )


def memory() -> None:
    """What XLA plans for a whole clinical reconstruction, fallbacks included. Nothing is run."""
    geometry = jp.SinogramGeometry(jp.scanners.mmr(), radial_bins=344, span=11, max_ring_difference=60)
    grid = jp.ImageGrid((127, 285, 285), voxel_mm=(2.03125, 2.08626, 2.08626))
    projector = jp.projector(geometry, grid)
    sinogram = jax.ShapeDtypeStruct(geometry.shape, jnp.float32)

    def solve(solver: Callable[..., Any], projector: Any, counts: Any, factors: Any, background: Any) -> Any:
        return solver(jp.EmissionModel(projector, factors, background), counts)

    for solver in (jp.mlem, maxent):
        compiled = jax.jit(functools.partial(solve, solver)).lower(projector, *[sinogram] * 3).compile()
        plan: Any = compiled.memory_analysis()
        peak = plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes
        sinograms = peak / (4 * math.prod(geometry.shape))
        print(
            f"{solver.__name__} on {geometry.shape} bins: {peak / 1e9:.1f} GB, or {sinograms:.1f} sinograms"
        )


if __name__ == "__main__":
    parts = {"pairs": pairs, "time": wall_time, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*parts, []])
    for name in parser.parse_args().parts or parts:
        parts[name]()
