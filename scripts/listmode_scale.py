"""Time and peak memory of one list-mode OSEM pass on the Discovery MI, for lists of several lengths.

    python scripts/listmode_scale.py 4 40

Lengths are in millions of events, and run in rising order, since a process's peak memory only grows.
"""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxpet as jp
from jaxpet.geometry.bins import crystal_locator

TOF = jp.TOF(29, 25.37, 385 * 0.299792458 / 2)
SCANNER = jp.scanners.discovery_mi()
GEOMETRY = jp.SinogramGeometry(SCANNER, radial_bins=415, tof=TOF)
GRID = jp.ImageGrid((71, 215, 215), 2.78)
SOURCE_RADIUS_MM, SOURCE_HALF_LENGTH_MM = 150.0, 90.0
SUBSETS = 8


def emit(count: int, rng: np.random.Generator) -> jp.Lines:
    """Photon pairs from a uniform cylinder in air, each followed to the nearest crystals."""
    locate, found, radius = crystal_locator(SCANNER), [], SCANNER.radius_mm
    while sum(part.shape[1] for part in found) < count:
        a, b, c, d, e = rng.random((5, 2**16), np.float32)
        # A round source looks alike from every angle, so a point is drawn in the frame of its line.
        distance, bearing, angle = SOURCE_RADIUS_MM * np.sqrt(a), 2 * np.pi * b, 2 * np.pi * c
        offset, along = distance * np.cos(bearing), distance * np.sin(bearing)
        sine = 0.3 * (2 * e - 1)  # Steeper pairs always escape.
        slope, reach = sine / np.sqrt(1 - sine**2), np.sqrt(radius**2 - offset**2) * np.float32([[-1], [1]])
        z = SOURCE_HALF_LENGTH_MM * (2 * d - 1) + slope * (reach - along)
        kept = (np.abs(z) < SCANNER.ring_z_mm[-1] + 2.6).all(axis=0)
        offset, along, angle, slope, reach, z = (
            v[..., kept] for v in (offset, along, angle, slope, reach, z)
        )
        y, x = offset * np.sin(angle) - reach * np.cos(angle), offset * np.cos(angle) + reach * np.sin(angle)
        ring, crystal = np.rint(locate(np.array([z, y, x]))).astype(np.int16)
        position = along * np.hypot(1, slope) + rng.normal(0, TOF.sigma_mm, len(along))
        ends = ring * SCANNER.crystals_per_ring + crystal % SCANNER.crystals_per_ring
        found.append(np.vstack([ends, np.floor(position / TOF.bin_mm + TOF.bins / 2).astype(np.int16)]))
    start, end, tof_bin = np.concatenate(found, axis=1)[:, :count]
    return SCANNER.lines(start, end, TOF, tof_bin)


def timed(name: str, work: Callable[..., Any], *arguments: Any) -> Any:
    wall, cpu = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(work(*arguments))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak_gb = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )
    print(f"{name:<24}{wall:7.1f} s {cpu:7.1f} CPU s   peak so far {peak_gb:.2f} GB", flush=True)
    return result


def reconstruct(scan: jp.listmode.Scan, millions: float) -> None:
    events = timed(f"{millions:g} M: make events", emit, round(millions * 1e6), np.random.default_rng(0))
    model = timed(f"{millions:g} M: model", scan.model, events)
    result = timed(
        f"{millions:g} M: OSEM pass", lambda: jp.osem(model, events.counts, SUBSETS, 1, progress=False)
    )
    z, y, x = np.ix_(*GRID.axes_mm())
    radius, image = np.hypot(y, x), np.asarray(result.image)
    centre, rim, outside = (
        image[(low <= radius) & (radius < high) & (np.abs(z) < 70)].mean()
        for low, high in ((0, 50), (90, 130), (170, 500))
    )
    print(f"    rim / centre {rim / centre:.3f}, outside / centre {outside / centre:.4f}", flush=True)


if __name__ == "__main__":
    scan = jp.listmode.Scan(GEOMETRY, GRID)
    timed("sensitivity", lambda: scan.sensitivity)
    for millions in sorted(map(float, sys.argv[1:] or (4, 40))):
        reconstruct(scan, millions)
