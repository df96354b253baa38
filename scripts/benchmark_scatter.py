"""Time the scatter simulation of the NEMA phantom in a Siemens mMR, beside STIR's if that is on the PATH.

Both simulate the same coarse scanner with the same scatter points, on all cores. STIR is handed images that
are already averaged, whereas our times start from the full-size ones. conda-forge's STIR may need
STIR_CONFIG_DIR set to its share/STIR-6.3/config.
"""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxpet as jp
from jaxpet.geometry.resampling import resample
from jaxpet.physics import EnergyWindow, simulate_scatter
from jaxpet.physics.scatter.coarse import coarser
from jaxpet.physics.scatter.simulation import LEAST_MU, coarse_scanner, point_grid, voxel_mm

GRID = jp.ImageGrid((127, 285, 285), (2.03125, 2.08626, 2.08626))
SPAN_11 = jp.SinogramGeometry(jp.scanners.mmr(), radial_bins=344, span=11, max_ring_difference=60)
COARSE = jp.SinogramGeometry(coarse_scanner(SPAN_11.scanner), radial_bins=45)
POINTS = point_grid(GRID, COARSE.scanner)
WINDOW = EnergyWindow()

STIR_PARAMETERS = f"""Scatter Simulation Parameters :=
Scatter Simulation type := PET Single Scatter Simulation
PET Single Scatter Simulation Parameters :=
activity_image_filename := activity.hv
attenuation_image_filename := mu.hv
attenuation_image_for_scatter_points_filename := points.hv
template_projdata_filename := template.hs
attenuation_threshold := {10 * LEAST_MU}
randomly_place_scatter_points := 0
use_cache := 1
downsample scanner := 0
output_filename_prefix := scatter
End PET Single Scatter Simulation Parameters :=
End Scatter Simulation Parameters :=
"""
STIR_SCANNER_KEYS = f"Energy resolution := {WINDOW.resolution}\nReference energy (in keV) := 511\n"
STIR_WINDOW_KEYS = f"""number of energy windows := 1
energy window lower level[1] := {WINDOW.low_kev}
energy window upper level[1] := {WINDOW.high_kev}
"""


def timed(name: str, function: Callable[[], Any], repeats: int = 1) -> float:
    """Print the median wall and CPU time, and return the former."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter(), sum(os.times()[:4])
        jax.block_until_ready(function())
        times.append((time.perf_counter() - start[0], sum(os.times()[:4]) - start[1]))
    wall, cpu = np.median(times, axis=0)
    print(f"| {name} | {wall:.2f} | {cpu:.1f} |", flush=True)
    return wall


def run_stir(phantom: jp.phantoms.Phantom, folder: Path) -> tuple[float, np.ndarray]:
    """STIR's wall time, and its result in our units."""
    grid = coarser(GRID, voxel_mm(COARSE.scanner))
    mu_per_cm = 10 * phantom.mu
    images = {"activity": (phantom.activity, grid), "mu": (mu_per_cm, grid), "points": (mu_per_cm, POINTS)}
    for name, (values, target) in images.items():
        jp.io.write_image(folder / f"{name}.hv", resample(values, GRID, target), target)
    template = folder / "template.hs"
    jp.io.write_sinogram(template, np.zeros(COARSE.shape, np.float32), COARSE)
    header = re.sub("(?im)^(?= *end scanner parameters)", STIR_SCANNER_KEYS, template.read_text())
    template.write_text(re.sub("(?im)^(?=!end of interfile)", STIR_WINDOW_KEYS, header))
    (folder / "scatter.par").write_text(STIR_PARAMETERS)
    command = ["simulate_scatter", "scatter.par"]
    wall = timed(
        "STIR, coarse sinogram", lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True)
    )
    return wall, jp.io.read_sinogram(folder / "scatter.hs").values * grid.voxel_mm[2]


def main() -> None:
    phantom = jp.phantoms.nema(GRID)
    print("| Run | Wall time (s) | CPU time (s) |\n|---|---|---|")
    ours = {}
    for name, geometry in (("coarse sinogram", COARSE), ("upsampled to span 11", SPAN_11)):

        def simulate(geometry: jp.SinogramGeometry = geometry) -> jax.Array:
            return simulate_scatter(phantom.activity, phantom.mu, GRID, geometry, WINDOW)

        timed(f"jaxpet, {name}, first call", simulate)
        ours[name] = timed(f"jaxpet, {name}", simulate, repeats=3)

    if shutil.which("simulate_scatter"):
        with tempfile.TemporaryDirectory() as folder:
            wall, theirs = run_stir(phantom, Path(folder))
        print("\n" + "\n".join(f"STIR / jaxpet, {name}: {wall / time:.1f}" for name, time in ours.items()))
        scatter = np.asarray(simulate_scatter(phantom.activity, phantom.mu, GRID, COARSE, WINDOW))
        error = np.linalg.norm(scatter - theirs) / np.linalg.norm(theirs)
        print(f"Relative L2 difference {error:.1%}; ratio of totals {scatter.sum() / theirs.sum():.3f}.")
    else:
        print("\nSTIR's simulate_scatter is not on the PATH.")
    points = int((resample(phantom.mu, GRID, POINTS) >= LEAST_MU).sum())
    print(f"{points} scatter points, {COARSE.shape} coarse bins, {os.cpu_count()} cores.")


if __name__ == "__main__":
    main()
