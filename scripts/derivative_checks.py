"""Measure the accuracy and cost of derivatives through EM, and what they and MLAA recover.

Run `taskset -c 0 python scripts/derivative_checks.py [accuracy] [cost] [motion] [mlaa]`. The default is all.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.ndimage

import jaxpet as jp

Inputs = dict[str, jax.Array]
ITERATIONS = 100
SCANNER_FWHM_MM = 6.0


def accuracy() -> None:
    """The checks of tests/test_derivatives.py on the 3D time-of-flight projectors, which compile slowly."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from differences import SOLVERS, errors, not_finite

    for kind, solver in itertools.product(("sinogram", "events"), SOLVERS):
        with jax.enable_x64(True):
            found = errors(kind, solver)
        print(f"{solver}, {kind}:", ", ".join(f"{name} {np.max(pair):.0e}" for name, pair in found.items()))
        print("  not finite in float32:", not_finite(kind, solver) or "nothing", flush=True)


def seconds(compiled: Callable[..., Any], *inputs: Any) -> float:
    def once() -> float:
        start = time.process_time()
        jax.block_until_ready(compiled(*inputs))
        return time.process_time() - start

    return min(once() for _ in range(3))


def gradient_cost(label: str, geometry: Any, grid: jp.ImageGrid, free: Inputs) -> None:
    """Time a run and its gradient by `free`, in which None stands for the scan's own value."""
    phantom, fixed = jp.phantoms.brain(grid), jp.projector(geometry, grid)
    ones = jnp.ones(fixed.out_shape)
    counts = np.float32(np.random.default_rng(0).poisson(0.05 * fixed(phantom.activity) + 1))
    scan = {"projector": fixed, "counts": counts, "mu": phantom.mu, "efficiencies": ones, "background": ones}
    free = {name: scan[name] if value is None else value for name, value in free.items()}

    def loss(free: Inputs, scan: dict[str, Any], iterations: int) -> jax.Array:
        given = scan | free
        operator = jp.projector(jp.Lines(*given["ends"]), grid) if "ends" in given else given["projector"]
        factors = given["efficiencies"] * jp.attenuation_factors(operator, given["mu"])
        if "fwhm_mm" in given:
            operator @= jp.GaussianBlur(grid, given["fwhm_mm"])
        if "pose" in given:
            operator @= jp.RigidMotion(grid, given["pose"][: grid.ndim], given["pose"][grid.ndim :])
        model = jp.EmissionModel(operator, factors, given["background"])
        return (jp.mlem(model, given["counts"], iterations).image ** 2).sum()

    run, gradient, shorter = (
        jax.jit(function, static_argnums=2).lower(free, scan, iterations).compile()
        for function, iterations in ((loss, ITERATIONS), *((jax.grad(loss), ITERATIONS // n) for n in (1, 2)))
    )
    memory = [compiled.memory_analysis().temp_size_in_bytes for compiled in (gradient, shorter)]
    images = (memory[0] - memory[1]) / (ITERATIONS // 2) / phantom.activity.nbytes
    run_s, gradient_s = seconds(run, free, scan), seconds(gradient, free, scan)
    print(
        f"{label}: run {run_s:.2f} s, gradient {gradient_s / run_s:.1f} runs and {images:.2f} images an "
        f"iteration (a sinogram is {counts.size / phantom.activity.size:.1f})",
        flush=True,
    )


def small_scanner() -> jp.SinogramGeometry:
    scanner = jp.Scanner.cylinder(radius_mm=200.0, crystals_per_ring=96, rings=8, ring_spacing_mm=12.0)
    return jp.SinogramGeometry(scanner, radial_bins=41)


def cost() -> None:
    grid, beam = jp.ImageGrid((128, 128), 2.0), jp.ParallelBeam(180, 185, 2.0)
    terms: dict[str, Any] = dict.fromkeys(("counts", "mu", "efficiencies", "background"))
    terms["fwhm_mm"] = jnp.float32(4)
    gradient_cost("2D, counts to blur", beam, grid, terms)
    gradient_cost("2D, motion", beam, grid, {"pose": jnp.array([1.8, -2.4, 2])})
    gradient_cost("3D, counts to blur", small_scanner(), jp.ImageGrid((15, 40, 40), 6.0), terms)
    ends = np.float32(jp.ParallelBeam(90, 65, 4.0).endpoints()).reshape(2, -1, 2)
    gradient_cost("2D lines, end points", jp.Lines(*ends), jp.ImageGrid((64, 64), 4.0), {"ends": ends})


def recovered_motion(label: str, geometry: Any, grid: jp.ImageGrid, shift: tuple, angles: tuple) -> None:
    """Fit the counts of a moved head by moving its image at rest, or by moving the lines for "lines"."""
    # The scans see a finer phantom along moved lines, so they share no interpolation with the fit.
    fine = jp.ImageGrid([2 * n for n in grid.shape], [side / 2 for side in grid.voxel_mm])
    head, still = jp.phantoms.brain(fine), jp.phantoms.brain(grid)
    lines = jp.Lines(*np.float32(geometry.endpoints()).reshape(2, -1, grid.ndim))
    rng, projector, scans = np.random.default_rng(0), jp.projector(geometry, grid), []
    blur, activity = (
        jp.GaussianBlur(grid, SCANNER_FWHM_MM),
        jp.GaussianBlur(fine, SCANNER_FWHM_MM)(head.activity),
    )
    for true_motion in jp.RigidMotion(fine), jp.RigidMotion(fine, shift, angles):
        along = jp.projector(true_motion.inverse.move_lines(lines), fine)
        scans.append((jp.attenuation_factors(along, head.mu) * along(activity)).reshape(geometry.shape))
    scale = 2e6 / scans[0].sum()
    background = 5e5 / scans[0].size
    first, second = (rng.poisson(scale * trues + background) for trues in scans)
    model = jp.EmissionModel(
        projector @ blur, scale * jp.attenuation_factors(projector, still.mu), background
    )
    reconstructed = jp.mlem(model, first, 30, progress=False).image

    def misfit(pose: jax.Array, reference: jax.Array) -> jax.Array:
        moved = jp.RigidMotion(grid, pose[: grid.ndim], pose[grid.ndim :])
        seen = jp.projector(moved.inverse.move_lines(lines), grid) if "lines" in label else projector @ moved
        factors = scale * jp.attenuation_factors(seen, still.mu)
        mean = jp.EmissionModel(seen @ blur, factors, background).mean(reference)
        return jp.deviance(second.reshape(mean.shape), mean)

    optimiser, gradient = optax.adam(optax.cosine_decay_schedule(0.4, 40), b1=0.6), jax.jit(jax.grad(misfit))
    for name, reference in {"the true image": still.activity, "a first scan": reconstructed}.items():
        pose = jnp.zeros(len(shift + angles))
        state = optimiser.init(pose)
        for _ in range(40):
            change, state = optimiser.update(gradient(pose, reference), state)
            pose += change
        mm, degrees = map(np.linalg.norm, np.split(np.asarray(pose) - (shift + angles), [grid.ndim]))
        print(f"{label}, from {name}: off by {mm:.3f} mm and {degrees:.3f} degrees", flush=True)


def motion() -> None:
    grid, beam = jp.ImageGrid((80, 80), 3.0), jp.ParallelBeam(96, 81, 3.0)
    recovered_motion("2D, image", beam, grid, (1.8, -2.4), (2.0,))
    recovered_motion("2D, lines", beam, grid, (1.8, -2.4), (2.0,))
    scanner = jp.Scanner.cylinder(radius_mm=200.0, crystals_per_ring=160, rings=24, ring_spacing_mm=8.0)
    geometry = jp.SinogramGeometry(scanner, radial_bins=61, max_ring_difference=1)
    for shape, voxel_mm in ((96, 110, 88), 2.0), ((56, 60, 48), 4.0):
        label, grid = f"3D, {voxel_mm:g} mm, image", jp.ImageGrid(shape, voxel_mm)
        recovered_motion(label, geometry, grid, (1, 2, -2), (4 / 3, -2 / 3, 4 / 3))


def mlaa() -> None:
    grid, beam = jp.ImageGrid((88, 88), 4.0), jp.ParallelBeam(96, 89, 4.0, jp.TOF(13, 28.0, 60.0))
    phantom, timed = jp.phantoms.nema(grid), jp.projector(beam, grid)
    lines = jp.projector(beam.with_tof(None), grid)
    surviving = jp.attenuation_factors(lines, phantom.mu)
    scan = jp.EmissionModel(timed, surviving).with_total_counts(5e6, phantom.activity, 0.2)
    counts = scan.sample(jax.random.key(0), phantom.activity)
    model = jp.EmissionModel(timed, scan.factors / surviving, scan.background)
    water = scipy.ndimage.binary_erosion(phantom.regions["background"], iterations=2)
    y, x = np.ix_(*grid.axes_mm())
    regions = {"centre": water & (np.hypot(y, x) < 60), "rim": water & (np.hypot(y, x) > 90)}
    regions |= {name: phantom.regions[name] for name in ("sphere_37mm", "sphere_28mm")}
    total, outline = {"total_activity": phantom.activity.sum()}, {"support": phantom.mu > 0}
    tissue = {"tissue": water & (x < -80)}
    for known in total, total | outline, tissue | outline:
        result = jp.mlaa(model, counts, lines, **known, progress=False)
        ratios = {name: result.image[at].mean() / phantom.activity[at].mean() for name, at in regions.items()}
        ratios["mu of water"] = result.mu[water].mean() / phantom.mu[water].mean()
        print(" and ".join(known), ", ".join(f"{name} {ratio - 1:+.1%}" for name, ratio in ratios.items()))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, cost, motion, mlaa)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}: choose from {', '.join(parts)}")
    for name in chosen:
        parts[name]()
