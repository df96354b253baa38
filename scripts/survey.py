"""Time each public feature eagerly and under jit, vmap and grad, on odd shapes, and flag the gaps.

    python scripts/survey.py                           # everything
    python scripts/survey.py 'map*' fbp --modes eager jit

Times are CPU seconds over all threads. The first call compiles whatever earlier rows have not. Later calls
have new values, and should compile nothing.
"""

import argparse
import contextlib
import fnmatch
import functools
import io
import math
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse

import jaxpet as jp
from jaxpet import cli, diagnostics, listmode, physics, priors, uncertainty
from jaxpet.models import sample_poisson

# Each mode's work, relative to the usual size, and its replicates.
MODES = {
    "toy": (None, 1),
    "eager": (1, 1),
    "tenfold": (10, 1),
    "jit": (1, 1),
    "grad": (1, 1),
    "vmap2": (1, 2),
    "vmap100": (1, 100),
}
HOST = "toy eager tenfold"
TRACED = "eager jit grad vmap2"
ALL = f"{HOST} jit grad vmap2 vmap100"
KEY = jax.random.key(0)


class Scene:
    """A scan whose lengths are `scale` times the usual: 127 x 129 pixels, or 13 rings and 25 x 79 x 81."""

    def __init__(self, ndim: int, scale: float) -> None:
        def odd(length: int) -> int:
            return int(length * scale) | 1

        self.tof, self.event_count = jp.TOF(9, 35.0, 60.0), int(100_003 * scale ** (5 if ndim == 3 else 3))
        if ndim == 2:
            self.grid = jp.ImageGrid((odd(127), odd(127) + 2), 250 / odd(127))
            self.geometry = jp.ParallelBeam(odd(131), odd(135), 260 / odd(135))
        else:
            side, rings = odd(79), round(13 * scale)
            self.grid = jp.ImageGrid((2 * rings - 1, side, side + 2), (50 / rings, 340 / side, 340 / side))
            self.scanner = jp.Scanner.cylinder(
                radius_mm=300, crystals_per_ring=2 * odd(111), rings=rings, ring_spacing_mm=100 / rings
            )
            self.geometry = jp.SinogramGeometry(self.scanner, odd(95))
        self.rng = np.random.default_rng(0)

    def __getattr__(self, name: str) -> Any:
        with jax.ensure_compile_time_eval():
            setattr(self, name, PARTS[name](self))
        return getattr(self, name)


def long_scanner(max_ring_difference: int) -> jp.LinearOperator:
    scanner = jp.Scanner.cylinder(radius_mm=300, crystals_per_ring=94, rings=200, ring_spacing_mm=5.0)
    geometry = jp.SinogramGeometry(scanner, 41, span=11, max_ring_difference=max_ring_difference)
    return jp.projector(geometry, jp.ImageGrid((399, 33, 35), (2.5, 11.0, 11.0)))


def random_events(s: Scene) -> jp.Lines:
    start, end = (ends.reshape(-1, s.grid.ndim) for ends in s.geometry.endpoints())
    line, tof_bin = (s.rng.integers(count, size=s.event_count) for count in (len(start), s.tof.bins))
    return jp.Lines(start[line], end[line], s.tof, tof_bin)


def sparse_matrix(s: Scene) -> jp.LinearOperator:
    shape = (math.prod(s.geometry.shape), math.prod(s.grid.shape))
    matrix = scipy.sparse.random_array(shape, density=1 / s.grid.shape[0], rng=s.rng)
    return jp.MatrixOperator(matrix, s.grid.shape, s.geometry.shape)


def scan_of(operator: jp.LinearOperator, s: Scene) -> jax.Array:
    return jnp.asarray(s.rng.poisson(0.3 * np.asarray(operator(s.image)) + 2), jnp.float32)


# What rows share, made on first use and outside the timing.
PARTS: dict[str, Callable[[Scene], Any]] = {
    "phantom": lambda s: (jp.phantoms.brain if s.grid.ndim == 2 else jp.phantoms.nema)(s.grid),
    "image": lambda s: s.phantom.activity,
    "mu": lambda s: s.phantom.mu,
    "region": lambda s: s.image > s.image.max() / 2,
    "mean": lambda s: jnp.asarray(s.rng.exponential(5, s.geometry.shape), jnp.float32),
    "singles": lambda s: jnp.full((s.scanner.rings, s.scanner.crystals_per_ring), 1e3, jnp.float32),
    "A": lambda s: jp.projector(s.geometry, s.grid),
    "timed": lambda s: jp.projector(s.geometry.with_tof(s.tof), s.grid),
    "long": lambda s: long_scanner(82),
    "steep": lambda s: long_scanner(199),
    "long_image": lambda s: jnp.ones(s.long.in_shape),
    "matrix": sparse_matrix,
    "events": random_events,
    "lines": lambda s: jp.projector(s.events, s.grid),
    "ones": lambda s: jnp.ones(s.event_count),
    "counts": lambda s: scan_of(s.A, s),
    "timed_counts": lambda s: scan_of(s.timed, s),
    "sensitivity": lambda s: jp.EmissionModel(s.A).sensitivity(),
    "unrolled": lambda s: jp.nn.UnrolledEM(2, 2, start_iterations=1, key=KEY),
    "primal_dual": lambda s: jp.nn.LearnedPrimalDual(2, 2, start_iterations=1, key=KEY),
}


def model(s: Scene, v: float) -> jp.EmissionModel:
    return jp.EmissionModel(s.A, 0.3, 2 * v)


def pair(name: str) -> Callable[..., Any]:
    return lambda s, x, v: getattr(s, name).T(getattr(s, name)(x))


def penalised(prior: Callable[[Scene, float], Any], **options: Any) -> Callable[..., Any]:
    return lambda s, y, v: jp.map_estimate(model(s, v), y, prior(s, v), 7, tolerance=0, **options).image


def rdp(s: Scene, v: float) -> Any:
    return priors.RelativeDifference(s.grid, v, epsilon=0.01 * v)


def error(truth: jax.Array, iterate: jp.solvers.Iterate) -> jax.Array:
    return diagnostics.nrmse(iterate.image, truth)


def whole(counts: jax.Array) -> np.ndarray:
    return np.rint(counts)


def command(s: Scene, counts: jax.Array, v: float) -> None:
    """`jaxpet reconstruct` from file to file, without the start of Python."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        prompts, image = Path(folder, "prompts.hs"), Path(folder, "image.nii")
        jp.io.write_sinogram(prompts, whole(counts), s.geometry)
        cli.app(["reconstruct", str(prompts), "-o", str(image)], standalone_mode=False)


class Row(NamedTuple):
    """`run(scene, array, number)` does work that grows as the scene's lengths to this `power`."""

    ndim: int
    power: int
    array: str
    modes: str
    run: Callable[[Scene, jax.Array, float], Any]


# fmt: off
ROWS = {
    "blur": Row(3, 4, "image", ALL, lambda s, x, v: jp.GaussianBlur(s.grid, 9 * v)(x)),
    "motion": Row(3, 3, "image", ALL, lambda s, x, v: jp.RigidMotion(s.grid, (v, 2, 3), (2, v, 1))(x)),
    "resample": Row(3, 3, "image", ALL, lambda s, x, v: jp.io.resample(
        x, s.grid, jp.ImageGrid([n + 6 for n in s.grid.shape], s.grid.voxel_mm, 1.0))),
    "sample": Row(2, 2, "mean", f"{HOST} jit vmap2 vmap100", lambda s, y, v: sample_poisson(KEY, y)),
    "deviance": Row(3, 4, "mean", f"{HOST} jit grad", lambda s, y, v: jp.deviance(s.mean, y)),
    "metrics": Row(3, 3, "image", TRACED, lambda s, x, v: (
        diagnostics.nrmse(x, s.image), diagnostics.psnr(x, s.image), diagnostics.relative_entropy(x, s.image),
        diagnostics.contrast_recovery(x, s.image, s.region, s.phantom.regions["background"]))),
    "prior.rdp": Row(3, 3, "image", f"{TRACED} tenfold", lambda s, x, v: rdp(s, v)(x)),
    "prior.bowsher": Row(3, 3, "image", "eager tenfold jit", lambda s, x, v: priors.bowsher(rdp(s, v), x)(x)),
    "prior.kernel": Row(3, 3, "image", "eager tenfold jit", lambda s, x, v: priors.KernelOperator(
        s.grid, x)(x)),
    "phantom.brain": Row(3, 3, "singles", HOST, lambda s, _, v: jp.phantoms.brain(s.grid, scale=v)),
    "phantom.nema": Row(3, 3, "singles", HOST, lambda s, _, v: jp.phantoms.nema(s.grid, spheres=4 * v)),
    "phantom.rods": Row(3, 3, "singles", HOST, lambda s, _, v: jp.phantoms.rods(s.grid, background=v)),
    "phantom.random": Row(2, 2, "mean", f"{HOST} jit vmap100", lambda s, y, v: jp.phantoms.random_phantom(
        jax.random.key((1e3 * y[0, 0]).astype(int)), s.grid).activity),
    "project.2d": Row(2, 3, "image", ALL, pair("A")),
    "project.3d": Row(3, 5, "image", f"{TRACED} toy tenfold", pair("A")),
    "project.tof": Row(3, 5, "image", "eager vmap2", pair("timed")),
    "project.events": Row(3, 6, "image", f"{TRACED} tenfold", pair("lines")),
    "project.matrix": Row(2, 3, "image", TRACED, pair("matrix")),
    "project.200rings": Row(3, 5, "long_image", "eager", pair("long")),
    "project.steep": Row(3, 5, "long_image", "eager", pair("steep")),
    "model": Row(3, 5, "image", "eager jit", lambda s, x, v: jp.EmissionModel(
        s.A, jp.attenuation_factors(s.A, v * s.mu)).with_total_counts(1e6 * v, x, 0.2 * v).sample(KEY, x)),
    "em_step": Row(2, 3, "counts", "eager jit", lambda s, y, v: jp.em_step(
        model(s, v), y, s.image, s.sensitivity)),
    "mlem": Row(2, 3, "counts", ALL, lambda s, y, v: jp.mlem(model(s, v), y, 10).image),
    "mlem.record": Row(2, 3, "counts", "eager", lambda s, y, v: jp.mlem(
        model(s, v), y, 10, record=jax.tree_util.Partial(error, v * s.image)).history),
    "mlem.stop": Row(2, 3, "counts", "eager", lambda s, y, v: jp.mlem(
        model(s, v), y, 10, stop=jp.stopping.DualityGap(v)).image),
    "osem": Row(2, 3, "counts", "eager jit grad vmap100", lambda s, y, v: jp.osem(
        model(s, v), y, 7, 3).image),
    "osem.3d": Row(3, 5, "counts", "eager tenfold", lambda s, y, v: jp.osem(model(s, v), y, 7, 1).image),
    "osem.events": Row(3, 6, "ones", "eager vmap2", lambda s, y, v: jp.osem(
        jp.ListModeModel(s.lines, s.sensitivity, v, 0.1), y, 7, 1).image),
    "fbp": Row(2, 3, "counts", ALL, lambda s, y, v: jp.fbp(model(s, v), y, s.geometry, s.grid).image),
    "fbp.3d": Row(3, 4, "mean", "eager tenfold jit", lambda s, y, v: jp.fbp(
        model(s, v), y, s.geometry, s.grid).image),
    "map.rdp": Row(2, 3, "counts", "eager tenfold grad vmap2 vmap100", penalised(rdp)),
    "map.quadratic": Row(2, 3, "counts", "eager", penalised(
        lambda s, v: priors.Quadratic(s.grid, v), method=jp.solvers.BSREM())),
    "map.huber": Row(2, 3, "counts", "eager", penalised(
        lambda s, v: priors.Huber(s.grid, v, delta=v), method=jp.solvers.Optimiser(optax.lbfgs()))),
    "map.tv": Row(2, 3, "counts", "eager", penalised(
        lambda s, v: priors.TotalVariation(s.grid, v, epsilon=v))),
    "map.3d": Row(3, 5, "counts", "eager", penalised(rdp)),
    "maxent": Row(2, 3, "counts", "eager grad vmap2", lambda s, y, v: jp.maxent(model(s, v), y).image),
    "mlaa": Row(2, 3, "timed_counts", "eager grad vmap2", lambda s, y, v: jp.mlaa(
        jp.EmissionModel(s.timed, 0.3, 2 * v), y, s.A, 3, total_activity=v * s.image.sum()).image),
    "nn.unrolled": Row(2, 2, "counts", TRACED, lambda s, y, v: s.unrolled(model(s, v), y).image),
    "nn.primal_dual": Row(2, 2, "counts", "eager grad", lambda s, y, v: s.primal_dual(model(s, v), y).image),
    "replicates.2": Row(2, 3, "image", "eager", lambda s, x, v: uncertainty.replicate_study(
        KEY, model(s, v), x, replicates=2, iterations=10).std),
    "replicates.100": Row(2, 3, "image", "eager", lambda s, x, v: uncertainty.replicate_study(
        KEY, model(s, v), x, replicates=100, iterations=10, progress=False).std),
    "bootstrap": Row(2, 3, "counts", "eager", lambda s, y, v: uncertainty.bootstrap(
        KEY, model(s, v), whole(y), replicates=10, iterations=10).std),
    "list.simulate": Row(3, 5, "image", HOST, lambda s, x, v: listmode.simulate(
        KEY, x, s.geometry, s.grid, trues=v * s.event_count, mu=s.mu)),
    "list.histogram": Row(3, 5, "ones", HOST, lambda s, _, v: listmode.histogram(s.events, s.geometry)),
    "list.events": Row(3, 4, "mean", HOST, lambda s, y, v: listmode.events_from_sinogram(
        whole(y / 20), s.geometry, KEY)),
    "list.model": Row(3, 5, "mu", "eager tenfold", lambda s, mu, v: listmode.model(
        s.events, s.geometry, s.grid, mu=mu, fwhm_mm=5 * v)),
    "randoms.singles": Row(3, 4, "singles", f"{HOST} jit grad", lambda s, x, v: physics.randoms_from_singles(
        x, s.geometry, window_ns=4 * v, duration_s=60 * v)),
    "randoms.delayed": Row(3, 4, "mean", "eager tenfold jit", lambda s, y, v: physics.randoms_from_delayed(
        y, s.geometry)),
    "efficiencies": Row(3, 4, "mean", "eager jit", lambda s, y, v: physics.efficiencies_from_scan(
        y, s.geometry, s.mean)),
    "scatter": Row(3, 4, "image", "eager tenfold", lambda s, x, v: physics.simulate_scatter(
        x, v * s.mu, s.grid, s.geometry)),
    "pipeline": Row(3, 5, "counts", "eager", lambda s, y, v: jp.pipeline.corrected_model(
        y, s.geometry, s.grid, mu=v * s.mu, randoms=2 * v, scatter=physics.EnergyWindow(), progress=False)),
    "command": Row(3, 5, "counts", "toy eager", command),
}
# fmt: on


class Timing(NamedTuple):
    first: float
    later: float
    compilations: int


compilations = []
scene = functools.cache(Scene)


def note_compilation(event: str, seconds: float, **_: Any) -> None:
    if event == "/jax/core/compile/backend_compile_duration":
        compilations.append(seconds)


def transformed(run: Callable[..., Any], mode: str) -> Callable[..., Any]:
    if mode == "grad":
        return jax.jit(jax.grad(lambda x, v: optax.tree.norm(run(x, v), squared=True)))
    if mode.startswith("vmap"):
        return jax.jit(jax.vmap(run, (0, None)))
    return jax.jit(run) if mode == "jit" else run


def measure(row: Row, mode: str) -> Timing:
    work, replicates = MODES[mode]
    s = scene(row.ndim, 0.23 if work is None else work ** (1 / row.power))
    array, call = np.asarray(getattr(s, row.array)), transformed(functools.partial(row.run, s), mode)
    if replicates > 1:
        array = np.stack([array * np.float32(1 + n / 1000) for n in range(replicates)])
    times, counts = [], []
    # Short calls repeat, and the quickest counts.
    while len(times) < 2 or (sum(times[1:]) < 0.1 and len(times) < 6):
        number = 1 + len(times) / 100
        values = jax.block_until_ready(jax.device_put(array * np.float32(number)))
        compilations.clear()
        start = time.process_time()
        jax.block_until_ready(call(values, number))
        times.append(time.process_time() - start)
        counts.append(len(compilations))
    return Timing(times[0], min(times[1:]), counts[1])


def gaps(mode: str, timings: dict[str, Timing]) -> list[str]:
    """What is amiss in this mode, given those before it. Differences under 2 ms do not count."""
    first, later, recompiled = timings[mode]
    found = [f"compiles {recompiled} programs again"] * (recompiled > 0)
    found += ["compiles for over 20 s"] * (first - later > 20)
    single = "jit" if "jit" in timings else "eager"
    slow, fast, limit = {
        "tenfold": (mode, "eager", 15),
        "jit": ("eager", mode, 2),
        "grad": (mode, single, 5),
        "vmap2": (mode, single, 2.5),
        "vmap100": (mode, single, 110),
    }.get(mode, (None, None, 0))
    if slow in timings and fast in timings and timings[slow].later > limit * timings[fast].later + 0.002:
        found.append(f"{slow} takes {timings[slow].later / timings[fast].later:.1f} times {fast}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=["*"], help=f"names or patterns: {', '.join(ROWS)}")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    options = parser.parse_args()
    matches = {pattern: fnmatch.filter(ROWS, pattern) for pattern in options.rows}
    if unknown := [pattern for pattern, names in matches.items() if not names]:
        parser.error(f"no row matches {', '.join(unknown)}; --help lists them")
    jax.monitoring.register_event_duration_secs_listener(note_compilation)
    # The scans are made up, and hold no scatter.
    warnings.simplefilter("ignore", UserWarning)
    print("| Feature | Mode | First call, s | Later calls, ms | Gaps |\n|---|---|--:|--:|---|")
    for name in dict.fromkeys(name for names in matches.values() for name in names):
        timings = {}
        for mode in (mode for mode in MODES if mode in options.modes and mode in ROWS[name].modes.split()):
            first, later, _ = timings[mode] = measure(ROWS[name], mode)
            found = "; ".join(gaps(mode, timings))
            print(f"| {name} | {mode} | {first:.2f} | {1e3 * later:.1f} | {found} |", flush=True)


if __name__ == "__main__":
    main()
