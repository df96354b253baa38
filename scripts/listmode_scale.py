"""Time and peak memory of one list-mode OSEM pass on the Discovery MI, with every correction.

    python scripts/listmode_scale.py 4 40

Lengths are in millions of prompts, and run in rising order, since a process's peak memory only grows.
The scatter in the data is a crude stand-in, so the image says little about that correction.
"""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxpet as jp
from jaxpet.geometry import Events
from jaxpet.geometry.bins import crystal_locator

TOF = jp.TOF(29, 25.37, 385 * 0.299792458 / 2)
SCANNER = jp.scanners.discovery_mi()
GEOMETRY = jp.SinogramGeometry(SCANNER, radial_bins=415, tof=TOF)
GRID = jp.ImageGrid((71, 215, 215), 2.78)
SOURCE_RADIUS_MM, SOURCE_HALF_LENGTH_MM = 150.0, 90.0
SUBSETS = 8
WATER_MU, SCATTER_SHARE, SCATTER_SIGMA_MM, RANDOMS_SHARE = 0.0096, 0.25, 90.0, 0.2
EFFICIENCIES = np.random.default_rng(1).uniform(0.8, 1.0, (SCANNER.rings, SCANNER.crystals_per_ring))


def emit(count: int, rng: np.random.Generator) -> Events:
    """Photon pairs from a uniform cylinder of water, each followed to the nearest crystals."""
    locate, found, radius = crystal_locator(SCANNER), [], SCANNER.radius_mm
    while sum(part.shape[1] for part in found) < count:
        a, b, c, d, e = rng.random((5, 2**16), np.float32)
        # A round source looks alike from every angle, so a point is drawn in the frame of its line.
        distance, bearing, angle = SOURCE_RADIUS_MM * np.sqrt(a), 2 * np.pi * b, 2 * np.pi * c
        offset, along = distance * np.cos(bearing), distance * np.sin(bearing)
        is_scattered = rng.random(len(a)) < SCATTER_SHARE
        chord = 2 * np.sqrt(np.maximum(SOURCE_RADIUS_MM**2 - offset**2, 0))
        offset, along = [offset, along] + is_scattered * rng.normal(0, SCATTER_SIGMA_MM, (2, len(a)))
        offset, along = np.clip([offset, along], -0.85 * radius, 0.85 * radius)
        sine = 0.3 * (2 * e - 1)  # Steeper pairs always escape.
        slope, reach = sine / np.sqrt(1 - sine**2), np.sqrt(radius**2 - offset**2) * np.float32([[-1], [1]])
        z = SOURCE_HALF_LENGTH_MM * (2 * d - 1) + slope * (reach - along)
        kept = (np.abs(z) < SCANNER.ring_z_mm[-1] + 2.6).all(axis=0)
        kept &= rng.random(len(a)) < np.exp(-WATER_MU * chord)
        offset, along, angle, slope, reach, z = (
            v[..., kept] for v in (offset, along, angle, slope, reach, z)
        )
        y, x = offset * np.sin(angle) - reach * np.cos(angle), offset * np.cos(angle) + reach * np.sin(angle)
        ring, crystal = np.rint(locate(np.array([z, y, x]))).astype(np.int16)
        position = along * np.hypot(1, slope) + rng.normal(0, TOF.sigma_mm, len(along))
        ends = ring * SCANNER.crystals_per_ring + crystal % SCANNER.crystals_per_ring
        tof_bin = np.floor(position / TOF.bin_mm + TOF.bins / 2).clip(0, TOF.bins - 1).astype(np.int16)
        is_detected = rng.random(len(position)) < EFFICIENCIES.ravel()[ends].prod(axis=0)
        found.append(np.vstack([ends, tof_bin])[:, is_detected])
    start, end, tof_bin = np.concatenate(found, axis=1)[:, :count]
    return Events(start, end, tof_bin=tof_bin, tof=TOF)


def randoms(count: int, rng: np.random.Generator, is_prompt: bool) -> Events:
    """Between any two crystals that the sinogram has a bin for."""
    start, end = rng.integers(0, EFFICIENCIES.size, (2, 2 * count), np.int16)
    tof_bin = rng.integers(0, TOF.bins, 2 * count, np.int16)
    events = Events(start, end, np.full(2 * count, is_prompt), tof_bin, tof=TOF)
    return events[jp.listmode.bins_of_events(events, GEOMETRY) >= 0][:count]


def acquire(prompts: int) -> Events:
    rng, count = np.random.default_rng(0), round(RANDOMS_SHARE * prompts)
    return Events.concatenate(
        [emit(prompts - count, rng), randoms(count, rng, True), randoms(count, rng, False)]
    )


def timed(name: str, work: Callable[..., Any], *arguments: Any) -> Any:
    wall, cpu = time.perf_counter(), time.process_time()
    result = jax.block_until_ready(work(*arguments))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak_gb = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )
    print(f"{name:<24}{wall:7.1f} s {cpu:7.1f} CPU s   peak so far {peak_gb:.2f} GB", flush=True)
    return result


def reconstruct(millions: float) -> None:
    events = timed(f"{millions:g} M: make events", acquire, round(millions * 1e6))
    z, y, x = np.ix_(*GRID.axes_mm())
    radius = np.hypot(y, x)
    mu = np.float32(WATER_MU) * ((radius < SOURCE_RADIUS_MM) & (np.abs(z) < SOURCE_HALF_LENGTH_MM))
    keywords = {"mu": mu, "efficiencies": EFFICIENCIES, "scatter": jp.physics.EnergyWindow(425, 650, 0.1)}
    terms = timed(
        f"{millions:g} M: corrections", lambda: jp.pipeline.scan_terms(events, GEOMETRY, GRID, **keywords)
    )
    model = timed(f"{millions:g} M: model", terms.model, events)
    del terms
    result = timed(
        f"{millions:g} M: OSEM pass", lambda: jp.osem(model, events.counts, SUBSETS, 1, progress=False)
    )
    image = np.asarray(result.image)
    centre, rim, outside = (
        image[(low <= radius) & (radius < high) & (np.abs(z) < 70)].mean()
        for low, high in ((0, 50), (90, 130), (170, 500))
    )
    print(f"    rim / centre {rim / centre:.3f}, outside / centre {outside / centre:.4f}", flush=True)


if __name__ == "__main__":
    for millions in sorted(map(float, sys.argv[1:] or (4, 40))):
        reconstruct(millions)
