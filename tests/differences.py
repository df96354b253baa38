"""Tiny reconstructions as functions of everything in their model, and their derivatives by three methods."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxpet as jp

SOLVERS = {
    "mlem": functools.partial(jp.mlem, iterations=8),
    "osem": functools.partial(jp.osem, subsets=4, iterations=2),
}
KINDS = ("matrix", "lines", "sinogram", "events")
STEP = 1e-6


def problem(kind, solver):
    """Inputs in float64, and the image as a function of them. The last two kinds are 3D with TOF."""
    rng, tof = np.random.default_rng(0), jp.TOF(3, 20.0, 30.0)
    grid = jp.ImageGrid((6, 5) if kind in KINDS[:2] else (3, 6, 5), 8.0)
    scanner = jp.Scanner.cylinder(radius_mm=60.0, crystals_per_ring=12, rings=2, ring_spacing_mm=9.0)
    geometry = jp.SinogramGeometry(scanner, radial_bins=5, tof=tof)
    data = geometry.shape if kind == "sinogram" else (42,)
    lines = data[1:] or data
    matrix, bins = 4 * rng.random((42, 30)) * (rng.random((42, 30)) < 0.3), rng.integers(0, 3, 42)
    inputs = {
        "counts": rng.poisson(4.0, data) * (rng.random(data) < 0.6) * 1.0,
        "mu": rng.uniform(0.002, 0.01, grid.shape),
        "efficiencies": rng.uniform(0.8, 1.2, lines),
        "background": rng.uniform(0.2, 0.6, data),
        "fwhm_mm": rng.uniform(6, 9, grid.ndim),
        "shift_mm": rng.normal(0, 2, grid.ndim),
        "angles_deg": rng.normal(0, 3, 1 if grid.ndim == 2 else 3),
    }
    if kind in ("lines", "events"):
        middle, half = rng.normal(0, 7, (42, grid.ndim)), rng.normal(0, 25, (42, grid.ndim))
        inputs["ends"] = np.stack([middle - half, middle + half])

    def projectors(given):
        if kind == "matrix":
            return [jp.MatrixOperator(matrix, in_shape=grid.shape)] * 2
        if kind == "sinogram":
            return jp.projector(geometry, grid), jp.projector(geometry.with_tof(None), grid)
        plain = jp.projector(jp.Lines(*given["ends"]), grid)
        return plain if kind == "lines" else jp.projector(jp.Lines(*given["ends"], tof, bins), grid), plain

    def image(given):
        projector, without_tof = projectors(given)
        motion = jp.RigidMotion(grid, given["shift_mm"], given["angles_deg"])
        operator = projector @ jp.GaussianBlur(grid, given["fwhm_mm"]) @ motion
        factors = given["efficiencies"] * jp.attenuation_factors(without_tof, given["mu"])
        model = jp.EmissionModel(operator, factors, given["background"])
        if kind == "events":
            model = jp.ListModeModel(operator, model.sensitivity(factors.dtype), factors, model.background)
        return SOLVERS[solver](model, given["counts"]).image

    return inputs, image


def both_modes(image):
    """Compiles the image, its derivative along a direction, and the gradient of a weighted sum."""

    @jax.jit
    def run(inputs, direction):
        value, linear = jax.linearize(image, inputs)
        return value, linear(direction), jax.linear_transpose(linear, inputs)(_weights(value))[0]

    return run


def errors(kind, solver):
    """For each input, the relative errors of forward and reverse mode against float64 differences."""
    inputs, image = problem(kind, solver)
    run, rng, found = both_modes(image), np.random.default_rng(1), {}
    directions = {name: (name, rng.normal(size=x.shape) * np.abs(x)) for name, x in inputs.items()}
    directions["counts of 0"] = "counts", rng.random(inputs["counts"].shape) * (inputs["counts"] == 0)
    for label, (name, change) in directions.items():
        direction = {other: np.zeros_like(x) for other, x in inputs.items()} | {name: change}
        # Counts cannot fall below 0, so there the difference is one-sided, and also of second order.
        stencil = {0: -1.5, 1: 2, 2: -0.5} if label == "counts of 0" else {-1: -0.5, 1: 0.5}
        moved = {k: inputs | {name: inputs[name] + k * STEP * change} for k in stencil}
        expected = sum(share * np.asarray(run(moved[k], direction)[0]) for k, share in stencil.items()) / STEP
        _, forward, gradient = jax.device_get(run(inputs, direction))
        weighted = np.asarray(_weights(expected)) * expected
        found[label] = (
            np.linalg.norm(forward - expected) / np.linalg.norm(expected),
            abs(np.vdot(gradient[name], change) - weighted.sum()) / np.linalg.norm(weighted),
        )
    return found


def not_finite(kind, solver):
    """The hard float32 cases in which a value or a derivative is not finite."""
    inputs, image = problem(kind, solver)
    run, counts = both_modes(image), inputs["counts"]
    one_count = (np.arange(counts.size) == counts.argmax()).reshape(counts.shape)
    cases = {
        "no background": {"background": 0},
        "no counts": {"counts": 0},
        "nothing": {"counts": 0, "background": 0},
        "one count": {"counts": one_count, "background": 0},
        "dead bins": {"efficiencies": inputs["efficiencies"] > 1, "background": 0},
        "no blur or motion": {"fwhm_mm": 0, "shift_mm": 0, "angles_deg": 0, "mu": 0},
        "unseen voxels": {"fwhm_mm": 0, "shift_mm": 20, "background": 0},
        "tiny factors": {"efficiencies": 1e-10},
        "huge factors": {"efficiencies": 1e10},
        "lines of no length": {"ends": inputs["ends"][[0, 0]]} if "ends" in inputs else {},
    }
    failed = []
    for label, changes in cases.items():
        given = {name: np.full(x.shape, changes.get(name, x), np.float32) for name, x in inputs.items()}
        direction = {name: np.where(x == 0, np.float32(1), x) for name, x in given.items()}
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run(given, direction))):
            failed.append(label)
    return failed


def _weights(image):
    return jnp.asarray(np.cos(np.arange(image.size)).reshape(image.shape), image.dtype)
