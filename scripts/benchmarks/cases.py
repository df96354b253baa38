"""The scanners, images and events that the benchmark runs on."""

from typing import NamedTuple

import numpy as np

import jaxpet as jp


class Case(NamedTuple):
    scanner: jp.Scanner
    layout: dict[str, int]
    grid: jp.ImageGrid
    subsets: int
    tof: jp.TOF

    def geometry(self, tof: bool = False) -> jp.SinogramGeometry:
        return jp.SinogramGeometry(self.scanner, **self.layout, tof=self.tof if tof else None)

    def events(self, count: int, tof: bool) -> jp.Lines:
        """Shuffled events from a uniform cylinder that is half as wide as the image."""
        rng, crystals = np.random.default_rng(0), self.scanner.crystals_mm().astype(np.float32)
        (rings, around, _), radius = crystals.shape, self.grid.size_mm[-1] / 4
        distance, bearing = radius * np.sqrt(rng.random(count)), rng.uniform(0, 2 * np.pi, count)
        ring_radius = np.linalg.norm(crystals[0, :, 1:], axis=-1).mean()
        turn = np.arcsin(distance * np.cos(bearing) / ring_radius) / np.pi * around
        first = rng.integers(around, size=count)
        second = np.round(first + around / 2 + turn).astype(int) % around
        start, end = (crystals[rng.integers(rings, size=count), number] for number in (first, second))
        if not tof:
            return jp.Lines(start, end)
        along = distance * np.sin(bearing) + self.tof.sigma_mm * rng.standard_normal(count)
        bins = np.round(along / self.tof.bin_mm + (self.tof.bins - 1) / 2).clip(0, self.tof.bins - 1)
        return jp.Lines(start, end, self.tof, bins.astype(np.int16))


CASES = {
    "dmi": Case(
        jp.scanners.discovery_mi(),
        {"radial_bins": 415},
        jp.ImageGrid((71, 215, 215), 2.78),
        34,
        jp.TOF(29, 25.37, jp.TOF.from_picoseconds(1, 1, 385).fwhm_mm),
    ),
    "mmr": Case(
        jp.scanners.mmr(),
        {"radial_bins": 344, "span": 11, "max_ring_difference": 60},
        jp.ImageGrid((127, 285, 285), (2.03125, 2.08626, 2.08626)),
        21,
        jp.TOF.from_picoseconds(13, 312, 580),  # The real mMR has none; this is the mCT's.
    ),
    "brain": Case(
        jp.Scanner.cylinder(radius_mm=200, crystals_per_ring=320, rings=30, ring_spacing_mm=4.0),
        {"radial_bins": 201},
        jp.ImageGrid((59, 150, 150), 2.0),
        10,
        jp.TOF.from_picoseconds(21, 125, 300),
    ),
    "long": Case(
        jp.Scanner.cylinder(radius_mm=390, crystals_per_ring=480, rings=200, ring_spacing_mm=5.2),
        {"radial_bins": 301, "span": 11},
        jp.ImageGrid((260, 151, 151), 4.0),
        48,
        jp.TOF.from_picoseconds(33, 143, 230),
    ),
}


def probe_images(grid: jp.ImageGrid) -> dict[str, np.ndarray]:
    """White noise and single voxels. Both are 0 near the faces, where the peer clips lines differently."""
    rng, inner = np.random.default_rng(1), tuple(size - 4 for size in grid.shape)
    y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in inner[-2:]), indexing="ij")
    noise, points = rng.random(inner), rng.random(inner) < 40 / np.prod(inner)
    images = {"noise": noise, "points": points}
    return {name: np.pad(image * (y**2 + x**2 < 0.9), 2).astype(np.float32) for name, image in images.items()}
