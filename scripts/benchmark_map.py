"""Measure `map_estimate`: its passes to converge, their cost, its gradient's memory, and its predicted noise.

python scripts/benchmark_map.py                every part; about 6 CPU-minutes
python scripts/benchmark_map.py cost noise     some parts

The references from SciPy are kept in build/map-references. Delete them after changing a problem.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.ndimage import binary_erosion
from scipy.optimize import Bounds, minimize

import jaxpet as jp
from jaxpet.diagnostics.metrics import petric_criteria
from jaxpet.solvers import BSREM, Iterate

REFERENCES = Path(__file__).parents[1] / "build" / "map-references"
PASSES = 25
REGIONS = ("sphere", "lung", "hot", "cold", "ventricles", "putamen", "thalamus")


class Case(NamedTuple):
    """`strength` is beta over the mean sensitivity in the object."""

    phantom: str
    counts: float
    strength: float
    kappa: bool = False

    def __str__(self) -> str:
        return f"{self.phantom}-{self.counts:.0e}-{self.strength:g}"


CASES = [
    Case("brain", 1e6, 2e-2),
    Case("brain", 1e6, 3e-3),
    Case("nema", 1e7, 1e-3, True),
    Case("brain", 1e8, 2e-4),
]


class Scan(NamedTuple):
    model: jp.EmissionModel
    counts: Array
    prior: jp.priors.Prior
    start: Array
    phantom: jp.phantoms.Phantom


def simulate(case: Case, geometry: jp.SinogramGeometry | jp.ParallelBeam, grid: jp.ImageGrid) -> Scan:
    phantom, lines = getattr(jp.phantoms, case.phantom)(grid), jp.projector(geometry, grid)
    model = jp.EmissionModel(
        lines @ jp.GaussianBlur(grid, 1.25 * grid.voxel_mm[-1]), jp.attenuation_factors(lines, phantom.mu)
    ).with_total_counts(case.counts, phantom.activity, background_fraction=0.3)
    counts, inside = model.sample(jax.random.key(1), phantom.activity), np.asarray(phantom.mu > 0)
    start, kappa = jp.osem(model, counts, 8, 2, progress=False).image, jnp.ones(grid.shape)
    if case.kappa:
        kappa = jnp.sqrt(model.backproject(counts / model.mean(start) ** 2 * model.project(kappa)))
        kappa /= kappa[inside].mean()
    beta = case.strength * model.sensitivity()[inside].mean()
    prior = jp.priors.RelativeDifference(grid, beta, epsilon=1e-3 * start.max(), kappa=kappa)
    return Scan(model, counts, prior, start, phantom)


@functools.cache
def scan_3d(case: Case) -> Scan:
    radius, side = (330.0, 6.0) if case.phantom == "nema" else (220.0, 4.0)
    scanner = jp.Scanner.cylinder(radius_mm=radius, crystals_per_ring=288, rings=6, ring_spacing_mm=8.0)
    geometry = jp.SinogramGeometry(scanner, radial_bins=101)
    return simulate(case, geometry, jp.ImageGrid((11, 56, 56), (4.0, side, side)))


@eqx.filter_jit
def loss_and_gradient(scan: Scan, image: Array) -> tuple[Array, Array]:
    mean = scan.model.mean(image)
    counts = scan.counts.astype(image.dtype)
    loss = scan.prior(image) - jp.log_likelihood(counts, mean)
    return loss, scan.model.backproject(1 - counts / mean) + scan.prior.gradient(image)


def reference(case: Case) -> Array:
    """The maximum by L-BFGS-B in float64, on rescaled voxels, to a change of 1e-11 or 600 iterations."""
    path = REFERENCES / f"{case}.npy"
    if not path.exists():
        scan = scan_3d(case)
        sensitivity, level = scan.model.sensitivity(), scan.start[scan.phantom.mu > 0].mean()
        curvature = jnp.maximum(sensitivity, 1e-3 * sensitivity.max()) / (scan.start + 0.3 * level)
        unit = np.asarray(curvature + scan.prior.curvature(scan.start + 0.1 * level), float) ** -0.5

        def scaled(voxels: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = loss_and_gradient(scan, jnp.asarray(voxels.reshape(unit.shape) * unit))
            return float(loss), (np.asarray(gradient) * unit).ravel()

        start, options = (np.asarray(scan.start) / unit).ravel(), {"ftol": 1e-11, "gtol": 0, "maxiter": 600}
        with jax.enable_x64(True):
            found = minimize(
                scaled, start, (), "L-BFGS-B", True, bounds=Bounds(1e-9, np.inf), options=options
            )
        print(f"Reference for {case}: {found.nfev} evaluations, {found.message}")
        REFERENCES.mkdir(parents=True, exist_ok=True)
        np.save(path, found.x.reshape(unit.shape) * unit)
    return jnp.asarray(np.load(path), jnp.float32)


def image_of(iterate: Iterate) -> Array:
    return iterate.image


@jax.jit
def worst_errors(images: Array, *criteria: object) -> Array:
    return jax.vmap(lambda image: petric_criteria(image, *criteria).worst)(images)


def errors(case: Case, **options: object) -> np.ndarray:
    """After each pass, the largest error as a multiple of PETRIC's limit."""
    model, counts, prior, _, phantom = scan_3d(case)
    background = binary_erosion(phantom.regions["background" if case.phantom == "nema" else "white_matter"])
    regions = {name: mask for name, mask in phantom.regions.items() if name.startswith(REGIONS)}
    options = {"passes": PASSES, "tolerance": 0, "record": image_of, "progress": False} | options
    images = jp.map_estimate(model, counts, prior, **options).history
    return np.asarray(worst_errors(images, reference(case), phantom.mu > 0, background, regions))


def passes_needed(errors: np.ndarray) -> str:
    """The first pass from which the criteria always hold."""
    needed = np.flatnonzero([True, *(errors > 1)])[-1] + 1
    return str(needed) if needed <= PASSES else f"> {PASSES}"


def svrg() -> None:
    print("| Problem | Passes needed | From OSEM | Passes taken by default | Error then |")
    for case in CASES:
        cold, warm = errors(case), errors(case, init=scan_3d(case).start)
        taken = int(jp.map_estimate(*scan_3d(case)[:3], progress=False).iterations)
        error = errors(case, passes=taken)[-1]
        print(f"| {case} | {passes_needed(cold)} | {passes_needed(warm)} | {taken} | {error:.2f} |")


def bsrem() -> None:
    print(f"| Problem | Passes of the best BSREM | Its error at {PASSES} | Subsets, step, decay |")
    settings = [*itertools.product([8], [1, 2], [0, 0.1]), *itertools.product([24], [1, 2], [0.03, 0.2, 1])]
    for case in CASES:
        runs = {setting: errors(case, method=BSREM(*setting)) for setting in settings}
        best = min(runs, key=lambda setting: ((runs[setting] > 1).sum(), runs[setting][-1]))
        print(f"| {case} | {passes_needed(runs[best])} | {runs[best][-1]:.2f} | {best} |")


def cost() -> None:
    model, counts, prior, *_ = scan_3d(CASES[0])
    runs: dict[str, Callable[[], jp.Reconstruction]] = {
        "OSEM": lambda: jp.osem(model, counts, 24, 10, progress=False),
        "MAP": lambda: jp.map_estimate(model, counts, prior, 10, tolerance=0, progress=False),
    }
    best = dict.fromkeys(runs, np.full(2, np.inf))
    for _, (name, run) in itertools.product(range(6), runs.items()):
        before = np.array([time.perf_counter(), time.process_time()])
        run().image.block_until_ready()
        best[name] = np.minimum(best[name], np.array([time.perf_counter(), time.process_time()]) - before)
    print(f"10 passes of 24 subsets, wall and CPU seconds: {best}; ratio {best['MAP'] / best['OSEM']}")


def scan_2d() -> Scan:
    return simulate(Case("brain", 5e5, 2e-2), jp.ParallelBeam(60, 52, 5.0), jp.ImageGrid((48, 48), 5.0))


def memory() -> None:
    model, counts, prior, *_ = scan_2d()
    for passes in (50, 1000):
        total = jax.grad(lambda y, passes=passes: jp.map_estimate(model, y, prior, passes).image.sum())
        size = jax.jit(total).lower(counts).compile().memory_analysis().temp_size_in_bytes
        print(f"Gradient after {passes} passes: {size} bytes of working memory")


def noise() -> None:
    model, _, prior, _, phantom = scan_2d()
    regions = {name: mask for name, mask in phantom.regions.items() if name.startswith((*REGIONS, "white"))}
    scans = jax.lax.map(
        lambda key: model.sample(key, phantom.activity), jax.random.split(jax.random.key(2), 1000)
    )
    images = np.asarray(jax.lax.map(lambda y: jp.map_estimate(model, y, prior).image, scans, batch_size=40))
    predicted = [jp.uncertainty.linearised_std(model, scans[i], prior, images[i], regions) for i in range(20)]
    print("| Region | Voxels | 1,000 replicates | Linearised over that, first scan | Range in 20 scans |")
    for name, mask in regions.items():
        true = images[:, np.asarray(mask)].mean(axis=1).std(ddof=1)
        ratios = np.array([one[name] for one in predicted]) / true
        spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
        print(f"| {name} | {mask.sum()} | {true:.4f} | {ratios[0]:.2f} | {spread} |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (svrg, bsrem, cost, memory, noise)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"There is no part {unknown.pop()}. Choose from {', '.join(parts)}.")
    for name in chosen:
        parts[name]()
